"""The configuration of a translator with visual tokens."""

from typing import Any

from huggingface_hub.dataclasses import strict
from transformers import AutoConfig, PreTrainedConfig

from ..common.remote_code import RemoteCodeMixin, locate_sibling

AUTO_CLASSES = {"AutoConfig": "VisualSeq2SeqConfig"} | dict.fromkeys(
    ("AutoModel", "AutoModelForMaskedLM", "AutoModelForSeq2SeqLM"), "VisualSeq2SeqForConditionalGeneration"
)


@strict
class VisualSeq2SeqConfig(RemoteCodeMixin, PreTrainedConfig):
    """A translator of transformers, its direction, and the size of its region features.

    Args:
        text_config: The config of a T5, Marian, mBART or NLLB model. By default, T5's.
        visual_feat_dim: The dimension of the region features.
        text_only: Whether the model has no image input.
        source_prefix_ids: The task prefix or language code that the model inserts before each source.
        source_suffix_ids: What it appends to each source.
        target_prefix_ids: The decoder's first inputs: its start token, and any language code.
        ignored_token_ids: The tokens that the model removes from its input, since it adds its own.
        task_prefix: The text of `source_prefix_ids`, if it is not the one that the languages imply.
        embedding_scale: The root mean square of the encoder's word embeddings.
        kl_weight: In training, the weight of the KL divergence from the predictions of `reference_model`.
        reference_model: The directory or Hub ID of the original translator.
        has_feature_statistics: Whether the mean and scale that standardize the visual features are final.
        max_position_embeddings: The maximum token count of a source or a target.
        source_language, target_language, text_form, extractor, finetuning_task: As in `VtlmConfig`.
    """

    model_type = "seq2seq"
    entry_module = locate_sibling(__file__, "modeling_visual_seq2seq")
    auto_classes = AUTO_CLASSES
    sub_configs = {"text_config": AutoConfig}  # noqa: RUF012

    text_config: Any = None  # A dictionary is converted to a config.
    visual_feat_dim: int = 2048
    text_only: bool = False
    source_prefix_ids: list[int] | None = None
    source_suffix_ids: list[int] | None = None
    target_prefix_ids: list[int] | tuple[int, ...] = (0,)
    ignored_token_ids: list[int] | None = None
    task_prefix: str | None = None
    embedding_scale: float = 1.0
    kl_weight: float | int = 0.0
    reference_model: str | None = None
    has_feature_statistics: bool = False
    max_position_embeddings: int = 384
    source_language: str = "en"
    target_language: str = "de"
    text_form: str = "plain"
    extractor: dict[str, Any] | None = None
    finetuning_task: str | None = None
    eos_token_id: int = 1
    pad_token_id: int = 0

    def __post_init__(self, **kwargs: Any) -> None:
        if not isinstance(self.text_config, PreTrainedConfig):
            self.text_config = AutoConfig.for_model(**{"model_type": "t5"} | (self.text_config or {}))
        if not 0 <= self.kl_weight < float("inf"):
            raise ValueError(f"`kl_weight` must be 0 or more, not {self.kl_weight}.")
        self.eos_token_id, self.pad_token_id = self.text_config.eos_token_id, self.text_config.pad_token_id
        super().__post_init__(**kwargs)

    @property
    def languages(self) -> list[str]:
        return [self.source_language, self.target_language]
