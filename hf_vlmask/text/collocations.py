"""Finds a corpus's collocations by pointwise mutual information (PMI), after Levine et al. 2021."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset

from ..masking import COLLOCATIONS, KeyedRandomGenerator
from ..masking.sentences import NO_WORD
from .columns import get_arrow_column, with_columns

MAX_LENGTH = 5
MIN_COUNT = 10
COVERAGE = 0.5  # The fraction of the corpus's words that the collocations may cover.


def add_collocations(rows: Dataset) -> Dataset:
    """Add the column `collocations`, which the strategy `pmi` reads.

    Args:
        rows: Annotated sentences or pairs. They are also the corpus, so pass only training data.

    Returns:
        The rows with one value per word: 1 if it continues the previous word's collocation, and otherwise 0.
    """
    rows = rows.with_format(None)
    offsets = np.append(0, get_arrow_column(rows, "word_tags", pc.list_value_length).to_numpy().cumsum())
    words, is_adjacent = _identify_words(rows, offsets)
    continues = mark_continuations(words, is_adjacent)
    column = pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), continues.astype(np.int8))
    return with_columns(rows, Dataset(pa.table({COLLOCATIONS: column})))


def _identify_words(rows: Dataset, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a hash of each word's tokens, and whether they directly follow those of the previous word."""
    words, is_adjacent, first_row = np.zeros(offsets[-1], np.uint64), np.zeros(offsets[-1], bool), 0
    table = pa.table({name: get_arrow_column(rows, name) for name in ("input_ids", "word_ids")})
    for batch in table.to_batches(2**16):
        token_ids, word_ids = (pc.list_flatten(column).to_numpy() for column in batch.columns)
        row_offsets = offsets[first_row : first_row + len(batch)].repeat(pc.list_value_length(batch[1]).to_numpy())
        indices, is_word = row_offsets + word_ids, word_ids != NO_WORD
        np.add.at(words, indices[is_word], KeyedRandomGenerator.keyed(token_ids[is_word]).keys)
        is_adjacent[indices[1:][is_word[:-1] & (np.diff(word_ids) == 1)]] = True
        first_row += len(batch)
    return words, is_adjacent


def mark_continuations(words: np.ndarray, is_adjacent: np.ndarray) -> np.ndarray:
    """Segment a corpus into its best collocations, the longest first, and mark all their words but the first.

    Args:
        words: An integer for each word of the corpus.
        is_adjacent: Whether a collocation may continue from the previous word.
    """
    ngrams, best_ranks = list(_rank_ngrams(words, is_adjacent)), np.full(len(words), np.inf, np.float32)
    for length, starts, ranks in ngrams:
        for offset in range(length):
            best_ranks[starts + offset] = np.minimum(best_ranks[starts + offset], ranks)
    threshold = np.quantile(best_ranks, COVERAGE, method="lower") if len(words) else 0
    is_free, continues = np.ones(len(words), bool), np.zeros(len(words), bool)
    for length, starts, ranks in reversed(ngrams):
        spans = starts[ranks <= threshold, None] + np.arange(length)
        for remainder in range(length):  # Spans with the same remainder cannot overlap.
            chosen = spans[(spans[:, 0] % length == remainder) & is_free[spans].all(axis=1)]
            is_free[chosen], continues[chosen[:, 1:]] = False, True
    return continues


def _rank_ngrams(words: np.ndarray, is_adjacent: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """For each length, yield the starts of the frequent n-grams of positive PMI, and their ranks from 0 (best) to 1.

    An n-gram's PMI is the log of its probability divided by that of its most probable segmentation.
    """
    _, word_ids, counts = np.unique(words, return_inverse=True, return_counts=True)
    # By length and start: the highest log-probability of an n-gram, whole or segmented.
    log_best = {1: np.log(counts / len(words)).astype(np.float32)[word_ids]}
    starts = np.flatnonzero(counts[word_ids] >= MIN_COUNT)
    ids, is_adjacent = word_ids[starts], np.pad(is_adjacent, (0, 1))
    for length in range(2, MAX_LENGTH + 1):
        starts, ids = (values[is_adjacent[starts + length - 1]] for values in (starts, ids))
        keys = ids * len(words) + word_ids[starts + length - 1]
        _, ids, counts = np.unique(keys, return_inverse=True, return_counts=True)
        starts, ids = (values[counts[ids] >= MIN_COUNT] for values in (starts, ids))
        log_joint = np.log(counts[ids] / len(words)).astype(np.float32)
        log_split = np.max(
            [log_best[size][starts] + log_best[length - size][starts + size] for size in range(1, length)], axis=0
        )
        log_best[length] = np.full(len(words), -np.inf, np.float32)
        log_best[length][starts], pmi = np.maximum(log_joint, log_split), log_joint - log_split
        ranking = np.sort(-pmi[np.unique(ids, return_index=True)[1]])
        yield length, starts[pmi > 0], (np.searchsorted(ranking, -pmi[pmi > 0]) / len(ranking)).astype(np.float32)
