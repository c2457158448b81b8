"""What every model family must do. It runs over the registered families, and over one from outside the package."""

import json
import shutil

import numpy as np
import pytest
import torch
from accelerate.state import AcceleratorState
from corpus_cases import interrupt_run
from family_cases import get_tiny_overrides, save_text_model
from huggingface_hub import ModelCard
from peft import PeftModel
from safetensors.torch import load_file
from seq2seq_cases import save_translator
from toy_family import PooledImageFamily
from transformers import pipeline

import hf_vlmask.pipelines  # noqa: F401
from hf_vlmask import InputError, get_model_family, register_model_family
from hf_vlmask.analysis.probes import MaskedModel, ProbeData, delta_image_loss
from hf_vlmask.cli import main
from hf_vlmask.models import registry
from hf_vlmask.training import adaptive, parse_pretrain_arguments, pretrain, sampling
from hf_vlmask.training.parsing import format_flags

FAMILY_NAMES = [family.model_types[0] for family in (*registry.list_model_families(), PooledImageFamily)]
# These share all the code under test with ViLT, except what test_transformers_families.py covers.
SLOW_FAMILY_NAMES = ("bridgetower", "flava", "modernvbert")
FAMILY_PARAMETERS = [
    pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW_FAMILY_NAMES)) for name in FAMILY_NAMES
]
SEARCH_SETTINGS = {"translation": {"num_beams": 1}, "retrieval": {"num_candidates": 2}}


@pytest.fixture(scope="module", autouse=True)
def registered_toy_family():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "_families", registry.list_model_families())
        register_model_family(PooledImageFamily)
        yield


@pytest.fixture(scope="module", params=FAMILY_PARAMETERS)
def family(request, registered_toy_family):
    return get_model_family(request.param)


@pytest.fixture(scope="module")
def model_settings(family, toy, tmp_path_factory):
    if family.model_types[0] == "seq2seq":
        directory = save_translator("t5", toy, tmp_path_factory.mktemp("translator"))
        return {"model_type": "seq2seq", "model_name_or_path": str(directory)}
    if family.image_input:
        return {"model_type": family.model_types[0], "config_overrides": get_tiny_overrides(family)}
    directory = save_text_model("bert", toy.tokenizer, tmp_path_factory.mktemp("text_model"))
    return {"model_type": family.model_types[0], "model_name_or_path": str(directory)}


@pytest.fixture(scope="module")
def data_settings(family, toy_dir, toy_images):
    return {"dataset": str(toy_dir)} | ({"images": str(toy_images)} if family.image_input == "pixels" else {})


@pytest.fixture(scope="module")
def data_flags(data_settings):
    return format_flags(data_settings)


@pytest.fixture(scope="module")
def build_flags(model_settings, data_flags):
    def build(output_directory, *options):
        flags = [*format_flags(model_settings), *data_flags, "--output_dir", output_directory, "--learning_rate", 3e-3]
        flags += ["--max_steps", 30, "--save_steps", 15, "--logging_steps", 10, "--per_device_train_batch_size", 8]
        return list(map(str, [*flags, "--max_eval_samples", 32, "--bf16", False, "--disable_tqdm", True, *options]))

    return build


@pytest.fixture(scope="module")
def pretrained(build_flags, tmp_path_factory):
    """The directory, the trainer and the result of a short run."""
    directory = tmp_path_factory.mktemp("pretrained")
    trainer, result = pretrain(*parse_pretrain_arguments(build_flags(directory)))
    AcceleratorState._reset_state(reset_partial_state=True)
    return directory, trainer, result


def load_batch(family, trainer):
    rows = [row | {"mask_key": (0, index)} for index, row in enumerate(trainer.train_dataset.select(range(8)))]
    batch = trainer.data_collator(rows)
    del batch["masking_counts"]
    return batch["labels"], family.build_packer(trainer.model)(batch).load("cpu")


def test_training_lowers_the_loss(family, pretrained):
    _, trainer, result = pretrained
    losses = [log["mlm_loss"] for log in trainer.state.log_history if "mlm_loss" in log]
    assert losses[-1] < losses[0] - 0.3
    assert result["metrics"]["eval_loss"] < losses[0]
    if family.image_input:
        assert result["metrics"]["eval_baseline_swapped_loss"] != result["metrics"]["eval_baseline_loss"]


def test_resumed_run_is_bit_identical(pretrained, build_flags, tmp_path):
    shutil.copytree(pretrained[0], tmp_path, dirs_exist_ok=True)
    interrupt_run(tmp_path, last_step=15)
    pretrain(*parse_pretrain_arguments(build_flags(tmp_path)))
    actual, expected = (load_file(directory / "model.safetensors") for directory in (tmp_path, pretrained[0]))
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


@pytest.mark.parametrize("strategy", ["variable_rate", "pmi", "adaptive"])
def test_corpus_and_training_strategies_select_at_their_rates(strategy, build_flags, tmp_path, monkeypatch):
    for name, value in {"UPDATE_STEPS": 2, "SAMPLE_SIZE": 16, "MAX_PREFETCHED_BATCHES": 1}.items():
        monkeypatch.setattr(adaptive, name, value)
    monkeypatch.setattr(sampling, "MAX_PREFETCHED_BATCHES", 1)
    flags = ["--strategy", strategy, "--max_steps", 6, "--save_strategy", "no", "--max_eval_samples", 4]
    trainer, result = pretrain(*parse_pretrain_arguments(build_flags(tmp_path, *flags)))
    expected = {"variable_rate": 0.65, "pmi": 0.15, "adaptive": 0.4}[strategy]
    assert result["masking"]["rate"] == pytest.approx(expected, abs=0.12)
    if strategy == "adaptive":
        assert trainer.token_statistics.get_scores(6).std() > 0


def test_lora_resumes_merges_and_loads_through_peft(family, pretrained, data_flags, tmp_path):
    flags = ["--model_type", family.model_types[0], "--model_name_or_path", pretrained[0], *data_flags]
    flags += ["--lora_rank", 2, "--lora_alpha", 8, "--max_steps", 4, "--save_steps", 2, "--learning_rate", 1e-2]
    flags += ["--per_device_train_batch_size", 8, "--max_eval_samples", 8, "--bf16", False, "--output_dir", tmp_path]
    trainer, _ = pretrain(*parse_pretrain_arguments(list(map(str, flags))))
    expected = load_file(tmp_path / "model.safetensors")
    initial = load_file(pretrained[0] / "model.safetensors")
    assert expected.keys() == initial.keys()
    assert {expected[name].equal(initial[name]) for name in initial} == {False, True}

    base, merged = (family.load_model("pretrain", directory) for directory in (pretrained[0], tmp_path))
    for model in (base, merged):
        family.configure_model(model, trainer.processing_class)
    adapted = PeftModel.from_pretrained(base, tmp_path / "adapter").merge_and_unload()
    torch.testing.assert_close(adapted.state_dict(), merged.state_dict())
    batch = load_batch(family, trainer)[1]
    logits = [family.compute_masked_logits(model.eval(), batch) for model in (merged, trainer.model)]
    torch.testing.assert_close(*logits, atol=1e-4, rtol=1e-4)

    interrupt_run(tmp_path, last_step=2)
    pretrain(*parse_pretrain_arguments(list(map(str, flags))))
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), expected, atol=0, rtol=0)


def test_accumulation_equals_one_large_batch(build_flags, tmp_path):
    strategy = {"format_version": 2, "name": "text_only_masks", "text_rule": {"type": "Rate", "rate": 0.3}}
    (tmp_path / "strategy.json").write_text(json.dumps(strategy | {"region_rule": {"type": "Rate", "rate": 0.0}}))
    options = ["--strategy", tmp_path / "strategy.json", "--max_steps", 1, "--warmup_steps", 0, "--optim", "sgd"]
    options += ["--learning_rate", 1.0, "--max_grad_norm", 0, "--train_sampling_strategy", "random"]
    weights = []
    for batch_size, step_count in ((8, 1), (2, 4)):
        sizes = ["--per_device_train_batch_size", batch_size, "--gradient_accumulation_steps", step_count]
        pretrain(*parse_pretrain_arguments(build_flags(tmp_path / str(step_count), *options, *sizes)))
        weights.append(load_file(tmp_path / str(step_count) / "model.safetensors"))
    torch.testing.assert_close(*weights, atol=1e-5, rtol=1e-4)


@torch.no_grad()
def test_loss_sum_is_the_cross_entropy_of_the_masked_logits(family, pretrained):
    model, (labels, batch) = pretrained[1].model.eval(), load_batch(family, pretrained[1])
    labels = labels[labels != -100]
    logits = family.compute_masked_logits(model, batch)[: len(labels)]
    assert family.count_targets(batch)["mlm"] == len(labels) > 0
    expected = torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
    torch.testing.assert_close(family.compute_loss_sums(model, batch)["mlm"], expected)


@torch.no_grad()
def test_saved_model_gives_the_same_logits(family, pretrained):
    directory, trainer, _ = pretrained
    loaded, (_, batch) = family.load_model("pretrain", directory), load_batch(family, trainer)
    family.configure_model(loaded, trainer.processing_class)
    actual, expected = (family.compute_masked_logits(model.eval(), batch) for model in (loaded, trainer.model))
    torch.testing.assert_close(actual, expected)
    assert loaded.config.masking_strategy["name"] == "baseline"
    assert loaded.config.extractor == getattr(trainer.data_collator.store, "extractor", None)


def test_each_task_fine_tunes_and_evaluates(family, pretrained, data_flags, vlmask, tmp_path):
    for task in sorted(family.tasks.keys() - {"pretrain"}):
        options = ["--task", task, "--model_name_or_path", pretrained[0], "--max_steps", 1, "--bf16", False]
        search = format_flags(SEARCH_SETTINGS.get(task, {}))
        vlmask("finetune", *options, *search, *data_flags, "--disable_tqdm", True, "--output_dir", tmp_path / task)
        output = tmp_path / f"{task}.json"
        vlmask("evaluate", tmp_path / task, *search, *data_flags, "--split", "validation", "--output", output)
        trained, scores = json.loads((tmp_path / task / "result.json").read_text()), json.loads(output.read_text())
        assert trained["model"]["model_type"] == family.model_types[0]
        assert scores["metrics"] == pytest.approx(
            {name: trained["metrics"][f"eval_{name}"] for name in scores["metrics"]}
        )
        assert scores["metrics"]


def test_probe_runs_with_each_image_ablation(family, pretrained, data_settings):
    model, data = MaskedModel.from_pretrained(pretrained[0]), ProbeData.load(**data_settings, max_sentences=12)
    results = [delta_image_loss(model, data, without=name) for name in (None, *family.image_ablations)]
    assert [result["settings"]["without"] for result in results] == [
        family.image_ablations[0],
        *family.image_ablations,
    ]
    assert np.ptp([result["metrics"]["loss_with_image"] for result in results]) < 1e-5
    assert len({result["metrics"]["loss_without_image"] for result in results}) == len(family.image_ablations)
    for name in {"removed", "zeroed", "swapped", "blurred"}.difference(family.image_ablations):
        with pytest.raises(InputError, match=family.image_ablations[0]):
            delta_image_loss(model, data, without=name)


def test_probe_commands_and_report(pretrained, data_flags, vlmask, tmp_path):
    for probe in ("delta-image-loss", "word-classes", "swapped-images", "prompts"):
        sample = [] if probe == "prompts" else ["--max_sentences", 12]
        vlmask("probe", probe, pretrained[0], *data_flags, *sample, "--output_dir", tmp_path / probe)
    vlmask("report", tmp_path, pretrained[0], "--output", tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text().count("<table") >= 5


def test_fill_mask_pipeline_returns_probabilities(family, pretrained, toy, toy_images):
    fill_mask, store = pipeline("visual-fill-mask", str(pretrained[0]), device="cpu"), toy.open_store()
    images = [
        str(toy_images / f"{key}.png") if family.image_input == "pixels" else store[key] for key in list(store)[:2]
    ]
    first, second = (fill_mask(image, "a [MASK]", top_k=10**4) for image in images)
    batched = fill_mask(images, ["a [MASK]", "a [MASK] holds her ball"], top_k=3, batch_size=2)[0]
    assert [choice["score"] for choice in batched] == pytest.approx(
        [choice["score"] for choice in first[:3]], abs=1e-5
    )
    assert sum(choice["score"] for choice in first) == pytest.approx(1, abs=1e-4)
    assert (first != second) == bool(family.image_input)


def test_card_is_written_and_the_model_is_uploaded(family, pretrained, hub, vlmask):
    card = ModelCard.load(pretrained[0] / "README.md")
    assert pretrained[1].model.config.model_type in card.data.tags
    scores = {result.metric_type: result.metric_value for result in card.data.eval_results}
    assert scores["loss"] == round(pretrained[2]["metrics"]["eval_loss"], 4)
    vlmask("push", pretrained[0], "owner/model")
    assert (
        hub.repos["models/owner/model"].files()["model.safetensors"]
        == (pretrained[0] / "model.safetensors").read_bytes()
    )


def test_study_compares_strategies(family, model_settings, data_settings, tmp_path):
    tasks = family.tasks.keys() & {"retrieval", "translation"}
    if not tasks:
        pytest.skip("a study scores a task")
    steps = {"max_steps": 1, "max_eval_samples": 8, "disable_tqdm": True}
    study = {
        **data_settings,
        "seeds": [0],
        "strategies": ["baseline", "whole_word"],
        "pretrain": steps | model_settings,
        "tasks": {task: steps | SEARCH_SETTINGS[task] for task in tasks},
        "probes": {"delta-image-loss": {"max_sentences": 8}, "prompts": None},
    }
    (tmp_path / "study.yaml").write_text(json.dumps(study))
    assert main(["compare", str(tmp_path / "study.yaml"), "--output_dir", str(tmp_path / "study")]) == 0
    assert json.loads((tmp_path / "study/result.json").read_text())["runs"] == {"planned": 2, "finished": 2}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("pretrain --model_type unknown", "Use one of lxmert_mlm, vtlm, vilt"),
        ("pretrain --model_type pooled_image --losses mlm", "--losses does not apply to --model_type pooled_image"),
        ("pretrain --model_type pooled_image --strategy people", "masks regions"),
        ("finetune --model_type pooled_image --task gqa", "gqa needs --model_type lxmert_mlm"),
    ],
)
def test_setting_of_another_family_is_rejected(flags, message, toy, toy_dir, vlmask, tmp_path):
    assert message in vlmask(*flags.split(), "--dataset", toy_dir, "--output_dir", tmp_path, fails=True)
