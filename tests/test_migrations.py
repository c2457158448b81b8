"""Every stored format version opens, and the keys of a run identity are checked strictly."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from corpus_cases import TINY_LXMERT, TINY_RUN, interrupt_run, prepare_captions
from safetensors.torch import load_file

from hf_vlmask import InputError, MaskingStrategy, migrations
from hf_vlmask.features import FeatureStore
from hf_vlmask.preparation import load_prepared
from hf_vlmask.results import read_result, write_result
from hf_vlmask.studies import Study, StudyDirectory
from hf_vlmask.training import parse_pretrain_arguments, pretrain

ROOT = Path(__file__).parents[1]
STEPS = ["--max_steps", "4", "--save_steps", "2", "--max_length", "20", "--config_overrides", TINY_LXMERT, *TINY_RUN]
IDENTITY_PATH = "run/checkpoint-2/run_identity.json"
BATCH_COUNT_KEY = "the number of processes times gradient_accumulation_steps"
PROSE_KEYS = {
    "model_class": "the model",
    "initial_weights": "the model to start from",
    "dataset_fingerprint": "the data",
    "tokenizer_digest": "the tokenizer",
    "extractor": "the extractor",
    "world_size_times_gradient_accumulation_steps": BATCH_COUNT_KEY,
    "metric_for_best_model": "the deciding metric",
    "annotation.": "the word classes' ",
    "strategy.": "the strategy's ",
}


def run_pretraining(directory, *options):
    paths = ["--dataset", str(directory / "data"), "--output_dir", str(directory / "run")]
    return pretrain(*parse_pretrain_arguments([*paths, *STEPS, "--strategy", "top_concrete", *options]))


@pytest.fixture(scope="module")
def finished_run(toy, toy_dir, tmp_path_factory):
    directory = tmp_path_factory.mktemp("finished")
    shutil.copytree(toy_dir, directory / "data")
    run_pretraining(directory, "--max_eval_samples", "8")
    return directory


@pytest.fixture
def interrupted(finished_run, tmp_path):
    shutil.copytree(finished_run, tmp_path, dirs_exist_ok=True)
    interrupt_run(tmp_path / "run", last_step=2)
    return tmp_path


def read_json(path):
    return json.loads(path.read_text())


def downgrade_identity(path, version):
    """Rewrite a manifest as the release of that format version wrote it."""
    text = path.read_text()
    for new, old in PROSE_KEYS.items() if version < 4 else ():
        text = text.replace(f'"{new}', f'"{old}')
    manifest = json.loads(text)
    identity = manifest["identity"]
    if version < 4:
        del manifest["checksums"], identity["data_content"], identity["has_version_06_defaults"]
    if version < 3:
        del identity["the strategy's rate_schedule"], identity["the strategy's text_rule"]["scores"]
    if version < 2:
        del identity["the model to start from"], identity["the deciding metric"], identity["optim_args"]
        batch_count = identity.pop(BATCH_COUNT_KEY)
        manifest = identity | {"world_size": 1, "gradient_accumulation_steps": batch_count}
    path.write_text(json.dumps(manifest | {"format_version": version}))


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_run_identity_resumes_only_with_same_settings(finished_run, interrupted, version):
    downgrade_identity(interrupted / IDENTITY_PATH, version)
    if version == 1:
        (interrupted / "run/_unfinished").unlink()
    for options, message in (
        (["--gradient_accumulation_steps", "2"], "gradient_accumulation_steps was 1, and is 2"),
        (["--strategy", "baseline", "--mask_rate_schedule", "0.3", "0.1"], "strategy.rate_schedule was None"),
        (["--vocab_size", "80"], "tokenizer_digest was"),
    ):
        with pytest.raises(InputError, match=message):
            run_pretraining(interrupted, *options)
    run_pretraining(interrupted, "--max_eval_samples", "8")
    actual, expected = ((path / "run/model.safetensors").read_bytes() for path in (interrupted, finished_run))
    assert actual == expected
    assert (
        read_json(interrupted / "run/checkpoint-4/run_identity.json")["format_version"] == migrations.IDENTITY_VERSION
    )


@pytest.mark.parametrize(
    ("version", "name"),
    [
        (1, "learning_rate"),
        (2, "optim_args"),
        (3, "learning_rate"),
        (4, "data_content"),
        (4, "has_version_06_defaults"),
    ],
)
def test_missing_or_unknown_identity_key_is_rejected(interrupted, version, name):
    downgrade_identity(path := interrupted / IDENTITY_PATH, version)
    path.write_text(path.read_text().replace(f'"{name}"', '"renamed"'))
    with pytest.raises(InputError, match=f"missing the key '{name}'.*unknown key 'renamed'"):
        run_pretraining(interrupted)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "QuestionAnswering(name='vqa', most_answers=3129, submission_keys=('question_id', 'answer'), "
            "id_type=<class 'int'>)",
            {"task": "vqa"},
        ),
        ("Statements(name='nlvr2')", {"task": "nlvr2"}),
        (
            "Retrieval(name='retrieval', num_negatives=1, num_candidates=20)",
            {"task": "retrieval", "num_negatives": 1, "num_candidates": 20},
        ),
    ],
)
def test_task_repr_is_migrated_to_keys(tmp_path, text, expected):
    identity = {"the task": text, "the answer table": "0a", "the word classes' scene graphs": "2 images"}
    (tmp_path / "run_identity.json").write_text(json.dumps({"format_version": 3, "identity": identity}))
    others = {"answer_table": "0a", "annotation.scene_graphs": "2 images", "has_version_06_defaults": True}
    assert migrations.read_run_identity(tmp_path, {}) == expected | others


@pytest.mark.parametrize("name", ["tests/stored_studies/flickr8k", "examples/studies/multi30k"])
def test_study_results_of_version_1_open(name):
    directory = StudyDirectory(path := ROOT / name, checks_data=False)
    results = list(directory.results.glob("*.json"))
    assert {read_json(result)["format_version"] for result in results} == {1}
    runs = {run.name: run for run in Study(ROOT / f"examples/studies/{path.name}.yaml").runs}
    for run in (runs[result.stem] for result in results):
        assert "strategy.text_rule" in directory.read_run(run)[run.pretraining.name]["settings"]


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_prepared_data_opens(tmp_path, version):
    expected = prepare_captions(tmp_path)
    manifest = read_json(path := tmp_path / "data/prepared.json")
    if version < 4:
        manifest = {key: manifest[key] for key in ("features", "fingerprint", "splits", "annotation", "join")}
    path.write_text(json.dumps(manifest | {"format_version": version}))
    data = load_prepared(tmp_path / "data")
    assert data.split("train")["input_ids"][:] == expected.split("train")["input_ids"][:]
    assert len(data.open_store()) == 40


@pytest.mark.parametrize(("version", "added"), [(1, {}), (2, {"rate_schedule": None})])
def test_strategy_opens(tmp_path, version, added):
    rule = {"type": "OneOf", "unit": "word", "classes": ["object", "content", "any"], "weights": [1.0]}
    content = {"format_version": version, "name": "objects", "text_rule": rule, **added}
    (tmp_path / "masking_strategy.json").write_text(json.dumps(content))
    assert MaskingStrategy.load(tmp_path) == MaskingStrategy.load("objects")


def test_result_of_version_1_opens(tmp_path):
    write_result(tmp_path / "result.json", {"metrics": {"bleu": 1}})
    assert read_json(tmp_path / "result.json")["format_version"] == 1
    assert read_result(tmp_path / "result.json")["metrics"] == {"bleu": 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("commit", "data_version", "identity_version"), [("b31ff2f", 1, 1), ("225e18f", 2, 1), ("6ede551", 3, 2)]
)
def test_files_of_old_commit_open_and_resume(vlmask, tmp_path, monkeypatch, commit, data_version, identity_version):
    """These commits also write version 1 of the store and of the strategy."""
    archive = ["git", "archive", "--output", tmp_path / "code.zip", commit, "hf_vlmask"]
    if not shutil.which("git") or subprocess.run(archive, cwd=ROOT, capture_output=True).returncode:
        pytest.skip(f"needs a git clone that has the commit {commit}")
    shutil.unpack_archive(tmp_path / "code.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    training = ["pretrain", "--dataset", "data", "--output_dir", "run", *STEPS]
    commands = [["prepare", "toy", "--num_images", "24", "--output_dir", "data"], training]
    code = f"from hf_vlmask.cli import main; assert not any(map(main, {commands}))"
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": str(tmp_path)}, check=True)
    paths = ("data/prepared.json", IDENTITY_PATH, "data/features/store.json", "run/masking_strategy.json")
    assert [read_json(Path(path))["format_version"] for path in paths] == [data_version, identity_version, 1, 1]
    assert len(FeatureStore.load("data/features")) == 24
    assert MaskingStrategy.load("run") == MaskingStrategy.load("baseline")
    expected_names = load_file("run/model.safetensors").keys()
    interrupt_run(Path("run"), last_step=2)
    assert "seed was 42, and is 1" in vlmask(*training, "--seed", 1, fails=True)
    vlmask(*training)
    assert load_file("run/model.safetensors").keys() == expected_names
