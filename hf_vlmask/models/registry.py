"""The model families, by `model_type`."""

from collections.abc import Mapping
from importlib import import_module
from importlib.metadata import entry_points
from typing import Any

from transformers import PreTrainedConfig

from ..errors import InputError
from ..files import read_config
from ..settings import TRANSLATION
from .family import ModelFamily

ENTRY_POINT_GROUP = "hf_vlmask.model_families"
BUILT_IN_FAMILIES = (
    ".lxmert.family:LxmertFamily",
    ".vtlm.family:VtlmFamily",
    ".vilt.family:ViltFamily",
    ".bridgetower.family:BridgeTowerFamily",
    ".flava.family:FlavaFamily",
    ".modernvbert.family:ModernVBertFamily",
    ".visual_bert.family:VisualBertFamily",
    ".fusion.family:FusionFamily",
    ".seq2seq.family:Seq2SeqFamily",
    ".masked_lm.family:MaskedLmFamily",
)
_families: list[ModelFamily] = []


def register_model_family(family_class: type[ModelFamily]) -> type[ModelFamily]:
    """Make a family available to training, evaluation, probes, studies and uploads. It also works as a decorator.

    Args:
        family_class: It replaces any family that has the same first `model_types` entry.

    Returns:
        `family_class`.
    """
    others = [family for family in list_model_families() if family.model_types[0] != family_class.model_types[0]]
    _families[:] = [*others, family_class()]
    return family_class


def list_model_families() -> list[ModelFamily]:
    """Return the built-in families, those of installed entry points, and the registered ones."""
    if not _families:
        for module_name, class_name in (path.split(":") for path in BUILT_IN_FAMILIES):
            _families.append(getattr(import_module(module_name, __package__), class_name)())
        for entry_point in entry_points(group=ENTRY_POINT_GROUP):
            register_model_family(entry_point.load())
    return list(_families)


def find_model_family(model_type: str | None) -> ModelFamily | None:
    """A family that names `model_type` precedes one that supports it among many."""
    families = sorted(list_model_families(), key=lambda family: model_type not in family.model_types)
    return next((family for family in families if family.supports_model_type(model_type)), None)


def get_model_family(config: PreTrainedConfig | str) -> ModelFamily:
    """Return the family of a config or of a `model_type`.

    Raises:
        InputError: If no family has that `model_type`.
    """
    model_type = config if isinstance(config, str) else config.model_type
    if family := find_model_family(model_type):
        return family
    known = ", ".join(family.model_types[0] for family in list_model_families())
    raise InputError(f"No model family has `model_type={model_type}`. Use one of {known}, or register_model_family.")


def find_translator_family(config: Mapping[str, Any]) -> ModelFamily | None:
    """Return the family that translates with the checkpoint of `config`, if it is a translator."""
    model_type, text_config = config.get("model_type"), config.get("text_config") or {}
    for family in list_model_families():
        if TRANSLATION in family.tasks and model_type in (*family.model_types, *family.starting_model_types):
            # transformers 5.17 does not save `is_encoder_decoder` in a nested config, where it is the default.
            wraps_translator = text_config.get("model_type") in family.starting_model_types
            return family if config.get("is_encoder_decoder") or wraps_translator else None
    return None


def is_translator_config(config: Mapping[str, Any]) -> bool:
    """A pretraining checkpoint of seq2seq can translate too, but is treated as a masked model."""
    return bool(config.get("is_encoder_decoder") and find_translator_family(config))


def get_task_family(task: str, model_type: str | None = None) -> ModelFamily:
    """Return the family that trains `task` from a checkpoint of `model_type`, or else the first that has `task`.

    Raises:
        InputError: If no family has `task`.
    """
    families = [family for family in list_model_families() if task in family.tasks]
    if not families:
        known = dict.fromkeys(name for family in list_model_families() for name in family.tasks if name != "pretrain")
        raise InputError(f"Unknown task {task!r}. Choose from {', '.join(known)}.")
    starting = (family for family in families if model_type in family.starting_model_types)
    family = next(starting, None) or find_model_family(model_type)
    return family if family in families else families[0]


def get_run_family(
    task: str, model_type: str | None, model_name_or_path: str | None, text_model: str | None
) -> ModelFamily:
    """Return the family of `model_type`, or else that of the starting checkpoints, or else the first for `task`."""
    if model_type or text_model:
        return get_model_family(model_type or "vision_text_fusion")
    return get_task_family(task, read_config(model_name_or_path).get("model_type") if model_name_or_path else None)
