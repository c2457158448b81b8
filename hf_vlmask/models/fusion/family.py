"""The fusion model as a `ModelFamily`."""

import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any, ClassVar

import numpy as np
import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from ...errors import InputError
from ...features import FeatureStore, ImageSource, PixelSource
from ...files import check_weight_files, read_config
from ...preparation.run_data import RunData
from ...settings import RunSettings
from ..building import should_reset_feature_layers, validate_nested_overrides
from ..common.buckets import Buckets
from ..common.contrastive import compute_contrastive_loss_sum, compute_reranking_loss
from ..common.visual_embeddings import REGION_INPUTS
from ..family import Batch
from ..masked_lm.family import DROPOUT_SETTINGS, compute_target_logits
from ..native.batches import PairBatch
from ..native.configs import add_prefix, apply_overrides
from ..native.family import SMALL_LAYERS, TransformersFamily
from .cache import VisionEncoder, cache_image_features
from .modeling_vision_text_fusion import VisionTextFusionForMaskedLM, VisionTextFusionForSequenceClassification

CONTRASTIVE_LEARNING_RATE = 1e-3  # The head is new, and the encoder is pretrained.


class FusionFamily(TransformersFamily):
    """`text_model` and `vision_model` name a new model's encoders. On a feature store it has no vision encoder."""

    model_types = ("vision_text_fusion",)
    tasks = {  # noqa: RUF012
        "pretrain": VisionTextFusionForMaskedLM,
        **dict.fromkeys(("vqa", "gqa", "retrieval"), VisionTextFusionForSequenceClassification),
    }
    image_ablations = ("swapped", "removed")
    option_names = ("model_size", "text_model", "vision_model")
    card_template = "fusion.md"
    supports_cuda_graphs = False  # The text models read their masks on the host.
    supports_contrastive_head = True
    sampling_defaults: ClassVar[Mapping[str, Any]] = {"train_sampling_strategy": "group_by_length"}
    small_sizes = add_prefix("text_config", SMALL_LAYERS) | add_prefix("vision_config", SMALL_LAYERS)
    small_sizes |= {"vision_config.image_size": 64}

    # Building

    def get_model_settings(self, task: str) -> Collection[str]:
        dropout_settings = (f"text_config.{name}" for name in DROPOUT_SETTINGS)
        return {*super().get_model_settings(task), *dropout_settings} - {"has_feature_statistics"}

    def get_data_settings(self, settings: RunSettings, saved: dict[str, Any], data: RunData) -> dict[str, Any]:
        validate_nested_overrides(settings, saved)
        values = {} if settings.text_model else super().get_data_settings(settings, saved, data)
        values |= {"has_contrastive_head": data.has_contrastive_head}
        if not isinstance(data.store, FeatureStore) or saved.get("vision_config"):
            return values
        if saved and should_reset_feature_layers(settings, saved, data.store.extractor):
            raise InputError(f"`on_new_extractor=reset` is not supported for {self.model_types[0]}. Use keep.")
        return values | ({} if saved else {"visual_feat_dim": data.store.feature_dim})

    def create_model(self, model_class: Any, settings: RunSettings, values: dict[str, Any]) -> PreTrainedModel:
        if not settings.text_model:
            return super().create_model(model_class, settings, values)
        if bool(settings.vision_model) == ("visual_feat_dim" in values):
            raise InputError("Set `vision_model` if the data has images, and omit it if the data has region features.")
        for name in filter(None, (settings.text_model, settings.vision_model)):
            read_config(name)
            check_weight_files(name)
        names = DROPOUT_SETTINGS & read_config(settings.text_model).keys()
        no_dropout = {name: 0.0 for name in names if "attention" in name}
        values = apply_overrides({"text_config": no_dropout}, values)
        try:
            return model_class.from_vision_text_pretrained(settings.vision_model, settings.text_model, **values)
        except (OSError, ValueError, StrictDataclassError) as error:
            raise InputError(f"Cannot join `text_model` and `vision_model`. {error}") from None

    def configure_model(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        config, fusion = model.config, model.fusion
        config.max_text_positions = config.text_config.max_position_embeddings - fusion.first_position
        fusion.train(fusion.training)  # It freezes modules.
        super().configure_model(model, tokenizer)

    def get_position_limit(self, config: PreTrainedConfig) -> int:
        return config.max_text_positions

    def get_module_learning_rates(self, config: PreTrainedConfig) -> Mapping[str, float]:
        rates = {"fusion.vision_model": rate} if (rate := config.vision_learning_rate) else {}
        return rates | ({"contrastive_head": CONTRASTIVE_LEARNING_RATE} if config.has_contrastive_head else {})

    @torch.no_grad()
    def initialize_from_data(self, model: PreTrainedModel, batches: Iterable[Batch]) -> None:
        """Set the statistics that standardize the visual features, unless the model has them."""
        if model.config.has_feature_statistics:
            return
        samples, model = [], model.eval()
        for inputs in map(_get_image_inputs, batches):
            if "pixel_values" in inputs:
                samples.append(model.fusion.get_image_features(inputs["pixel_values"]))
            elif "visual_attention_mask" in inputs:
                samples.append(inputs["visual_feats"][inputs["visual_attention_mask"].bool()][:, None])
            else:
                samples.append(inputs["visual_feats"])
        model.fusion.visual_embeddings.set_statistics(torch.cat(samples))
        model.config.has_feature_statistics = True

    # Images

    def reads_pixels(self, config: PreTrainedConfig) -> bool:
        return config.vision_config is not None

    def validate_image_source(self, source: ImageSource) -> None:
        """Accept both types. `bind_images` compares the type with the model's."""

    def bind_images(self, source: ImageSource, config: PreTrainedConfig) -> ImageSource:
        if self.reads_pixels(config) != isinstance(source, PixelSource):
            expected, setting = ("pixels", "images") if self.reads_pixels(config) else ("region features", "features")
            raise InputError(f"This model reads {expected}, which the data does not have. Set `{setting}`.")
        source.validate_model_config(config)
        return super().bind_images(source, config)

    def load_image_processor(self, config: PreTrainedConfig) -> Any:
        is_new = not config.name_or_path and config.vision_config.name_or_path
        return super().load_image_processor(config.vision_config if is_new else config)

    def build_image_processor(self, config: PreTrainedConfig) -> Any:
        return transformers.SiglipImageProcessor(
            size=dict.fromkeys(("height", "width"), config.vision_config.image_size)
        )

    def cache_images(
        self, source: ImageSource, model: PreTrainedModel, image_ids: Iterable[str], is_training: bool
    ) -> ImageSource:
        if not isinstance(source, PixelSource):
            return source
        if is_training and model.config.vision_learning_rate:
            return source.with_processor(source.processor)  # Without any features that another model cached.
        indices = source.get_image_indices(list(image_ids)).astype(np.int64)
        encoder = VisionEncoder(
            model.fusion.vision_model, model.config.grid_size, not model.config.vision_learning_rate
        )
        return source.with_cached_features(cache_image_features(encoder, source, indices))

    def pack_images(self, config: PreTrainedConfig, batch: Mapping[str, Any], buckets: Buckets) -> tuple[Tensor, ...]:
        if "visual_feats" in batch:
            return tuple(batch[name] for name in REGION_INPUTS if name in batch)
        return super().pack_images(config, batch, buckets)

    # Computing

    def compute_masked_logits(self, model: PreTrainedModel, batch: Batch) -> Tensor:
        inputs = model.fusion.build_encoder_inputs(batch.input_ids, batch.attention_mask, **_get_image_inputs(batch))
        return compute_target_logits(model.fusion.text_model, inputs, batch)

    def score_pairs(self, model: Any, batch: PairBatch) -> Tensor:
        return model(batch.input_ids, batch.attention_mask, **_get_image_inputs(batch)).logits

    def compute_embeddings(self, model: PreTrainedModel, batch: Batch) -> Tensor:
        texts = model.embed_texts(batch.input_ids, batch.attention_mask)
        if not batch.images:
            return torch.stack([texts, torch.zeros_like(texts)], 1)
        return torch.stack([texts, batch.select_images(_embed_images(model, _encode_images(model, batch)))], 1)

    def compute_loss_sums(self, model: PreTrainedModel, batch: Batch) -> dict[str, Tensor]:
        """With a contrastive head, the cross-encoder trains on hard negatives, by embedding similarity."""
        if not (model.config.has_contrastive_head and batch.images):
            return super().compute_loss_sums(model, batch)
        batch, candidate_count = _encode_images(model, batch), len(batch.input_ids) // batch.text_count
        input_ids, mask, positives = (
            values[::candidate_count] for values in (batch.input_ids, batch.attention_mask, batch.image_index)
        )
        texts, images = model.embed_texts(input_ids, mask), _embed_images(model, batch)

        def score_pairs(text_index: Tensor, image_index: Tensor) -> Tensor:
            pairs = {"input_ids": input_ids[text_index], "attention_mask": mask[text_index]}
            return self.score_pairs(model, batch._replace(**pairs, image_index=image_index))[:, 0]

        query_count = math.ceil(model.config.reranker_fraction * len(texts))
        reranking = compute_reranking_loss(score_pairs, texts @ images.T, positives, query_count, candidate_count - 1)
        return {"task": compute_contrastive_loss_sum(texts, images[positives], positives) + reranking * len(texts)}


def _encode_images(model: PreTrainedModel, batch: PairBatch) -> PairBatch:
    """Replace any pixels with the vision encoder's features."""
    pixels = _get_image_inputs(batch).get("pixel_values")
    return batch if pixels is None else batch._replace(images=(model.fusion.get_image_features(pixels),))


def _embed_images(model: PreTrainedModel, batch: PairBatch) -> Tensor:
    inputs = _get_image_inputs(batch)
    return model.embed_images(inputs["visual_feats"], inputs.get("visual_attention_mask"))


def _get_image_inputs(batch: PairBatch) -> dict[str, Any]:
    names = ("pixel_values",) if batch.images and batch.images[0].dim() == 4 else REGION_INPUTS
    return dict(zip(names, batch.images, strict=False)) | {"image_index": batch.image_index}
