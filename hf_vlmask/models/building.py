"""Validates the run settings and the starting checkpoint, for any model family."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import fields
from typing import Any

from transformers import PreTrainedConfig, PreTrainedTokenizerBase
from transformers.activations import ACT2FN
from transformers.utils import cached_file

from ..errors import InputError
from ..features import describe_extractor_differences
from ..files import check_weight_files, read_config
from ..masking.strategy import STRATEGY_FILE, MaskingStrategy
from ..settings import PretrainSettings, RunSettings


def get_config_field_names(config_class: type[PreTrainedConfig]) -> set[str]:
    """Return the fields of `config_class`, except those of every config and `masking_strategy`."""
    base_names = {field.name for field in fields(PreTrainedConfig)}
    return {field.name for field in fields(config_class)} - base_names - {"masking_strategy"}


def read_saved_config(
    settings: RunSettings, model_types: Sequence[str], supports: Callable[[str | None], bool]
) -> dict[str, Any]:
    """Return the config of the starting checkpoint, or {} if there is none."""
    if not (source := settings.model_name_or_path):
        return {}
    saved_config = read_config(source)
    check_weight_files(source)
    if (model_type := saved_config.get("model_type")) not in model_types and not supports(model_type):
        raise InputError(
            f"{source} has model_type {model_type!r}, but this run needs {' or '.join(model_types)}. "
            "Use another checkpoint, `model_type` or `task`."
        )
    if settings.model_size:
        raise InputError(f"{source} determines the model's size. Unset the size with `model_size=null`.")
    return saved_config


def read_saved_strategy(settings: RunSettings) -> dict[str, Any] | None:
    """Return the strategy that the starting checkpoint was pretrained with, if it records one."""
    if not (source := settings.model_name_or_path):
        return None
    if strategy := read_config(source).get("masking_strategy"):
        return strategy
    path = cached_file(source, STRATEGY_FILE, _raise_exceptions_for_missing_entries=False)
    return MaskingStrategy.load(path).to_dict() if path else None


def validate_overrides(settings: RunSettings, allowed: Collection[str]) -> dict[str, Any]:
    overrides = settings.config_overrides or {}
    if unknown := overrides.keys() - set(allowed):
        choices = ", ".join(sorted(allowed))
        raise InputError(f"`config_overrides` cannot set {', '.join(sorted(unknown))}. Choose from {choices}.")
    if overrides.get("hidden_act", "gelu") not in ACT2FN:
        raise InputError(f"Unknown hidden_act {overrides['hidden_act']!r}. Choose from {', '.join(ACT2FN)}.")
    return overrides


def validate_nested_overrides(settings: RunSettings, saved_config: Mapping[str, Any]) -> None:
    """Reject a dotted name, such as `text_config.dropout`, that the starting checkpoint does not have."""
    for parent, _, name in (key.rpartition(".") for key in settings.config_overrides or ()):
        if saved_config and parent and name not in (saved_config.get(parent) or ()):
            raise InputError(
                f"{settings.model_name_or_path} has no {parent}.{name}. Remove it from `config_overrides`."
            )


def validate_losses(settings: PretrainSettings, allowed: Sequence[str]) -> set[str]:
    losses = set(settings.losses or allowed)
    if unknown := losses - set(allowed):
        raise InputError(f"Unknown `losses` {', '.join(sorted(unknown))}. Choose from: {' '.join(allowed)}.")
    return losses


def should_reset_feature_layers(
    settings: RunSettings, saved_config: Mapping[str, Any], extractor: Mapping[str, Any]
) -> bool:
    """Return whether to reinitialize the feature layers, because the checkpoint was trained on other features."""
    trained_on = saved_config.get("extractor")
    differences = describe_extractor_differences(trained_on, extractor) if trained_on else "it records no extractor"
    if differences and settings.on_new_extractor == "error":
        raise InputError(
            f"{settings.model_name_or_path} may not be trained on these features: {differences}. Use its features, "
            "or set `on_new_extractor` to reset (reinitialize the feature layers) or keep."
        )
    return bool(differences) and settings.on_new_extractor == "reset"


def validate_model_fit(
    config: PreTrainedConfig, position_limit: int, settings: RunSettings, tokenizer: PreTrainedTokenizerBase
) -> None:
    if (vocab_size := config.get_text_config().vocab_size) < len(tokenizer):
        source = settings.model_name_or_path or "The model"
        raise InputError(f"{source} has {vocab_size} tokens, the tokenizer {len(tokenizer)}. Use the model's.")
    if settings.max_length and settings.max_length > position_limit:
        raise InputError(f"`max_length` exceeds the model's {position_limit} positions. Lower it.")
