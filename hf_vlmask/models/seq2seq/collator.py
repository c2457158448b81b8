"""The collator for pretraining a translator on masked sources, and the packer of all its batches."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from ...collators import BatchPacker
from ...collators.base import Rows
from ...features import ImageSource
from ...masking import MaskingStrategy, Sentences
from ...masking.sentences import read_column
from ..common.buckets import DYNAMIC_BUCKETS
from ..common.losses import IGNORE_INDEX, Targets
from ..common.visual_embeddings import REGION_INPUTS
from ..padded import DataCollatorWithImages
from ..vtlm.collator import UNLIMITED_LENGTH
from .modeling_visual_seq2seq import shift_labels


def build_token_type_ids(rows: Sequence[Mapping[str, Any]], length: int) -> np.ndarray:
    """Return the `token_type_ids` of padded pairs: 0 in the source, and 1 after it."""
    return (np.arange(length) >= np.array(read_column(rows, "source_length"))[:, None]).astype(np.int64)


class DataCollatorForMaskedSource(DataCollatorWithImages):
    """Masks the source of each row of `annotate_pairs`. `has_target_labels` labels every target token too."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        store: ImageSource | None,
        strategy: MaskingStrategy,
        has_target_labels: bool,
        **options: Any,
    ) -> None:
        super().__init__(tokenizer, store, strategy, max_length=UNLIMITED_LENGTH, **options)
        self.has_target_labels = has_target_labels

    def pad(self, rows: Rows) -> Sentences:
        sentences = super().pad(rows)
        sentences.selectable &= build_token_type_ids(rows, sentences.input_ids.shape[1]) == 0
        return sentences

    def __call__(self, rows: Rows) -> dict[str, Any]:
        batch = super().__call__(rows)
        types = batch["token_type_ids"] = torch.from_numpy(build_token_type_ids(rows, batch["input_ids"].shape[1]))
        if self.has_target_labels:  # Except the target's leading end-of-sentence token.
            is_target = (types.cumsum(1) > 1) & batch["attention_mask"].bool()
            batch["labels"] = batch["input_ids"].where(is_target, batch["labels"])
        return batch


class Seq2SeqBatch(NamedTuple):
    """
    Attributes:
        source: The arguments of the model's `encode`.
        source_labels: `[batch, source length]`. None if no source token is masked.
        labels: `[batch, target length]`.
        word_targets: The labelled tokens of both. Its `rows` index the source's labelled tokens and then the target's.
        has_kl_loss: Whether the KL penalty applies.
    """

    source: dict[str, Tensor]
    source_labels: Tensor | None
    decoder_input_ids: Tensor
    labels: Tensor
    word_targets: Targets
    has_kl_loss: bool


class Seq2SeqPacker(BatchPacker):
    """Takes pairs with `token_type_ids`, or a batch of `DataCollatorForTranslation`."""

    def __init__(self, config: PreTrainedConfig) -> None:
        self._config, self.buckets = config, DYNAMIC_BUCKETS

    def pack(self, batch: Mapping[str, Any]) -> Seq2SeqBatch:
        input_ids, mask, labels = (batch[name] for name in ("input_ids", "attention_mask", "labels"))
        source_labels, decoder_input_ids = torch.full_like(input_ids, IGNORE_INDEX), batch.get("decoder_input_ids")
        targets = labels
        if (types := batch.get("token_type_ids")) is not None:
            is_target = (types.cumsum(1) > 1) & mask.bool()
            columns = (~is_target).argsort(dim=1, stable=True)[:, : max(1, int(is_target.sum(1).max()))]
            unmasked = input_ids.where(labels == IGNORE_INDEX, labels)
            source_labels, mask = labels.where(types == 0, IGNORE_INDEX), mask * (types == 0)
            targets, labels = (
                values.where(is_target, IGNORE_INDEX).gather(1, columns) for values in (unmasked, labels)
            )
        if decoder_input_ids is None:
            decoder_input_ids = shift_labels(targets, self._config)
        source = {"input_ids": input_ids, "attention_mask": mask}
        source |= {} if batch.get("text_only") else {name: batch[name] for name in REGION_INPUTS if name in batch}

        labels_and_masks = [(values, values != IGNORE_INDEX) for values in (source_labels, labels)]
        sequences, order = torch.cat([is_labelled.nonzero()[:, 0] for _, is_labelled in labels_and_masks]).sort(
            stable=True
        )
        word_targets = Targets(
            order, torch.cat([values[is_labelled] for values, is_labelled in labels_and_masks])[order], sequences
        )
        masked_labels = source_labels if labels_and_masks[0][1].any() else None
        return Seq2SeqBatch(source, masked_labels, decoder_input_ids, labels, word_targets, self._config.kl_weight > 0)
