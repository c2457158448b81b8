"""Builds the LXMERT of a run, from scratch or from a checkpoint, with sizes that match the data."""

import logging
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ...corpora.answers import load_answers
from ...errors import InputError
from ...features import FeatureStore
from ...settings import FinetuneSettings, PretrainSettings, RunSettings
from .. import LxmertMlmConfig, LxmertMlmForPreTraining
from ..building import get_config_field_names, should_reset_feature_layers, validate_losses, validate_overrides
from .inputs_lxmert_mlm import VISUAL_LOSSES
from .modeling_lxmert_mlm import HEADS

logger = logging.getLogger(__name__)

SIZES: dict[str, dict[str, Any]] = {
    "base": {},
    "small": {
        "hidden_size": 128,
        "num_attention_heads": 4,
        "intermediate_size": 512,
        "l_layers": 2,
        "r_layers": 1,
        "x_layers": 2,
    },
}
SMALL_INITIALIZER_RANGE = 0.09  # 1 / sqrt(128). With BERT's 0.02, too little of the image reaches a task's head.
LOSS_FIELDS = {
    "mlm": "task_mask_lm",
    "matched": "task_matched",
    "obj": "visual_obj_loss",
    "attr": "visual_attr_loss",
    "feat": "visual_feat_loss",
    "qa": "task_qa",
}
DATA_SETTINGS = {"vocab_size", "visual_feat_dim", "visual_pos_dim", "num_object_labels", "num_attr_labels"}
DATA_SETTINGS |= {"num_qa_labels", "pad_token_id", "extractor", "answers", "finetuning_task", "max_text_length"}
DATA_SETTINGS |= {"has_contrastive_head"}
MODEL_SETTINGS = get_config_field_names(LxmertMlmConfig) - DATA_SETTINGS
TASK_SETTINGS = MODEL_SETTINGS - {*LOSS_FIELDS.values(), "task_obj_predict", "visual_loss_normalizer"}
TASK_SETTINGS -= {"mlm_loss_on_mismatched_pairs", "label_loss_on_unmasked_regions"}
FEATURE_LAYERS = ("lxmert.encoder.visn_fc.visn_fc.", "obj_predict_head.decoder_dict.")
ANSWER_LAYER = "answer_head.logit_fc.3."


def build_for_pretraining(
    settings: PretrainSettings,
    saved: dict[str, Any],
    tokenizer: PreTrainedTokenizerBase,
    store: FeatureStore,
    answers: list[str],
) -> LxmertMlmForPreTraining:
    values = _get_loss_settings(settings) | {"finetuning_task": None, "has_contrastive_head": False}
    values |= _get_head_settings(saved | values, store, answers)
    reset_prefixes = [] if values["answers"] == saved.get("answers") else [ANSWER_LAYER]
    model, _ = _build_model(LxmertMlmForPreTraining, settings, tokenizer, store, saved, values, reset_prefixes)
    if not model.config.active_losses:
        raise InputError("Every loss is off. Turn on one that the data has labels for, such as `losses=mlm`.")
    return model


def build_for_task(
    settings: FinetuneSettings,
    saved: dict[str, Any],
    model_class: type[PreTrainedModel],
    tokenizer: PreTrainedTokenizerBase,
    store: FeatureStore,
    answers: list[str] | None,
    has_contrastive_head: bool,
) -> tuple[PreTrainedModel, int | None]:
    """Return the model and, if the checkpoint's answer head was transferred, how many of `answers` it had."""
    values = validate_overrides(settings, TASK_SETTINGS) | {"finetuning_task": settings.task}
    values |= {"has_contrastive_head": has_contrastive_head}
    if settings.size == "small" and not settings.model_name_or_path:
        values.setdefault("initializer_range", SMALL_INITIALIZER_RANGE)
    if not answers:
        return _build_model(model_class, settings, tokenizer, store, saved, values | {"answers": None}, [])[0], None
    model, missing_keys = _build_model(model_class, settings, tokenizer, store, saved, values, [])
    has_head = bool(saved) and not any(key.startswith(ANSWER_LAYER) for key in missing_keys)
    if not (has_head and settings.transfer_answers):
        model.reset_answers(answers)
        logger.info(f"The head for the {len(answers):,} answers is newly initialized.")
        return model, None
    if not saved.get("answers"):
        raise InputError(
            f"{settings.model_name_or_path} has an answer head, but does not record its answers. Pass them as "
            "`checkpoint_answers=all_ans.json`, or initialize a new head with `transfer_answers=false`."
        )
    transferred_count = model.transfer_answers(answers)
    logger.info(f"The checkpoint has {transferred_count:,} of the {len(answers):,} answers. The rest start at zero.")
    return model, transferred_count


def add_checkpoint_answers(settings: RunSettings, saved: dict[str, Any]) -> dict[str, Any]:
    """Return the starting LXMERT's config with `settings.checkpoint_answers`, or {} for BERT or no checkpoint."""
    saved = {} if saved.get("model_type") == "bert" else saved
    if not settings.checkpoint_answers:
        return saved
    answers = load_answers(settings.checkpoint_answers)
    if len(answers) != saved.get("num_qa_labels") or answers != (saved.get("answers") or answers):
        raise InputError(
            f"The {len(answers):,} answers of {settings.checkpoint_answers} are not those of the model to start from. "
            "Pass the table that its head was trained on, or omit `checkpoint_answers`."
        )
    return saved | {"answers": answers}


def _build_model(
    model_class: type[PreTrainedModel],
    settings: RunSettings,
    tokenizer: PreTrainedTokenizerBase,
    store: FeatureStore,
    saved: dict[str, Any],
    values: dict[str, Any],
    reset_prefixes: list[str],
) -> tuple[PreTrainedModel, list[str]]:
    """Return the model, and the keys that are missing from the checkpoint."""
    values = values | {"max_text_length": settings.max_length, "pad_token_id": tokenizer.pad_token_id}
    values |= {"visual_feat_dim": store.feature_dim, "extractor": store.extractor}
    try:
        if saved:
            return _load_checkpoint(model_class, settings, saved, values, reset_prefixes)
        if settings.model_name_or_path:
            return model_class.from_bert(settings.model_name_or_path, **values), []
        return model_class(LxmertMlmConfig(**SIZES[settings.size] | {"vocab_size": len(tokenizer)} | values)), []
    except (ValueError, StrictDataclassError) as error:
        raise InputError(str(error)) from None


def _get_loss_settings(settings: PretrainSettings) -> dict[str, Any]:
    overrides, losses = validate_overrides(settings, MODEL_SETTINGS), validate_losses(settings, list(LOSS_FIELDS))
    loss_flags = {field: name in losses for name, field in LOSS_FIELDS.items()}
    return {**loss_flags, "task_obj_predict": not losses.isdisjoint(VISUAL_LOSSES), **overrides}


def _get_head_settings(values: dict[str, Any], store: FeatureStore, answers: list[str]) -> dict[str, Any]:
    """Size the heads, and turn off each loss that the data has no labels for."""
    table = answers and (values.get("answers") or answers)
    head_settings: dict[str, Any] = {"answers": table if table and values.get("task_qa", True) else None}
    for loss, size, labels, reason in (
        ("obj", "num_object_labels", store.label_names, "the features have no object labels"),
        ("attr", "num_attr_labels", store.attribute_names, "the features have no attribute labels"),
        ("qa", "num_qa_labels", table, "the data has no answers"),
    ):
        if labels:
            head_settings[size] = len(labels)
        elif values.get(LOSS_FIELDS[loss], True):
            head_settings[LOSS_FIELDS[loss]] = False
            logger.info(f"The {loss} loss is off: {reason}.")
    return head_settings


def _load_checkpoint(
    model_class: type[PreTrainedModel],
    settings: RunSettings,
    saved: dict[str, Any],
    values: dict[str, Any],
    reset_prefixes: list[str],
) -> tuple[PreTrainedModel, list[str]]:
    """Load an LXMERT checkpoint, and reinitialize only the layers whose inputs or outputs changed meaning."""
    source = settings.model_name_or_path
    if should_reset_feature_layers(settings, saved, values["extractor"]):
        reset_prefixes = [*reset_prefixes, *FEATURE_LAYERS]
    config = LxmertMlmConfig(**saved | values)
    model, loading_info = model_class.from_pretrained(
        source, config=config, dtype=torch.float32, ignore_mismatched_sizes=True, output_loading_info=True
    )
    invalid_keys = [key for key, *_ in loading_info["mismatched_keys"] if not key.startswith(tuple(reset_prefixes))]
    unmatched_keys = (*loading_info["missing_keys"], *loading_info["unexpected_keys"])
    invalid_keys += [key for key in unmatched_keys if not key.startswith(HEADS) and ".lora_" not in key]
    if invalid_keys:
        raise InputError(
            f"{len(invalid_keys)} weights of {source} do not fit this run, such as {min(invalid_keys)}. Keep the "
            "checkpoint's sizes in `config_overrides`; for another feature dimension, set `on_new_extractor=reset`."
        )
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear) and f"{name}.".startswith(tuple(reset_prefixes)):
            torch.nn.init.normal_(layer.weight, std=config.initializer_range)
            torch.nn.init.zeros_(layer.bias)
            logger.info(f"{name} is reinitialized.")
    return model, list(loading_info["missing_keys"])
