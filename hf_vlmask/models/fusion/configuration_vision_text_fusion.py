"""The configuration of the fusion model."""

from typing import Any

from huggingface_hub.dataclasses import strict
from transformers import AutoConfig, PreTrainedConfig

from ..common.remote_code import RemoteCodeMixin, locate_sibling

AUTO_CLASSES = {
    "AutoConfig": "VisionTextFusionConfig",
    "AutoModel": "VisionTextFusionModel",
    "AutoModelForMaskedLM": "VisionTextFusionForMaskedLM",
    "AutoModelForSequenceClassification": "VisionTextFusionForSequenceClassification",
}


@strict
class VisionTextFusionConfig(RemoteCodeMixin, PreTrainedConfig):
    """A text encoder, and the source of its visual tokens. By default, BERT-base and SigLIP-base.

    Args:
        text_config: The config of any `AutoModelForMaskedLM` that is an encoder.
        vision_config: The config of a vision transformer. None if the model reads region features.
        visual_feat_dim: The dimension of the region features, or None if the model reads pixels.
        grid_size: An image becomes one pooled token, and `grid_size`² averages of its patches.
        vision_learning_rate: The vision encoder's peak learning rate. With None, it is frozen.
        freeze_word_embeddings: Whether to freeze the word embeddings, and any output layer that is tied to them.
        has_feature_statistics: Whether the mean and scale that standardize the visual features are final.
        has_contrastive_head: Whether a retrieval model also embeds texts and images separately.
        reranker_fraction: With that head, the fraction of each batch's texts that also trains the cross-encoder.
        extractor, answers, finetuning_task, max_text_length: What a run records, as in `LxmertMlmConfig`.
    """

    model_type = "vision_text_fusion"
    entry_module = locate_sibling(__file__, "modeling_vision_text_fusion")
    auto_classes = AUTO_CLASSES
    sub_configs = {"text_config": AutoConfig, "vision_config": AutoConfig}  # noqa: RUF012

    text_config: Any = None  # A dictionary is converted to a config.
    vision_config: Any = None
    visual_feat_dim: int | None = None
    grid_size: int = 2
    vision_learning_rate: float | None = None
    freeze_word_embeddings: bool = False
    has_feature_statistics: bool = False
    has_contrastive_head: bool = False
    reranker_fraction: float | int = 0.25
    extractor: dict[str, Any] | None = None
    answers: list[str] | None = None
    finetuning_task: str | None = None
    max_text_length: int | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        self.text_config = _build_config(self.text_config, "bert")
        self.vision_config = None if self.visual_feat_dim else _build_config(self.vision_config, "siglip_vision_model")
        if self.text_config.is_encoder_decoder or hasattr(self.text_config, "vision_config"):
            raise ValueError(f"The text model must be a text-only encoder, not {self.text_config.model_type}.")
        if self.vision_config and not _has_patch_grid(self.vision_config):
            raise ValueError(
                f"The vision model must be a vision transformer with one output for each patch, not "
                f"{self.vision_config.model_type}."
            )
        if self.grid_size < 1:
            raise ValueError(f"`grid_size` must be 1 or more, not {self.grid_size}.")
        if not 0 < self.reranker_fraction <= 1:
            raise ValueError(f"`reranker_fraction` must be above 0 and at most 1, not {self.reranker_fraction}.")
        if self.vision_learning_rate is not None and not (self.vision_config and self.vision_learning_rate > 0):
            raise ValueError("`vision_learning_rate` must be positive, and needs a vision model.")
        super().__post_init__(**kwargs)


def _build_config(values: Any, default_type: str) -> PreTrainedConfig:
    if isinstance(values, PreTrainedConfig):
        return values
    return AutoConfig.for_model(**{"model_type": default_type} | (values or {}))


def _has_patch_grid(config: PreTrainedConfig) -> bool:
    """A model with `depths` merges patches between its stages, and ViT-MAE drops and shuffles them."""
    has_patches = isinstance(getattr(config, "patch_size", None), int) and hasattr(config, "hidden_size")
    return has_patches and not hasattr(config, "depths") and not hasattr(config, "mask_ratio")
