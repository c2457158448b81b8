"""Each preset's selection frequencies against its definition, computed by hand."""

import json

import numpy as np
import pytest
from masking_cases import (
    ALPHA,
    SAMPLE_COUNT,
    SENTENCE,
    SPECIAL,
    TOKENIZER,
    WORDS,
    assert_frequencies,
    collate_sentence,
    make_row,
    select_tokens,
)
from scipy import stats

from hf_vlmask import DataCollatorForInformedMasking, InputError, MaskingStrategy
from hf_vlmask.masking import MASK_KEY, PRESETS, Corruption, KeyedRandomGenerator, OneOf, Rate, TopRanked

ONE_WORD = [
    ("objects", SENTENCE, [0, 0, 1, 0, 0, 1, 0]),
    ("objects", "a brown catches on", [0, 1, 1, 0]),
    ("objects", "a x on", [1, 1, 1]),
    ("objects", "dog dog ☃", [1, 1, 0]),
    ("content_words", SENTENCE, [0.2 / 3, 0.2, 0.2, 0.2, 0.2 / 3, 0.2, 0.2 / 3]),
    ("content_words", "a x on", [1, 0, 1]),
    ("content_words", "dog x frisbee", [1, 0, 1]),
    ("content_words", "x x", [1, 1]),
    ("top_concrete", SENTENCE, [0, 15, 55, 0, 0, 30, 0]),
    ("top_concrete", "brown a dog", [25, 0, 75]),
    ("top_concrete", "a brown on", [0, 1, 0]),
    ("top_concrete", "a on", [1, 1]),
    ("top_concrete", "zonked a catches", [25, 0, 75]),
    ("top_concrete", "cat brown dog", [30, 15, 55]),
    ("top_concrete", "dog brown cat", [55, 15, 30]),
    ("top_concrete", "dog frisbee dog brown", [55, 15, 30, 0]),
    ("random_word", SENTENCE, [1] * 7),
    ("attributes", "brown dog brown", [1, 0, 1]),
    ("relationships", SENTENCE, [0, 0, 0, 1, 0, 0, 1]),
]
BY_TOKEN = {  # For the nine tokens of SENTENCE.
    "baseline": [0.15] * 9,
    "stop_words": [0.15, 0, 0, 0, 0.15, 0, 0, 0, 0.15],
    "content_rate": [0, 0.15, 0.15, 0.15, 0, 0.15, 0.15, 0.15, 0],
    "at_least_one": [0.15 + 0.85**9 / 9] * 9,
    "at_most_one": [(1 - 0.85**9) / 9] * 9,
    "variable_rate": [0.65] * 9,
}

BEYOND_THE_PAPERS = {"whole_word", "span", "image_need", "content_heavy", "pmi", "adaptive"}  # See test_strategies.
PER_EXAMPLE = [name for name in PRESETS if name not in ("people", "pronouns", "people_pronouns")]  # See test_quotas.


def test_every_preset_has_a_frequency_test():
    assert {name for name, *_ in ONE_WORD} | set(BY_TOKEN) | BEYOND_THE_PAPERS == set(PER_EXAMPLE)


@pytest.mark.parametrize(("preset", "sentence", "probabilities"), ONE_WORD)
def test_one_word_is_selected_with_defined_probabilities(preset, sentence, probabilities):
    word_ids = np.array(make_row(sentence)["word_ids"])
    selected = select_tokens(preset, sentence)
    counts = [(selected == (word_ids == word)).all(axis=1).sum() for word in range(len(probabilities))]
    assert sum(counts) == SAMPLE_COUNT
    assert_frequencies(counts, probabilities)


@pytest.mark.parametrize(("preset", "rates"), BY_TOKEN.items())
def test_tokens_are_selected_at_defined_rates(preset, rates):
    for count, rate in zip(select_tokens(preset, SENTENCE).sum(axis=0), [0, *rates, 0], strict=True):
        assert_frequencies([count, SAMPLE_COUNT - count], [rate, 1 - rate])


@pytest.mark.parametrize(
    ("preset", "low", "high"), [("baseline", 0, 9), ("at_least_one", 1, 9), ("at_most_one", 0, 1)]
)
def test_counts_are_binomial_within_their_bounds(preset, low, high):
    counts = select_tokens(preset, SENTENCE).sum(axis=1).clip(max=5)
    probabilities = np.bincount(
        np.arange(10).clip(low, min(high, 5)), stats.binom.pmf(np.arange(10), 9, 0.15), minlength=6
    )
    assert_frequencies(np.bincount(counts, minlength=6), probabilities)


def test_variable_rate_from_zero_to_one_makes_every_count_equally_likely():
    counts = select_tokens(PRESETS["variable_rate"].with_rate_range([0, 1]), SENTENCE).sum(axis=1)
    assert_frequencies(np.bincount(counts), [1] * 10)  # The beta-binomial distribution whose parameters are 1.


@pytest.mark.parametrize("preset", ["attributes", "relationships"])
def test_evaluation_masks_select_nothing_without_their_class(preset):
    assert not select_tokens(preset, "a dog").any()


@pytest.mark.parametrize("preset", ["objects", "content_words", "top_concrete", "random_word"])
def test_partly_truncated_word_is_never_selected(preset):
    batch = collate_sentence(preset, "dog frisbee cat", max_length=5)
    assert TOKENIZER.convert_ids_to_tokens(batch["input_ids"][0].tolist()[2:]) == ["fr", "##is", "[SEP]"]
    assert ((batch["labels"] != -100).sum(0) == SAMPLE_COUNT * (np.arange(5) == 1)).all()


@pytest.mark.parametrize(("mask", "random"), [(0.8, 0.1), (0.3, 0.5), (1.0, 0.0)])
def test_corruption_follows_probabilities_and_inserts_only_ordinary_tokens(mask, random):
    inputs = collate_sentence(MaskingStrategy("test", OneOf(), corruption=Corruption(mask, random)), "dog")[
        "input_ids"
    ][:, 1]
    probabilities = np.full(len(TOKENIZER), random / (len(TOKENIZER) - len(SPECIAL)))
    probabilities[: len(SPECIAL)] = 0
    probabilities[TOKENIZER.mask_token_id] = mask
    probabilities[TOKENIZER.convert_tokens_to_ids("dog")] += round(1 - mask - random, 6)
    assert_frequencies(np.bincount(inputs, minlength=len(probabilities)), probabilities)


@pytest.mark.parametrize("preset", PER_EXAMPLE)
def test_masking_invariants_on_random_batches(preset):
    random = np.random.default_rng(0)
    collator = DataCollatorForInformedMasking(TOKENIZER, preset, seed=1, max_length=9)
    for epoch in range(20):
        sentences = [" ".join(random.choice(list(WORDS), random.integers(0, 9))) for _ in range(random.integers(1, 9))]
        rows = [{**make_row(sentence), MASK_KEY: (epoch, index)} for index, sentence in enumerate(sentences)]
        batch = collator(rows)
        expected = TOKENIZER(sentences, padding=True, truncation=True, max_length=9, return_tensors="pt")
        selected = batch["labels"] != -100
        assert batch["labels"].where(selected, batch["input_ids"]).equal(expected.input_ids)
        assert batch["attention_mask"].equal(expected.attention_mask)
        assert not (selected & (expected.input_ids < len(SPECIAL))).any()
        for index, row in enumerate(rows):  # The rest of the batch has no effect.
            for name, single_row_values in collator([row]).items():
                assert single_row_values[0].equal(batch[name][index, : single_row_values.shape[1]])


def test_random_numbers_are_uniform_and_independent_across_keys_and_purposes():
    examples = np.arange(SAMPLE_COUNT)
    columns = [
        *KeyedRandomGenerator.keyed(0, 0, examples).uniform("one", 2).T,
        KeyedRandomGenerator.keyed(0, 0, examples).uniform("two")[:, 0],
        KeyedRandomGenerator.keyed(0, 0, examples + 1).uniform("one")[:, 0],
        KeyedRandomGenerator.keyed(0, 1, examples).uniform("one")[:, 0],
        KeyedRandomGenerator.keyed(1, 0, examples).uniform("one")[:, 0],
    ]
    assert all(stats.kstest(column, "uniform").pvalue > ALPHA for column in columns)
    assert np.abs(np.corrcoef(columns) - np.eye(len(columns))).max() < 0.03


@pytest.mark.parametrize("preset", PRESETS)
def test_strategy_round_trips_through_json(preset, tmp_path):
    PRESETS[preset].save_pretrained(tmp_path)
    assert MaskingStrategy.load(tmp_path) == PRESETS[preset]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: MaskingStrategy.load("object"), "one of: baseline, objects"),
        (lambda: MaskingStrategy.load("objects").with_rate(0.4), "has no rate"),
        (lambda: Rate(15), "write 0.15"),
        (lambda: Rate(among="nouns"), "Unknown class 'nouns'"),
        (lambda: MaskingStrategy("custom", Rate(among="person")), "Only regions"),
        (lambda: MaskingStrategy("custom", Rate(), Rate(among="object")), "no word classes"),
        (lambda: MaskingStrategy.load("objects").with_share(0.5), "has no share"),
        (lambda: MaskingStrategy.load("people").with_share(33), "not between 0 and 1"),
        (lambda: OneOf(("object",), weights=(0.5, 0.5)), "at most 1 probabilities"),
        (lambda: TopRanked(weights=((0.9,),)), "add up to 1"),
        (lambda: Corruption(0.8, 0.3), "add up to 1 or less"),
    ],
)
def test_invalid_settings_name_the_fix(build, message):
    with pytest.raises(InputError, match=message):
        build()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"format_version": 3}, "Upgrade"),
        ({"format_version": 1, "name": "x", "text_rule": {"type": "Rate", "rates": 1}}, "custom.json.*rates"),
        ({"format_version": 1, "name": "x", "text_rule": {"type": "Spam"}}, "custom.json.*Unknown rule"),
    ],
)
def test_invalid_strategy_file_is_named_in_error(content, message, tmp_path):
    (tmp_path / "custom.json").write_text(json.dumps(content))
    with pytest.raises(InputError, match=message):
        MaskingStrategy.load(tmp_path / "custom.json")


def test_unset_corruption_options_change_nothing():
    strategy = MaskingStrategy("test", Rate(), corruption=Corruption(0.9, 0.1))  # 1 - 0.9 is not exactly 0.1.
    assert strategy.with_corruption(None) == strategy
