"""FLAVA (Singh et al. 2022) as a `ModelFamily`."""

from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from ...preparation.run_data import RunData
from ...settings import RunSettings
from ..native.batches import PairBatch
from ..native.configs import LazyClasses, add_prefix
from ..native.family import SMALL_LAYERS, TransformersFamily, compute_match_log_odds
from ..native.layers import build_bias, run_layers, run_pre_norm_layer

QUESTION_ANSWERING = f"{__package__}.modeling_flava:FlavaForQuestionAnswering"


class FlavaFamily(TransformersFamily):
    """It trains the multimodal masked-text loss, `mmm_text`, on unmasked images. The other losses' heads are unused.

    Removing the image is not an ablation, because FLAVA then predicts with another head.
    """

    model_types = ("flava",)
    tasks = LazyClasses(
        pretrain="FlavaForPreTraining", vqa=QUESTION_ANSWERING, gqa=QUESTION_ANSWERING, retrieval="FlavaForPreTraining"
    )
    optional_key_prefixes = ("image_codebook.",)
    small_sizes = {"hidden_size": 128, "projection_dim": 128, "image_config.image_size": 64}  # noqa: RUF012
    small_sizes |= add_prefix("text_config", SMALL_LAYERS) | add_prefix("image_config", SMALL_LAYERS)
    small_sizes |= add_prefix("multimodal_config", SMALL_LAYERS)

    def get_data_settings(self, settings: RunSettings, saved: dict[str, Any], data: RunData) -> dict[str, Any]:
        """A new model gets no codebook, which is useful only with its published weights."""
        return super().get_data_settings(settings, saved, data) | ({} if saved else {"init_codebook": False})

    def configure_model(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        model.get_input_embeddings = model.flava.text_model.get_input_embeddings  # PEFT calls it, and FLAVA has none.
        super().configure_model(model, tokenizer)

    def build_image_processor(self, config: PreTrainedConfig) -> Any:
        size = dict.fromkeys(("height", "width"), config.image_config.image_size)
        return transformers.FlavaImageProcessor(size=size, crop_size=size)

    def encode_pairs(self, model: Any, batch: PairBatch) -> Tensor:
        return _run_encoders(model.flava, batch, slice(-batch.input_ids.shape[1], None))

    def predict_tokens(self, model: Any, states: Tensor) -> Tensor:
        return model.mmm_text_head(states)

    def score_pairs(self, model: Any, batch: PairBatch) -> Tensor:
        first = _run_encoders(model.flava, batch, slice(1))
        if model.config.finetuning_task == "retrieval":
            return compute_match_log_odds(model.itm_head(first), match_index=1)
        return model.classifier(model.flava.multimodal_model.pooler(first))


def _run_encoders(model: Any, batch: PairBatch, columns: slice) -> Tensor:
    """Return `columns` of the multimodal states. That encoder reads the others' before their last normalization."""
    text = model.text_model.embeddings(input_ids=batch.input_ids)
    image = model.image_model.embeddings(batch.images[0].to(text.dtype))
    text = run_layers(run_pre_norm_layer, model.text_model.encoder.layer, text, build_bias(batch.attention_mask, text))
    image = run_layers(run_pre_norm_layer, model.image_model.encoder.layer, image, None)
    multimodal = model.multimodal_model
    first = [multimodal.cls_token.expand(len(text), -1, -1)] if multimodal.use_cls_token else []
    image = batch.select_images(model.image_to_mm_projection(image))
    states = torch.cat([*first, image, model.text_to_mm_projection(text)], 1)
    bias = build_bias(functional.pad(batch.attention_mask, (states.shape[1] - text.shape[1], 0), value=1), states)
    return multimodal.layernorm(run_layers(run_pre_norm_layer, multimodal.encoder.layer, states, bias, columns))
