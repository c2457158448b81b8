"""The degraded-source probe, on the synthetic toy corpus."""

import re
from dataclasses import dataclass

import pytest
import sacrebleu
from launching import read_result
from seq2seq_cases import save_translator

from hf_vlmask import Translator, VtlmConfig, VtlmForConditionalGeneration
from hf_vlmask.analysis.probes import ProbeData, degraded_source
from hf_vlmask.analysis.probes.degraded import WORD_LISTS

COLOR = re.compile(rf"\b({WORD_LISTS['colors'].replace(' ', '|')})\b")


@dataclass
class LookupTranslator(Translator):
    """Returns each row's reference if it gets that row's image, and otherwise a word that is no color."""

    rows: tuple = ()

    def translate_masked(self, sentences, image_ids=None):
        assert sentences == [COLOR.sub("[MASK]", row["text"]) for row in self.rows]
        pairs = zip(self.rows, image_ids or [None] * len(sentences), strict=True)
        return [row["translation"]["pt"] if image_id == row["image_id"] else "uma" for row, image_id in pairs]


def test_scores_follow_from_the_image_of_each_condition(toy, toy_dir):
    data = ProbeData.load(toy_dir, "test")
    values = {"source_language": "en", "target_language": "pt", "hidden_size": 8, "vocab_size": 8}
    values |= {"num_hidden_layers": 1, "visual_feat_dim": data.store.feature_dim, "extractor": data.store.extractor}
    translator, control = (
        LookupTranslator(
            VtlmForConditionalGeneration(VtlmConfig(**values, text_only=flag)), None, rows=data.rows.to_list()
        )
        for flag in (False, True)
    )
    result = degraded_source(translator, data, control=control, training_pairs=toy.splits["train"])
    accuracies = {entry["name"]: entry["accuracy"] for entry in result["conditions"]}
    assert accuracies == {"correct_image": 100, "swapped_image": 0, "text_only_control": 0}
    assert result["conditions"][0]["bleu"] == pytest.approx(100)
    color_count = sum(len(COLOR.findall(text)) for text in data.rows["text"])
    assert result["word_counts"]["masked"] == result["word_counts"]["scored"] == color_count > 20


def test_command_scores_a_translator_and_a_pretrained_control(toy, toy_dir, vlmask, tmp_path):
    original = save_translator("t5", toy, tmp_path / "t5")
    flags = ["--model_name_or_path", original, "--languages", "en", "pt", "--max_steps", 1, "--max_eval_samples", 2]
    vlmask("pretrain", *flags, "--dataset", toy_dir, "--output_dir", tmp_path / "run")
    (tmp_path / "words.txt").write_text("Woman\r\nman\r\n")
    command = [
        "probe",
        "degraded-source",
        tmp_path / "run",
        "--dataset",
        toy_dir,
        "--max_sentences",
        12,
        "--num_beams",
        1,
    ]
    for name, words in (("nouns", "nouns"), ("file", tmp_path / "words.txt")):
        vlmask(*command, "--control", original, "--words", words, "--output_dir", tmp_path / name)
    result = read_result(tmp_path / "file")
    examples = result["examples"]
    assert [row["masked_source"] for row in examples] == [
        re.sub(r"\b(wo)?man\b", "[MASK]", row["source"]) for row in examples
    ]
    expected = sacrebleu.corpus_bleu(
        [row["correct_image"] for row in examples], [[row["reference"] for row in examples]]
    )
    assert result["conditions"][0]["bleu"] == pytest.approx(expected.score)
    vlmask("report", tmp_path / "nouns", "--output", tmp_path / "report.html")
    assert "text only control" in (tmp_path / "report.html").read_text()
    assert "must be a text-only" in vlmask(*command, "--control", tmp_path / "run", fails=True)
    assert "Choose from colors" in vlmask(*command, "--words", "verbs", fails=True)
