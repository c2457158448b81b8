"""The seq2seq family, against the translators and tokenizers of transformers. All checkpoints are tiny and random."""

import json
from functools import cache

import pytest
import torch
from datasets import Dataset
from hub_cases import extract_code_blocks
from launching import read_result, run_without_package
from seq2seq_cases import TASK_PREFIXES, TRANSLATOR_NAMES, save_translator
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, pipeline

import hf_vlmask.pipelines  # noqa: F401
from hf_vlmask import DataCollatorForTranslation, Translator, annotate_pairs, get_model_family
from hf_vlmask.masking import MASK_KEY
from hf_vlmask.training import parse_pretrain_arguments, pretrain

FAMILY = get_model_family("seq2seq")


@pytest.fixture(scope="module")
def get_directory(toy, tmp_path_factory):
    return cache(lambda name: save_translator(name, toy, tmp_path_factory.mktemp(name)))


@pytest.fixture
def run_flags(toy, toy_dir):
    flags = ["--dataset", toy_dir, "--max_steps", 2, "--per_device_train_batch_size", 4, "--max_eval_samples", 4]
    return [*flags, "--bf16", False, "--disable_tqdm", True]


@torch.no_grad()
@pytest.mark.parametrize("name", TRANSLATOR_NAMES)
def test_pretrained_translator_equals_reference_loss_and_search(name, get_directory, toy):
    directory, pairs = get_directory(name), toy.splits["test"]["translation"][:6]
    sources, targets = ([pair[language] for pair in pairs] for language in ("pt", "en"))
    languages = ["es" if name == "mbart" else "pt", "en"]  # mBART-25 has no Portuguese.
    reference, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(directory), AutoTokenizer.from_pretrained(directory)
    prefix = {"t5": TASK_PREFIXES["translation_pt_to_en"], "marian": ">>eng<< "}.get(name, "")
    inputs = tokenizer([prefix + text for text in sources], text_target=targets, padding=True, return_tensors="pt")
    labels = inputs.pop("labels")
    labels[labels == tokenizer.pad_token_id] = -100
    code = tokenizer.convert_tokens_to_ids(tokenizer.tgt_lang) if name not in ("t5", "marian") else None
    is_scored = (labels != -100) & (labels != (code or -100))
    expected_logits = reference(**inputs, labels=labels).logits[is_scored]

    translator = Translator.from_pretrained(directory, "cpu", languages)
    rows = Dataset.from_dict(
        {"translation": [dict(zip(languages, texts, strict=True)) for texts in zip(sources, targets, strict=True)]}
    )
    batch = DataCollatorForTranslation(translator.tokenizer)(
        annotate_pairs(rows, translator.tokenizer, languages).to_list()
    )
    packed = FAMILY.build_packer(translator.model).pack(batch)
    assert packed.word_targets.labels.equal(labels[is_scored])
    torch.testing.assert_close(
        FAMILY.compute_masked_logits(translator.model, packed), expected_logits, atol=1e-4, rtol=0
    )
    expected_loss = torch.nn.functional.cross_entropy(expected_logits, labels[is_scored])
    torch.testing.assert_close(translator.model(**batch).loss, expected_loss)

    translator.model.set_search(1)
    translator.model.generation_config.max_new_tokens = 6
    options = {"decoder_start_token_id" if name == "mbart" else "forced_bos_token_id": code} if code else {}
    outputs = reference.generate(**inputs, **options, max_new_tokens=6 + (name in ("mbart50", "nllb")))
    expected = [" ".join(text.split()) for text in tokenizer.batch_decode(outputs, skip_special_tokens=True)]
    assert translator(sources) == expected


@pytest.mark.parametrize("name", ["marian", "mbart50", "nllb"])
def test_pretraining_then_translation_runs_through_every_interface(
    name, get_directory, run_flags, toy, toy_dir, vlmask, tmp_path
):
    vlmask("pretrain", "--model_name_or_path", get_directory(name), *run_flags, "--output_dir", tmp_path / "masked")
    flags = ["--model_name_or_path", tmp_path / "masked", "--num_beams", 1, "--output_dir", tmp_path / "run"]
    vlmask("finetune", *flags, *run_flags)
    assert read_result(tmp_path / "run")["model"]["model_type"] == "seq2seq"
    rows, store = toy.splits["test"].to_list()[:13:6], toy.open_store()
    texts, image_ids = [row["translation"]["pt"] for row in rows], [row["image_id"] for row in rows]
    translator = Translator.from_pretrained(tmp_path / "run", "cpu", store=store)
    translator.model.generation_config.max_new_tokens = 5
    pipe = pipeline("visual-translation", str(tmp_path / "run"), device="cpu")
    outputs = [pipe(store[key], text, max_new_tokens=5)[0] for key, text in zip(image_ids, texts, strict=True)]
    assert [output["translation_text"] for output in outputs] == translator(texts, image_ids)


@torch.no_grad()
@pytest.mark.parametrize("name", ["marian", "mbart50", "nllb"])
def test_saved_model_has_every_trained_weight(name, get_directory, run_flags, tmp_path):
    flags = ["--model_name_or_path", get_directory(name), "--learning_rate", 0.01, "--output_dir", tmp_path]
    with torch.enable_grad():
        trainer, _ = pretrain(*parse_pretrain_arguments(list(map(str, [*flags, *run_flags]))))
    torch.testing.assert_close(FAMILY.load_model("pretrain", tmp_path).state_dict(), trainer.model.state_dict())


def test_only_the_source_is_masked_and_the_penalty_is_the_kl_from_the_original(get_directory, run_flags, tmp_path):
    flags = ["--model_name_or_path", get_directory("t5"), "--languages", "en", "pt", "--strategy", "objects"]
    flags += ["--config_overrides", "kl_weight=0.5", "--learning_rate", 0.01, "--output_dir", tmp_path, *run_flags]
    trainer, result = pretrain(*parse_pretrain_arguments(list(map(str, flags))))
    assert result["losses"] == ["mlm", "kl"]
    rows = [row | {MASK_KEY: (0, index)} for index, row in enumerate(trainer.train_dataset.select([0]))]
    batch, model, tokenizer = trainer.data_collator(rows), trainer.model.eval(), trainer.processing_class
    length, labels = rows[0]["source_length"], batch["labels"][0]
    assert batch["input_ids"][0, length:].tolist() == rows[0]["input_ids"][length:]
    assert labels[length + 1 :].tolist() == rows[0]["input_ids"][length + 1 :]
    assert (labels[:length] != -100).any()

    source, targets = rows[0]["translation"]["en"], labels[None, length + 1 :]
    inputs = tokenizer(TASK_PREFIXES["translation_en_to_pt"] + source, return_tensors="pt")
    original = AutoModelForSeq2SeqLM.from_pretrained(get_directory("t5"))(**inputs, labels=targets).logits
    image = {name: value for name, value in batch.items() if name.startswith("visual_")}
    adapted = model(**tokenizer(source, return_tensors="pt"), **image, labels=targets).logits
    expected = (original.softmax(2) * (original.log_softmax(2) - adapted.log_softmax(2))).sum() / 2
    actual = FAMILY.compute_loss_sums(model, trainer.packer.pack(batch))["kl"]
    assert actual > 0.01
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_card_example_runs_without_the_package(get_directory, run_flags, vlmask, tmp_path):
    flags = ["--model_name_or_path", get_directory("marian"), "--num_beams", 2, "--output_dir", tmp_path / "run"]
    vlmask("finetune", *flags, *run_flags)
    code = extract_code_blocks((tmp_path / "run/README.md").read_text())[0]
    run_without_package(f"{code}\nassert translation.shape[1] > 1", tmp_path)


def test_commands_run_a_pretrained_translator(get_directory, toy, toy_dir, vlmask, tmp_path):
    directory = get_directory("t5")
    vlmask("evaluate", directory, "--dataset", toy_dir, "--num_beams", 1, "--output", tmp_path / "scores.json")
    assert json.loads((tmp_path / "scores.json").read_text())["settings"]["languages"] == ["pt", "en"]
    vlmask("translate", directory, "a red ball", "--languages", "en", "pt", "--output", tmp_path / "lines.txt")
    assert (tmp_path / "lines.txt").read_text().count("\n") == 1


@pytest.mark.parametrize(
    ("name", "languages", "message"),
    [
        ("t5", [], "records no direction"),
        ("t5", ["en", "de"], "no prefix for translation_en_to_de"),
        ("marian", ["en", "de"], "translates por to"),
        ("mbart", ["pt", "en"], "no code for the language 'pt'"),
    ],
)
def test_unsupported_direction_is_rejected(name, languages, message, get_directory, vlmask):
    flags = ["--languages", *languages] if languages else []
    assert message in vlmask("translate", get_directory(name), "a", *flags, fails=True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--strategy objects", "masks the source"), ("--config_overrides kl_weight=-1", "must be 0 or more")],
)
def test_invalid_run_is_rejected(flags, message, get_directory, run_flags, vlmask, tmp_path):
    command = ["pretrain", "--model_name_or_path", get_directory("t5"), *run_flags, "--output_dir", tmp_path]
    assert message in vlmask(*command, *flags.split(), fails=True)
