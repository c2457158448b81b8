"""Builds the VTLM of a run, for pretraining or translation, from scratch or from a checkpoint."""

import logging
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from transformers import PreTrainedModel

from ...errors import InputError
from ...files import load_model_strict
from ...preparation.run_data import PairData
from ...settings import PretrainSettings, RunSettings
from .. import VtlmConfig, VtlmForConditionalGeneration, VtlmForPreTraining
from ..building import get_config_field_names, should_reset_feature_layers, validate_losses, validate_overrides
from .modeling_vtlm import CopyReport

logger = logging.getLogger(__name__)

SIZES: dict[str, dict[str, Any]] = {
    "base": {},
    "small": {"hidden_size": 128, "num_attention_heads": 4, "intermediate_size": 256, "num_hidden_layers": 3},
}
SPECIAL_IDS = ("eos_token_id", "pad_token_id", "mask_token_id")
DATA_SETTINGS = {"vocab_size", "visual_feat_dim", "num_object_labels", "extractor", *SPECIAL_IDS}
DATA_SETTINGS |= {"source_language", "target_language", "text_form", "tie_word_embeddings"}
MODEL_SETTINGS = get_config_field_names(VtlmConfig) - DATA_SETTINGS
TRANSLATION_SETTINGS = ("label_smoothing", "consistency_weight", "share_encoder_decoder_embeddings")
FEATURE_LAYERS = ("vtlm.region_embeddings.features.", "region_head.")


def build_vtlm(
    settings: RunSettings, saved: dict[str, Any], data: PairData
) -> tuple[PreTrainedModel, CopyReport | None]:
    """Return a model for pretraining or translation, and a report of the weights copied from the checkpoint."""
    model_class = VtlmForPreTraining if isinstance(settings, PretrainSettings) else VtlmForConditionalGeneration
    inherited = {name: saved[name] for name in saved.keys() & {"vocab_size", *MODEL_SETTINGS}}
    values = inherited or {**SIZES[settings.size], "vocab_size": len(data.tokenizer)}
    values |= validate_overrides(settings, MODEL_SETTINGS) | _get_data_settings(settings, data)
    for name in TRANSLATION_SETTINGS if model_class is VtlmForPreTraining else ():
        if (settings.config_overrides or {}).get(name):
            raise InputError(f"{name} is for translation. Omit it in pretraining.")
    try:
        model = model_class(VtlmConfig(**values))
        return model, _copy_checkpoint(model, settings, saved) if saved else None
    except (ValueError, StrictDataclassError) as error:
        raise InputError(str(error)) from None


def _get_data_settings(settings: RunSettings, data: PairData) -> dict[str, Any]:
    values = {name: getattr(data.tokenizer, name) for name in SPECIAL_IDS}
    values |= dict(zip(("source_language", "target_language"), data.languages, strict=True))
    values |= {"text_form": data.text_form, "num_object_labels": 0}
    if data.store is not None:
        values |= {"visual_feat_dim": data.store.feature_dim, "extractor": data.store.extractor}
    if isinstance(settings, PretrainSettings):
        losses = validate_losses(settings, ("mlm", "obj"))
        if "mlm" not in losses:
            raise InputError("VTLM always predicts words. Add mlm to `losses`.")
        if "obj" in losses and data.store is not None:
            values["num_object_labels"] = len(data.store.label_names or ())
            if not data.store.label_names:
                logger.info("The obj loss is off, and no region is masked: the features have no object labels.")
    return values


def _copy_checkpoint(model: PreTrainedModel, settings: RunSettings, saved: dict[str, Any]) -> CopyReport:
    model_class = VtlmForConditionalGeneration if saved.get("is_encoder_decoder") else VtlmForPreTraining
    source = load_model_strict(model_class, str(settings.model_name_or_path), dtype=torch.float32)
    both_use_images = not (model.config.text_only or source.config.text_only)
    should_reset = both_use_images and should_reset_feature_layers(settings, saved, model.config.extractor)
    report = model.copy_weights(source, skipped_prefixes=FEATURE_LAYERS if should_reset else ())
    logger.info(report)
    return report
