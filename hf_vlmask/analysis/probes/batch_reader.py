"""Tokenizes a probe's sentences with a model's tokenizer, and yields them in batches of bounded size."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow.compute as pc
from datasets import Dataset
from tqdm.auto import tqdm
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from ...collators.base import SentenceCollator
from ...errors import InputError
from ...masking import Sentences
from ...preparation.subsets import iterate_image_ids
from ...text import annotate, annotate_pairs, count_longer_side, count_tokens, get_arrow_column
from ...text.forms import get_word_columns
from .data import ProbeData
from .masked_model import MaskedModel

logger = logging.getLogger(__name__)

BATCH_ROW_COUNT = 256
UNUSED_COLUMNS = {"translation", "answers", "answer_scores", "human_answers", "word_order"}


@dataclass
class ProbeBatch:
    """Rows of the probe's data, and their model inputs.

    Attributes:
        example_indices: The index of each row in the data.
        image_indices: The index of each row's image. They are non-decreasing within and across batches.
        inputs: The model's text arguments, padded and unmasked.
    """

    rows: list[dict[str, Any]]
    example_indices: np.ndarray
    image_indices: np.ndarray
    sentences: Sentences
    inputs: dict[str, np.ndarray]

    @property
    def image_ids(self) -> list[str]:
        return [row["image_id"] for row in self.rows]


def tokenize_pairs(
    pairs: Dataset, tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig
) -> tuple[Dataset, np.ndarray]:
    """Return the annotated pairs, and the indices of those within `config.max_position_embeddings`."""
    rows = annotate_pairs(pairs, tokenizer, config.languages, text_form=config.text_form)
    valid_indices = np.flatnonzero(count_longer_side(rows) <= config.max_position_embeddings)
    if not len(valid_indices):
        raise InputError(f"Every pair exceeds the model's {config.max_position_embeddings} positions. Shorten them.")
    return rows, valid_indices


class ProbeBatchReader:
    """Iterates over the data in image order. `sizes` counts the sentences read, truncated and dropped."""

    def __init__(self, model: MaskedModel, data: ProbeData) -> None:
        self.model, self.store = model, data.get_store(model.config)
        if self.store is not None:
            self.store = model.family.cache_images(self.store, model.model.eval(), iterate_image_ids(data.rows), False)
        if model.is_pair_model:
            pairs = data.get_pairs(model.config)
            if "text" in data.rows.column_names and "text" not in pairs.column_names:
                logger.warning("Word classes are lost in the model's text form. Prepare with its `text_form`.")
            rows, indices = tokenize_pairs(pairs, model.tokenizer, model.config)
        elif "text" in data.rows.column_names:
            rows, indices = annotate(data.rows, model.tokenizer), np.arange(len(data.rows))
        else:
            raise InputError("The model reads English sentences, and these pairs have none. Use other data.")
        self.rows = rows.remove_columns(sorted(UNUSED_COLUMNS.intersection(rows.column_names)))
        self.word_columns = get_word_columns(rows)
        max_length = 2**31 if model.is_pair_model else model.max_length
        max_length = model.config.max_text_length if max_length is None else max_length
        self.collator = SentenceCollator(model.tokenizer, 0, max_length, logs_truncation=False)

        image_ids = get_arrow_column(rows, "image_id")
        unique_ids = image_ids.unique()
        if self.store is not None:
            self.store.get_image_indices(unique_ids.to_pylist())  # Raises early for a missing image.
        self._image_indices = pc.index_in(image_ids, unique_ids).to_numpy()
        self.example_indices = indices[np.argsort(self._image_indices[indices], kind="stable")]
        self.sizes = {"sentences": len(indices), "images": len(unique_ids), "too_long": len(rows) - len(indices)}
        self.sizes["cut_sentences"] = int((count_tokens(rows) > max_length).sum())

    def iterate_batches(self, description: str) -> Iterator[ProbeBatch]:
        disable = None if self.model.show_progress else True
        with tqdm(total=len(self.example_indices), desc=description, unit="sentence", disable=disable) as progress:
            for start in range(0, len(self.example_indices), BATCH_ROW_COUNT):
                indices = self.example_indices[start : start + BATCH_ROW_COUNT]
                rows = self.rows.__getitems__(indices.tolist())
                yield ProbeBatch(rows, indices, self._image_indices[indices], *self.pad(rows))
                progress.update(len(rows))

    def pad(self, rows: list[dict[str, Any]]) -> tuple[Sentences, dict[str, np.ndarray]]:
        sentences = self.collator.pad(rows)
        inputs = self.model.family.build_text_inputs(self.model.config, rows, sentences.attention_mask)
        return sentences, {"input_ids": sentences.input_ids, "attention_mask": sentences.attention_mask} | inputs
