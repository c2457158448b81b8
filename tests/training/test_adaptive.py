"""The strategy `adaptive`. The contract suite runs it for every family."""

import json
import shutil

import numpy as np
import pytest
import torch
from corpus_cases import interrupt_run
from masking_cases import SENTENCE, TOKENIZER, make_row
from safetensors.torch import load_file

from hf_vlmask import DataCollatorForInformedMasking, InputError
from hf_vlmask.training import adaptive, sampling
from hf_vlmask.training.parsing import TOY_TASK_MODEL

FLAGS = ["--strategy", "adaptive", "--bf16", False]


def test_run_is_independent_of_workers_and_resumes(run, tmp_path, monkeypatch):
    for name, value in {"UPDATE_STEPS": 5, "SAMPLE_SIZE": 16, "MAX_PREFETCHED_BATCHES": 4}.items():
        monkeypatch.setattr(adaptive, name, value)
    monkeypatch.setattr(sampling, "MAX_PREFETCHED_BATCHES", 4)
    flags = [*FLAGS, "--max_steps", 22, "--save_steps", 12]
    trainer, _ = run("first", *flags)
    assert (trainer.token_statistics.get_scores(19) != trainer.token_statistics.get_scores(20)).any()
    run("workers", *flags, "--dataloader_num_workers", 2)
    shutil.copytree(tmp_path / "first", tmp_path / "resumed")
    interrupt_run(tmp_path / "resumed", last_step=12)
    run("resumed", *flags)
    expected = load_file(tmp_path / "first/model.safetensors")
    for name in ("workers", "resumed"):
        torch.testing.assert_close(load_file(tmp_path / name / "model.safetensors"), expected, atol=0, rtol=0)


@pytest.mark.slow
def test_objects_become_more_likely_than_stop_words(run):
    flags = ["--max_steps", 300, "--per_device_train_batch_size", 32, "--learning_rate", 3e-3, "--losses", "mlm"]
    trainer, _ = run("run", *FLAGS, *flags, "--logging_steps", 50, "--config_overrides", json.dumps(TOY_TASK_MODEL))
    first, *_, last = (log for log in trainer.state.log_history if "masked/rate" in log)
    assert first["masked/object_rate"] == pytest.approx(first["masked/stop_rate"], abs=0.04)
    assert last["masked/object_rate"] > 1.5 * last["masked/stop_rate"]


def test_scores_are_uniform_until_a_token_has_a_positive_statistic():
    for sums, counts in (([0, 0], [0, 0]), ([-1, -2], [1, 1])):
        assert adaptive.compute_token_scores(np.array(sums, float), np.array(counts, float)).tolist() == [1, 1]


def test_rows_without_statistics_and_deep_prefetching_are_rejected(run):
    row = {name: value for name, value in make_row(SENTENCE).items() if name != "token_scores"}
    with pytest.raises(InputError, match="MaskingTrainer"):
        DataCollatorForInformedMasking(TOKENIZER, "adaptive")([row])
    with pytest.raises(InputError, match="dataloader_prefetch_factor"):
        run("run", *FLAGS, "--dataloader_num_workers", 1, "--dataloader_prefetch_factor", 50)
