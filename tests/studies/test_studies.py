"""`vlmask compare`, on tiny models."""

import json
import shlex
import shutil
import signal
import time
import weakref
from dataclasses import replace

import pytest
import torch
import yaml
from filelock import FileLock
from launching import EXAMPLES, assert_same_weights, finish, read_result, start, weights

from hf_vlmask import train_tokenizer
from hf_vlmask.cli import main
from hf_vlmask.files import read_settings
from hf_vlmask.preparation import prepare_toy
from hf_vlmask.studies import Study
from hf_vlmask.training import (
    FinetuneSettings,
    MaskingTrainer,
    build_arguments,
    parse_finetune_arguments,
    parse_pretrain_arguments,
)

SIZES = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 32}
LXMERT = SIZES | {"l_layers": 1, "r_layers": 1, "x_layers": 1}
FEW_STEPS = {"max_steps": 3, "per_device_train_batch_size": 8, "max_eval_samples": 8, "use_cpu": True}


def write_study(path, toy_dir, **changes):
    content = {
        "dataset": str(toy_dir),
        "seeds": [3],
        "pretrain": FEW_STEPS | {"config_overrides": LXMERT, "losses": ["mlm"]},
        "strategies": ["baseline"],
        "tasks": {"vqa": FEW_STEPS | {"eval_strategy": "no"}},
    }
    path.write_text(yaml.safe_dump(content | changes, sort_keys=False))
    return path


GRID = {
    "seeds": [3, 4],
    "data_fractions": [0.5],
    "strategies": {
        "baseline": None,
        "objects": None,
        "untrained": {"strategy": "objects", "do_train": False},
        "untrained_too": {"strategy": "span", "do_train": False},
    },
    "probes": {"delta-image-loss": {"max_sentences": 20}, "prompts": {"prompt": ["a [MASK]", "the [MASK]"]}},
}


@pytest.fixture(scope="module")
def finished(toy, toy_dir, tmp_path_factory):
    directory = tmp_path_factory.mktemp("finished")
    assert (
        main(
            [
                "compare",
                str(write_study(directory / "study.yaml", toy_dir, **GRID)),
                f"--output_dir={directory / 'out'}",
            ]
        )
        == 0
    )
    return directory / "out"


@pytest.fixture
def study_copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "out")


@pytest.fixture
def compare(vlmask, toy, toy_dir, tmp_path):
    def run(*flags, fails=False, **changes):
        study = write_study(tmp_path / "study.yaml", toy_dir, **changes)
        return vlmask("compare", study, "--output_dir", tmp_path / "out", *flags, fails=fails)

    return run


def get_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*.safetensors")}


@pytest.mark.slow
def test_logged_command_reproduces_weights_in_new_process(finished, tmp_path):
    run = finished / "runs/objects-0.5-seed4"
    command = shlex.split((run / "pretrained.log").read_text().splitlines()[0])
    assert {"--seed=4", "--subset_seed=4", "--data_fraction=0.5", "--strategy=objects"} <= set(command)
    threads = {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    finish(start("-m", "hf_vlmask", *command[1:], "--output_dir", tmp_path, environment=threads))
    assert_same_weights(tmp_path, run / "pretrained")


@pytest.mark.parametrize("name", ["vqa-test.json", "delta-image-loss", "prompts"])
def test_logged_analysis_command_reproduces_result(finished, vlmask, tmp_path, name):
    run = finished / "runs/objects-0.5-seed4"
    command = shlex.split((run / f"{name}.log").read_text().splitlines()[0])
    vlmask(*command[1:-1], command[-1].replace(str(run), str(tmp_path)))
    path = name if name.endswith(".json") else f"{name}/result.json"
    assert json.loads((tmp_path / path).read_text()) == json.loads((run / path).read_text())


def test_strategies_of_one_seed_share_initial_weights_and_subset(finished):
    runs = finished / "runs"
    assert_same_weights(runs / "untrained-0.5-seed3/pretrained", runs / "untrained_too-0.5-seed3/pretrained")
    first, second = (weights(runs / f"untrained-0.5-seed{seed}/pretrained") for seed in (3, 4))
    assert not all(torch.equal(first[name], second[name]) for name in first)
    losses = [
        read_result(runs / f"{name}-0.5-seed3/pretrained")["metrics"]["eval_loss"] for name in GRID["strategies"]
    ]
    assert losses[2] == losses[3] != losses[0]  # So the evaluation's masks do not depend on the strategy.
    for stage in ("pretrained", "finetuned-vqa"):
        settings = [read_result(path)["settings"] for path in runs.glob(f"*-seed4/{stage}")]
        assert [(item["data_fraction"], item["subset_seed"]) for item in settings] == [(0.5, 4)] * 4


def test_saved_toy_corpus_is_reported_as_synthetic(finished):
    assert "The data is the synthetic toy corpus." in (finished / "tables.md").read_text()


def test_comparison_contains_scores_of_every_run(finished):
    rows = {row["strategy"]: row for row in read_result(finished)["tasks"][0]["rows"]}
    for strategy, row in rows.items():
        runs = {str(seed): finished / f"runs/{strategy}-0.5-seed{seed}" for seed in (3, 4)}
        scores = {seed: json.loads((run / "vqa-test.json").read_text())["metrics"] for seed, run in runs.items()}
        assert row["by_seed"] == {seed: item["accuracy"] for seed, item in scores.items()}
        gaps = [read_result(run / "delta-image-loss")["metrics"]["gap"] for run in runs.values()]
        assert row["probes"]["gap"]["mean"] == pytest.approx(sum(gaps) / 2)
        classes = [item for run in runs.values() for item in read_result(run / "delta-image-loss")["classes"]]
        on_stop_words = [item["gap"] for item in classes if item["name"] == "stop"]
        assert row["probes"]["stop_gap"]["mean"] == pytest.approx(sum(on_stop_words) / 2)
        prompts = [prompt for run in runs.values() for prompt in read_result(run / "prompts")["prompts"]]
        at_5 = [prompt["curves"]["image"]["precision"][4] for prompt in prompts]
        assert row["probes"]["precision_image"]["mean"] == pytest.approx(100 * sum(at_5) / 4)
    for name in ("report.html", "tables.md", "tables.tex"):
        assert "Prompt P@5" in (finished / name).read_text()
    assert (finished / "report_figures/1-scores.svg").exists()


def test_second_call_does_not_train(study_copy, compare):
    before, tables = get_modification_times(study_copy), (study_copy / "tables.md").read_text()
    assert "8 of 8 runs" in compare(**GRID)
    assert (get_modification_times(study_copy), (study_copy / "tables.md").read_text()) == (before, tables)


def test_result_files_mark_runs_finished_and_contain_no_text_or_path(finished, compare, toy_dir, tmp_path):
    shutil.copytree(finished / "results", tmp_path / "out/results")
    compare("--report_only", **GRID | {"dataset": "elsewhere/"})
    assert (tmp_path / "out/tables.md").read_text() == (finished / "tables.md").read_text()
    compare(**GRID)
    assert not (tmp_path / "out/runs").exists()
    text = "".join(path.read_text() for path in (finished / "results").iterdir())
    assert not any(word in text for word in (str(toy_dir.parent), str(finished.parent), "what color"))


def test_changed_split_repeats_only_evaluation(study_copy, compare):
    before, tasks = (
        get_modification_times(study_copy),
        {"vqa": FEW_STEPS | {"eval_strategy": "no", "split": "validation"}},
    )
    assert "vqa, validation split" in compare("--run", "objects-0.5-seed3", **GRID, tasks=tasks)
    assert get_modification_times(study_copy) == before
    assert "8 of 8 runs" in compare("--report_only", **GRID)


@pytest.mark.parametrize("results_kept", [True, False])
def test_changed_settings_or_data_are_rejected(study_copy, compare, tmp_path, results_kept):
    if not results_kept:
        shutil.rmtree(study_copy / "results")
    before = get_modification_times(study_copy)
    faster = {"vqa": FEW_STEPS | {"eval_strategy": "no", "learning_rate": 0.5}}
    assert "learning_rate was unset, and is 0.5" in compare(**GRID, tasks=faster, fails=True)
    higher = GRID["strategies"] | {"baseline": {"mask_rate": 0.4}}
    assert "strategy.text_rule was" in compare(**GRID | {"strategies": higher}, fails=True)
    prepare_toy(tmp_path / "other", num_images=24)
    assert "its data, features, tokenizer or another file differs" in compare(
        **GRID, dataset=str(tmp_path / "other"), fails=True
    )
    assert get_modification_times(study_copy) == before


def test_changed_probe_is_executed_again(study_copy, compare):
    before, run = get_modification_times(study_copy), "objects-0.5-seed3"
    assert "1 of 8 runs" in compare("--run", run, **GRID | {"probes": {"delta-image-loss": {"max_sentences": 7}}})
    assert read_result(study_copy / "runs" / run / "delta-image-loss")["data"]["sample"]["max_sentences"] == 7
    assert get_modification_times(study_copy) == before


def test_changed_weights_invalidate_dependent_steps(study_copy, compare):
    run, other = study_copy / "runs/objects-0.5-seed3", study_copy / "runs/untrained-0.5-seed3"
    shutil.copy(other / "pretrained/model.safetensors", run / "pretrained")  # As if trained again on another machine.
    changes = GRID | {"probes": {"delta-image-loss": {"max_sentences": 7}}}
    assert "has the scores of another objects-0.5-seed3/pretrained" in compare(
        "--run", run.name, **changes, fails=True
    )
    (study_copy / f"results/{run.name}.json").unlink()
    assert "finetuned-vqa was made from another" in compare("--run", run.name, **GRID, fails=True)
    shutil.rmtree(run / "finetuned-vqa")
    compare(**GRID)
    actual, expected = (json.loads((item / "vqa-test.json").read_text())["examples"] for item in (run, other))
    gaps = [read_result(item / "delta-image-loss")["metrics"] for item in (run, other)]
    assert actual == expected and gaps[0] == gaps[1]


def test_inputs_are_identified_by_weights_and_tokenizer(finished, compare, toy, tmp_path):
    first, moved = (shutil.copytree(finished / "runs/objects-0.5-seed3/pretrained", tmp_path / name) for name in "ab")
    compare(pretrain=FEW_STEPS | {"model_name_or_path": str(first)})
    assert str(tmp_path) not in (tmp_path / "out/results/baseline-1-seed3.json").read_text()
    pretrain = FEW_STEPS | {"model_name_or_path": str(moved)}
    assert "1 of 1 runs" in compare(pretrain=pretrain)
    replace(toy, tokenizer=train_tokenizer(["a ball"], 50)).save(tmp_path / "other")
    assert "differs" in compare(pretrain=pretrain, dataset=str(tmp_path / "other"), fails=True)
    shutil.copy(finished / "runs/objects-0.5-seed4/pretrained/model.safetensors", moved)
    assert "differs" in compare(pretrain=pretrain, fails=True)


def test_crash_does_not_stop_other_runs_and_untrained_model_resumes(compare, monkeypatch, tmp_path):
    def run_out_of_memory(trainer):
        monkeypatch.undo()
        raise torch.OutOfMemoryError("No room.")

    monkeypatch.setattr(MaskingTrainer, "evaluate", run_out_of_memory)
    strategies = {"span": {"do_train": False}, "baseline": None}
    output = compare(strategies=strategies, fails=True)
    assert "OutOfMemoryError: No room." in output and "1 of 2 runs have finished" in output
    assert "Traceback" in (tmp_path / "out/runs/span-1-seed3/pretrained.log").read_text()
    assert "2 of 2 runs" in compare(strategies=strategies)


def test_step_frees_models_of_earlier_steps(compare, monkeypatch):
    create, models, live_counts = MaskingTrainer.__init__, [], []

    def record_model(trainer, *arguments, **options):
        create(trainer, *arguments, **options)
        live_counts.append(sum(model() is not None for model in models))
        models.append(weakref.ref(trainer.model))
        trainer.cycle = trainer  # So that only a collection frees it.

    monkeypatch.setattr(MaskingTrainer, "__init__", record_model)
    compare(strategies=["baseline", "objects", "span"])
    assert live_counts == [0] * 6  # Each run pretrains and fine-tunes.


def test_preset_name_overrides_recipe_and_null_unsets(toy_dir, tmp_path):
    (tmp_path / "span.yaml").write_text("strategy: span\nmask_rate: 0.3")
    strategies = {"baseline": {"recipe": "span.yaml", "mask_rate": None}, "mine": {"recipe": "span.yaml"}}
    task = {"recipe": str(EXAMPLES / "configs/vqa_bitton.yaml"), "early_stopping_patience": None, "dataset": None}
    runs = Study(write_study(tmp_path / "study.yaml", toy_dir, strategies=strategies, tasks={"gqa": task})).runs
    settings = [parse_pretrain_arguments(run.pretraining.format_command(tmp_path)[1:])[0] for run in runs]
    assert [(item.strategy, item.mask_rate) for item in settings] == [("baseline", None), ("span", 0.3)]
    tuning, args = parse_finetune_arguments(runs[0].evaluations["gqa"].model.format_command(tmp_path)[1:])
    assert (tuning.task, tuning.dataset, args.early_stopping_patience) == ("gqa", str(toy_dir), None)
    assert build_arguments(FinetuneSettings, runs[0].evaluations["gqa"].model.resolve_paths(tmp_path))[0] == tuning


def test_printed_commands_execute_unfinished_runs(study_copy, vlmask, toy_dir, tmp_path):
    study = write_study(
        tmp_path / "my study; $x.yaml", toy_dir, **GRID | {"seeds": [3, 5], "strategies": ["baseline"]}
    )
    command = vlmask("compare", study, "--output_dir", study_copy, "--commands")
    assert not (study_copy / "runs/baseline-0.5-seed5").exists()
    assert "2 of 2 runs" in vlmask(*shlex.split(command)[1:])
    assert vlmask("compare", study, "--output_dir", study_copy, "--commands") == ""


def test_run_locked_by_another_process_is_skipped(compare, tmp_path):
    (tmp_path / "out/runs/baseline-1-seed3").mkdir(parents=True)
    with FileLock(tmp_path / "out/runs/baseline-1-seed3/run.lock"):
        assert "1 of 2 runs" in compare(seeds=[3, 4])
    assert [path.name for path in (tmp_path / "out/results").iterdir()] == ["baseline-1-seed4.json"]


def test_failed_run_does_not_stop_others_and_can_be_retried(compare):
    output = compare(strategies={"people": {"people": ["unicorn"]}, "baseline": None}, fails=True)
    assert "1 of 2 runs failed. The first was people-1-seed3" in output and "1 of 2 runs have finished" in output
    assert "2 of 2 runs" in compare(strategies=["people", "baseline"])


@pytest.mark.slow
def test_image_need_uses_same_subset_and_counts_its_duration(compare, tmp_path):
    pretrain = read_settings(EXAMPLES / "studies/toy.yaml")["pretrain"] | {"learning_rate": 1e-3}  # It uses the image.
    strategies = {"image_need": {"image_need_from": {"strategy": "baseline", "max_sentences": 200}}, "baseline": None}
    compare("--run", "image_need-0.5-seed3", strategies=strategies, pretrain=pretrain, data_fractions=[0.5])
    source = tmp_path / "out/runs/baseline-0.5-seed3"
    probed = read_result(next(source.glob("image-need-*/")))["data"]
    assert (probed["split"], probed["sample"]) == (
        "train",
        {"max_sentences": 200, "data_fraction": 0.5, "subset_seed": 3},
    )
    steps = json.loads((tmp_path / "out/results/image_need-0.5-seed3.json").read_text())["steps"]
    seconds = [step["seconds"] for name, step in steps.items() if "/pretrained" in name or "/image-need" in name]
    row, _ = read_result(tmp_path / "out")["tasks"][0]["rows"]
    assert len(seconds) == 3 and row["pretraining_minutes"]["mean"] == pytest.approx(sum(seconds) / 60)
    before = get_modification_times(source / "pretrained")
    compare(strategies=strategies, pretrain=pretrain, data_fractions=[0.5])
    assert get_modification_times(source / "pretrained") == before


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
@pytest.mark.slow
def test_killed_study_resumes_to_same_weights(compare, toy_dir, tmp_path, number):
    pretrain = FEW_STEPS | {"config_overrides": LXMERT, "max_steps": 30, "save_steps": 10}
    study, run = write_study(tmp_path / "study.yaml", toy_dir, pretrain=pretrain), "runs/baseline-1-seed3"
    threads = {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    process = start("-m", "hf_vlmask", "compare", study, "--output_dir", tmp_path / "out", environment=threads)
    while process.poll() is None and not any((tmp_path / "out" / run).glob("*/checkpoint-*/run_identity.json")):
        time.sleep(0.005)
    process.send_signal(number)
    finish(process, fails=True)
    assert not (tmp_path / "out" / run / "pretrained/result.json").exists()
    compare(pretrain=pretrain)
    assert main(["compare", str(study), f"--output_dir={tmp_path / 'uninterrupted'}"]) == 0
    assert_same_weights(tmp_path / "out" / run / "finetuned-vqa", tmp_path / "uninterrupted" / run / "finetuned-vqa")
    (row,) = read_result(tmp_path / "out")["tasks"][0]["rows"]
    assert (row["pretraining_minutes"] is None) == (number == signal.SIGKILL)


def test_output_of_another_command_is_not_replaced(compare, run, tmp_path):
    _, result = run("out")
    assert "is not a study's" in compare(fails=True)
    assert read_result(tmp_path / "out")["metrics"] == result["metrics"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"Seeds": [1]}, "Did you mean 'seeds'?"),
        ({"seeds": [1, 1]}, "seeds: 1 appears twice"),
        ({"seeds": "0, 1"}, "seeds is '0, 1'"),
        ({"seeds": 3}, "Write them as [0, 1, 2]"),
        ({"seeds": list(range(10_001))}, "the limit is 10,000"),
        ({"data_fractions": [25]}, "For 25%: 0.25"),
        ({"strategies": None}, "needs strategies"),
        ({"strategies": ["objects"]}, "the baseline 'baseline' is not among"),
        ({"strategies": ["baseline", "objcts"]}, "pretraining of objcts: Unknown strategy"),
        ({"strategies": ["baseline", "../up"]}, "will name a directory"),
        ({"strategies": ["baseline", "Baseline"]}, "'Baseline' appears twice"),
        ({"strategies": ["baseline", "image_need"]}, "takes `image_need_from: STRATEGY`"),
        ({"strategies": {"baseline": {"image_need_from": "baseline"}}}, "needs no probe itself"),
        ({"strategies": {"baseline": {"seed": 1}}}, "strategies: baseline: the study sets seed"),
        ({"strategies": {"baseline": {"mask_rte": 1}}}, "Did you mean 'mask_rate'?"),
        ({"strategies": {"baseline": {"mask_rate": 40}}}, "For 15%, write 0.15"),
        ({"pretrain": {"recipe": "none.yaml"}}, "pretrain: there is no"),
        ({"tasks": ["vqaa"]}, "tasks: vqaa: Unknown task"),
        ({"tasks": {"vqa": {"max_steps": "many"}}}, "finetuned-vqa: --max_steps cannot be 'many'"),
        ({"tasks": {"vqa": {"scores": ["bleu"]}}}, "Choose from accuracy"),
        ({"tasks": {"vqa": {"split": "dev"}}}, "has no 'dev' split"),
        ({"tasks": {"vqa": {"dataset": "./missing"}}}, "missing"),
        ({"tasks": ["translation"]}, "translation needs --model_type vtlm"),
        ({"probes": {"prompts": {"max_imags": 3}}}, "unknown setting 'max_imags'. Did you mean 'max_images'?"),
        ({"strategies": {"baseline": None, "span": {"finetune": {"num_candidates": 2}}}}, "would not be comparable"),
        ({"tasks": {"vqa": {"config_overrides": {"hiden_size": 2}}}}, "cannot set hiden_size"),
        ({"tasks": {"vqa": {"dataset": 2017}}}, "2017"),
        ({"probes": {"prompts": {"bf16": "maybe"}}}, "--bf16 cannot be 'maybe'"),
        ({"probes": {"delta-image-loss": {"without": "blurred"}}}, "Choose from removed, zeroed, swapped"),
        ({"probes": ["tagging"]}, "Choose from delta-image-loss, prompts"),
    ],
)
def test_invalid_study_is_rejected_before_training(compare, tmp_path, changes, message):
    assert message in compare(**changes, fails=True)
    assert not (tmp_path / "out").exists()


def test_duplicate_strategy_name_is_rejected(vlmask, tmp_path):
    (tmp_path / "study.yaml").write_text("strategies:\n  baseline:\n  mine: {}\n  mine: {}\n")
    output = vlmask("compare", tmp_path / "study.yaml", "--output_dir", tmp_path / "out", fails=True)
    assert "'mine'" in output and "twice" in output and "line 4" in output


def test_no_break_space_error_names_line(vlmask, tmp_path):
    (tmp_path / "study.yaml").write_text("# Copied\ntitle:\N{NO-BREAK SPACE}Mine\nseeds: [0]\n", encoding="utf-8")
    output = vlmask("compare", tmp_path / "study.yaml", "--output_dir", tmp_path / "out", fails=True)
    assert "Line 2 has a no-break space" in output


@pytest.mark.parametrize(("name", "runs"), [("bitton", 48), ("sato", 24), ("toy", 12)])
def test_example_studies_are_valid(name, runs):
    study = Study(EXAMPLES / f"studies/{name}.yaml")
    assert len(study.runs) == runs


def test_bitton_study_subsets_only_pretraining_data():
    run = next(run for run in Study(EXAMPLES / "studies/bitton.yaml").runs if run.name == "objects-0.5-seed1")
    pretraining, finetunings = run.pretraining.values, [step.model.values for step in run.evaluations.values()]
    assert [pretraining[name] for name in ("data_fraction", "per_device_train_batch_size")] == [0.5, 100]
    assert [(item["task"], item["learning_rate"], "data_fraction" in item) for item in finetunings] == [
        ("vqa", 5e-5, False),
        ("gqa", 1e-5, False),
        ("nlvr2", 5e-5, False),
    ]


def test_sato_study_runs_for_few_steps(vlmask, toy, toy_dir, tmp_path):
    content = yaml.safe_load((EXAMPLES / "studies/sato.yaml").read_text()) | {"dataset": str(toy_dir), "seeds": [0]}
    pretrain, task = content["pretrain"], content["tasks"]["translation"]
    for stage in (pretrain, task):
        stage |= FEW_STEPS | {"recipe": str(EXAMPLES / "studies" / stage["recipe"])}
    pretrain["config_overrides"] = SIZES | {"num_hidden_layers": 1}
    task |= {"scores": ["bleu", "pronoun_accuracy"], "metrics": ["bleu"], "num_beams": 1}  # METEOR needs WordNet.
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(content))
    vlmask(
        "compare", tmp_path / "study.yaml", "--output_dir", tmp_path, "--run", "baseline-1-seed0", "people_67-1-seed0"
    )
    baseline, people = (row for row in read_result(tmp_path)["tasks"][0]["rows"] if row["by_seed"])
    assert people["bootstrap"]["mean"] == pytest.approx(people["by_seed"]["0"] - baseline["by_seed"]["0"])
    assert read_result(tmp_path / "runs/people_67-1-seed0/pretrained")["strategy"]["region_rule"]["share"] == 2 / 3


def test_text_only_strategy_is_the_control_of_the_others(vlmask, toy, toy_dir, tmp_path):
    strategies = {"baseline": None, "text_only": {"strategy": "baseline", "config_overrides": {"text_only": True}}}
    probes = {"delta-image-loss": {"max_sentences": 20}}
    study = write_study(tmp_path / "study.yaml", toy_dir, strategies=strategies, probes=probes)
    vlmask("compare", study, "--output_dir", tmp_path / "out")
    result, runs = read_result(tmp_path / "out"), tmp_path / "out/runs"
    losses = [
        read_result(runs / f"{name}-1-seed3/delta-image-loss")["metrics"]["loss_with_image"] for name in strategies
    ]
    summary = result["tasks"][0]["rows"][0]["probes"]
    assert summary["control_gap"]["mean"] == pytest.approx(losses[1] - losses[0])
    accuracy = read_result(runs / "baseline-1-seed3/pretrained")["metrics"]["eval_baseline_accuracy"]
    assert summary["masked_accuracy"]["mean"] == pytest.approx(100 * accuracy)
    assert result["ablations"] == ["swapped"]
