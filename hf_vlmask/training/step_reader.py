"""Each step's losses and stop request, summed over the ranks and read without stalling the device."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, distributed

GRADIENT_NORM = "the gradient"


def copy_to_device(values: Sequence[float], device: torch.device) -> Tensor:
    """A copy from pageable memory would wait for the device."""
    return torch.tensor(values, dtype=torch.float32, pin_memory=device.type == "cuda").to(device, non_blocking=True)


def get_read_delay(device: torch.device) -> int:
    """Return how many steps may stay unread, so that the device has work queued while the host reads."""
    return int(device.type == "cuda")


@dataclass(frozen=True)
class StepRecord:
    """`values` are means over the ranks. They are empty if no batch ran since the previous record."""

    step: int
    is_stop_requested: bool
    example_count: int
    values: dict[str, float]


class StepReader:
    """Every rank must make the same calls, and then reads the same records."""

    def __init__(self, device: torch.device, world_size: int) -> None:
        self._device, self._world_size = device, world_size
        self._pending: deque[tuple[int, list[str], Tensor, torch.cuda.Event | None]] = deque()
        self._reset()

    def _reset(self) -> None:
        self._example_count, self._names, self._values = 0, list[str](), list[Tensor]()

    def add_batch(self, example_count: int, names: Sequence[str], losses: Tensor) -> None:
        self._example_count += example_count
        self._names, self._values = list(names), [self._values[0] + losses if self._values else losses]

    def add_gradient_norm(self, norm: Tensor | float) -> None:
        if self._names and self._names[-1] != GRADIENT_NORM:
            self._names.append(GRADIENT_NORM)
            self._values.append(torch.as_tensor(norm, device=self._device).reshape(1))

    def submit(self, step: int, is_stop_requested: bool) -> None:
        """Queue the all-reduce and the copy to the host of what was added since the last call."""
        totals = torch.cat([copy_to_device([is_stop_requested, self._example_count], self._device), *self._values])
        if self._world_size > 1:
            distributed.all_reduce(totals)
        totals = totals.to("cpu", non_blocking=totals.is_cuda)
        event = torch.cuda.current_stream(self._device).record_event() if self._device.type == "cuda" else None
        self._pending.append((step, self._names, totals, event))
        self._reset()

    def read(self, unread_count: int = 0) -> Iterator[StepRecord]:
        """Yield the submitted records in order, except the newest `unread_count`."""
        while len(self._pending) > unread_count:
            step, names, totals, event = self._pending.popleft()
            if event is not None:
                event.synchronize()
            stop_count, example_count, *sums = totals.tolist()
            values = {name: total / self._world_size for name, total in zip(names, sums, strict=True)}
            yield StepRecord(step, stop_count > 0, round(example_count), values)
