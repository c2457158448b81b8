"""The loader's sampler and dataset for a stream.

Each rank reads its shard in its main process, and sends the raw rows to the loader's workers as if they were indices.
The workers annotate, decode and mask. So the batches do not depend on the worker count, and a resumed run skips the
earlier batches without annotating or decoding them.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import torch
from datasets import Dataset

from ..errors import InputError
from ..masking import MASK_KEY, PROGRESS
from ..preparation.streams import Row, TrainingStream
from ..settings import PRETRAIN, RunSettings
from ..text.streaming import BatchAnnotator
from .arguments import VlmaskTrainingArguments
from .sampling import EpochIndexedDataset

SKIPPED_COUNT = "skipped_rows"  # In a row: the stream's unusable rows since the previous one.


def validate_stream_settings(settings: RunSettings, args: VlmaskTrainingArguments, text_format: str) -> None:
    """Reject what needs the entire corpus."""
    if settings.task != PRETRAIN or text_format != "sentence":
        raise InputError("A stream supports only pretraining on single sentences. Load the dataset without streaming.")
    conflicts = {
        "data_fraction": settings.data_fraction != 1,
        "vocab_size": settings.vocab_size,
        "image_need": getattr(settings, "image_need", None),
        "score_column": getattr(settings, "score_column", None),
        "sentences_per_image": args.sentences_per_image > 1,
        "max_tokens_per_batch": args.max_tokens_per_batch,
        "train_sampling_strategy": args.train_sampling_strategy != "random",
    }
    if name := next((name for name, is_set in conflicts.items() if is_set), None):
        raise InputError(f"`{name}` needs the entire corpus, so it does not apply to a stream. Unset it.")
    if args.max_steps <= 0:
        raise InputError("A stream has no length, so it has no epochs to count. Set `max_steps`.")


@dataclass
class StreamSampler:
    """Yields a rank's batches of raw rows for the entire run, as one epoch of `Trainer`."""

    stream: TrainingStream
    args: VlmaskTrainingArguments
    batch_size: int

    def set_epoch(self, epoch: int) -> None:
        """The stream counts its own epochs."""

    def __len__(self) -> int:
        return self.args.max_steps * self.args.gradient_accumulation_steps

    def __iter__(self) -> Iterator[list[Row]]:
        args, rank, world_size = self.args, self.args.process_index, self.args.world_size
        captions = self.stream.iterate_captions(rank, world_size)
        for index in range(len(self)):
            progress = index // args.gradient_accumulation_steps / max(1, args.max_steps - 1)
            rows, skipped_count = list[Row](), 0
            while len(rows) < self.batch_size:
                if (caption := next(captions)) is None:
                    skipped_count += 1
                    continue
                example = (index * self.batch_size + len(rows)) * world_size + rank
                rows.append(caption | {MASK_KEY: (0, example), PROGRESS: progress, SKIPPED_COUNT: skipped_count})
                skipped_count = 0
            yield rows


@dataclass
class AnnotatingDataset(torch.utils.data.Dataset):
    annotator: BatchAnnotator

    def __getitems__(self, rows: list[Row]) -> list[dict[str, Any]]:
        columns = self.annotator([row["text"] for row in rows])
        return [row | {name: values[index] for name, values in columns.items()} for index, row in enumerate(rows)]


def get_first_row(data: Dataset | TrainingStream) -> Row:
    return get_sample_rows(data, 1)[0]


def get_sample_rows(data: Dataset | TrainingStream, count: int) -> list[Row]:
    """Return a stream's first rows, or evenly spaced ones of a dataset, as the loader passes them to the collator."""
    if isinstance(data, Dataset):
        rows = EpochIndexedDataset(data)
        return [rows[0, index] for index in range(0, len(data), math.ceil(len(data) / count))]
    captions = islice(filter(None, replace(data, shuffle_seed=None).iterate_captions()), count)
    return AnnotatingDataset(data.annotator).__getitems__(
        [row | {MASK_KEY: (0, 0), PROGRESS: 0.0} for row in captions]
    )
