"""Translates sentences with their images. Evaluation during training and the commands both use it."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from os import PathLike
from typing import Any, Self

import torch
from datasets import Dataset
from tqdm.auto import tqdm
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from ..errors import InputError, check_positive
from ..features import ImageSource
from ..files import read_config, to_image_id
from ..hardware import choose_device
from ..models.registry import find_translator_family, get_model_family
from ..models.vtlm.translation_collator import DataCollatorForTranslation
from ..preparation.join import match_ids
from ..processes import Processes
from ..text import encode_masked_text, get_arrow_column, get_language_column, load_tokenizer, to_text_form
from ..text.encoding import get_text_encoder
from ..text.unknown_tokens import validate_unknown_tokens

logger = logging.getLogger(__name__)

MAX_BATCH_TOKENS = 4096  # Bounds the memory use of long sentences.


def encode_sources(texts: list[str], tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> list[list[int]]:
    """Return the token IDs of `</s> source </s>`, for `texts` in the model's text form."""
    texts = [" ".join(text.split()) for text in texts]
    token_ids = [tokens.ids for tokens in get_text_encoder(tokenizer)(texts, add_special_tokens=False)]
    eos, limit = config.eos_token_id, config.max_position_embeddings - 2
    for index, ids in enumerate(token_ids):
        if len(ids) > limit:
            sentence = f"Sentence {index + 1} ({texts[index][:40]!r}...)"
            raise InputError(f"{sentence} has {len(ids)} tokens, and the model's limit is {limit}. Split it.")
    return [[eos, *ids, eos] for ids in token_ids]


def decode_translation(ids: list[int], tokenizer: PreTrainedTokenizerBase) -> str:
    """Decode `ids` to one line, with whitespace collapsed."""
    return " ".join(tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False).split())


def count_truncated(model: PreTrainedModel, source_mask: torch.Tensor, outputs: torch.Tensor) -> int:
    """Count the `generate` outputs that the default length limit ended."""
    if model.generation_config.max_length or model.generation_config.max_new_tokens:
        return 0
    limits = model.get_length_limits(source_mask.sum(1).cpu()).repeat_interleave(len(outputs) // len(source_mask))
    lengths = (outputs[:, 1:].cpu() == model.config.eos_token_id).int().argmax(1) + 2
    return int((lengths == limits).sum())


def report_truncated(count: int) -> None:
    if count:
        logger.warning(
            f"Translations truncated at the length limit: {count:,}. Unless they repeat themselves, raise the limit "
            "with max_new_tokens in the model's generation_config."
        )


@dataclass
class Translator:
    """Translates in batches of similar length, with the model's `generation_config`.

    Args:
        model: A model that is fine-tuned for translation.
        tokenizer: Its tokenizer.
        store: The features of the sentences' images. A text-only model needs none.
        batch_size: The maximum number of sentences in a batch.
        show_progress: Whether to show a progress bar on a terminal.
        processes: The distributed processes. All make the same calls, and each computes a shard of the batches.
    """

    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    store: ImageSource | None = None
    batch_size: int = 64
    show_progress: bool = False
    processes: Processes = field(default_factory=Processes)

    @classmethod
    def from_pretrained(
        cls,
        name_or_path: str | PathLike[str],
        device: str | None = None,
        languages: Sequence[str] | None = None,
        **options: Any,
    ) -> Self:
        """Load a translation model in float32.

        Args:
            name_or_path: A directory or a Hub ID.
            device: The default is an accelerator, if there is one.
            languages: The source and the target, for a T5, Marian, mBART or NLLB that this package did not train.
            options: Other arguments of `Translator`, such as `store`.

        Returns:
            A translator with the checkpoint's model and tokenizer.

        Raises:
            InputError: If the checkpoint is not a translation model, or is missing weights.
        """
        if not (family := find_translator_family(read_config(name_or_path))):
            raise InputError(f"{name_or_path} is not a translator. Train one: vlmask finetune --task translation")
        tokenizer = load_tokenizer(str(name_or_path))
        model = family.load_translator(name_or_path, tokenizer, languages)
        return cls(model.to(choose_device(device)), tokenizer, **options)

    def __call__(self, sentences: Sequence[str], image_ids: Sequence[str] | None = None) -> list[str]:
        """Convert plain text to the model's text form, and translate it.

        Args:
            sentences: The source sentences.
            image_ids: The image of each sentence. A text-only model needs none.

        Returns:
            One translation for each sentence. That of an empty sentence is empty.

        Raises:
            InputError: If a sentence is too long, or its image is unspecified or not in `store`.
        """
        config = self.model.config
        if isinstance(sentences, str):
            raise InputError("`sentences` must be a list, not a string.")
        texts = [to_text_form(text, config.source_language, config.text_form) for text in sentences]
        return self._translate(self._encode(texts, image_ids))

    def translate_pairs(self, pairs: Dataset, image_ids: Sequence[str] | None = None) -> list[str]:
        """Translate the source texts of `pairs`.

        Args:
            pairs: Rows with a `translation` column, already in the model's text form.
            image_ids: The images to use instead of the column `image_id`.

        Returns:
            One translation for each row.

        Raises:
            InputError: If a sentence is too long, or its image is not in `store`.
        """
        return self._translate(self.encode_pairs(pairs, image_ids))

    def translate_masked(self, sentences: Sequence[str], image_ids: Sequence[str] | None = None) -> list[str]:
        """Translate `sentences` that are in the model's text form, and in which `[MASK]` replaces some words."""
        config, rows = self.model.config, self._encode(list(sentences), image_ids)
        for row, text in zip(rows, sentences, strict=True):
            ids = [
                config.eos_token_id,
                *encode_masked_text(text, self.tokenizer, config.source_language),
                config.eos_token_id,
            ]
            row |= {"input_ids": ids, "source_length": len(ids)}
        return self._translate(rows)

    def encode_pairs(self, pairs: Dataset, image_ids: Sequence[str] | None = None) -> list[dict[str, Any]]:
        """Return the collator's rows for the source texts. The arguments and errors are those of `translate_pairs`."""
        if not (image_ids or self.model.config.text_only):
            image_ids = get_arrow_column(pairs, "image_id").to_pylist()
        return self._encode(get_language_column(pairs, self.model.config.source_language), image_ids)

    def _encode(self, texts: list[str], image_ids: Sequence[str] | None) -> list[dict[str, Any]]:
        config = self.model.config
        if not texts:
            return []
        token_ids = encode_sources(texts, self.tokenizer, config)
        validate_unknown_tokens(texts, token_ids, self.tokenizer)
        rows: list[dict[str, Any]] = [{"input_ids": ids, "source_length": len(ids)} for ids in token_ids]
        if config.text_only:
            return rows
        if self.store is None or image_ids is None:
            raise InputError("This model translates with images. Pass their store, and an image ID for each sentence.")
        if len(image_ids) != len(texts):
            raise InputError(f"Got {len(texts):,} sentences and {len(image_ids):,} images. The counts must be equal.")
        self.store.validate_model_config(config)
        if unmatched := {name: to_image_id(name) for name in image_ids if name and name not in self.store}:
            stored_ids = match_ids(list(unmatched.values()), self.store)
            image_ids = [stored_ids.get(unmatched.get(name, ""), name) for name in image_ids]
        self.store.get_image_indices([name for name, text in zip(image_ids, texts, strict=True) if text.strip()])
        return [row | {"image_id": image_id} for row, image_id in zip(rows, image_ids, strict=True)]

    @torch.no_grad()
    def _translate(self, rows: list[dict[str, Any]]) -> list[str]:
        collate = DataCollatorForTranslation(self.tokenizer, None if self.model.config.text_only else self.store)
        batches, translations = self.processes.shard_items(self._plan_batches(rows)), {}
        disable = None if self.show_progress and self.processes.is_main else True
        model, family, truncated_count = self.model.eval(), get_model_family(self.model.config), 0
        with tqdm(total=sum(map(len, batches)), unit="sentence", desc="Translating", disable=disable) as progress:
            for batch in batches:
                inputs = collate([rows[index] for index in batch])
                outputs = family.generate(model, inputs).cpu()
                truncated_count += count_truncated(model, inputs["attention_mask"], outputs)
                for index, ids in zip(batch, outputs.tolist(), strict=True):
                    translations[index] = decode_translation(ids, self.tokenizer)
                progress.update(len(batch))
        report_truncated(sum(self.processes.gather(truncated_count)) * self.processes.is_main)
        for shard in self.processes.gather(translations):
            translations |= shard
        return [translations.get(index, "") for index in range(len(rows))]

    def _plan_batches(self, rows: list[dict[str, Any]]) -> list[list[int]]:
        """Return batches of row indices, longest first, without empty sentences."""
        check_positive("batch_size", self.batch_size)
        lengths = {index: row["source_length"] for index, row in enumerate(rows) if row["source_length"] > 2}
        pending, batches = sorted(lengths, key=lengths.__getitem__), []
        while pending:
            size = min(self.batch_size, len(pending), max(1, MAX_BATCH_TOKENS // lengths[pending[-1]]))
            batches.append([pending.pop() for _ in range(size)])
        return batches
