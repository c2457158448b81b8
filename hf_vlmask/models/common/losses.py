"""Targets as packed rows, and losses that stay finite when a batch has no target."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .buckets import Buckets
from .packing import Packing, pad_rows, validate_shape

IGNORE_INDEX = -100
Counts = Mapping[str, Tensor]


class Targets(NamedTuple):
    """A batch's labelled positions in row-major order, then padding whose label is `IGNORE_INDEX`.

    Args:
        rows: Each position's packed row.
        sequences: Each position's index in the batch.
    """

    rows: Tensor
    labels: Tensor
    sequences: Tensor

    @classmethod
    def from_labels(
        cls, labels: Tensor, packing: Packing, buckets: Buckets, row_count: int | None = None, first_column: int = 0
    ) -> "Targets":
        """`labels` cover the columns of `packing` from `first_column`, which have `row_count` of its rows."""
        sequences, columns = (labels != IGNORE_INDEX).nonzero(as_tuple=True)
        count = buckets.round_targets(sequences.shape[0], packing.row_count if row_count is None else row_count)
        rows, values = packing.find_rows(sequences, columns + first_column), labels[sequences, columns]
        return cls(pad_rows(rows, count), pad_rows(values, count, IGNORE_INDEX), pad_rows(sequences, count))


def validate_labels(name: str, labels: Tensor, mask: Tensor) -> None:
    """A label needs a row, which only the positions of `mask` have."""
    validate_shape(f"`{name}`", labels, mask.shape)
    if not torch.compiler.is_compiling() and ((labels != IGNORE_INDEX) & ~mask).any():
        raise ValueError(f"`{name}` has a label where the attention mask is 0. Set the labels of padding to -100.")


def count_labels(**labels: Targets | Tensor | None) -> dict[str, Tensor]:
    return {
        name: ((values.labels if isinstance(values, Targets) else values) != IGNORE_INDEX).sum()
        for name, values in labels.items()
        if values is not None
    }


def divide_by_target_count(total: Tensor, count: Tensor) -> Tensor:
    """With no target it is 0, and the head still gets a (zero) gradient."""
    return total / count.where(count > 0, 1)


def mean_cross_entropy(logits: Tensor, labels: Tensor, count: Tensor, smoothing: float = 0.0) -> Tensor:
    total = functional.cross_entropy(
        logits.float(), labels, ignore_index=IGNORE_INDEX, reduction="sum", label_smoothing=smoothing
    )
    return divide_by_target_count(total, count)


def compute_symmetric_kl(logits: Tensor, other_logits: Tensor, labels: Tensor, count: Tensor) -> Tensor:
    """The mean of the two KL divergences between the predictions, over the labelled rows."""
    first, second = (values.float().log_softmax(1) for values in (logits, other_logits))
    divergences = ((first.exp() - second.exp()) * (first - second)).sum(1) / 2
    return divide_by_target_count((divergences * (labels != IGNORE_INDEX)).sum(), count)


def mean_region_loss(predictions: Tensor, labels: Tensor, weights: Tensor, count: Tensor) -> Tensor:
    """A weighted mean: cross-entropy for class labels, and smooth L1 for features."""
    if labels.is_floating_point():
        errors = functional.smooth_l1_loss(predictions.float(), labels.float(), reduction="none").mean(1)
    else:
        errors = functional.cross_entropy(predictions.float(), labels, reduction="none")
    return divide_by_target_count((errors * weights).sum(), count)


def score_sentences(logits: Tensor, targets: Targets, batch_size: int) -> Tensor:
    """Return `[batch_size, 4]`: each sentence's target count, summed loss, top-1 hits and top-5 hits."""
    losses = functional.cross_entropy(logits.float(), targets.labels, reduction="none")
    hits = (logits.topk(5).indices == targets.labels[:, None]).float()
    scores = torch.stack([(targets.labels != IGNORE_INDEX).float(), losses, hits[:, 0], hits.sum(1)], dim=1)
    return scores.new_zeros(batch_size, scores.shape[1]).index_add_(0, targets.sequences, scores)
