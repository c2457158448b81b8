"""Builds a run's settings from a mapping, or from an optional YAML file and flags."""

import json
from argparse import ArgumentTypeError, Namespace
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import Field, fields
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from transformers import HfArgumentParser, TrainingArguments
from transformers.hf_argparser import string_to_bool

from ..dataclass_options import convert_values, fill_dataclass, format_value
from ..errors import InputError
from ..files import check_names, read_settings
from ..models.registry import get_run_family, get_task_family
from ..settings import (
    PRETRAIN,
    STRATEGY_SETTINGS,
    TRANSLATION,
    FinetuneSettings,
    PretrainSettings,
    RunSettings,
    parse_candidates,
)
from .arguments import VlmaskTrainingArguments

TOY_DEFAULTS = {"learning_rate": 1e-3, "num_train_epochs": 5}
# With dropout, smaller weights or a higher learning rate, the model often fails to learn word-region alignment.
TOY_TASK_MODEL = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "initializer_range": 0.12}
TOY_TASK_DEFAULTS = {"learning_rate": 3e-4, "config_overrides": [TOY_TASK_MODEL]}
# For a new fusion model. The rate of content words falls, so that the last steps have nearly complete sentences.
FUSION_DEFAULTS = {"per_device_train_batch_size": 32, "learning_rate": 1.5e-4}
FUSION_MASKING = {
    "strategy": "whole_word",
    "class_rates": ["stop=0.1"],
    "mask_rate_schedule": [0.65, 0.25],
    "mask_replace_prob": 1.0,
}
DEFAULT_EARLY_STOPPING_PATIENCE = 20
Values = dict[str, Any]
Settings = TypeVar("Settings", bound=RunSettings)


def parse_pretrain_arguments(argv: Sequence[str]) -> tuple[PretrainSettings, VlmaskTrainingArguments]:
    """Parse the arguments of `vlmask pretrain`.

    Args:
        argv: An optional YAML file, and then flags that override it. `--name null` unsets a value of the file.

    Returns:
        The two arguments of `pretrain`.

    Raises:
        InputError: If the file or a combination of values is invalid.
        SystemExit: If a flag is malformed, or for `--help`.
    """
    return _apply_defaults(PretrainSettings, *read_arguments(PretrainSettings, argv))


def parse_finetune_arguments(argv: Sequence[str]) -> tuple[FinetuneSettings, VlmaskTrainingArguments]:
    """Parse the arguments of `vlmask finetune`.

    By default a run evaluates after each epoch, keeps the checkpoint with the best score, and stops early.

    Args:
        argv: An optional YAML file, and then flags that override it. `--name null` unsets a value of the file.

    Returns:
        The two arguments of `finetune`.

    Raises:
        InputError: If the file or a combination of values is invalid.
        SystemExit: If a flag is malformed, or for `--help`.
    """
    return _apply_defaults(FinetuneSettings, *read_arguments(FinetuneSettings, argv))


def build_arguments(settings_class: type[Settings], values: Values) -> tuple[Settings, VlmaskTrainingArguments]:
    """Build a run's arguments from a mapping, with the type conversion, validation and defaults of the flags.

    Args:
        settings_class: `PretrainSettings` or `FinetuneSettings`.
        values: Fields of that class and of `VlmaskTrainingArguments`. None selects the field's declared default.

    Returns:
        The two arguments of `pretrain` or `finetune`.

    Raises:
        InputError: If a name, a value or a combination of values is invalid.
    """
    validate_setting_names(values, settings_class, settings_class.__name__)
    unset = {name for name, value in values.items() if value is None}
    return _apply_defaults(settings_class, _convert_values(settings_class, values), unset)


def build_settings(settings_class: type[Settings], values: Values) -> Settings:
    """Validate the types of all `values`, but return only the settings, which do not depend on this machine."""
    return fill_dataclass(settings_class, _merge_overrides(_convert_values(settings_class, values)))


def validate_setting_names(values: Values, settings_class: type, location: str | Path) -> None:
    check_names(values, _get_fields(settings_class), location, "The command's help lists the settings.")


def format_flags(values: Mapping[str, Any]) -> list[str]:
    """Return the flags that are equivalent to `values`, without those of None."""
    flags = []
    for name, value in values.items():
        if value is not None:
            words = format_value(name, value)
            flags += [f"--{name}", *words] if isinstance(value, list) else [f"--{name}={words[0]}"]
    return flags


@cache
def build_parser(settings_class: type) -> HfArgumentParser:
    command = "finetune" if issubclass(settings_class, FinetuneSettings) else "pretrain"
    purposes = {"pretrain": "Pretrain with a masking strategy", "finetune": "Fine-tune, or train from scratch"}
    parser = HfArgumentParser(
        (settings_class, VlmaskTrainingArguments),
        prog=f"vlmask {command}",
        usage="%(prog)s [config.yaml] [--option value ...]",
        description=f"{purposes[command]}. Flags after a YAML file override it.",
        allow_abbrev=False,
        conflict_handler="resolve",
    )
    for name, field in _get_fields(settings_class).items():
        flags, help = dict.fromkeys((f"--{name}", f"--{name.replace('_', '-')}")), field.metadata.get("help")
        if name == "config_overrides":
            parser.add_argument(*flags, type=_parse_overrides, action="append", help=help)
        elif name == "num_candidates":
            parser.add_argument(*flags, type=parse_candidates, help=help)
        elif field.type == bool | None and field.default is None:  # HfArgumentParser would require a value.
            parser.add_argument(*flags, type=string_to_bool, nargs="?", const=True, help=help)
    return parser


def _convert_values(settings_class: type, values: Values) -> Values:
    return convert_values(build_parser(settings_class), values)


def _get_fields(settings_class: type) -> dict[str, Field]:
    return {field.name: field for field in (*fields(settings_class), *fields(VlmaskTrainingArguments)) if field.init}


def read_arguments(settings_class: type, argv: Sequence[str]) -> tuple[Values, set[str]]:
    """Return the values that the YAML file and the flags specify, and the names that are set to null."""
    known_fields, parser = _get_fields(settings_class), build_parser(settings_class)
    flags, unset, values = list(argv), set(), {}
    while "null" in flags[1:]:
        index = flags.index("null", 1)
        unset.add(flags[index - 1].removeprefix("--"))
        del flags[index - 1 : index + 1]
    if unknown := unset - known_fields.keys():
        raise InputError(f"Only a setting can be null, and {min(unknown)!r} is not a setting.")
    if flags and not flags[0].startswith("-"):
        path = Path(flags.pop(0))
        content = {name: value for name, value in read_settings(path).items() if name not in unset}
        validate_setting_names(content, settings_class, path)
        for name, value in content.items():
            if value is None and known_fields[name].default is not None:
                raise InputError(f"{path}: {name} has no value. Specify one, or delete the line.")
        values = convert_values(parser, content)
    # The namespace suppresses the defaults, and keeps the file's `config_overrides` for the flags to append to.
    parsed = parser.parse_args(flags, Namespace(**dict.fromkeys(known_fields) | values))
    return {name: value for name, value in vars(parsed).items() if value is not None}, unset


def _apply_defaults(settings_class: type, specified: Values, unset: set[str]) -> tuple[Any, VlmaskTrainingArguments]:
    """Complete the `specified` values. A name in `unset` gets no conditional default."""
    declared = deepcopy(vars(build_parser(settings_class).parse_args([])))
    if issubclass(settings_class, FinetuneSettings):
        undecided = {"eval_strategy": None, "save_steps": None, "load_best_model_at_end": True}
        undecided |= {"load_best_model_at_end": False} if specified.get("average_last_checkpoints") else {}
        conditional = _get_finetune_defaults(declared | undecided | specified)
    else:
        conditional = _get_sampling_defaults(declared | specified, PRETRAIN)
        if "text_model" in specified:
            has_masking = STRATEGY_SETTINGS & {*specified, *unset}
            conditional |= FUSION_DEFAULTS | ({} if has_masking else deepcopy(FUSION_MASKING))
    defaults: Values = declared | ({} if "dataset" in specified else TOY_DEFAULTS)
    defaults |= {name: declared[name] if name in unset else value for name, value in conditional.items()}
    overrides = [*(defaults["config_overrides"] or ()), *specified.get("config_overrides", ())]
    values = _merge_overrides(defaults | specified | {"config_overrides": overrides})
    try:
        return fill_dataclass(settings_class, values), fill_dataclass(VlmaskTrainingArguments, values)
    except ValueError as error:
        raise InputError(str(error)) from None


def _get_sampling_defaults(values: Values, task: str) -> Values:
    try:
        family = get_run_family(task, values["model_type"], values["model_name_or_path"], values["text_model"])
    except InputError:  # The run reports it. A study parses settings whose checkpoint does not exist yet.
        family = get_task_family(task)
    is_grouped = family.text_format == "pair" and values["sentences_per_image"] > 1
    is_overridden = values["streaming"] or values["max_tokens_per_batch"] or is_grouped
    return {} if is_overridden else dict(family.sampling_defaults)


def _get_finetune_defaults(values: Values) -> Values:
    from ..tasks import find_task  # Imported here, so that pretraining does not import the metrics.

    if values["task"] == TRANSLATION:
        metrics, defaults = values["metrics"] or ["bleu"], _get_sampling_defaults(values, TRANSLATION)
    else:
        metrics, defaults = find_task(values["task"]).metric_names, {} if values["dataset"] else {**TOY_TASK_DEFAULTS}
    interval = values["eval_steps"] or values["save_steps"]
    strategy = values["eval_strategy"] or ("steps" if interval else "epoch")
    loads_best_model = values["load_best_model_at_end"] and "no" not in (strategy, values["save_strategy"])
    defaults |= {
        "eval_strategy": strategy,
        "save_strategy": "steps" if strategy == "no" else strategy,
        "save_steps": interval or (TrainingArguments.save_steps if strategy == "no" else values["logging_steps"]),
        "load_best_model_at_end": loads_best_model,
    }
    if loads_best_model:
        defaults["metric_for_best_model"] = "bleu" if "bleu" in metrics else metrics[0]
        defaults["early_stopping_patience"] = DEFAULT_EARLY_STOPPING_PATIENCE
    return defaults | ({"eval_steps": interval} if strategy == "steps" else {})


def _merge_overrides(values: Values) -> Values:
    """Replace the list of `config_overrides` with one mapping, in which later entries win."""
    layers = values.get("config_overrides", ())
    return values | {"config_overrides": {name: value for layer in layers for name, value in layer.items()}}


def _parse_overrides(text: str) -> Values:
    if text.lstrip().startswith("{"):
        pairs = json.loads(text).items()
    elif all("=" in pair for pair in text.split(",")):
        pairs = [pair.split("=", 1) for pair in text.split(",")]
    else:
        raise ArgumentTypeError(f"write {text!r} as name=value,name=value")
    return {name.strip(): _parse_value(value) for name, value in pairs}


def _parse_value(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    with suppress(ValueError):
        return json.loads(value.lower())
    return value.strip()
