"""LXMERT with a head for a downstream task: answering, judging a statement about two images, or retrieval."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.models.lxmert.modeling_lxmert import LxmertVisualAnswerHead
from transformers.utils import ModelOutput, can_return_tuple

from ..common.answers import match_answers, select_outputs
from ..common.contrastive import ContrastiveHead, compute_contrastive_loss_sum
from ..common.layers import LAYER_NORM_EPS
from ..common.losses import Counts, divide_by_target_count, mean_cross_entropy
from ..common.packed_model import with_packed_inputs
from .configuration_lxmert_mlm import LxmertMlmConfig
from .inputs_lxmert_mlm import LxmertInputs, pack_task_inputs
from .modeling_lxmert_mlm import HEADS, LxmertMlmModel, LxmertMlmPreTrainedModel


@dataclass
class LxmertMlmTaskOutput(ModelOutput):
    loss: Tensor | None = None
    logits: Tensor | None = None
    language_hidden_states: tuple[Tensor, ...] | None = None
    vision_hidden_states: tuple[Tensor, ...] | None = None
    language_attentions: tuple[Tensor, ...] | None = None
    vision_attentions: tuple[Tensor, ...] | None = None
    cross_encoder_attentions: tuple[Tensor, ...] | None = None

    @property
    def question_answering_score(self) -> Tensor | None:
        """The transformers name for `logits`."""
        return self.logits


class LxmertMlmForTask(LxmertMlmPreTrainedModel):
    """A head on the pooled output of each sentence with each of its images. Subclasses implement `score`."""

    _keys_to_ignore_on_load_unexpected = tuple(f"^{head}" for head in HEADS)
    pack_inputs = staticmethod(pack_task_inputs)

    def __init__(self, config: LxmertMlmConfig, **heads: nn.Module) -> None:
        super().__init__(config)
        self.lxmert = LxmertMlmModel(config)
        for name, head in heads.items():
            self.add_module(name, head)
        self.post_init()

    def score(self, pooled: Tensor) -> Tensor:
        """From `[batch, images per sentence, hidden_size]` to `[batch, choices]`."""
        raise NotImplementedError

    @can_return_tuple
    @with_packed_inputs
    def forward(
        self,
        input_ids: Tensor | None = None,
        visual_feats: Tensor | None = None,
        visual_pos: Tensor | None = None,
        attention_mask: Tensor | None = None,
        visual_attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        *,
        image_index: Tensor | None = None,
        text_only: bool | None = None,
        packed_inputs: LxmertInputs | None = None,
        num_targets: Counts | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
    ) -> LxmertMlmTaskOutput:
        """The inputs are those of [`LxmertMlmModel`].

        Several images per sentence come as visual inputs of `[batch, images per sentence, regions, ...]` or, to share
        them among sentences, with an `image_index` of `[batch, images per sentence]`.

        Args:
            labels: `[batch]` indices, for cross-entropy. Or `[batch, choices]` scores from 0 to 1, for binary
                cross-entropy summed over the choices.
            num_targets: What to divide the summed loss by. By default, this batch's `count_targets`.

        Returns:
            `[batch, choices]` logits, and the loss if `labels` are passed.
        """
        inputs = cast(LxmertInputs, packed_inputs)
        no_rows = inputs.text.first_rows[:0]
        encoded = self.lxmert.encode(inputs, no_rows, False, output_attentions, output_hidden_states)
        logits = self.score(encoded.pooled.unflatten(0, (inputs.batch_size, -1)))
        labels, loss = inputs.task_labels, None
        if labels is not None:
            count = (num_targets or inputs.count_targets())["task"]
            if labels.is_floating_point():
                total = functional.binary_cross_entropy_with_logits(logits.float(), labels, reduction="sum")
                loss = divide_by_target_count(total, count)
            else:
                loss = mean_cross_entropy(logits, labels.flatten(), count)
            if inputs.positive_images is not None:
                pairs = self.embed_pairs(inputs, *encoded.modalities).unflatten(0, (inputs.batch_size, -1))
                texts, images = pairs.take_along_dim(labels.view(-1, 1, 1, 1), 1)[:, 0].unbind(1)
                total = compute_contrastive_loss_sum(texts, images, inputs.positive_images)
                loss = loss + divide_by_target_count(total, count)
        return LxmertMlmTaskOutput(
            loss, logits, encoded.language_hidden_states, encoded.vision_hidden_states, **encoded.attentions
        )


class LxmertMlmForQuestionAnswering(LxmertMlmForTask):
    """Scores each of `config.answers`, for VQA and GQA. It has the weights of `LxmertForQuestionAnswering`."""

    def __init__(self, config: LxmertMlmConfig) -> None:
        super().__init__(config, answer_head=LxmertVisualAnswerHead(config, config.num_qa_labels))

    def score(self, pooled: Tensor) -> Tensor:
        return self.answer_head(_concatenate_images(pooled, image_count=1))

    def reset_answers(self, answers: Sequence[str]) -> None:
        """Replace the answer table with `answers`, and reinitialize the head."""
        self.config.answers, self.config.num_qa_labels = list(answers), len(answers)
        self.answer_head = LxmertVisualAnswerHead(self.config, len(answers)).to(self.device, self.dtype)
        self.answer_head.apply(self._init_weights)

    def transfer_answers(self, answers: Sequence[str]) -> int:
        """Replace the answer table. Answers in both tables keep their weights, and new ones get zeros.

        Args:
            answers: The new table.

        Returns:
            The count of answers that kept their weights.

        Raises:
            ValueError: If `config.answers` does not describe the current head.
        """
        if len(self.config.answers or ()) != self.config.num_qa_labels:
            raise ValueError(f"Set `config.answers` to the {self.config.num_qa_labels} answers of the current head.")
        indices = match_answers(self.config.answers or (), answers)
        self.answer_head.logit_fc[-1] = select_outputs(self.answer_head.logit_fc[-1], indices)
        self.config.answers, self.config.num_qa_labels = list(answers), len(answers)
        return len(indices) - indices.count(None)


class LxmertMlmForImagesAndTextClassification(LxmertMlmForTask):
    """Judges a statement about a left and a right image, for NLVR2. Column 1 of the logits means true."""

    def __init__(self, config: LxmertMlmConfig) -> None:
        input_size = 2 * config.hidden_size
        layers = (
            nn.Linear(input_size, input_size),
            nn.GELU(),
            nn.LayerNorm(input_size, eps=LAYER_NORM_EPS),
            nn.Linear(input_size, 2),
        )
        super().__init__(config, logit_fc=nn.Sequential(*layers))

    def score(self, pooled: Tensor) -> Tensor:
        return self.logit_fc(_concatenate_images(pooled, image_count=2))


class LxmertMlmForImageAndTextRetrieval(LxmertMlmForTask):
    """Scores each of a sentence's candidate images, by the log-odds of the pretraining matching head.

    With `config.has_contrastive_head`, it also embeds the outputs of the two single-modality encoders, and its loss
    includes their contrastive loss.
    """

    def __init__(self, config: LxmertMlmConfig) -> None:
        size = config.hidden_size
        heads = {"contrastive_head": ContrastiveHead(size, size)} if config.has_contrastive_head else {}
        super().__init__(config, cls=nn.ModuleDict({"seq_relationship": nn.Linear(size, 2)}), **heads)

    def embed_pairs(self, inputs: LxmertInputs, text: Tensor, image: Tensor | None) -> Tensor:
        """From the output of `encode_modalities` to `[pairs, 2, hidden_size]`. A missing image has zeros."""
        words = inputs.text.stream.pair_packing
        texts = self.contrastive_head.embed_texts(words.unpack(text), words.mask)
        if inputs.image is None or image is None:
            return torch.stack([texts, torch.zeros_like(texts)], 1)
        regions = inputs.image.stream.pair_packing
        return torch.stack([texts, self.contrastive_head.embed_images(regions.unpack(image), regions.mask)], 1)

    def score(self, pooled: Tensor) -> Tensor:
        # Not a matrix product, which autocast would run in half precision: many candidates would tie.
        head = self.cls["seq_relationship"]
        return (pooled.float() * head.weight.float().diff(dim=0)).sum(2) + head.bias.float().diff()


def _concatenate_images(pooled: Tensor, image_count: int) -> Tensor:
    if pooled.shape[1] != image_count:
        raise ValueError(f"This model takes {image_count} image(s) per sentence, and got {pooled.shape[1]}.")
    return pooled.flatten(1)
