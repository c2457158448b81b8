"""The strategies beyond the papers."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Dataset, DatasetDict
from launching import read_result
from masking_cases import SAMPLE_COUNT, SENTENCE, TOKENIZER, assert_frequencies, make_row, select_tokens

from hf_vlmask import (
    DataCollatorForInformedMasking,
    DataCollatorForLxmertMlm,
    ImageNeed,
    InputError,
    MaskingStrategy,
    annotate,
    annotate_pairs,
    train_joint_tokenizer,
    train_tokenizer,
)
from hf_vlmask.masking import PRESETS, KeyedRandomGenerator, Rule, Span, Units, Weighted
from hf_vlmask.processes import Processes
from hf_vlmask.training.sampling import EpochSampler

FIRST_TOKENS = [1, 2, 3, 4, 5, 6, 9]  # Of the words of SENTENCE.
LETTERS = np.array([len(word) for word in SENTENCE.split()])
BY_CLASS = PRESETS["whole_word"].with_class_rates({"object": 0.6, "relationship": 1.0, "stop": 0.0})


@pytest.mark.parametrize(
    ("strategy", "probabilities"),
    [
        ("whole_word", [0.15] * 7),
        ("span", [0.15] * 7),
        ("content_heavy", [0.15, 0.6, 0.6, 0.6, 0.15, 0.6, 0.15]),
        (PRESETS["span"].with_rate(0.8), [0.8] * 7),
        ("image_need", 0.15 * 7 * LETTERS / 26),
        (PRESETS["image_need"].with_rate(5 / 7), [2 / 7, 1, 6 / 7, 1, 2 / 7, 1, 4 / 7]),
        ("pmi", [0.15] * 7),
        ("adaptive", 0.4 * 7 * np.array([1, 5, 3, 7, 1, 2, 2]) / 21),  # The lengths of the words' first tokens.
        (BY_CLASS, [0, 0.15, 0.6, 1, 0, 0.6, 1]),
    ],
)
def test_words_are_selected_at_defined_rates(strategy, probabilities):
    selected = select_tokens(strategy, SENTENCE)
    assert (selected[:, 6:9] == selected[:, 6:7]).all()
    for count, probability in zip(selected[:, FIRST_TOKENS].sum(axis=0), probabilities, strict=True):
        assert_frequencies([count, SAMPLE_COUNT - count], [probability, 1 - probability])


def test_span_lengths_are_geometric_with_specified_mean():
    selected = Span(0.2, mean_length=4).select(Units(np.ones((1, 400_000), bool)), KeyedRandomGenerator.keyed(0))[0]
    edges = np.flatnonzero(np.diff(selected, prepend=False, append=False))
    lengths = np.minimum(edges[1::2] - edges[::2], 10)
    assert_frequencies(np.bincount(lengths)[1:], [*(0.25 * 0.75 ** np.arange(9)), 0.75**9])


@pytest.mark.parametrize("rate", [0, 0.15, 0.6, 1])
def test_weighted_probabilities_are_proportional_capped_and_sum_to_rate(rate):
    random = np.random.default_rng(0)
    scores = random.normal(1, 1, (500, 12)) ** 3
    scores[random.random(scores.shape) < 0.1] = np.nan
    units, rule = Units(random.random(scores.shape) < 0.7, scores=scores), Weighted(rate)
    probabilities, selected = (
        rule.compute_probabilities(units),
        rule.select(units, KeyedRandomGenerator.keyed(0, np.arange(500))),
    )
    is_candidate = units.valid & (scores > 0)
    expected = np.minimum(rate * units.valid.sum(axis=1), is_candidate.sum(axis=1))
    assert probabilities.sum(axis=1) == pytest.approx(expected)
    assert (np.abs(selected.sum(axis=1) - expected) < 1).all()
    assert not (selected & ~is_candidate).any()
    for row_probabilities, weights in zip(probabilities, scores, strict=True):
        is_uncapped = (row_probabilities > 0) & (row_probabilities < 1 - 1e-9)
        assert np.allclose(
            row_probabilities[is_uncapped] / weights[is_uncapped],
            (row_probabilities[is_uncapped] / weights[is_uncapped])[:1],
        )


def test_person_class_accepts_separate_rate(toy):
    strategy = PRESETS["baseline"].with_class_rates({"person": 1.0})
    collator = DataCollatorForLxmertMlm(toy.tokenizer, toy.open_store(), strategy, 0, return_counts=True)
    counts = collator(toy.splits["train"].to_list())["masking_counts"]
    assert counts["selected_person"] == counts["person"] == 1200
    assert (counts["selected_regions"] - 1200) / (counts["regions"] - 1200) == pytest.approx(0.15, abs=0.03)


@pytest.mark.parametrize(("batch_size", "accumulation", "world"), [(8, 1, 1), (2, 2, 2), (4, 1, 2)])
def test_batches_of_one_step_have_equal_progress(batch_size, accumulation, world):
    for rank in range(world):
        sampler = EpochSampler(np.arange(24), 0, batch_size, accumulation, Processes(rank, world), total_steps=6)
        progress = [batch.progress for epoch in (0, 1) for batch in replace(sampler, epoch=epoch)]
        assert progress == pytest.approx(np.linspace(0, 1, 6).repeat(accumulation))


@pytest.mark.parametrize("length", [["--max_steps", 5], ["--max_steps", -1, "--num_train_epochs", 2.5]])
@pytest.mark.slow
def test_schedule_reaches_persistent_workers(length, run, tmp_path):
    flags = ["--data_fraction", 0.1, "--per_device_train_batch_size", 60, "--logging_steps", 1, *length]
    flags += ["--dataloader_num_workers", 2, "--dataloader_persistent_workers"]
    trainer, _ = run("run", "--mask_rate_schedule", 1, 0, 0.5, *flags)
    rates = [log["masked/rate"] for log in trainer.state.log_history if "masked/rate" in log]
    assert rates == pytest.approx([1, 0.5, 0, 0.25, 0.5], abs=0.08)
    assert 0 < trainer.state.log_history[0]["waiting_for_data"] < 1  # The workers had to start.
    assert MaskingStrategy.load(tmp_path / "run").rate_schedule == (1, 0, 0.5)


def write_table(path, loss_gaps, split="train", image="elsewhere", sent=""):
    words, values = zip(*loss_gaps, strict=True)
    table = pa.table(
        {"word": words, "loss_gap": values, "img_id_with_img": [image] * len(words), "sent": [sent] * len(words)}
    )
    pq.write_table(table.replace_schema_metadata({"format_version": "1", "split": split}), path)
    return path


def test_needs_are_smoothed_by_word_in_any_language(tmp_path):
    need = ImageNeed.load(write_table(tmp_path / "t", [("Cão", 4.0), ("cão", 6.0), ("o", -2.0), ("犬", 0.0)]))
    dog, article, sign, unseen = (10 + 5 * 2) / 7, (-2 + 5 * 2) / 6, (0 + 5 * 2) / 6, 2
    texts = ["O CÃO corre", "黒犬", "कुत्ता दौड़ता"]
    rows = annotate(Dataset.from_dict({"text": texts}), train_tokenizer(texts, 100), spacy_model="none")
    assert np.concatenate(need.add_to(rows)["image_need"][:]) == pytest.approx(
        [article, dog, unseen, unseen, sign, 2, 2]
    )
    pairs = Dataset.from_list([{"translation": {"pt": "o cão", "ja": "犬"}}])
    pairs = annotate_pairs(pairs, train_joint_tokenizer(texts), ("ja", "pt"))
    assert need.add_to(pairs)[0]["image_need"] == pytest.approx([sign, article, dog])


def test_image_need_trains_from_a_probe_of_training_data_only(run, vlmask, pretrain_flags, toy, toy_dir, tmp_path):
    def get_error_output(table, *flags):
        flags = pretrain_flags(tmp_path / "rejected", "--strategy", "image_need", "--image_need", table, *flags)
        return vlmask("pretrain", *flags, fails=True)

    loss_gaps = [(word, 9.0 if word == "hat" else -1.0) for word in ("hat", "the", "a", ".")] * 500
    train_image, test_image = (toy.splits[split]["image_id"][0] for split in ("train", "test"))
    table = write_table(tmp_path / "train", loss_gaps, image=train_image)
    _, result = run("run", "--strategy", "image_need", "--image_need", table, "--mask_rate", 0.3)
    assert result["masking"]["rate"] == pytest.approx(0.3, abs=0.03)
    assert result["masking"]["object_rate"] > 2 * result["masking"]["stop_rate"]
    assert "Image need" in vlmask("preview", "--dataset", toy_dir, "--strategy", "image_need", "--image_need", table)

    assert "of the validation split" in get_error_output(write_table(tmp_path / "dev", loss_gaps, "validation"))
    assert "in this data's test split" in get_error_output(write_table(tmp_path / "leak", loss_gaps, image=test_image))
    assert "outside this run's --data_fraction" in get_error_output(table, "--data_fraction", 0.01)
    assert "the image does not help" in get_error_output(write_table(tmp_path / "no_gain", [("hat", 0.0)]))
    assert "nearly uniform" in get_error_output(write_table(tmp_path / "german", [("hund", 1.0)]))
    assert "not a probe's table" in get_error_output(tmp_path / "run/config.json")
    other = write_table(tmp_path / "other", [*loss_gaps, ("dog", 5.0)])
    flags = ["--max_steps", 8, "--resume_from_checkpoint", tmp_path / "run/checkpoint-4", "--mask_rate", 0.3]
    assert "word_scores was 'image_need" in get_error_output(other, *flags)


def test_pairs_without_images_are_held_out_by_their_text(vlmask, vtlm_flags, tmp_path):
    files = []
    for split, lines in (
        ("train", {"pt": "o cão", "en": "the dog"}),
        ("validation", {"pt": "o gato", "en": "the cat"}),
    ):
        files.append(f"--{split}")
        for language, line in lines.items():
            (tmp_path / f"{split}.{language}").write_text(f"{line}\n")
            files.append(f"{language}={tmp_path}/{split}.{language}")
    vlmask("prepare", "parallel", *files, "--spacy_model", "none", "--output_dir", tmp_path / "data")
    for name, sent in (("leak", "the cat\no gato"), ("disjoint", "o cão\nthe dog")):
        table = write_table(tmp_path / f"{name}.parquet", [("dog", 2.0), ("o", 1.0)], sent=sent)
        flags = ["--dataset", tmp_path / "data", "--model_type", "vtlm", "--config_overrides", "text_only=true"]
        flags = vtlm_flags(tmp_path / name, *flags, "--strategy", "image_need", "--image_need", table)
        assert ("in this data's validation split" in vlmask("pretrain", *flags, fails=name == "leak")) == (
            name == "leak"
        )


@pytest.mark.parametrize(("last", "message"), [(None, "In training row 1199"), ("zeros", "No score in 'custom'")])
def test_invalid_scores_are_rejected_before_training(last, message, run, toy, tmp_path):
    scores = [[0.0] * len(tags) for tags in toy.splits["train"]["word_tags"]]
    train = toy.splits["train"].add_column("custom", [*scores[:-1], last and scores[-1]])
    replace(toy, splits=DatasetDict(train=train)).save(tmp_path / "data")
    with pytest.raises(InputError, match=message):
        run("run", "--dataset", tmp_path / "data", "--strategy", "image_need", "--score_column", "custom")


def test_untagged_text_trains_and_rejects_class_strategies(vlmask, make_store, pretrain_flags, tmp_path):
    store = make_store([f"i{number}" for number in range(30)])
    (tmp_path / "c.csv").write_text("image,caption\n" + "".join(f"{name},um cão corre {name}\n" for name in store))
    flags = [
        "--features",
        store.directory,
        "--spacy_model",
        "none",
        "--vocab_size",
        90,
        "--output_dir",
        tmp_path / "data",
    ]
    vlmask("prepare", "captions", tmp_path / "c.csv", *flags)
    table, data = write_table(tmp_path / "t", [("cão", 3.0), ("um", 0.0)]), ["--dataset", tmp_path / "data"]
    vlmask("pretrain", *pretrain_flags(tmp_path / "run", *data, "--strategy", "image_need", "--image_need", table))
    assert read_result(tmp_path / "run")["masking"]["rate"] > 0
    assert "15% of pieces" in vlmask("probe", "word-classes", tmp_path / "run", *data, "--split", "train")
    rejected_flags = pretrain_flags(tmp_path / "other", *data, "--strategy", "objects")
    assert "without --spacy_model none" in vlmask("pretrain", *rejected_flags, fails=True)


@pytest.mark.slow
def test_manual_examples_run(run, vlmask, pretrain_flags, tmp_path, monkeypatch):
    section = Path(__file__).parents[2].joinpath("docs/masking.md").read_text().partition("## Your own strategy")[2]
    new_rule, *others = re.findall(r"(?s)```python\n(.*?)```", section)
    assert len(list(filter(None, new_rule.splitlines()))) <= 10
    monkeypatch.chdir(tmp_path)
    exec(new_rule, names := {})
    rates = select_tokens(names["strategy"], SENTENCE)[:, FIRST_TOKENS].mean(axis=0)
    assert rates == pytest.approx(0.3 * np.arange(1, 8) / 7, abs=0.015)
    for snippet in others:
        exec(snippet, names)
    assert read_result(tmp_path / "later")["strategy"]["text_rule"]["type"] == "LaterWords"

    del Rule._by_name["LaterWords"]  # As in a process without the user's code.
    vlmask("finetune", *pretrain_flags("tuned", "--task", "vqa", "--model_name_or_path", "later"))
    assert "LaterWords" in (tmp_path / "tuned/masking_strategy.json").read_text()
    _, result = run("run", "--dataset", "scored", "--strategy", "image_need", "--score_column", "letters")
    assert result["masking"]["content_rate"] > result["masking"]["stop_rate"]
    assert MaskingStrategy.load("mine").name == "half_the_objects"


def test_strategy_of_format_version_1_loads(tmp_path):
    rule = {
        "type": "TopRanked",
        "unit": "word",
        "weights": [[1.0], [0.75, 0.25], [0.55, 0.3, 0.15]],
        "exclude": "stop",
    }
    (tmp_path / "old.json").write_text(json.dumps({"format_version": 1, "name": "top_concrete", "text_rule": rule}))
    assert MaskingStrategy.load(tmp_path / "old.json") == PRESETS["top_concrete"]


@pytest.mark.parametrize(
    ("strategy", "columns", "message"),
    [
        (PRESETS["baseline"].with_schedule([0.3, 0.1]), {}, "has a schedule"),
        (PRESETS["image_need"].with_scores("custom"), {}, "no score column 'custom'"),
        (PRESETS["top_concrete"].with_scores("custom"), {"custom": [1.0]}, "one number for each word"),
        (PRESETS["top_concrete"].with_scores("custom"), {"custom": 1.0}, "one number for each word"),
        (PRESETS["top_concrete"].with_scores("custom"), {"custom": ["a", "b"]}, "one number for each word"),
    ],
)
def test_rows_without_required_columns_are_rejected(strategy, columns, message):
    with pytest.raises(InputError, match=message):
        DataCollatorForInformedMasking(TOKENIZER, strategy)([make_row("a dog") | columns])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--strategy image_need", "--image_need PROBE"),
        ("--image_need probe", "Only --strategy image_need"),
        ("--class_rates object:0.5", "object=0.5"),
        ("--class_rates nouns=0.5", "Unknown class 'nouns'"),
        ("--class_rates content=0.1 object=0.9", "Put object first"),
        ("--class_rates object=50", "write 0.15"),
        ("--strategy objects --class_rates object=0.5", "no rates by class"),
        ("--strategy objects --mask_rate_schedule 0.3 0.1", "no rate to set"),
        ("--mask_rate_schedule 0.3", "a first and a last"),
        ("--mask_rate_schedule 0.3 15", "write 0.15"),
        ("--mask_rate_schedule 0.3 0.1 --mask_rate 0.2", "not both"),
        ("--score_column custom", "reads no scores"),
    ],
)
def test_invalid_flags_name_the_fix(flags, message, vlmask, pretrain_flags, tmp_path):
    assert message in vlmask("pretrain", *pretrain_flags(tmp_path / "run", *flags.split()), fails=True)
