"""A batch of annotated sentences as padded arrays, viewed as tokens or as words."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..errors import InputError
from .base import Rule
from .randomness import KeyedRandomGenerator
from .scored_rules import Adaptive, ScoredRule
from .units import COLLOCATIONS, CONCRETENESS, GROUNDED, IMAGE_NEED, TOKEN_SCORES, WORD_CLASSES, Units

NO_WORD = -1
UNTAGGED = "is_untagged"  # The column of sentences that have no valid word classes.
MISSING_SCORES = {
    CONCRETENESS: "This strategy ranks words by concreteness, and the data has no ratings. Pass them as "
    "`concreteness=FILE` to `vlmask prepare`, `vlmask preview` or `Lexicon.from_files`. They come with Brysbaert et "
    "al. 2014, https://doi.org/10.3758/s13428-013-0403-5.",
    IMAGE_NEED: "This strategy selects by measured image need. Measure it with `vlmask probe delta-image-loss MODEL "
    "--split train --output_dir PROBE`, then set `image_need=PROBE`, or call `ImageNeed.load(PROBE).add_to(rows)`.",
    COLLOCATIONS: "This strategy selects collocations. Find them with `add_collocations(rows)`.",
}


def pad(lists: Sequence[Sequence[Any]], dtype: DTypeLike, fill: float, extra_columns: int = 0) -> np.ndarray:
    """Stack lists as the rows of an array, with `extra_columns` columns of `fill` beyond the longest."""
    lengths = np.fromiter(map(len, lists), np.int64, len(lists))
    padded = np.full((len(lists), lengths.max() + extra_columns), fill, dtype)
    padded[np.arange(padded.shape[1]) < lengths[:, None]] = np.fromiter(chain.from_iterable(lists), dtype)
    return padded


def read_column(rows: Sequence[Mapping[str, Any]], name: str) -> list[Any]:
    """Return one column of the rows, or raise an error that explains how to add it."""
    try:
        return [row[name] for row in rows]
    except KeyError:
        raise InputError(
            f"The rows have no {name!r} column, only {list(rows[0])}. Under a Trainer, set "
            "`remove_unused_columns=False` in TrainingArguments. Word columns come from `annotate`, or for pairs "
            "from `annotate_pairs`."
        ) from None


@dataclass(frozen=True)
class TokenLayout:
    """A tokenizer's special tokens.

    Args:
        is_special: For each token ID, whether it is a special token.
        is_pad_distinct: Whether `pad_token_id` has no other role. It then marks the padding of rows without an
            `attention_mask`.
        prefix_ids: The special tokens that the tokenizer adds before a sentence.
        suffix_ids: Those that it adds after a sentence.
    """

    is_special: np.ndarray
    pad_token_id: int
    is_pad_distinct: bool
    prefix_ids: list[int]
    suffix_ids: list[int]


class Sentences:
    """Pads and truncates the rows of `annotate`. A column is read only when a rule needs it.

    Args:
        rows: The sentences.
        layout: The tokenizer's special tokens. Truncation keeps a row's prefix and suffix, if it has them.
        max_length: The maximum token count of a row.
        truncation_side: "right" or "left".

    Raises:
        InputError: If the rows do not match the tokenizer, or their `attention_mask`.
    """

    def __init__(
        self, rows: Sequence[Mapping[str, Any]], layout: TokenLayout, max_length: int, truncation_side: str = "right"
    ) -> None:
        self.rows, self._max_length = rows, max_length
        self._examples = np.arange(len(rows))[:, None]
        is_special, pad_token_id = layout.is_special, layout.pad_token_id
        ids = read_column(rows, "input_ids")
        input_ids, lengths = pad(ids, np.int64, pad_token_id), np.fromiter(map(len, ids), np.int64)
        if "attention_mask" in rows[0]:
            masks = read_column(rows, "attention_mask")
            if list(map(len, masks)) != lengths.tolist():
                raise InputError("A row's attention_mask and input_ids differ in length. Tokenize the text again.")
            is_token = pad(masks, np.int64, 0) != 0
        else:
            is_token = (
                input_ids != pad_token_id if layout.is_pad_distinct else np.arange(lengths.max()) < lengths[:, None]
            )
        # Truncation removes a row's padding before any token.
        starts, ends = is_token.argmax(axis=1), is_token.shape[1] - is_token[:, ::-1].argmax(axis=1)
        self._offsets = np.minimum(starts, lengths - max_length).clip(min=0)
        self._excess = (ends - starts - max_length).clip(min=0) * is_token.any(axis=1)
        self._first_dropped = np.full(len(rows), max_length)  # Relative to the offset.
        for row in np.flatnonzero(self._excess):
            tokens = input_ids[row, starts[row] : ends[row]].tolist()
            self._first_dropped[row] = _find_first_dropped(tokens, layout, max_length, truncation_side)
        self.lengths = lengths.clip(max=max_length)
        self.input_ids, self.attention_mask = self._truncate(input_ids), self._truncate(is_token)
        if self.input_ids.max() >= len(is_special):
            raise InputError(
                "The rows contain IDs that are not in the vocabulary. Call `annotate` with this tokenizer."
            )
        self.selectable = self.attention_mask & ~is_special[self.input_ids]
        if "special_tokens_mask" in rows[0]:
            self.selectable &= self.get_token_column("special_tokens_mask", 1) == 0

    @property
    def is_truncated(self) -> np.ndarray:
        return self._excess > 0

    def select(self, rule: Rule, generator: KeyedRandomGenerator) -> np.ndarray:
        """Return the mask of the tokens that `rule` selects. Selecting a word selects all its tokens.

        In a pair, a rule that names a class of English words applies only to the English sentence.
        """
        selectable, by_word = self.selectable, {}
        if "english_span" in self.rows[0] and rule.named_classes & {*WORD_CLASSES, GROUNDED}:
            selectable = selectable & self._mark_english_tokens()
        if GROUNDED in rule.named_classes and "has_scene_graph" not in self.rows[0]:
            raise InputError("This strategy selects grounded words. Prepare the data with `scene_graphs=FILE`.")
        if UNTAGGED in self.rows[0] and rule.named_classes:
            raise InputError(
                "This strategy selects by word classes, and the text has none: it was not tagged, or is not in the "
                "tagger's language. Prepare it without `spacy_model=none`, and with a pipeline for its language, "
                "as in `spacy_model=de_core_news_sm`. Or use a strategy such as whole_word."
            )
        if rule.uses_tags:
            by_word["tags"] = self._word_tags
        if isinstance(rule, Adaptive):
            by_word["scores"] = self._look_up_word_scores()
        elif isinstance(rule, ScoredRule):
            by_word["scores"] = self._read_word_scores(rule.scores)
            by_word["order"] = self._read_word_column("word_order", np.int16, 0)
        if rule.unit == "piece":
            by_token = {name: self._expand_to_tokens(values) for name, values in by_word.items()}
            return rule.select(Units(selectable, words=self._word_ids if by_word else None, **by_token), generator)
        return (
            self._expand_to_tokens(rule.select(Units(self._mark_complete_words(selectable), **by_word), generator))
            & selectable
        )

    def get_token_units(self) -> Units:
        """Return the tokens as units, each with the tags of its word."""
        return Units(self.selectable, self._expand_to_tokens(self._word_tags))

    def get_token_word_ids(self, complete_words: bool) -> np.ndarray:
        """Return each selectable token's word index. With `complete_words`, a partly truncated word gets `NO_WORD`."""
        is_valid = self.selectable
        if complete_words:
            is_valid = is_valid & self._expand_to_tokens(self._mark_complete_words(is_valid))
        return np.where(is_valid, self._word_ids, NO_WORD)

    def get_token_column(self, name: str, fill: int) -> np.ndarray:
        """Pad and truncate a column that has one value per token."""
        return self._truncate(pad(read_column(self.rows, name), np.int64, fill))

    def _truncate(self, padded: np.ndarray) -> np.ndarray:
        if padded.shape[1] <= self._max_length:
            return padded
        positions = np.arange(self._max_length)
        shifts = self._offsets[:, None] + self._excess[:, None] * (positions >= self._first_dropped[:, None])
        return padded[self._examples, positions + shifts]

    def _mark_english_tokens(self) -> np.ndarray:
        start, end = np.array(read_column(self.rows, "english_span")).T[:, :, None]
        if not end.all():
            raise InputError(
                "This strategy selects by classes of English words, and these pairs have none. It needs English "
                "text, tagged by `vlmask prepare` with the `text_form` of this run, or by `annotate` as `text`."
            )
        positions = self._truncate(np.indices(self._untruncated_word_ids.shape)[1])
        return (start <= positions) & (positions < end)

    def _mark_complete_words(self, selectable: np.ndarray) -> np.ndarray:
        """Mark the words that have a selectable token, and no truncated one."""
        valid = np.zeros(self._word_tags.shape, bool)
        valid[self._examples, np.where(selectable, self._word_ids, NO_WORD)] = True
        if len(truncated := np.flatnonzero(self._excess)):
            first_dropped = (self._offsets + self._first_dropped)[truncated]
            for boundary in (first_dropped, first_dropped + self._excess[truncated] - 1):
                valid[truncated, self._untruncated_word_ids[truncated, boundary]] = False
        valid[:, NO_WORD] = False
        return valid

    def _expand_to_tokens(self, by_word: np.ndarray) -> np.ndarray:
        return by_word[self._examples, self._word_ids]

    @cached_property
    def _untruncated_word_ids(self) -> np.ndarray:
        return pad(read_column(self.rows, "word_ids"), np.int64, NO_WORD)

    @cached_property
    def _word_ids(self) -> np.ndarray:
        return self._truncate(self._untruncated_word_ids)

    @cached_property
    def _word_tags(self) -> np.ndarray:
        return self._read_word_column("word_tags", np.int32, 0)

    def _look_up_word_scores(self) -> np.ndarray:
        if TOKEN_SCORES not in self.rows[0]:
            raise InputError(
                "This strategy needs token statistics. Train with `vlmask pretrain` or `MaskingTrainer`, "
                "which measure them."
            )
        scores = np.ones(self._word_tags.shape, np.float32)
        if (token_scores := self.rows[0][TOKEN_SCORES]) is not None:
            is_first = np.diff(self._word_ids, axis=1, prepend=NO_WORD) != 0
            scores[self._examples, np.where(is_first, self._word_ids, NO_WORD)] = token_scores[self.input_ids]
        return scores

    def _read_word_scores(self, name: str) -> np.ndarray:
        if name not in self.rows[0] and "word_tags" in self.rows[0]:
            raise InputError(
                MISSING_SCORES.get(name, f"The data has no score column {name!r}. Add it, or correct the name.")
            )
        scores, words = read_column(self.rows, name), read_column(self.rows, "word_tags")
        with suppress(TypeError, ValueError):
            if list(map(len, scores)) == list(map(len, words)):
                return self._read_word_column(name, np.float32, np.nan)
        raise InputError(
            f"The column {name!r} must contain one number for each word of `word_starts`. Compute it again."
        )

    def _read_word_column(self, name: str, dtype: DTypeLike, fill: float) -> np.ndarray:
        return pad(
            read_column(self.rows, name), dtype, fill, extra_columns=1
        )  # NO_WORD indexes the extra last column.


def _find_first_dropped(tokens: list[int], layout: TokenLayout, max_length: int, truncation_side: str) -> int:
    """Return the index of the first token that truncation removes."""
    prefix, suffix = layout.prefix_ids, layout.suffix_ids
    if truncation_side == "left":
        return len(prefix) if tokens[: len(prefix)] == prefix else 0
    return max_length - len(suffix) if tokens[-len(suffix) :] == suffix else max_length
