"""The configuration of VTLM."""

from collections.abc import Sequence
from typing import Any

from huggingface_hub.dataclasses import strict
from transformers import PreTrainedConfig

from ..common.remote_code import RemoteCodeMixin, locate_sibling

AUTO_CLASSES = {
    "AutoConfig": "VtlmConfig",
    "AutoModel": "VtlmModel",
    "AutoModelForPreTraining": "VtlmForPreTraining",
    "AutoModelForMaskedLM": "VtlmForPreTraining",
    "AutoModelForSeq2SeqLM": "VtlmForConditionalGeneration",
}
IMAGE_LANGUAGE = "img"


def get_language_ids(languages: Sequence[str]) -> dict[str, int]:
    """Number the languages and the image in alphabetical order, as the original does.

    >>> get_language_ids(["pt", "en"])
    {'en': 0, 'img': 1, 'pt': 2}
    """
    return {name: index for index, name in enumerate(sorted([*languages, IMAGE_LANGUAGE]))}


@strict
class VtlmConfig(RemoteCodeMixin, PreTrainedConfig):
    """The defaults are the model of Sato et al. 2023. Sizes and dropout rates have BERT's names.

    Args:
        source_language: The first sentence of a pair, and what a translator reads.
        target_language: The second sentence, and what a translator writes.
        text_form: "plain", "tokenized" for tokenized and lower-cased text, or "moses" if it is also accent-free.
        text_only: The model has no visual layers, and sees no image: the TLM and NMT baselines.
        visual_feat_dim: The size of a region's features.
        visual_dropout_prob: Dropout on the regions' embeddings.
        num_object_labels: The classes of masked region classification; 0 turns that loss off.
        label_smoothing: Of the translation loss, in training only.
        consistency_weight: In translation training, runs each batch twice with different dropout, and adds this
            multiple of the two predictions' mean KL divergence in both directions (R-Drop, Liang et al. 2021).
        share_encoder_decoder_embeddings: A translator's encoder and decoder have one table of word embeddings.
        extractor: The record of the extractor of the features that the model was trained on.
        masking_strategy: The pretraining strategy, in the format of `MaskingStrategy.to_dict`.
    """

    model_type = "vtlm"
    entry_module = locate_sibling(__file__, "classes_vtlm")
    auto_classes = AUTO_CLASSES
    keys_to_ignore_at_inference = ["labelled_logits", "losses", "cache", "past_key_values"]  # noqa: RUF012

    vocab_size: int = 49209
    hidden_size: int = 512
    num_hidden_layers: int = 6
    num_attention_heads: int = 8
    intermediate_size: int = 2048
    hidden_act: str = "gelu"
    hidden_dropout_prob: float | int = 0.1
    attention_probs_dropout_prob: float | int = 0.1
    max_position_embeddings: int = 512

    source_language: str = "pt"
    target_language: str = "en"
    text_form: str = "plain"
    text_only: bool = False
    visual_feat_dim: int = 1536
    visual_dropout_prob: float | int = 0.1
    num_object_labels: int = 601
    label_smoothing: float | int = 0.0
    consistency_weight: float | int = 0.0
    share_encoder_decoder_embeddings: bool = False
    extractor: dict[str, Any] | None = None
    masking_strategy: dict[str, Any] | None = None

    eos_token_id: int = 1
    pad_token_id: int = 2
    mask_token_id: int = 5
    tie_word_embeddings: bool = True

    def validate_settings(self) -> None:
        if len(self.lang2id) != 3:
            raise ValueError(f"Expected two different languages other than {IMAGE_LANGUAGE!r}, got {self.languages}.")
        if self.num_hidden_layers < 1 or not 0 <= self.label_smoothing < 1:
            raise ValueError("num_hidden_layers must be 1 or more, and label_smoothing at least 0 and below 1.")
        if not 0 <= self.consistency_weight < float("inf"):
            raise ValueError(f"consistency_weight must be 0 or more, not {self.consistency_weight}.")
        if self.share_encoder_decoder_embeddings and not self.tie_word_embeddings:
            raise ValueError("share_encoder_decoder_embeddings needs tie_word_embeddings=True.")

    @property
    def languages(self) -> tuple[str, str]:
        return self.source_language, self.target_language

    @property
    def lang2id(self) -> dict[str, int]:
        return get_language_ids(self.languages)

    @property
    def active_losses(self) -> list[str]:
        """The pretraining losses that are enabled: "mlm" for words, "obj" for regions."""
        return ["mlm", "obj"] if self.num_object_labels and not self.text_only else ["mlm"]
