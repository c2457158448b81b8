"""Several processes and several nodes produce the same results as one process."""

import json
import shutil

import pytest
import step_cases
import torch
from capture_stub import use_capture_stub
from forking import run_ranks
from launching import (
    EXAMPLES,
    assert_same_weights,
    build_launch_command,
    find_free_port,
    finish,
    python,
    read_result,
    start,
)
from step_cases import CASES, TWO_PROCESS_SPLITS, compute_reference_step, run_trainer_step

NO_DROPOUT = ["--config_overrides", "hidden_dropout_prob=0.0,attention_probs_dropout_prob=0.0"]
FLOAT32 = ["--use_cpu", "--bf16", False]


def assert_same_step(step, expected):
    torch.testing.assert_close(step, expected, atol=1e-5, rtol=1e-6)


@pytest.fixture(scope="module")
def two_process_steps(toy, toy_dir, tmp_path_factory):
    directory = tmp_path_factory.mktemp("steps")
    run_ranks(step_cases.__file__, toy_dir, directory)
    world_sizes, steps = zip(*(torch.load(directory / f"{rank}.pt") for rank in range(2)), strict=True)
    assert world_sizes == (2, 2)
    return steps


@pytest.mark.parametrize("case", CASES)
def test_accumulation_matches_full_batch_gradients(case, toy, tmp_path):
    expected = compute_reference_step(case, toy)
    for split in ((12, 1), (6, 2), (5, 3), (1, 12)):
        assert_same_step(run_trainer_step(case, toy, tmp_path, *split)[0], expected)
    with use_capture_stub():
        for split in ((12, 1), (5, 3), (1, 12)):
            assert_same_step(run_trainer_step(case, toy, tmp_path, *split)[0], expected)


@pytest.mark.parametrize("case", CASES)
def test_two_processes_match_full_batch_gradients(case, toy, two_process_steps):
    expected = compute_reference_step(case, toy)
    for steps in two_process_steps:
        for split in TWO_PROCESS_SPLITS:
            assert_same_step(steps[case, split][0], expected)
            assert_same_step(steps[case, split, "stub"][0], expected)


def test_two_processes_use_different_random_numbers(two_process_steps):
    first, second = (steps["lxmert", (6, 1)][1] for steps in two_process_steps)
    assert len({*first, *second}) == 6


def launch_two_nodes(*arguments):
    """Run two `accelerate launch` commands, each with one process."""
    port = find_free_port()
    nodes = [
        start(
            *build_launch_command("multi_machine", "--num_processes", 2, "--machine_rank", rank, port=port), *arguments
        )
        for rank in range(2)
    ]
    outputs = [finish(node, fails=None) for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0], "\n".join(outputs)


@pytest.mark.slow
def test_two_nodes_match_one_process_with_accumulation(pretrain_flags, vlmask, tmp_path):
    flags = [*FLOAT32, *NO_DROPOUT, "--data_fraction", 0.02, "--max_steps", 6, "--save_steps", 3]  # Three batches.
    flags += ["--optim", "sgd", "--learning_rate", 0.1, "--max_eval_samples", 45, "--per_device_eval_batch_size", 8]
    launch_two_nodes(EXAMPLES / "run_pretrain.py", *pretrain_flags(tmp_path / "two", *flags))
    one_process = pretrain_flags(tmp_path / "one", *flags, "--gradient_accumulation_steps", 2)
    vlmask("pretrain", *one_process)
    one, two = read_result(tmp_path / "one"), read_result(tmp_path / "two")
    assert (one["processes"], two["processes"]) == (1, 2)
    assert_same_weights(tmp_path / "two", tmp_path / "one", 1e-5)
    assert two["masking"] == one["masking"]
    for name in ("train_loss", "eval_loss", "eval_noun_loss", "eval_noun_swapped_top5"):
        assert two["metrics"][name] == pytest.approx(one["metrics"][name], abs=1e-5)

    shutil.copytree(tmp_path / "two/checkpoint-3", tmp_path / "fewer/checkpoint-3")
    (output,) = run_ranks(EXAMPLES / "run_pretrain.py", *one_process, "--output_dir", tmp_path / "fewer", world_size=1)
    assert "Resuming from" in output
    assert_same_weights(tmp_path / "fewer", tmp_path / "one", 1e-5)


def test_nodes_without_shared_storage_require_save_on_each_node(pretrain_flags, tmp_path):
    directories = [tmp_path / "first", tmp_path / "second"]
    for directory in directories:
        directory.mkdir()
    command = [EXAMPLES / "run_pretrain.py", *pretrain_flags("run", "--use_cpu", "--save_steps", 2)]
    assert all("--save_on_each_node" in output for output in run_ranks(*command, directories=directories, fails=True))

    run_ranks(*command, "--save_on_each_node", directories=directories)
    shutil.copytree(directories[0] / "run", tmp_path / "uninterrupted")
    for name in ("first/run/result.json", "second/run/result.json", "second/run/checkpoint-4/run_identity.json"):
        (tmp_path / name).unlink()
    outputs = run_ranks(*command, "--save_on_each_node", directories=directories)
    assert all("Resuming from run/checkpoint-2" in output for output in outputs)
    assert_same_weights(directories[1] / "run", tmp_path / "uninterrupted")


def test_nodes_with_different_arguments_both_fail(pretrain_flags, tmp_path):
    command = [EXAMPLES / "run_pretrain.py", *pretrain_flags(tmp_path, "--use_cpu")]
    for output in run_ranks(*command, directories=[tmp_path] * 2, last_rank_arguments=["--seed", 1], fails=True):
        assert "seed is 42 in process 0, and 1 in process 1" in output


def test_nodes_that_evaluate_different_models_both_fail(pretrain_flags, toy_dir, vlmask, tmp_path):
    directories = [tmp_path / "first", tmp_path / "second"]
    for seed, directory in enumerate(directories):
        vlmask("finetune", *pretrain_flags(directory / "tuned", "--task", "gqa", "--do_train", False, "--seed", seed))
    command = ["-m", "hf_vlmask", "evaluate", "tuned", "--dataset", toy_dir, "--device", "cpu"]
    assert all("disagree: the model" in output for output in run_ranks(*command, directories=directories, fails=True))
    assert all(
        "disagree: split" in output
        for output in run_ranks(
            *command, directories=directories, last_rank_arguments=["--split", "train"], fails=True
        )
    )


@pytest.mark.parametrize("task", ["retrieval", "translation"])
def test_two_processes_finetune_and_evaluate_like_one(task, pretrain_flags, vtlm_flags, toy_dir, vlmask, tmp_path):
    flags = ["--task", task, *FLOAT32, *NO_DROPOUT, "--optim", "sgd", "--learning_rate", 0.1]
    flags += ["--max_eval_samples", 45, "--per_device_eval_batch_size", 8]
    if task == "translation":
        make_flags, flags = vtlm_flags, [*flags, "--num_beams", 2, "--config_overrides", "visual_dropout_prob=0.0"]
    else:
        make_flags = pretrain_flags
        flags += ["--num_candidates", 7, "--config_overrides", "initializer_range=0.3"]
    run_ranks(EXAMPLES / "run_finetune.py", *make_flags(tmp_path / "two", *flags))
    vlmask("finetune", *make_flags(tmp_path / "one", *flags, "--gradient_accumulation_steps", 2))
    assert read_result(tmp_path / "two")["processes"] == 2
    assert_same_weights(tmp_path / "two", tmp_path / "one", 1e-5)
    one, two = (
        {key: value for key, value in read_result(tmp_path / name)["metrics"].items() if not is_timing(key)}
        for name in ("one", "two")
    )
    assert two == pytest.approx(one, abs=1e-5)

    evaluate = ["evaluate", tmp_path / "two", "--dataset", toy_dir, "--device", "cpu", "--batch_size", 7, "--output"]
    output = "".join(run_ranks("-m", "hf_vlmask", *evaluate, tmp_path / "two.json"))
    vlmask(*evaluate, tmp_path / "one.json")
    assert json.loads((tmp_path / "two.json").read_text()) == json.loads((tmp_path / "one.json").read_text())
    assert output.count("test: ") == 1


def is_timing(metric):
    return metric.endswith(("time", "per_second", "epoch"))


@pytest.mark.slow
def test_only_main_process_prepares_data(tmp_path):
    python(
        *build_launch_command(),
        "-m",
        "hf_vlmask",
        "prepare",
        "toy",
        "--num_images",
        40,
        "--output_dir",
        tmp_path / "data",
    )
    assert [path.name for path in tmp_path.iterdir()] == ["data"]


@pytest.mark.slow
def test_adaptive_masks_token_budgets_and_averaging_are_independent_of_processes(vlmask, pretrain_flags, tmp_path):
    flags = [*FLOAT32, *NO_DROPOUT, "--strategy", "adaptive", "--max_tokens_per_batch", 40, "--max_steps", 110]
    flags += ["--average_last_checkpoints", 2, "--save_steps", 100, "--optim", "sgd", "--learning_rate", 0.01]
    vlmask("pretrain", *pretrain_flags(tmp_path / "one", *flags, "--gradient_accumulation_steps", 2))
    command = build_launch_command("multi_cpu", "--num_processes", 2)
    python(*command, EXAMPLES / "run_pretrain.py", *pretrain_flags(tmp_path / "two", *flags))
    one, two = (read_result(tmp_path / name) for name in ("one", "two"))
    assert (two["processes"], two["masking"]) == (2, one["masking"])
    assert_same_weights(tmp_path / "two", tmp_path / "one", tolerance=1e-4)
