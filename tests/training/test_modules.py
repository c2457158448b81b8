"""Freezing, learning rates and LoRA by module. The contract suite tests LoRA for every family."""

import re

import pytest
import torch
from safetensors.torch import load_file

from hf_vlmask.training import parse_pretrain_arguments, pretrain

POOLER, LAYER = "lxmert.pooler.dense.weight", "lxmert.encoder.layer.0.output.dense.weight"
SGD_STEP = ["--max_steps", 1, "--warmup_steps", 0, "--optim", "sgd", "--learning_rate", 0.5, "--bf16", False]


@pytest.fixture
def run_pretraining(pretrain_flags, tmp_path):
    def run(name, *flags):
        pretrain(*parse_pretrain_arguments(list(map(str, pretrain_flags(tmp_path / name, *SGD_STEP, *flags)))))
        return load_file(tmp_path / name / "model.safetensors")

    return run


def test_frozen_modules_keep_their_weights(run_pretraining):
    initial = run_pretraining("initial", "--do_train", False)
    trained = run_pretraining("run", "--freeze_modules", "*.embeddings", "lxmert.encoder.layer")
    is_unchanged = {name: trained[name].equal(initial[name]) for name in initial}
    assert all(value for name, value in is_unchanged.items() if ".embeddings." in name or ".encoder.layer." in name)
    assert not is_unchanged[POOLER]


def test_update_is_proportional_to_the_last_matching_learning_rate(run_pretraining):
    initial, plain = run_pretraining("initial", "--do_train", False), run_pretraining("plain")
    scaled = run_pretraining("scaled", "--module_learning_rates", "lxmert=1.0", "*.pooler=2.0")
    for name, factor in ((POOLER, 4), (LAYER, 2), ("cls.predictions.bias", 1)):
        expected = factor * (plain[name] - initial[name])
        assert expected.any()
        torch.testing.assert_close(scaled[name] - initial[name], expected, atol=1e-6, rtol=1e-3)


def test_lora_adapts_its_targets_keeps_the_best_checkpoint_and_uploads(
    run_pretraining, vlmask, toy_dir, hub, tmp_path
):
    initial, run = run_pretraining("initial", "--do_train", False), tmp_path / "run"
    flags = ["--task", "retrieval", "--model_name_or_path", tmp_path / "initial", "--dataset", toy_dir]
    flags += ["--lora_rank", 2, "--max_steps", 2, "--eval_steps", 1, "--max_eval_samples", 20, "--warmup_steps", 0]
    vlmask("finetune", *flags, "--lora_target_modules", "*.query", "--learning_rate", 0.01, "--output_dir", run)
    trained = load_file(run / "model.safetensors")
    changed = {name for name in trained if name.startswith("lxmert.") and not trained[name].equal(initial[name])}
    assert {name.split(".")[-2] for name in changed if not re.search("pooler|visn_fc", name)} == {"query"}
    update = trained[name := "lxmert.encoder.layer.0.attention.self.query.weight"] - initial[name]
    assert torch.linalg.matrix_rank(update, rtol=1e-2) == 2
    vlmask("push", run, "owner/model")
    files = hub.repos["models/owner/model"].files()
    assert files["adapter/adapter_model.safetensors"] == (run / "adapter/adapter_model.safetensors").read_bytes()
    assert str(tmp_path).encode() not in files["adapter/adapter_config.json"]

    checkpoint = next(run.glob("checkpoint-*"))
    flags = ["--task", "retrieval", "--dataset", toy_dir, "--do_train", False, "--max_eval_samples", 8]
    vlmask("finetune", *flags, "--model_name_or_path", checkpoint, "--output_dir", tmp_path / "merged")
    assert load_file(tmp_path / "merged/model.safetensors").keys() == trained.keys()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--freeze_modules encoder", "Choose from lxmert, lxmert.embeddings, lxmert.encoder"),
        ("--freeze_modules *", "Every weight is frozen"),
        ("--module_learning_rates lxmert", "MODULE=RATE"),
        ("--module_learning_rates lxmert=0", "positive rate"),
        ("--module_learning_rates lxmert.pooler=1e-3 --freeze_modules lxmert", "which is frozen"),
        ("--lora_alpha 4", "needs --lora_rank"),
        ("--lora_rank 4", "not pretrained"),
    ],
)
def test_invalid_module_settings_are_rejected(flags, message, vlmask, pretrain_flags, tmp_path):
    assert message in vlmask("pretrain", *pretrain_flags(tmp_path, *flags.split()), fails=True)
