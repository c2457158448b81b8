"""A mapping, a YAML file and flags produce the same arguments."""

import pytest
import yaml

from hf_vlmask import InputError, training
from hf_vlmask.training import FinetuneSettings, PretrainSettings, build_arguments, parse_pretrain_arguments
from hf_vlmask.training.parsing import format_flags

PARSERS = {PretrainSettings: training.parse_pretrain_arguments, FinetuneSettings: training.parse_finetune_arguments}


@pytest.mark.parametrize(
    ("settings_class", "values"),
    [
        (PretrainSettings, {"learning_rate": "1e-4", "losses": "mlm", "mask_rate_schedule": [0.3, "0.1"]}),
        (PretrainSettings, {"model_type": "vtlm", "dataset": 2017, "report_to": [], "do_train": False}),
        (FinetuneSettings, {"task": "vqa", "config_overrides": {"hidden_size": "32"}, "eval_strategy": False}),
        (FinetuneSettings, {"save_steps": 7, "metrics": ["chrf"], "bf16": False, "config_overrides": "a=1,b=true"}),
    ],
)
def test_mapping_file_and_flags_produce_same_arguments(settings_class, values, tmp_path):
    values = values | {"output_dir": str(tmp_path), "use_cpu": True}
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(values))
    expected_settings, expected_args = build_arguments(settings_class, values)
    for argv in (format_flags(values), [str(tmp_path / "run.yaml")]):
        settings, args = PARSERS[settings_class](argv)
        assert (settings, args.to_dict()) == (expected_settings, expected_args.to_dict())


def test_none_disables_conditional_default():
    values = {"task": "vqa", "use_cpu": True}
    assert build_arguments(FinetuneSettings, values)[1].early_stopping_patience == 20
    _, args = build_arguments(FinetuneSettings, values | {"early_stopping_patience": None})
    assert args.early_stopping_patience is None


def test_config_overrides_merge_defaults_file_and_flags(tmp_path):
    (tmp_path / "run.yaml").write_text("task: vqa\nconfig_overrides: {hidden_size: 8, l_layers: 1}")
    settings, _ = training.parse_finetune_arguments([str(tmp_path / "run.yaml"), "--config_overrides", "l_layers=2"])
    assert {"initializer_range": 0.12, "hidden_size": 8, "l_layers": 2}.items() <= settings.config_overrides.items()


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"max_steps": "many"}, "`max_steps` cannot be 'many'"),
        ({"max_steps": [1, 2]}, "expected one value"),
        ({"model_size": "huge"}, "Choose from small, base"),
        ({"do_train": "perhaps"}, "`do_train` cannot be 'perhaps'"),
        ({"mask_rte": 0.1}, "Did you mean 'mask_rate'"),
    ],
)
def test_invalid_value_raises_input_error(values, message):
    with pytest.raises(InputError, match=message):
        build_arguments(PretrainSettings, values)


def test_training_exports_pretrain_and_finetune():
    assert (training.pretrain.__name__, training.finetune.__name__) == ("pretrain", "finetune")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], ("whole_word", [0.65, 0.25])),
        (["--strategy", "objects"], ("objects", None)),
        (["--mask_rate", "0.4"], ("baseline", None)),
    ],
)
def test_any_masking_setting_replaces_the_fusion_default(flags, expected):
    settings, args = parse_pretrain_arguments(["--text_model", "bert", "--dataset", "data", *flags])
    assert (settings.strategy, settings.mask_rate_schedule) == expected
    assert args.per_device_train_batch_size == 32
