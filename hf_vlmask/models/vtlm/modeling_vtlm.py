"""VTLM (Caglayan et al. 2021): one transformer over an image's regions, a sentence and its translation."""

import math
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import initialization
from transformers.utils import ModelOutput, can_return_tuple

from ..common.attention import record_attention, restore_probabilities
from ..common.layers import EncoderLayer
from ..common.losses import Counts, mean_cross_entropy
from ..common.operations import Linear
from ..common.packed_model import PackedModel, with_packed_inputs
from ..common.packing import concatenate_rows, select_rows
from .configuration_vtlm import VtlmConfig
from .inputs_vtlm import VtlmInputs, pack_encoder_inputs
from .layers_vtlm import RegionEmbeddings, TextEmbeddings

VISUAL_LAYERS = ("vtlm.region_embeddings.", "region_head.")


@dataclass
class VtlmModelOutput(ModelOutput):
    """
    Args:
        last_hidden_state: `[batch, regions + length, hidden_size]`: the regions first, then the text. Zero at padding.
        attention_mask: `[batch, regions + length]`, False at padding.
        hidden_states: The embeddings and each layer's output, if requested.
        attentions: Each layer's `[batch, heads, regions + length, regions + length]` probabilities, if requested.
    """

    last_hidden_state: Tensor | None = None
    attention_mask: Tensor | None = None
    hidden_states: tuple[Tensor, ...] | None = None
    attentions: tuple[Tensor, ...] | None = None


@dataclass
class VtlmForPreTrainingOutput(ModelOutput):
    """
    Args:
        loss: The sum of `losses`.
        logits: `[batch, length, vocabulary]`, only without `labels`.
        labelled_logits: `[labelled tokens, vocabulary]`, in the order of `labels[labels != -100]`.
        region_logits: `[batch, regions, labels]`, only without `labels` and `region_labels`.
        losses: "mlm" for the words, and "obj" for the regions.
    """

    loss: Tensor | None = None
    logits: Tensor | None = None
    labelled_logits: Tensor | None = None
    region_logits: Tensor | None = None
    hidden_states: tuple[Tensor, ...] | None = None
    losses: dict[str, Tensor] | None = None
    attentions: tuple[Tensor, ...] | None = None


@dataclass
class CopyReport:
    """The origin of each weight of a model.

    Args:
        copied: For each weight that was copied, its name in the other model.
        fresh: The weights that keep their random initialization.
        unused: The other model's weights that have no counterpart.
    """

    copied: dict[str, str] = field(default_factory=dict)
    fresh: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        def join_layers(names: list[str]) -> str:
            return ", ".join(dict.fromkeys(name.rpartition(".")[0] for name in names)) or "nothing"

        cross_count = sum(".crossattention." in name and name != origin for name, origin in self.copied.items())
        detail = f", {cross_count} of them from self-attention into cross-attention" if cross_count else ""
        fresh, unused = join_layers(self.fresh), join_layers(self.unused)
        return f"Copied {len(self.copied)} weights{detail}. Fresh: {fresh}. Unused: {unused}."


class VtlmPreTrainedModel(PackedModel):
    config: VtlmConfig
    base_model_prefix = "vtlm"

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Embedding):
            initialization.normal_(module.weight, std=self.config.hidden_size**-0.5)
            if module.padding_idx is not None:  # `initialization` skips a loaded weight, but not a view of one.
                weight = module.weight.detach().clone()
                weight[module.padding_idx] = 0
                initialization.copy_(module.weight, weight)
        elif isinstance(module, nn.Linear):  # PyTorch's default.
            bound = 1 / math.sqrt(module.in_features)
            for weight in module.parameters():
                initialization.uniform_(weight, -bound, bound)
        else:
            super()._init_weights(module)

    def copy_weights(self, other: "VtlmPreTrainedModel", skipped_prefixes: tuple[str, ...] = ()) -> CopyReport:
        """Copy the weights of another VTLM with a head. Only visual layers may be missing from either.

        Args:
            other: The source model.
            skipped_prefixes: The name prefixes of weights that are not copied.

        Returns:
            A report of the copied, uncopied and unused weights.

        Raises:
            ValueError: If the languages, sizes or layers differ.
        """
        if other.config.lang2id != self.config.lang2id:
            raise ValueError(f"The source model has languages {other.config.languages}, not {self.config.languages}.")
        if other.config.num_attention_heads != self.config.num_attention_heads:
            raise ValueError(f"The source model has {other.config.num_attention_heads} heads. Keep its sizes.")
        is_newly_shared = self.config.share_encoder_decoder_embeddings > other.config.share_encoder_decoder_embeddings
        if is_newly_shared and other.config.is_encoder_decoder:
            raise ValueError(
                "The source translator has separate word embeddings. Unset `share_encoder_decoder_embeddings`."
            )
        target, source, report = self.state_dict(), other.state_dict(), CopyReport()
        for name, weight in target.items():
            origin = name if name in source else _get_pretrained_name(name)
            if name.startswith(skipped_prefixes) or (origin not in source and name.startswith(VISUAL_LAYERS)):
                report.fresh.append(name)
            elif origin in source and source[origin].shape == weight.shape:
                report.copied[name] = origin
            else:
                raise ValueError(f"The source model has no {origin} of {tuple(weight.shape)}. Keep its sizes.")
        report.unused = [name for name in source if name not in target]
        if unexpected := [name for name in report.unused if not name.startswith(VISUAL_LAYERS)]:
            raise ValueError(f"The source model has the unexpected weight {unexpected[0]}. Keep its layers.")
        self.load_state_dict({name: source[origin] for name, origin in report.copied.items()}, strict=False)
        return report


def _get_pretrained_name(name: str) -> str:
    """A decoder starts as a copy of the encoder, and its cross-attention as a copy of self-attention."""
    name = name.replace("crossattention.att.", "attention.self.").replace("crossattention.", "attention.")
    return name.replace("decoder.", "vtlm.")


class VtlmModel(VtlmPreTrainedModel):
    """The encoder. Without regions it equals `XLMModel`.

    >>> config = VtlmConfig(vocab_size=9, hidden_size=16, intermediate_size=8, visual_feat_dim=5)
    >>> sentence, features, boxes = torch.tensor([[1, 7, 8, 1]]), torch.rand(1, 3, 5), torch.rand(1, 3, 4)
    >>> VtlmModel(config)(sentence, visual_feats=features, visual_pos=boxes).last_hidden_state.shape
    torch.Size([1, 7, 16])
    """

    _keys_to_ignore_on_load_unexpected = (r"^lm_head\.", r"^region_head\.", r"^decoder\.")
    pack_inputs = staticmethod(pack_encoder_inputs)

    def __init__(self, config: VtlmConfig) -> None:
        super().__init__(config)
        self.embeddings = TextEmbeddings(config)
        self.region_embeddings: Any = None if config.text_only else RegionEmbeddings(config)
        self.layer = nn.ModuleList(EncoderLayer(config) for _ in range(config.num_hidden_layers))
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
        attention_mask: Tensor | None = None,
        langs: Tensor | None = None,
        position_ids: Tensor | None = None,
        visual_feats: Tensor | None = None,
        visual_pos: Tensor | None = None,
        visual_attention_mask: Tensor | None = None,
        masked_regions: Tensor | None = None,
        *,
        text_only: bool = False,
        packed_inputs: VtlmInputs | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
    ) -> VtlmModelOutput:
        """
        Args:
            input_ids: `[batch, length]`: `</s> source </s>`, and for a pair then `</s> target </s>`.
            attention_mask: `[batch, length]`. By default, all but the pad token.
            langs: `[batch, length]`: each token's entry of `config.lang2id`. By default the source language.
            position_ids: `[batch, length]`. In a pair they restart at the target. By default they count up.
            visual_feats: `[batch, regions, visual_feat_dim]`.
            visual_pos: `[batch, regions, 4]`: x1, y1, x2, y2 between 0 and 1.
            visual_attention_mask: `[batch, regions]`, 0 at padding.
            masked_regions: `[batch, regions]`: where the mask token's embedding replaces the features.
            text_only: Ignore the image in this call.
            packed_inputs: Replaces all of the above; see [`PackedModel`].

        Returns:
            The states of the regions and the text, and their mask.

        Raises:
            ValueError: If an input is missing, or the shapes do not match.
        """
        inputs = cast(VtlmInputs, packed_inputs)
        states, *layer_outputs = self.encode(inputs, None, output_hidden_states, output_attentions)
        return VtlmModelOutput(inputs.packing.restore_zeroed(states), inputs.packing.restore_mask(), *layer_outputs)

    def encode(
        self,
        inputs: VtlmInputs,
        output_rows: Tensor | None = None,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
    ) -> tuple[Tensor, Any, Any]:
        """Return the packed `output_rows`, by default all, and any hidden states and attention probabilities."""
        keep_attentions = self.config.output_attentions if output_attentions is None else output_attentions
        with record_attention(self, keep_attentions) as records:
            states, hidden_states = self._run_layers(inputs, output_rows, output_hidden_states)
        attentions = [restore_probabilities(calls[0], inputs.packing, inputs.packing) for calls in records.values()]
        return states, hidden_states, tuple(attentions) or None

    def _run_layers(
        self, inputs: VtlmInputs, output_rows: Tensor | None, output_hidden_states: bool | None
    ) -> tuple[Tensor, tuple[Tensor, ...] | None]:
        """Without hidden states, the last layer computes only `output_rows`."""
        states, packing = self.embeddings(inputs.tokens), inputs.packing
        if inputs.regions is not None:
            image = self.region_embeddings(inputs.regions, self.embeddings)
            states = torch.cat([image, states]).index_select(0, inputs.regions.merge_rows)
        if not (self.config.output_hidden_states if output_hidden_states is None else output_hidden_states):
            for depth, layer in enumerate(self.layer, 1):
                states = layer(states, packing, output_rows if depth == len(self.layer) else None)
            return states, None
        layers = [states]
        for layer in self.layer:
            layers.append(layer(layers[-1], packing))
        return select_rows(layers[-1], output_rows), tuple(packing.restore_zeroed(states) for states in layers)


class VtlmForPreTraining(VtlmPreTrainedModel):
    """Translation language modelling plus masked region classification, weighted 1:1. With `text_only` it is TLM."""

    _tied_weights_keys = {"lm_head.weight": "vtlm.embeddings.word_embeddings.weight"}  # noqa: RUF012
    pack_inputs = staticmethod(pack_encoder_inputs)

    def __init__(self, config: VtlmConfig) -> None:
        if config.is_encoder_decoder:
            raise ValueError("This is a translator. Load it with VtlmForConditionalGeneration.")
        super().__init__(config)
        self.vtlm = VtlmModel(config)
        self.lm_head = Linear(config.hidden_size, config.vocab_size)
        self.region_head = (
            Linear(config.hidden_size, config.num_object_labels) if "obj" in config.active_losses else None
        )
        self.post_init()

    @can_return_tuple
    @with_packed_inputs
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        langs: Tensor | None = None,
        position_ids: Tensor | None = None,
        visual_feats: Tensor | None = None,
        visual_pos: Tensor | None = None,
        visual_attention_mask: Tensor | None = None,
        masked_regions: Tensor | None = None,
        labels: Tensor | None = None,
        region_labels: Tensor | None = None,
        *,
        text_only: bool = False,
        packed_inputs: VtlmInputs | None = None,
        num_targets: Counts | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
    ) -> VtlmForPreTrainingOutput:
        """The inputs are those of [`VtlmModel`]. A loss is computed if it is enabled and has labels.

        Args:
            labels: `[batch, length]`: the original id of each selected token, -100 elsewhere.
            region_labels: `[batch, regions]`: the detector's label of each selected region, -100 elsewhere.
            num_targets: What to divide each summed loss by. By default, this batch's `count_targets`.

        Returns:
            The losses and the logits of each head.
        """
        inputs = cast(VtlmInputs, packed_inputs)
        words, objects, packing = inputs.word_targets, inputs.region_targets, inputs.packing
        targets = {name: value for name, value in (("mlm", words), ("obj", objects)) if value is not None}
        rows = [value.rows for value in targets.values()]
        output_rows, sizes = concatenate_rows(rows) if words else (None, [])
        states, hidden_states, attentions = self.vtlm.encode(
            inputs, output_rows, output_hidden_states, output_attentions
        )
        scored = states.split(sizes)[:-1] if words else [select_rows(states, indices) for indices in rows]

        heads: dict[str, Any] = {"mlm": self.lm_head, "obj": self.region_head}
        counts = num_targets or inputs.count_targets()
        logits = {name: heads[name](selected) for name, selected in zip(targets, scored, strict=True)}
        losses = {name: mean_cross_entropy(logits[name], targets[name].labels, counts[name]) for name in targets}
        word_logits = region_logits = None
        if not words:
            padded = packing.restore_zeroed(states)
            region_count = inputs.regions.column_count if inputs.regions else 0
            word_logits = self.lm_head(padded[:, region_count:])
            if region_count and self.region_head is not None and not losses:
                region_logits = self.region_head(padded[:, :region_count])
        return VtlmForPreTrainingOutput(
            loss=torch.stack(list(losses.values())).sum() if losses else None,
            logits=word_logits,
            labelled_logits=logits.get("mlm"),
            region_logits=region_logits,
            hidden_states=hidden_states,
            losses=losses or None,
            attentions=attentions,
        )
