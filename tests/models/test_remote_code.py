"""The code that is saved with a checkpoint."""

import ast
import json
import re
from pathlib import Path

import lxmert_cases
import pytest
import torch
import transformers
import vtlm_cases
from launching import read_result, run_without_package

import hf_vlmask
from hf_vlmask import (
    LxmertMlmConfig,
    MaskingStrategy,
    VisionTextFusionConfig,
    VisualSeq2SeqConfig,
    VtlmConfig,
    VtlmForPreTraining,
)

PACKAGE_DIRECTORY = Path(hf_vlmask.__file__).parent
FAMILY_DIRECTORIES = {LxmertMlmConfig: "lxmert", VtlmConfig: "vtlm"}
ALL_DIRECTORIES = FAMILY_DIRECTORIES | {VisionTextFusionConfig: "fusion", VisualSeq2SeqConfig: "seq2seq"}
# What transformers documents for subclasses to declare, and a public method of named tuples.
EXTENSION_POINTS = {
    *("_init_weights", "_keys_to_ignore_on_load_unexpected", "_supports_sdpa", "_tied_weights_keys"),
    "_replace",
}
# Speed-ups of operations.py. test_operations.py checks the results without them.
OPTIONAL_TORCH_NAMES = {"_linear_pointwise", "_reorder_linear_weight", "_forward_hooks", "_forward_pre_hooks"}

LOAD_SAVE_LOAD = """
import torch, transformers
outputs = {}
for name, inputs in torch.load("inputs.pt").items():
    auto = getattr(transformers, name.split("-")[1])
    auto.from_pretrained(name, trust_remote_code=True).save_pretrained(f"again/{name}")
    model = auto.from_pretrained(f"again/{name}", trust_remote_code=True)
    assert type(model).__module__.startswith("transformers_modules")
    names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    outputs[name] = model(**inputs)[0], len(names) - len(list(model.parameters()))  # The count of tied weights.
    if model.can_generate():
        outputs["translations"] = model.generate(**{key: inputs[key] for key in inputs if "decoder" not in key})
torch.save(outputs, "outputs.pt")
"""


def make_case(model_type, model_class):
    if model_type == "vtlm":
        model, inputs = vtlm_cases.make_model(model_class), vtlm_cases.make_sources()
        return model, inputs | ({"decoder_input_ids": torch.ones(5, 2).long()} if model.can_generate() else {})
    inputs = {
        name: value for name, value in lxmert_cases.make_batch().items() if "label" not in name and name != "ans"
    }
    if "Classification" in model_class.__name__:
        inputs["image_index"] = torch.arange(12).view(6, 2) % 6
    return model_class(LxmertMlmConfig(**lxmert_cases.SIZES)).eval(), inputs


def find_private_names(code):
    """Return the private attributes, imports, strings and class members in `code`, except its internal ones."""
    tree, names, internal_names = ast.parse(code), set(), set()
    bases = (transformers.PreTrainedModel, transformers.GenerationMixin, transformers.PreTrainedConfig)
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()) | ast.FunctionDef(name=name):
                (names if any(hasattr(base, name) for base in bases) else internal_names).add(name)
            case ast.ClassDef(body=body):
                names.update(target.id for line in body for target in getattr(line, "targets", ()))
            case ast.Attribute(attr=name) | ast.Constant(value=str(name)) | ast.keyword(arg=str(name)):
                names.add(name)
            case ast.ImportFrom(module=name) | ast.alias(name=name):
                names.update(name.split("."))
    return {name for name in names - internal_names if re.fullmatch(r"_[a-zA-Z]\w*", name)}


@pytest.mark.parametrize(
    "code",
    [
        "from torch.utils._pytree import tree_map",
        "torch.cpu._is_avx2_supported()",
        "getattr(weight, '_is_hf_initialized', False)",
        "config._from_model_config = False",
        "class Model:\n    def _beam_search(self): ...",
        "class Model:\n    _is_stateful = True",
    ],
)
def test_find_private_names_detects_use_and_override(code):
    assert len(find_private_names(code)) == 1


@pytest.mark.parametrize("config_class", ALL_DIRECTORIES)
def test_saved_code_requires_no_private_api(config_class, tmp_path):
    config_class().save_pretrained(tmp_path)
    for path in tmp_path.glob("*.py"):
        allowed = EXTENSION_POINTS | (OPTIONAL_TORCH_NAMES if path.name == "vlmask_operations.py" else set())
        assert not find_private_names(path.read_text("utf-8")) - allowed, path.name


@pytest.mark.parametrize(("config_class", "directory"), ALL_DIRECTORIES.items())
def test_saved_code_excludes_other_families(config_class, directory, tmp_path):
    config_class().save_pretrained(tmp_path)
    saved = {path.name.removeprefix("vlmask_") for path in tmp_path.glob("*.py")}
    family, common = (
        {path.name for path in (PACKAGE_DIRECTORY / "models" / name).glob("*.py")} for name in (directory, "common")
    )
    assert config_class.entry_module.name in saved
    assert saved <= family | common
    assert not saved & family & common  # These names would collide in the flat directory.
    assert not saved & {"building.py", "collator.py", "conversion.py", "family.py"}


def test_auto_classes_load_and_save_without_package(tmp_path):
    inputs, expected = {}, {}
    for config_class in FAMILY_DIRECTORIES:
        for auto_name, class_name in list(config_class.auto_classes.items())[1:]:
            name, model_class = f"{config_class.model_type}-{auto_name}", getattr(hf_vlmask, class_name)
            model, inputs[name] = make_case(config_class.model_type, model_class)
            model.save_pretrained(tmp_path / name)
            expected[name] = (
                model(**inputs[name])[0],
                int("PreTraining" in model_class.__name__ or model.can_generate()),
            )
            if model.can_generate():
                expected["translations"] = model.generate(**vtlm_cases.make_sources())
    torch.save(inputs, tmp_path / "inputs.pt")
    run_without_package(LOAD_SAVE_LOAD, tmp_path)
    torch.testing.assert_close(torch.load(tmp_path / "outputs.pt"), expected, atol=1e-6, rtol=0)
    for name in inputs:
        first, again = (
            {path.name: path.read_bytes() for path in (tmp_path / directory).iterdir()}
            for directory in (name, f"again/{name}")
        )
        assert again.keys() == first.keys()
        assert all(again[file] == first[file] for file in first if not file.endswith(".json"))
        assert json.loads(again["config.json"])["auto_map"] == json.loads(first["config.json"])["auto_map"]


def test_package_ignores_saved_code_and_preserves_user_files(tmp_path):
    (tmp_path / "layers.py").write_text("user code")
    vtlm_cases.make_model().save_pretrained(tmp_path)
    for path in tmp_path.glob("vlmask_*.py"):
        path.write_text("raise SystemExit")
    assert type(transformers.AutoModelForMaskedLM.from_pretrained(tmp_path)) is VtlmForPreTraining
    assert (tmp_path / "layers.py").read_text() == "user code"


@pytest.mark.parametrize("only_in_file", [False, True])
def test_strategy_and_extractor_persist_through_finetuning_and_saving(
    only_in_file, run, vlmask, pretrain_flags, tmp_path
):
    run("run", "--strategy", "objects")
    if only_in_file:  # As release 0.3 saved it.
        config = json.loads((tmp_path / "run/config.json").read_text())
        del config["masking_strategy"], config["auto_map"]
        (tmp_path / "run/config.json").write_text(json.dumps(config))
    vlmask("finetune", *pretrain_flags(tmp_path / "tuned", "--task", "gqa", "--model_name_or_path", tmp_path / "run"))
    assert MaskingStrategy.load(tmp_path / "tuned") == MaskingStrategy.load("objects")
    transformers.AutoModel.from_pretrained(tmp_path / "tuned").save_pretrained(tmp_path / "again")
    config = transformers.AutoConfig.from_pretrained(tmp_path / "again")
    assert MaskingStrategy.from_dict(config.masking_strategy) == MaskingStrategy.load("objects")
    assert config.extractor == read_result(tmp_path / "run")["data"]["extractor"]
