"""The order of the examples, and the keys that determine their masks."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from datasets import Dataset
from torch.utils.data import DataLoader

from ..features import ImageSource
from ..masking import MASK_KEY, PROGRESS, TOKEN_SCORES
from ..preparation.run_data import drop_unused_columns
from ..processes import Processes
from ..text import count_tokens, get_arrow_column
from .arguments import VlmaskTrainingArguments

SORTING_POOL_STEPS = 50
PREFETCH_SECONDS = 0.015
MAX_PREFETCHED_BATCHES = 32
Key = tuple[int, int]


class EpochIndexedDataset(torch.utils.data.Dataset):
    """A dataset indexed by `(epoch, example)`, whose rows carry that key and their batch's `BatchKeys` values."""

    def __init__(self, dataset: Dataset) -> None:
        self.source, self.dataset = dataset, drop_unused_columns(dataset)

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, key: Key) -> dict[str, Any]:
        return self.__getitems__([key])[0]

    def __getitems__(self, keys: Iterable[Key]) -> list[dict[str, Any]]:
        examples = [example for _, example in keys]
        rows = self.dataset.__getitems__(examples) if examples else []
        progress, scores = (keys.progress, keys.token_scores) if isinstance(keys, BatchKeys) else (0.0, None)
        shared = {PROGRESS: progress, TOKEN_SCORES: scores}
        return [{**row, MASK_KEY: key, **shared} for row, key in zip(rows, keys, strict=True)]


@dataclass(frozen=True)
class BatchKeys:
    """A batch's keys, created lazily, so that a resume skips the earlier batches at no cost."""

    epoch: int
    examples: np.ndarray
    progress: float
    token_scores: np.ndarray | None = None

    def __iter__(self) -> Iterator[Key]:
        return ((self.epoch, example) for example in self.examples.tolist())


@dataclass
class EpochSampler:
    """Yields one rank's batches, shuffled by seed and epoch. The keys pass the epoch to persistent workers.

    A step has the same examples however it is split among ranks and accumulation, and an epoch has each example
    once. So a rank's last batch may be empty.

    Args:
        images: Each example's image, as an integer.
        accumulation: The number of a rank's batches in a step.
        sentences_per_image: The maximum size of a group of consecutive examples that share an image.
        lengths: If set, the examples of a step have similar lengths.
        drop_last: Drop the last step unless it is full.
        total_steps: The run's length, which determines each batch's progress from 0 to 1.
        get_token_scores: For an adaptive strategy: from the count of completed steps to the next step's scores.
    """

    images: np.ndarray
    seed: int
    batch_size: int = 1
    accumulation: int = 1
    processes: Processes = field(default_factory=Processes)
    sentences_per_image: int = 1
    lengths: np.ndarray | None = None
    drop_last: bool = False
    total_steps: int = 1
    epoch: int = 0
    get_token_scores: Callable[[int], np.ndarray] | None = None

    @classmethod
    def from_arguments(
        cls, args: VlmaskTrainingArguments, rows: Dataset, store: ImageSource | None, batch_size: int
    ) -> Self:
        sampler = cls(
            np.arange(len(rows)) if store is None else store.get_image_indices(get_arrow_column(rows, "image_id")),
            args.seed if args.data_seed is None else args.data_seed,
            batch_size,
            args.gradient_accumulation_steps,
            args.processes,
            args.sentences_per_image,
            count_tokens(rows) if args.groups_by_length else None,
            args.dataloader_drop_last,
        )
        epoch_steps = math.ceil(args.num_train_epochs * sampler.steps_in_epoch)
        return replace(sampler, total_steps=args.max_steps if args.max_steps > 0 else epoch_steps)

    @property
    def step_size(self) -> int:
        return self.batch_size * self.accumulation * self.processes.size

    @property
    def epoch_size(self) -> int:
        return len(self.images) - (len(self.images) % self.step_size if self.drop_last else 0)

    @property
    def steps_in_epoch(self) -> int:
        return -(-self.epoch_size // self.step_size)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return -(-self.epoch_size // (self.batch_size * self.processes.size))

    def __iter__(self) -> Iterator[BatchKeys]:
        epoch, order, size = self.epoch, self.compute_order(self.epoch), self.batch_size
        starts = self.processes.shard_items(range(0, len(self) * self.processes.size * size, size))
        return (self._build_keys(epoch, start // self.step_size, order[start : start + size]) for start in starts)

    def _build_keys(self, epoch: int, step_in_epoch: int, examples: np.ndarray) -> BatchKeys:
        step = epoch * self.steps_in_epoch + step_in_epoch
        scores = self.get_token_scores(step) if self.get_token_scores else None
        return BatchKeys(epoch, examples, step / max(1, self.total_steps - 1), scores)

    def get_step_examples(self, step: int) -> np.ndarray:
        """Return the examples of all ranks in `step`, which counts from 1."""
        epoch, position = divmod(step - 1, self.steps_in_epoch)
        return self.compute_order(epoch)[position * self.step_size :][: self.step_size]

    def compute_order(self, epoch: int) -> np.ndarray:
        rng = np.random.default_rng([self.seed, epoch])
        order, lengths = rng.permutation(len(self.images)), self.lengths
        if self.sentences_per_image > 1:
            order = order[np.argsort(self.images[order], kind="stable")]
            images = self.images[order]
            index_in_image = np.arange(len(order)) - np.searchsorted(images, images)
            groups = np.cumsum(index_in_image % self.sentences_per_image == 0) - 1
            if lengths is not None:  # A group has the length of its longest sentence, so that it stays together.
                longest, lengths = np.zeros(groups[-1] + 1, lengths.dtype), lengths.copy()
                np.maximum.at(longest, groups, lengths[order])
                lengths[order] = longest[groups]
            order = order[np.argsort(rng.permutation(groups[-1] + 1)[groups], kind="stable")]
        if lengths is not None:
            steps = order[: len(order) - len(order) % self.step_size]  # A view, so the remainder stays last.
            pools = np.arange(len(steps)) // (SORTING_POOL_STEPS * self.step_size)
            by_length = steps[np.lexsort((lengths[steps], pools))]
            steps[:] = rng.permutation(by_length.reshape(-1, self.step_size)).ravel()
        return order[: self.epoch_size]


class TokenBudgetSampler(EpochSampler):
    """Its `batch_size` counts tokens, padding included. A longer example gets a batch of its own.

    An epoch sorts the examples by length, with random ties, and shuffles the steps. So all epochs have the same steps'
    sizes, which Trainer needs to resume.
    """

    @cached_property
    def _step_starts(self) -> list[int]:
        assert self.lengths is not None
        lengths, batch_count, starts = np.sort(self.lengths).clip(min=1), self.step_size // self.batch_size, [0]
        while (start := starts[-1]) < len(lengths):
            window = lengths[start : start + self.step_size // lengths[start]]
            is_within_budget = (np.arange(len(window)) // batch_count + 1) * window <= self.batch_size
            starts.append(start + max(batch_count, int(is_within_budget.sum())))
        return starts[:-1]

    @property
    def steps_in_epoch(self) -> int:
        return len(self._step_starts)

    def __len__(self) -> int:
        return self.steps_in_epoch * self.accumulation

    def __iter__(self) -> Iterator[BatchKeys]:
        epoch, batch_count = self.epoch, self.step_size // self.batch_size
        return (
            self._build_keys(epoch, step, examples[index::batch_count])
            for step, examples in enumerate(self._compute_steps(epoch))
            for index in self.processes.shard_items(range(batch_count))
        )

    def get_step_examples(self, step: int) -> np.ndarray:
        epoch, position = divmod(step - 1, self.steps_in_epoch)
        return self._compute_steps(epoch)[position]

    def _compute_steps(self, epoch: int) -> list[np.ndarray]:
        assert self.lengths is not None
        rng = np.random.default_rng([self.seed, epoch])
        steps = np.split(np.lexsort((rng.permutation(len(self.lengths)), self.lengths)), self._step_starts[1:])
        return [steps[index] for index in rng.permutation(len(steps))]


class EpochLoader(DataLoader):
    """A loader on an `EpochSampler`. Trainer calls `set_epoch`."""

    batch_sampler: Any

    def set_epoch(self, epoch: int) -> None:
        self.batch_sampler.set_epoch(epoch)


def prefetch_batches(batches: Iterator[Any]) -> Iterator[Any]:
    """Collate several small batches at a time, which is faster because a training step evicts the CPU caches."""
    while True:
        queue, deadline = deque[Any](), time.monotonic() + PREFETCH_SECONDS
        for batch in batches:
            queue.append(batch)
            if time.monotonic() > deadline or len(queue) == MAX_PREFETCHED_BATCHES:
                break
        if not queue:
            return
        while queue:
            yield queue.popleft()
