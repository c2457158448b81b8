"""Loads a run's data, as sentences or as pairs."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from datasets import Dataset
from transformers import PreTrainedTokenizerBase, TrainingArguments

from ..errors import InputError, check_positive
from ..features import FeatureStore, ImageSource
from ..settings import TRANSLATION, RunSettings
from ..text import (
    DEFAULT_TOKENIZER,
    annotate_pairs,
    choose_tokenizer,
    count_longer_side,
    count_tokens,
    get_arrow_column,
    load_pronouns,
    load_tokenizer,
    parse_pronouns,
)
from ..text.unknown_tokens import validate_unknown_tokens
from . import PreparedData, load_prepared, select_image_fraction
from .prepared import is_english
from .splitting import drop_training_duplicates
from .streams import TrainingStream, is_streamed, load_stream
from .subsets import keep_rows, sample_rows

logger = logging.getLogger(__name__)

UNUSED_COLUMNS = {"text", "text_checksum", "translation", "word_starts", "word_ends", "source", "human_answers"}
UNUSED_COLUMNS |= {"pair_text", "word_pos"}
DEFAULT_POSITION_COUNT = 512


@dataclass
class RunData:
    """`sizes` counts the training sentences, and those that were truncated or dropped for their length."""

    prepared: PreparedData
    tokenizer: PreTrainedTokenizerBase
    store: ImageSource | None
    train: Dataset
    validation: Dataset | None
    sizes: dict[str, int]
    answers: list[str] | None = field(default=None, kw_only=True)  # Of a question-answering task.
    has_contrastive_head: bool = field(default=False, kw_only=True)  # Whether the task needs one.
    stream: TrainingStream | None = field(default=None, kw_only=True)  # If set, `train` is its first rows.

    def report_truncation(self, max_length: int) -> None:
        """Add the counts of sentences over `max_length` to `sizes`, and log them."""
        if self.stream:  # Training counts them.
            return
        counts = [
            int((count_tokens(rows) > max_length).sum()) if rows else 0 for rows in (self.train, self.validation)
        ]
        self.sizes |= {"cut_sentences": counts[0], "truncated_validation_sentences": counts[1]}
        logger.log(
            logging.WARNING if any(counts) else logging.INFO,
            f"{len(self.train):,} training sentences. Sentences truncated to {max_length} tokens: "
            f"{counts[0]:,} in training, {counts[1]:,} in validation.",
        )


@dataclass
class PairData(RunData):
    store: FeatureStore | None
    languages: list[str]
    text_form: str
    pronouns: dict[str, frozenset[str]]


def drop_unused_columns(dataset: Dataset) -> Dataset:
    """Drop the columns that no collator reads, since each costs time in every batch."""
    return dataset.remove_columns(sorted(UNUSED_COLUMNS.intersection(dataset.column_names)))


def load_sentences(
    settings: RunSettings,
    args: TrainingArguments,
    select_rows: Callable[[PreparedData, str], Dataset],
    has_version_06_defaults: bool = False,
    reads_images: bool = True,
) -> RunData:
    """`select_rows` returns the rows of a split that the run uses.

    With `has_version_06_defaults`, the text's language, its unknown tokens and duplicates are not checked, so that
    the run can resume.
    """
    specified = settings.tokenizer or settings.text_checkpoint
    stream, validates = None, not has_version_06_defaults
    if is_streamed(settings):
        data, stream = load_stream(settings, load_tokenizer(specified or DEFAULT_TOKENIZER), args.seed, reads_images)
    else:
        options = {name: getattr(settings, name) for name in ("image_column", "text_column", "spacy_model")}
        options["tokenizer"] = specified or (None if settings.vocab_size else DEFAULT_TOKENIZER)
        sources = settings.images, settings.features
        data = load_prepared(settings.dataset, has_version_06_defaults, *sources, reads_images, **options)
    if "text" not in data.split("train").column_names:
        raise InputError(f"{settings.dataset} has pairs without English. Train on them with `model_type=vtlm`.")
    tokenizer, store = data.tokenizer, data.open_store(settings.features) if reads_images else None
    data = _drop_duplicates(data, store) if validates and reads_images and not stream else data
    train = select_rows(data, "train")
    if specified or settings.vocab_size:
        tokenizer = _choose_tokenizer(settings, train, strip_accents=is_english(data.record))
    train = select_image_fraction(
        data.align(train, tokenizer, validates), settings.data_fraction, settings.subset_seed
    )
    if tokenizer is data.tokenizer and validates:  # `align` has checked any other.
        validate_unknown_tokens(get_arrow_column(train, "text"), get_arrow_column(train, "input_ids"), tokenizer)
    validation = None
    if _has_validation(data, settings, args):
        validation = data.align(select_rows(data, "validation"), tokenizer, validates)
        validation = _sample_validation(validation, store, settings)
    return RunData(
        data, tokenizer, store, train, validation, {} if stream else {"sentences": len(train)}, stream=stream
    )


def load_pairs(
    settings: RunSettings, args: TrainingArguments, saved: dict[str, Any], has_version_06_defaults: bool
) -> PairData:
    """Pairs with a sentence over `max_length` are dropped; for translation, only from the training split.

    Args:
        saved: The config of the checkpoint to start from, or {}.
    """
    data = load_prepared(settings.dataset, opens_images=False)
    languages = settings.languages or (
        [saved["source_language"], saved["target_language"]] if "source_language" in saved else data.languages
    )
    text_form = settings.text_form or saved.get("text_form") or data.text_form
    if text_form != saved.get("text_form", text_form):
        raise InputError(
            f"{settings.model_name_or_path} was trained on {saved['text_form']} text, not {text_form}. "
            "Unset `text_form`, as with `text_form=null`."
        )
    data.split("train")  # Raises if it is missing, before the features are opened.
    choice = parse_pronouns(settings.pronouns or (), languages)
    pronouns = load_pronouns(choice, languages, text_form)
    config_values = saved | (settings.config_overrides or {})
    text_only = config_values.get("text_only")
    max_length = settings.max_length or config_values.get("max_position_embeddings", DEFAULT_POSITION_COUNT)
    store, validates = None if text_only else data.open_store(settings.features), not has_version_06_defaults
    if validates and (store is not None or data.features is None):  # A text-only baseline keeps the same split.
        data = _drop_duplicates(data, store)
    all_pairs = data.get_pairs("train", languages, text_form)

    # The data's tokenizer fits only the text that it was made for, and the toy corpus's is LXMERT's.
    is_compatible = (
        data.tokenizer.eos_token is not None and text_form == data.text_form and set(languages) == set(data.languages)
    )
    tokenizer, is_specified = data.tokenizer, saved or settings.tokenizer or settings.vocab_size
    if not (is_specified or is_compatible):
        logger.info("The data's tokenizer was not made for these pairs in this form, so a joint BPE is trained.")
    if is_specified or not is_compatible:
        tokenizer = _choose_tokenizer(settings, all_pairs, languages)
    train = select_image_fraction(
        annotate_pairs(all_pairs, tokenizer, languages, choice, text_form, validates),
        settings.data_fraction,
        settings.subset_seed,
    )
    kept, validation, dropped_count = _drop_long_pairs(train, max_length), None, 0
    if _has_validation(data, settings, args):
        validation = annotate_pairs(
            data.get_pairs("validation", languages, text_form), tokenizer, languages, choice, text_form, validates
        )
        kept_validation = validation if settings.task == TRANSLATION else _drop_long_pairs(validation, max_length)
        validation, dropped_count = (
            _sample_validation(kept_validation, store, settings),
            len(validation) - len(kept_validation),
        )
    sizes = {"sentences": len(kept), "too_long": len(train) - len(kept), "dropped_validation_pairs": dropped_count}
    logger.log(
        logging.WARNING if sizes["too_long"] or dropped_count else logging.INFO,
        f"{len(kept):,} training pairs, {languages[0]} to {languages[1]}, in {text_form} form, "
        f"{'without' if text_only else 'with'} images; {len(tokenizer):,} ids. "
        f"Dropped for a sentence over {max_length} tokens: {sizes['too_long']:,}, and "
        f"{dropped_count:,} validation pairs.",
    )
    return PairData(data, tokenizer, store, kept, validation, sizes, languages, text_form, pronouns)


def _drop_duplicates(data: PreparedData, store: ImageSource | None) -> PreparedData:
    """Data from release 0.6 can have duplicates, and so can any data whose store was extracted again."""
    if data.is_toy:
        return data
    splits = drop_training_duplicates(data.splits, store, data.record.get("corpus"))
    if count := len(data.split("train")) - len(splits["train"]):
        logger.warning(f"Training sentences dropped because they duplicate evaluation data: {count:,}.")
    return replace(data, splits=splits)


def _choose_tokenizer(
    settings: RunSettings, train: Dataset, languages: list[str] | None = None, strip_accents: bool = True
) -> PreTrainedTokenizerBase:
    source = settings.text_checkpoint
    tokenizer = choose_tokenizer(settings.tokenizer or source, settings.vocab_size, train, languages, strip_accents)
    if source and settings.tokenizer:
        try:
            saved_tokenizer = load_tokenizer(source)
        except InputError:  # It was saved without one, so `settings.tokenizer` is needed.
            saved_tokenizer = tokenizer
        if saved_tokenizer.get_vocab() != tokenizer.get_vocab():
            raise InputError(f"{source} was trained with other ids than {settings.tokenizer}'s. Remove `tokenizer`.")
    return tokenizer


def _drop_long_pairs(pairs: Dataset, max_length: int) -> Dataset:
    is_within_limit = count_longer_side(pairs) <= max_length
    if not is_within_limit.any():
        raise InputError(f"Every pair of a split has a sentence over {max_length} tokens. Raise `max_length`.")
    return keep_rows(pairs, is_within_limit)


def _has_validation(data: PreparedData, settings: RunSettings, args: TrainingArguments) -> bool:
    if "validation" in data.splits:
        return True
    if args.eval_strategy != "no":
        raise InputError(f"{settings.dataset} has no validation split. Prepare one, or set `eval_strategy=no`.")
    logger.info("The data has no validation split, so there will be no evaluation.")
    return False


def _sample_validation(validation: Dataset, store: ImageSource | None, settings: RunSettings) -> Dataset:
    if store is not None:  # A missing image fails now, not after training.
        store.get_image_indices(get_arrow_column(validation, "image_id"))
    check_positive("max_eval_samples", settings.max_eval_samples)
    return sample_rows(validation, settings.max_eval_samples)
