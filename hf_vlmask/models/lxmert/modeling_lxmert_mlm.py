"""LXMERT (Tan and Bansal 2019) on packed inputs, with the weights, arguments and losses of transformers' LXMERT."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self, cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import BertForPreTraining, initialization
from transformers.models.lxmert.modeling_lxmert import (
    LxmertLMPredictionHead,
    LxmertModelOutput,
    LxmertPooler,
    LxmertPreTrainingHeads,
    LxmertVisualAnswerHead,
    LxmertVisualObjHead,
)
from transformers.utils import ModelOutput, can_return_tuple

from ..common.attention import record_attention, restore_probabilities
from ..common.contrastive import ContrastiveHead
from ..common.layers import LAYER_NORM_EPS
from ..common.losses import Counts, mean_cross_entropy, mean_region_loss
from ..common.operations import to_compute_dtype
from ..common.packed_model import PackedModel, with_packed_inputs
from ..common.packing import concatenate_rows, select_rows
from .configuration_lxmert_mlm import LxmertMlmConfig
from .inputs_lxmert_mlm import (
    ImageInputs,
    LxmertInputs,
    ObjectLabels,
    Stream,
    TextInputs,
    pack_encoder_inputs,
    pack_pretraining_inputs,
)
from .layers_lxmert_mlm import Encoder, TextEmbeddings

HEADS = ("cls.", "obj_predict_head.", "answer_head.", "logit_fc.", "contrastive_head.")
SETTINGS_FROM_BERT = (
    "vocab_size",
    "hidden_size",
    "num_attention_heads",
    "intermediate_size",
    "hidden_act",
    "max_position_embeddings",
    "type_vocab_size",
)


@dataclass
class LxmertMlmForPreTrainingOutput(ModelOutput):
    """
    Args:
        loss: The sum of `losses`.
        prediction_logits: `[batch, length, vocabulary]`, only without `labels`.
        labelled_logits: `[labelled tokens, vocabulary]`, in the order of `labels[labels != -100]`.
        cross_relationship_score: `[batch, 2]`. Column 1 means that the sentence matches the image.
        question_answering_score: `[batch, answers]`.
        losses: Each weighted loss, by its name in `config.active_losses`.
    """

    loss: Tensor | None = None
    prediction_logits: Tensor | None = None
    labelled_logits: Tensor | None = None
    cross_relationship_score: Tensor | None = None
    question_answering_score: Tensor | None = None
    language_hidden_states: tuple[Tensor, ...] | None = None
    vision_hidden_states: tuple[Tensor, ...] | None = None
    losses: dict[str, Tensor] | None = None
    language_attentions: tuple[Tensor, ...] | None = None
    vision_attentions: tuple[Tensor, ...] | None = None
    cross_encoder_attentions: tuple[Tensor, ...] | None = None

    @property
    def logits(self) -> Tensor | None:
        """A masked language model's name for `prediction_logits`."""
        return self.prediction_logits


class EncodedRows(NamedTuple):
    """The encoder's packed outputs. The pooled output and the hidden states have the caller's shapes."""

    text: Tensor
    image: Tensor | None
    pooled: Tensor
    language_hidden_states: tuple[Tensor, ...] | None
    vision_hidden_states: tuple[Tensor, ...] | None
    modalities: tuple[Tensor, Tensor | None]  # The output of `encode_modalities`.
    attentions: dict[str, Any]  # By the name of their field in an output.


class LxmertMlmPreTrainedModel(PackedModel):
    config: LxmertMlmConfig
    base_model_prefix = "lxmert"

    @classmethod
    def from_bert(cls, name_or_path: str, **settings: Any) -> Self:
        """Start from BERT's embeddings, first `l_layers` layers, pooler and, where this model has them, text heads.

        Args:
            name_or_path: BERT's directory or Hub id.
            settings: Arguments of `LxmertMlmConfig`. `l_layers` defaults to BERT's layer count, up to 9.

        Returns:
            The model, whose other weights are randomly initialized.

        Raises:
            ValueError: If `settings` conflict with BERT's config.
        """
        bert = BertForPreTraining.from_pretrained(name_or_path)
        from_bert = {name: getattr(bert.config, name) for name in SETTINGS_FROM_BERT}
        layer_count = min(LxmertMlmConfig.l_layers, bert.config.num_hidden_layers)
        config = LxmertMlmConfig(**{**from_bert, "l_layers": layer_count, **settings})
        for name, value in from_bert.items():
            if getattr(config, name) != value:
                raise ValueError(f"{name_or_path} has {name}={value}, so it cannot be {getattr(config, name)}.")
        if config.l_layers > bert.config.num_hidden_layers or bert.config.layer_norm_eps != LAYER_NORM_EPS:
            raise ValueError(
                f"{name_or_path} has {bert.config.num_hidden_layers} layers and layer_norm_eps="
                f"{bert.config.layer_norm_eps}; LXMERT needs l_layers={config.l_layers} and {LAYER_NORM_EPS}."
            )
        model = cls(config)
        model.base_model.embeddings.load_state_dict(bert.bert.embeddings.state_dict())
        model.base_model.encoder.layer.load_state_dict(bert.bert.encoder.layer[: config.l_layers].state_dict())
        model.base_model.pooler.load_state_dict(bert.bert.pooler.state_dict())
        model.load_state_dict(bert.cls.state_dict(prefix="cls."), strict=False)
        return model

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, LxmertLMPredictionHead):
            initialization.zeros_(module.bias)
        elif isinstance(module, ContrastiveHead):
            module.initialize_weights()


class LxmertMlmModel(LxmertMlmPreTrainedModel):
    """The encoders of LXMERT. Outputs equal those of `LxmertModel`, except at padding.

    >>> config = LxmertMlmConfig(vocab_size=9, hidden_size=24, intermediate_size=8, visual_feat_dim=5)
    >>> two_sentences, features, boxes = torch.randint(9, (2, 4)), torch.rand(1, 3, 5), torch.rand(1, 3, 4)
    >>> LxmertMlmModel(config)(two_sentences, features, boxes, image_index=torch.tensor([0, 0])).vision_output.shape
    torch.Size([2, 3, 24])
    """

    _keys_to_ignore_on_load_unexpected = tuple(f"^{head}" for head in HEADS)
    pack_inputs = staticmethod(pack_encoder_inputs)

    def __init__(self, config: LxmertMlmConfig) -> None:
        super().__init__(config)
        self.embeddings = TextEmbeddings(config)
        self.encoder = Encoder(config)
        self.pooler = LxmertPooler(config)
        self.post_init()

    def get_input_embeddings(self) -> nn.Embedding:
        return self.embeddings.word_embeddings

    def set_input_embeddings(self, embeddings: nn.Embedding) -> None:
        self.embeddings.word_embeddings = embeddings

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
        *,
        image_index: Tensor | None = None,
        text_only: bool | None = None,
        packed_inputs: LxmertInputs | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
    ) -> LxmertModelOutput:
        """
        Args:
            visual_feats: `[images, regions, visual_feat_dim]`.
            visual_pos: `[images, regions, 4]`: x1, y1, x2, y2 between 0 and 1.
            visual_attention_mask: `[images, regions]`, 0 at padding.
            image_index: `[batch]`: each sentence's row of the three visual inputs, so that a shared image is encoded
                once. Without it, sentence i goes with image i. `[batch, n]` pairs each sentence, also encoded once,
                with n images, and the outputs then have a row for each pair.
            text_only: Overrides `config.text_only` for this call.
            packed_inputs: Replaces all of the above; see [`PackedModel`].

        Returns:
            The text, image and pooled outputs.

        Raises:
            ValueError: If an input is missing, or the shapes do not match.
        """
        inputs = cast(LxmertInputs, packed_inputs)
        encoded = self.encode(inputs, None, True, output_attentions, output_hidden_states)
        regions = None if inputs.image is None else inputs.image.stream.pair_packing
        return LxmertModelOutput(
            language_output=inputs.text.stream.pair_packing.restore(encoded.text),
            vision_output=None if regions is None or encoded.image is None else regions.restore(encoded.image),
            pooled_output=encoded.pooled,
            language_hidden_states=encoded.language_hidden_states,
            vision_hidden_states=encoded.vision_hidden_states,
            **encoded.attentions,
        )

    def encode(
        self,
        inputs: LxmertInputs,
        output_rows: Tensor | None,
        output_image: bool,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
    ) -> EncodedRows:
        """Return the `output_rows` of the text, or all if None. The last layer skips the outputs that are not read."""
        keep_states = self.config.output_hidden_states if output_hidden_states is None else output_hidden_states
        collected: Any = ([], []) if keep_states else None
        first_rows, words = inputs.text.first_rows, inputs.text.stream.pair_packing
        regions = inputs.image and inputs.image.stream.pair_packing
        rows, sizes = (None, []) if output_rows is None else concatenate_rows([first_rows, output_rows])
        keep_attentions = self.config.output_attentions if output_attentions is None else output_attentions
        with record_attention(self, keep_attentions) as records:
            text, image = modalities = self.encode_modalities(inputs, collected)
            text, image = self.encoder(text, words, image, regions, rows, output_image, collected)
        attentions = self._arrange_attentions(records, inputs) if records else {}
        first, text = (select_rows(text, first_rows), text) if rows is None else text.split(sizes)[:2]
        hidden_states = (
            [None, None]
            if collected is None
            else [
                tuple(packing.restore(states) for states in layers) if layers and packing else None
                for packing, layers in zip((words, regions), collected, strict=True)
            ]
        )
        return EncodedRows(
            text, image, self.pooler(first[:, None]), hidden_states[0], hidden_states[1], modalities, attentions
        )

    def _arrange_attentions(self, records: Any, inputs: LxmertInputs) -> dict[str, tuple[Tensor, ...]]:
        """A cross layer's first record is that of the text attending to the image."""
        encoder: Any = self.encoder
        text, image = inputs.text.stream, inputs.image and inputs.image.stream
        groups = {
            "language_attentions": ([layer.attention.self for layer in encoder.layer], text.packing, text.packing)
        }
        if image:
            groups["vision_attentions"] = (
                [layer.attention.self for layer in encoder.r_layers],
                image.packing,
                image.packing,
            )
            cross_modules = [layer.visual_attention.att for layer in encoder.x_layers]
            groups["cross_encoder_attentions"] = cross_modules, text.pair_packing, image.pair_packing
        return {
            name: tuple(restore_probabilities(records[module][0], *sides) for module in modules)
            for name, (modules, *sides) in groups.items()
        }

    def encode_modalities(self, inputs: LxmertInputs, collected: Any = None) -> tuple[Tensor, Tensor | None]:
        """Return the text and the image before the cross layers."""
        image = None if inputs.image is None else self.encode_image(inputs.image, collected and collected[1])
        return self.encode_text(inputs.text, collected and collected[0]), image

    def encode_text(self, text: TextInputs, hidden_states: list[Tensor] | None = None) -> Tensor:
        """Run the layers that see the text alone. Return the rows of `text.stream.pair_packing`."""
        tokens = text.tokens if text.tokens.is_floating_point() else self.embeddings.word_embeddings(text.tokens)
        states = self.embeddings(text.stream.packing.pack(tokens), text.position_ids, text.token_type_ids)
        return _run_layers(self.encoder.layer, states, text.stream, hidden_states)

    def encode_image(self, image: ImageInputs, hidden_states: list[Tensor] | None = None) -> Tensor:
        """Run the layers that see the image alone. Return the rows of `image.stream.pair_packing`."""
        features, sources = image.features, image.source_rows
        if sources is not None:
            features = features.index_select(0, sources.clamp(min=0)).masked_fill_(sources[:, None] < 0, 0)
        states = self.encoder.visn_fc(features, image.boxes)
        return _run_layers(self.encoder.r_layers, states, image.stream, hidden_states)


def _run_layers(layers: nn.ModuleList, states: Tensor, stream: Stream, hidden_states: list[Tensor] | None) -> Tensor:
    """Encode each sentence or image once, then copy it for each of its pairs."""
    for layer in layers:
        states = layer(states, stream.packing)
        if hidden_states is not None:
            hidden_states.append(select_rows(states, stream.pair_rows))
    return select_rows(states, stream.pair_rows)


class LxmertMlmForPreTraining(LxmertMlmPreTrainedModel):
    """LXMERT with its six pretraining losses. It loads the checkpoints of `LxmertForPreTraining`."""

    _tied_weights_keys = {"cls.predictions.decoder.weight": "lxmert.embeddings.word_embeddings.weight"}  # noqa: RUF012
    pack_inputs = staticmethod(pack_pretraining_inputs)

    def __init__(self, config: LxmertMlmConfig) -> None:
        super().__init__(config)
        self.lxmert = LxmertMlmModel(config)
        self.cls = LxmertPreTrainingHeads(config)
        if config.task_obj_predict:
            self.obj_predict_head = LxmertVisualObjHead(config)
        if config.task_qa:
            self.answer_head = LxmertVisualAnswerHead(config, config.num_qa_labels)
        self.post_init()

    def get_output_embeddings(self) -> nn.Linear:
        return self.cls.predictions.decoder

    def set_output_embeddings(self, decoder: nn.Linear) -> None:
        head = self.cls.predictions
        head.decoder = decoder
        if added := len(decoder.weight) - len(head.bias):
            head.bias = nn.Parameter(functional.pad(head.bias.detach(), (0, added)))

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
        obj_labels: ObjectLabels | None = None,
        matched_label: Tensor | None = None,
        ans: Tensor | None = None,
        *,
        image_index: Tensor | None = None,
        text_only: bool | None = None,
        region_sources: Tensor | None = None,
        packed_inputs: LxmertInputs | None = None,
        num_targets: Counts | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
    ) -> LxmertMlmForPreTrainingOutput:
        """The inputs are those of [`LxmertMlmModel`]. A loss is computed if it is enabled and has labels.

        Args:
            labels: `[batch, length]`: the original id of each selected token, -100 elsewhere.
            obj_labels: For each of "obj", "attr" and "feat", `(target, weight)` over `[images, regions]`. The weight
                of "feat" marks the selected regions.
            matched_label: `[batch]`: 1 where the sentence is of its image, 0 where it is of another.
            ans: `[batch]`: the index of the answer, -100 where there is none.
            region_sources: `[images, regions]`: for each region, the index in the flattened `visual_feats` of the
                features that are its input, or -1 for zeros. `visual_feats` can then also be the target of "feat".
            num_targets: What to divide each summed loss by. By default, this batch's `count_targets`.

        Returns:
            The losses and the logits of each head.
        """
        inputs = cast(LxmertInputs, packed_inputs)
        words = inputs.word_targets
        encoded = self.lxmert.encode(
            inputs, words and words.rows, len(inputs.region_targets) > 0, output_attentions, output_hidden_states
        )
        text = encoded.text if words else inputs.text.stream.pair_packing.restore(encoded.text)
        word_logits, match_logits = self.cls(text, encoded.pooled)
        answer_logits = self.answer_head(encoded.pooled) if self.config.task_qa else None

        losses, counts = {}, num_targets or inputs.count_targets()
        if words and self.config.task_mask_lm:
            losses["mlm"] = mean_cross_entropy(word_logits, words.labels, counts["mlm"])
        if inputs.matched_labels is not None:
            losses["matched"] = mean_cross_entropy(match_logits, inputs.matched_labels, counts["matched"])
        if inputs.region_targets and encoded.image is not None:
            losses |= self._compute_region_losses(encoded.image, inputs, counts)
        if answer_logits is not None and inputs.answer_labels is not None:
            losses["qa"] = mean_cross_entropy(answer_logits, inputs.answer_labels, counts["qa"])

        return LxmertMlmForPreTrainingOutput(
            loss=torch.stack(list(losses.values())).sum() if losses else None,
            prediction_logits=None if words else word_logits,
            labelled_logits=word_logits if words else None,
            cross_relationship_score=match_logits,
            question_answering_score=answer_logits,
            language_hidden_states=encoded.language_hidden_states,
            vision_hidden_states=encoded.vision_hidden_states,
            losses=losses or None,
            **encoded.attentions,
        )

    def _compute_region_losses(self, image: Tensor, inputs: LxmertInputs, counts: Counts) -> dict[str, Tensor]:
        assert inputs.image is not None
        head, losses = self.obj_predict_head, {}
        image = to_compute_dtype(head.transform(image))
        for name, rows, weights, labels, feature_rows in inputs.region_targets:
            labels = select_rows(inputs.image.features, feature_rows) if labels is None else labels
            loss = mean_region_loss(head.decoder_dict[name](select_rows(image, rows)), labels, weights, counts[name])
            losses[name] = loss * self.config.visual_loss_normalizer
        return losses
