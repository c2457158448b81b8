"""The collator for LXMERT pretraining."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from transformers import PreTrainedTokenizerBase

from ...collators.base import Rows
from ...collators.informed import MASKING_COUNTS, DataCollatorForInformedMasking
from ...collators.regions import RegionMasker
from ...errors import InputError
from ...features import FeatureStore
from ...masking import TOKEN_SCORES, KeyedRandomGenerator, MaskingStrategy, pad
from ...masking.sentences import read_column
from ...text import get_arrow_column
from ..common.losses import IGNORE_INDEX
from .mismatch import SentencePool

LABEL_FIELDS = {"obj": ("labels", "confidences"), "attr": ("attribute_labels", "attribute_confidences")}


class DataCollatorForLxmertMlm(DataCollatorForInformedMasking):
    """Extends text masking with LXMERT's region masking, mismatched pairs and answer sampling.

    Rows need an `image_id`; questions also have `answers` and `answer_scores`. `LxmertForPreTraining` also
    accepts the batch. Besides the text it contains:

    - `visual_feats`, `visual_pos` and `visual_attention_mask`. A masked region is zeroed, and a replaced one takes
      the features of a random region of the batch.
    - `obj_labels`: `(target, weight)` for "feat" and, where the store has labels, for "obj" and "attr".
    - `matched_label`: 0 where the sentence was swapped for one of another image.
    - `ans`, with `answers`: one known answer drawn in proportion to its score; -100 if none, or if mismatched.

    Args:
        store: The features of the rows' images.
        mismatch_probability: How often a sentence is swapped. Set 0 when the matching loss is off.
        mismatch_pool: The training split, to draw the other sentence from. Without it they come from the batch.
        answers: The answer for each output of the model's head.
        share_images: Return each distinct image once, with one region mask, and add `image_index`. Only this
            package's models accept that.
        feature_dtype: The dtype of `visual_feats`. float16, the stored dtype, halves the transfer.
        people: The label names that count as people. By default, those of the store's label set.
        corrupt_in_model: Keep `visual_feats` unchanged and add `region_sources`, so that one copy of the features is
            both the input and the target. Only this package's models accept that.

    Raises:
        InputError: If `mismatch_probability` is outside [0, 1], or `mismatch_pool` has only one image.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        store: FeatureStore,
        strategy: str | MaskingStrategy = "baseline",
        seed: int | None = None,
        max_length: int | None = None,
        return_counts: bool = False,
        mismatch_probability: float = 0.5,
        mismatch_pool: Dataset | None = None,
        answers: Sequence[str] | None = None,
        share_images: bool = False,
        feature_dtype: torch.dtype = torch.float32,
        people: Sequence[str] | None = None,
        corrupt_in_model: bool = False,
    ) -> None:
        super().__init__(tokenizer, strategy, seed, max_length, return_counts)
        if not 0 <= mismatch_probability <= 1:
            raise InputError(f"The mismatch_probability {mismatch_probability} is not between 0 and 1.")
        self.store, self.mismatch_probability = store, mismatch_probability
        self.share_images, self.feature_dtype, self.corrupt_in_model = share_images, feature_dtype, corrupt_in_model
        self.regions = RegionMasker(store, self.strategy, people, feature_dtype)
        self._answer_ids = {answer: index for index, answer in enumerate(answers or ())}
        self._pool = None
        if mismatch_pool is not None and mismatch_probability:
            images = store.get_image_indices(get_arrow_column(mismatch_pool, "image_id"))
            self._pool = SentencePool(mismatch_pool, images)
            if not self._pool.has_several_images:
                raise InputError("Mismatched pairs need two images or more. Add data, or turn the matching loss off.")

    def __call__(self, rows: Rows) -> dict[str, Any]:
        generator = self._create_generator(rows)
        images = self.store.get_image_indices(read_column(rows, "image_id"))
        sentences, matched = self._swap_sentences(rows, images, generator)
        batch = self._mask_text(self.pad(sentences), generator, self._get_text_rule(rows))
        batch["matched_label"] = torch.from_numpy(matched).long()
        if self._answer_ids:
            batch["ans"] = torch.from_numpy(np.where(matched, self._sample_answers(rows, generator), IGNORE_INDEX))
        if self.share_images:
            images, first, index = np.unique(images, return_index=True, return_inverse=True)
            generator, batch["image_index"] = generator[first], torch.from_numpy(index)
        self._add_regions(batch, images, generator.fork("regions"))
        return batch

    def _swap_sentences(
        self, rows: Rows, images: np.ndarray, generator: KeyedRandomGenerator
    ) -> tuple[Rows, np.ndarray]:
        if not self.mismatch_probability:
            return rows, np.ones(len(rows), bool)
        pool = self._pool or SentencePool(rows, images)
        swapped = (generator.uniform("mismatch")[:, 0] < self.mismatch_probability) & pool.has_several_images
        others = iter(pool.sample(images[swapped], generator[swapped]) if swapped.any() else ())
        shared = {TOKEN_SCORES: rows[0][TOKEN_SCORES]} if TOKEN_SCORES in rows[0] else {}  # The pool's rows have none.
        return [{**next(others), **shared} if swap else row for row, swap in zip(rows, swapped, strict=True)], ~swapped

    def _sample_answers(self, rows: Rows, generator: KeyedRandomGenerator) -> np.ndarray:
        answer_ids = [
            [self._answer_ids.get(name, IGNORE_INDEX) for name in names or ()]
            for names in read_column(rows, "answers")
        ]
        ids = pad(answer_ids, np.int64, IGNORE_INDEX, extra_columns=1)
        weights = pad([scores or () for scores in read_column(rows, "answer_scores")], np.float64, 0, extra_columns=1)
        weights = weights * (ids != IGNORE_INDEX)
        sampled = ids[np.arange(len(ids)), generator.choice("answer", weights)]
        return np.where(weights.any(axis=1), sampled, IGNORE_INDEX)

    def _add_regions(self, batch: dict[str, Any], images: np.ndarray, generator: KeyedRandomGenerator) -> None:
        regions = self.regions(images, generator)
        batch |= regions.inputs
        if self.corrupt_in_model:
            batch["region_sources"] = regions.build_sources()
        elif regions.selected.any():
            batch["visual_feats"] = regions.replace_features(batch["visual_feats"].clone())
            batch["visual_feats"][regions.masked.nonzero()] = 0
        batch["obj_labels"] = {"feat": (regions.stored["features"], torch.from_numpy(regions.selected).float())}
        for name, (labels, confidences) in LABEL_FIELDS.items():
            if labels in regions.stored:
                batch["obj_labels"][name] = (regions.stored[labels].long(), regions.stored[confidences])
        if self.return_counts:
            batch[MASKING_COUNTS] |= regions.counts
