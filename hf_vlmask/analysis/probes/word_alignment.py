"""Learns which source word each target word translates, with IBM Model 1."""

from collections.abc import Sequence

import numpy as np

from ...text.forms import WORD, normalize_word

ITERATION_COUNT = 8
MAX_WORD_COUNT = 100  # A pair's cost is the product of its two lengths.


def list_words(text: str) -> list[str]:
    return [normalize_word(word) for word in WORD.findall(text)]


def learn_source_words(sources: Sequence[str], targets: Sequence[str]) -> dict[str, str]:
    """Return the most probable source word of each word of `targets`.

    >>> learn_source_words(["a red ball", "a blue ball", "a red hat"], ["rot Ball", "blau Ball", "rot Hut"])["blau"]
    'blue'
    """
    source_ids, target_ids, links, token_count = dict[str, int](), {"": 0}, [], 0  # "" is the null word.
    for source, target in zip(sources, targets, strict=True):
        rows = [source_ids.setdefault(word, len(source_ids)) for word in list_words(source)[:MAX_WORD_COUNT]]
        columns = [target_ids.setdefault(word, len(target_ids)) for word in ["", *list_words(target)[:MAX_WORD_COUNT]]]
        tokens = np.arange(token_count, token_count := token_count + len(rows))
        links.append([np.repeat(tokens, len(columns)), np.repeat(rows, len(columns)), np.tile(columns, len(rows))])
    link_tokens, link_sources, link_targets = (
        np.concatenate(part).astype(np.int64) for part in zip(*links, strict=True)
    )
    codes, link_entries = np.unique(link_targets * len(source_ids) + link_sources, return_inverse=True)
    entry_targets, entry_sources = np.divmod(codes, len(source_ids))
    probabilities = np.ones(len(codes))
    for _ in range(ITERATION_COUNT):
        weights = probabilities[link_entries]
        counts = np.bincount(link_entries, weights / np.bincount(link_tokens, weights)[link_tokens])
        probabilities = counts / np.bincount(entry_targets, counts)[entry_targets]
    source_words, target_words = list(source_ids), list(target_ids)
    order = probabilities.argsort(kind="stable")  # In the dictionary, a later entry replaces an earlier one.
    entries = zip(entry_targets[order].tolist(), entry_sources[order].tolist(), strict=True)
    return {target_words[target]: source_words[source] for target, source in entries if target}
