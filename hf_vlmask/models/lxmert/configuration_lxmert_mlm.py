"""The configuration of LXMERT-MLM."""

from typing import Any

from huggingface_hub.dataclasses import strict
from transformers import LxmertConfig

from ..common.remote_code import RemoteCodeMixin, locate_sibling

AUTO_CLASSES = {
    "AutoConfig": "LxmertMlmConfig",
    "AutoModel": "LxmertMlmModel",
    "AutoModelForPreTraining": "LxmertMlmForPreTraining",
    "AutoModelForMaskedLM": "LxmertMlmForPreTraining",
    "AutoModelForQuestionAnswering": "LxmertMlmForQuestionAnswering",
    "AutoModelForVisualQuestionAnswering": "LxmertMlmForQuestionAnswering",
    "AutoModelForSequenceClassification": "LxmertMlmForImagesAndTextClassification",
    "AutoModelForMultipleChoice": "LxmertMlmForImageAndTextRetrieval",
}


@strict
class LxmertMlmConfig(RemoteCodeMixin, LxmertConfig):
    """Every setting of [`LxmertConfig`], with the same defaults, and the ones below.

    Args:
        text_only: Skip cross-attention and the entire visual stream, so that the model sees no image. The matching
            and visual losses are then off.
        mlm_loss_on_mismatched_pairs: Predict masked words even when the sentence is of another image, as the
            original LXMERT does.
        label_loss_on_unmasked_regions: Predict the object and attribute of every region, masked or not, as the
            original LXMERT does.
        has_contrastive_head: Whether a retrieval model also embeds texts and images separately.
        extractor: The record of the extractor of the features that the model was trained on.
        masking_strategy: The pretraining strategy, in the format of `MaskingStrategy.to_dict`.
        answers: The answer for each output of the question-answering head.
        finetuning_task: What the model was fine-tuned for, such as "gqa".
        max_text_length: The token limit that it was trained with; by default `max_position_embeddings`.
    """

    model_type = "lxmert_mlm"
    entry_module = locate_sibling(__file__, "classes_lxmert_mlm")
    auto_classes = AUTO_CLASSES
    keys_to_ignore_at_inference = ["labelled_logits", "losses"]  # noqa: RUF012 (Trainer gathers one row per sentence.)

    text_only: bool = False
    mlm_loss_on_mismatched_pairs: bool = True
    label_loss_on_unmasked_regions: bool = True
    has_contrastive_head: bool = False
    extractor: dict[str, Any] | None = None
    masking_strategy: dict[str, Any] | None = None
    answers: list[str] | None = None
    finetuning_task: str | None = None
    max_text_length: int | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        kwargs.pop("model_type", None)  # Override the type in a checkpoint of transformers' LXMERT.
        self.max_text_length = self.max_text_length or self.max_position_embeddings
        super().__post_init__(**kwargs)

    @property
    def active_losses(self) -> list[str]:
        """The losses that are enabled, of "mlm", "matched", "obj", "attr", "feat" and "qa"."""
        visual = self.task_obj_predict and not self.text_only
        switches = {
            "mlm": self.task_mask_lm,
            "matched": self.task_matched and not self.text_only,
            "obj": visual and self.visual_obj_loss,
            "attr": visual and self.visual_attr_loss,
            "feat": visual and self.visual_feat_loss,
            "qa": self.task_qa,
        }
        return [name for name, is_enabled in switches.items() if is_enabled]
