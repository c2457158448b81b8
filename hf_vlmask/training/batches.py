"""The batches that the loader's workers send to a training step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..collators import MASKING_COUNTS
from ..collators.base import Rows
from ..collators.packed import BatchPacker
from ..models.common.buckets import DYNAMIC_BUCKETS, Buckets, StaticBuckets
from ..models.family import ModelFamily
from ..models.padded import SKIPPED_SENTENCES
from .arguments import VlmaskTrainingArguments
from .streaming import SKIPPED_COUNT

PACKED_BATCH, BATCH_COUNTS = "packed_batch", "batch_counts"
TRUNCATED_COUNT = "cut_sentences"
RUNNING_COUNTS = (SKIPPED_COUNT, SKIPPED_SENTENCES, TRUNCATED_COUNT)  # Among the masking counts.
GROUPED_GROWTH = 1.14  # Batches that are grouped by length span several doublings of the row count.


def choose_buckets(args: VlmaskTrainingArguments, is_static: bool) -> Buckets:
    if not is_static:
        return DYNAMIC_BUCKETS
    return StaticBuckets(GROUPED_GROWTH) if args.groups_by_length else StaticBuckets()


@dataclass(frozen=True)
class BatchCounts:
    """A batch's counts, on the host. A dummy batch has no examples, and all its counts are 0."""

    example_count: int
    targets: dict[str, int]
    masking: dict[str, int]


@dataclass
class TrainingCollator:
    """Collates, counts and packs. An empty batch becomes a dummy batch, since every rank must run the model.

    Args:
        keeps_tokens: Also return `input_ids` and `attention_mask`, for `include_num_input_tokens_seen`.
    """

    collator: Callable[[Rows], dict[str, Any]]
    family: ModelFamily
    packer: BatchPacker
    dummy_row: dict[str, Any]
    keeps_tokens: bool = False

    def __call__(self, rows: Rows) -> dict[str, Any]:
        truncated_count = getattr(self.collator, "truncated_count", 0)
        batch = self.collator(rows or [self.dummy_row])
        masking = batch.pop(MASKING_COUNTS, {})
        if rows and SKIPPED_COUNT in rows[0]:  # A stream, which cannot be counted in advance.
            masking[SKIPPED_COUNT] = sum(row[SKIPPED_COUNT] for row in rows)
            masking[TRUNCATED_COUNT] = getattr(self.collator, "truncated_count", 0) - truncated_count
        inputs = self.packer.pack(batch)
        targets = {name: int(count) if rows else 0 for name, count in self.family.count_targets(inputs).items()}
        counts = BatchCounts(len(rows), targets, masking if rows else {})
        tokens = {name: batch[name] for name in ("input_ids", "attention_mask") if self.keeps_tokens}
        return {PACKED_BATCH: self.packer.to_batch(inputs), BATCH_COUNTS: counts, **tokens}
