"""The strategy `pmi`, against a direct implementation of its definition."""

import math
from collections import Counter
from itertools import combinations, pairwise

import numpy as np
import pytest
from datasets import Dataset
from masking_cases import SENTENCE, make_row, select_tokens

from hf_vlmask import add_collocations
from hf_vlmask.text import collocations


def compute_pmi(ngram, counts, word_count):
    segmentations = (cuts for size in range(1, len(ngram)) for cuts in combinations(range(1, len(ngram)), size))
    return math.log(counts[ngram] / word_count) - max(
        sum(math.log(counts[ngram[start:end]] / word_count) for start, end in pairwise((0, *cuts, len(ngram))))
        for cuts in segmentations
    )


@pytest.mark.parametrize("seed", range(3))
def test_ngrams_are_ranked_by_their_lowest_pmi_over_all_segmentations(seed):
    rng = np.random.default_rng(seed)
    phrases = [rng.integers(8, size=size).tolist() for size in (1, 1, 1, 2, 3, 5)]
    sentences = [[word for index in rng.integers(6, size=3) for word in phrases[index]] for _ in range(200)]
    words = [word for sentence in sentences for word in sentence]
    is_adjacent = np.array([index > 0 for sentence in sentences for index in range(len(sentence))])
    counts = Counter(
        tuple(sentence[start:end])
        for sentence in sentences
        for start, end in combinations(range(len(sentence) + 1), 2)
    )
    for length, starts, ranks in collocations._rank_ngrams(np.array(words), is_adjacent):
        frequent = (ngram for ngram, count in counts.items() if len(ngram) == length and count >= 10)
        pmi = {ngram: compute_pmi(ngram, counts, len(words)) for ngram in frequent}
        actual = {tuple(words[start : start + length]): rank for start, rank in zip(starts, ranks, strict=True)}
        assert {ngram for ngram in pmi if pmi[ngram] > 1e-4} <= actual.keys()
        for ngram, rank in actual.items():
            low, high = (sum(value > pmi[ngram] + margin for value in pmi.values()) for margin in (1e-4, -1e-4))
            assert pmi[ngram] > -1e-4
            assert low <= round(rank * len(pmi)) <= high


def test_only_the_fixed_phrase_is_a_collocation():
    rng, fillers = np.random.default_rng(0), ["a", "cat", "on", "x", "catches"]
    sentences = [" ".join([rng.choice(fillers), "brown frisbee dog", rng.choice(fillers)]) for _ in range(100)]
    rows = [{name: make_row(text)[name] for name in ("input_ids", "word_ids", "word_tags")} for text in sentences]
    marked = add_collocations(Dataset.from_list(rows).shuffle(seed=0))
    assert {tuple(row[2:4]) for row in marked["collocations"]} == {(1, 1)}
    assert not any(row[0] for row in marked["collocations"])
    assert not np.any(add_collocations(Dataset.from_list(rows[:9]))["collocations"][:])  # Below the minimum count.


def test_collocation_is_selected_as_one_unit():
    selected = select_tokens("pmi", SENTENCE)  # In these rows, "dog" continues "brown".
    assert (selected[:, 2] == selected[:, 3]).all()
    assert abs(np.corrcoef(selected[:, 3], selected[:, 4])[0, 1]) < 0.03
