"""Multi-head attention over packed rows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedConfig

from .operations import Dropout, Linear, compute_attention, project
from .packing import Packing

Context = tuple[Tensor, Packing]


class KeyValueStates(NamedTuple):
    """Keys and values as `[batch, heads, length, head_size]`, and the bias that hides padding."""

    key: Tensor
    value: Tensor
    bias: Tensor | None


class Attention(nn.Module):
    """The weights have BERT's names. Projections of the same rows run as one matrix product."""

    probabilities: list[Tensor] | None = None  # Only within `record_attention`.

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        size, self.num_heads = config.hidden_size, config.num_attention_heads
        if size % self.num_heads:
            raise ValueError(f"hidden_size ({size}) must be a multiple of num_attention_heads ({self.num_heads}).")
        self.size = size
        self.query = Linear(size, size)
        self.key = Linear(size, size)
        self.value = Linear(size, size)
        self.dropout = Dropout(config.attention_probs_dropout_prob)

    def forward(self, states: Tensor, packings: Sequence[Packing], context: Context | None = None) -> Tensor:
        """`states` has the rows of each of `packings`, concatenated.

        One packing attends to `context`, or without one to itself. Two packings attend to each other.
        """
        if context is not None:
            return self.attend_to_context(states, packings[0], self.project_key_value(*context))
        streams = self.project_streams(states, packings)
        attended = [
            self.attend_to(query, packing, key_value)
            for (query, _), packing, (_, key_value) in zip(streams, packings, streams[::-1], strict=True)
        ]
        return attended[0] if len(attended) == 1 else torch.cat(attended)

    def project_streams(self, states: Tensor, packings: Sequence[Packing]) -> list[tuple[Tensor, KeyValueStates]]:
        """Return the unpacked query, keys and values of each of `packings`."""
        projections, sizes = project(states, (self.query, self.key, self.value)), [p.row_count for p in packings]
        parts = [projection.split(sizes) if len(sizes) > 1 else [projection] for projection in projections]
        streams = []
        for index, packing in enumerate(packings):
            query, key, value = self._unpack_heads([part[index] for part in parts], packing)
            streams.append((query, KeyValueStates(key, value, packing.build_attention_bias(key))))
        return streams

    def project_key_value(self, context: Tensor, packing: Packing) -> KeyValueStates:
        key, value = self._unpack_heads(project(context, (self.key, self.value)), packing)
        return KeyValueStates(key, value, packing.build_attention_bias(key))

    def attend_to_context(self, states: Tensor, packing: Packing, key_value: KeyValueStates) -> Tensor:
        return self.attend_to(self._unpack_heads([self.query(states)], packing)[0], packing, key_value)

    def attend_to(self, query: Tensor, packing: Packing, key_value: KeyValueStates) -> Tensor:
        if self.probabilities is None:
            return packing.pack(compute_attention(query, *key_value, self.dropout).transpose(1, 2).flatten(2))
        scores = query @ key_value.key.mT * query.shape[-1] ** -0.5
        self.probabilities.append(
            self.dropout((scores if key_value.bias is None else scores + key_value.bias).softmax(-1))
        )
        return packing.pack((self.probabilities[-1] @ key_value.value).transpose(1, 2).flatten(2))

    def _unpack_heads(self, projections: Sequence[Tensor], packing: Packing) -> list[Tensor]:
        """From `[rows, n * hidden_size]` tensors to `n` tensors of `[batch, heads, length, head_size]` for each."""
        parts: list[Tensor] = []
        for projection in projections:
            grid = packing.unpack(projection)
            parts += grid.split(self.size, dim=2) if grid.shape[2] > self.size else [grid]
        return [part.unflatten(2, (self.num_heads, -1)).transpose(1, 2) for part in parts]


@contextmanager
def record_attention(model: nn.Module, is_enabled: bool) -> Iterator[dict[nn.Module, list[Tensor]]]:
    """Run unfused attention, and yield the `[batch, heads, queries, keys]` probabilities of each module's calls."""
    records: dict[Any, list[Tensor]] = {}
    try:
        for module in model.modules() if is_enabled else ():
            if isinstance(module, Attention):
                module.probabilities = records[module] = []
        yield records
    finally:
        for module in records:
            module.probabilities = None


def restore_probabilities(probabilities: Tensor, queries: Packing, keys: Packing) -> Tensor:
    """Crop or zero-pad to the lengths of the caller's inputs."""
    added_queries, added_keys = ((side.output_length or side.length) - side.length for side in (queries, keys))
    return functional.pad(probabilities, (0, added_keys, 0, added_queries))
