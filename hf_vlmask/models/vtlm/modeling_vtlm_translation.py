"""VTLM as a translator: an encoder over the regions and the source, and a decoder that attends to both."""

import copy
import inspect
from dataclasses import dataclass
from os import PathLike
from types import SimpleNamespace
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, GenerationMixin, LogitsProcessorList, StoppingCriteriaList
from transformers.integrations import is_deepspeed_zero3_enabled, is_fsdp_managed_module
from transformers.utils import ModelOutput, can_return_tuple

from ..common.attention import Context
from ..common.buckets import DYNAMIC_BUCKETS
from ..common.losses import IGNORE_INDEX, Counts, compute_symmetric_kl, count_labels, mean_cross_entropy
from ..common.operations import Linear, packed_weights
from ..common.packing import Packing, select_rows
from ..common.search import DEFAULT_BEAMS, LengthLimits, configure_search
from .beam_search import beam_search, is_supported_search
from .configuration_vtlm import VtlmConfig
from .decoder_cache import DecoderCache
from .inputs_vtlm import TranslationInputs, VtlmInputs, pack_decoder_inputs, pack_translation_inputs, shift_labels
from .layers_vtlm import Decoder
from .modeling_vtlm import CopyReport, VtlmForPreTraining, VtlmModel, VtlmModelOutput, VtlmPreTrainedModel

SOURCE_ARGUMENTS = inspect.signature(VtlmModel.forward).parameters.keys() - {
    "output_attentions",
    "output_hidden_states",
}
# Arguments of `generate` that only the searches of transformers implement.
GENERIC_SEARCH_ARGUMENTS = {"assistant_model", "custom_generate", "decoder_attention_mask", "streamer", "tokenizer"}
# Older releases of transformers call the cache `past_key_values`.
CACHE_ARGUMENT = (
    "cache"
    if "cache" in inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
    else "past_key_values"
)


@dataclass
class VtlmTranslationOutput(ModelOutput):
    """
    Args:
        loss: The mean cross-entropy of the labelled tokens. `losses` has it as "translation", and any
            "consistency" penalty that it includes.
        logits: `[rows, length, vocabulary]`, only without `labels`.
        labelled_logits: `[labelled tokens, vocabulary]`, in the order of `labels[labels != -100]`.
        cache: With `use_cache`. Older releases of transformers look for it as `past_key_values`.
    """

    loss: Tensor | None = None
    logits: Tensor | None = None
    labelled_logits: Tensor | None = None
    cache: DecoderCache | None = None
    past_key_values: DecoderCache | None = None
    losses: dict[str, Tensor] | None = None


class VtlmForConditionalGeneration(VtlmPreTrainedModel, GenerationMixin):
    """The multimodal translator, or with `text_only` the NMT baseline. Build it from a config to train from scratch.

    >>> import torch
    >>> config = VtlmConfig(vocab_size=9, hidden_size=16, intermediate_size=8, num_hidden_layers=1, text_only=True)
    >>> translator, report = VtlmForConditionalGeneration.from_vtlm(VtlmForPreTraining(config))
    >>> print(report)
    Copied 54 weights, 10 of them from self-attention into cross-attention. Fresh: nothing. Unused: nothing.
    >>> translator.generate(torch.tensor([[1, 7, 8, 1]]), min_new_tokens=3, max_new_tokens=3).shape
    torch.Size([1, 4])
    """

    _tied_weights_keys = {"lm_head.weight": "decoder.embeddings.word_embeddings.weight"}  # noqa: RUF012
    pack_inputs = staticmethod(pack_translation_inputs)

    def __init__(self, config: VtlmConfig) -> None:
        if VtlmForPreTraining.__name__ in (config.architectures or ()):
            raise ValueError("A pretraining checkpoint has no decoder. Use VtlmForConditionalGeneration.from_vtlm.")
        config = copy.deepcopy(config)
        config.is_encoder_decoder, config.decoder_start_token_id = True, config.eos_token_id
        super().__init__(config)
        self.vtlm = VtlmModel(config)
        self.decoder = Decoder(config)
        self.lm_head: nn.Linear = Linear(config.hidden_size, config.vocab_size)
        if config.share_encoder_decoder_embeddings:
            tied_names = ("lm_head.weight", "decoder.embeddings.word_embeddings.weight")
            self._tied_weights_keys = dict.fromkeys(tied_names, "vtlm.embeddings.word_embeddings.weight")
        # Without the metadata that marks it as derived from `config`, which would drop custom entries on loading.
        defaults = self.generation_config.to_diff_dict()
        self.generation_config: GenerationConfig = GenerationConfig(
            **{name: value for name, value in defaults.items() if not name.startswith("_")}
        )
        self.set_search()
        self.post_init()

    @classmethod
    def from_vtlm(
        cls, pretrained: str | PathLike[str] | VtlmForPreTraining, **settings: Any
    ) -> tuple[Self, CopyReport]:
        """Initialize a translator from a pretrained model.

        The encoder and the decoder get separate copies of its weights. Cross-attention starts as self-attention.

        Args:
            pretrained: A model, its directory or its Hub id.
            settings: Overrides of its config, such as `text_only` or `hidden_dropout_prob`.

        Returns:
            The translator, in evaluation mode, and a report of the copied weights.

        Raises:
            ValueError: If a setting is unknown, or changes the shape of a weight.
        """
        if not isinstance(pretrained, VtlmForPreTraining):
            return cls.from_vtlm(VtlmForPreTraining.from_pretrained(pretrained), **settings)
        if unknown := [name for name in settings if not hasattr(pretrained.config, name)]:
            raise ValueError(f"VtlmConfig has no setting {unknown[0]!r}.")
        model = cls(VtlmConfig(**{**pretrained.config.to_dict(), "architectures": None, **settings}))
        return model.eval(), model.copy_weights(pretrained)

    def set_search(self, num_beams: int = DEFAULT_BEAMS, length_penalty: float = 1.0) -> None:
        """Set the search options of `generate`, which are saved with the model.

        Args:
            num_beams: The beam size; 1 selects greedy search.
            length_penalty: A translation's score is its log-probability / length ** length_penalty.

        Raises:
            ValueError: If `num_beams` is less than 1, or `length_penalty` is not finite.
        """
        configure_search(self.generation_config, num_beams, length_penalty, early_stopping="never")

    def get_encoder(self, modality: str | None = None) -> VtlmModel:
        return self.vtlm

    def set_output_embeddings(self, head: nn.Linear) -> None:
        self.lm_head = head
        if self.config.tie_word_embeddings:  # So that a resize reaches the decoder.
            self.decoder.embeddings.word_embeddings.weight = head.weight
            self.decoder.embeddings.word_embeddings.num_embeddings = len(head.weight)

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        visual_feats: Tensor | None = None,
        visual_pos: Tensor | None = None,
        visual_attention_mask: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        decoder_attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        *,
        text_only: bool = False,
        packed_inputs: TranslationInputs | None = None,
        num_targets: Counts | None = None,
        encoder_outputs: VtlmModelOutput | None = None,
        use_cache: bool = False,
        cache: DecoderCache | None = None,
        past_key_values: DecoderCache | None = None,
    ) -> VtlmTranslationOutput:
        """The source and the image are as for [`VtlmModel`]. Each source may have several targets, in adjacent rows.

        Args:
            decoder_input_ids: `[rows, length]`: `</s> target`. By default, `</s>` and then all `labels` but the last.
            labels: `[rows, length]`: `target </s>`, then -100.
            num_targets: What to divide the summed loss by. By default, this batch's `count_targets`.

        Returns:
            The loss if `labels` are passed, and otherwise the logits.
        """
        cache = cache or past_key_values
        source: Any = None
        source_inputs = None if packed_inputs is None else packed_inputs.source
        if source_inputs is None and cache is None and encoder_outputs is not None:
            source = _pack_source(encoder_outputs.get("source", encoder_outputs))
        elif source_inputs is None and cache is None:
            source_inputs = self.vtlm.pack(
                input_ids=input_ids,
                attention_mask=attention_mask,
                visual_feats=visual_feats,
                visual_pos=visual_pos,
                visual_attention_mask=visual_attention_mask,
                text_only=text_only,
            )
        if source_inputs is not None:
            source = self._encode_source(source_inputs)

        if cache is not None or (use_cache and labels is None and packed_inputs is None):
            if decoder_input_ids is None or labels is not None:
                raise ValueError("With a cache, pass `decoder_input_ids` and no `labels`.")
            if decoder_attention_mask is not None and not decoder_attention_mask.all():
                raise ValueError("The cache takes no padded targets. Set `use_cache=False`.")
            cache = cache or self.decoder.build_cache(source)
            logits = self.lm_head(self.decoder.decode_step(decoder_input_ids, cache))
            return VtlmTranslationOutput(logits=logits, cache=cache, past_key_values=cache)

        arguments = decoder_input_ids, decoder_attention_mask, labels
        target = (
            packed_inputs.target if packed_inputs else pack_decoder_inputs(self.config, DYNAMIC_BUCKETS, *arguments)
        )
        states, words = self.decoder(target, source), target.word_targets
        if words is None:
            return VtlmTranslationOutput(logits=self.lm_head(target.packing.restore(states)))
        logits = self.lm_head(select_rows(states, words.rows))
        count = (num_targets or count_labels(translation=words))["translation"]
        smoothing = self.config.label_smoothing if self.training else 0
        loss = mean_cross_entropy(logits, words.labels, count, smoothing)
        if not (self.training and self.config.consistency_weight):
            return VtlmTranslationOutput(loss=loss, labelled_logits=logits, losses={"translation": loss})
        source = source if source_inputs is None else self._encode_source(source_inputs)
        other_logits = self.lm_head(select_rows(self.decoder(target, source), words.rows))
        loss = (loss + mean_cross_entropy(other_logits, words.labels, count, smoothing)) / 2
        penalty = self.config.consistency_weight * compute_symmetric_kl(logits, other_logits, words.labels, count)
        losses = {"translation": loss, "consistency": penalty}
        return VtlmTranslationOutput(loss=loss + penalty, labelled_logits=logits, losses=losses)

    def _encode_source(self, inputs: VtlmInputs) -> Context:
        return self.vtlm.encode(inputs, output_hidden_states=False, output_attentions=False)[0], inputs.packing

    def prepare_decoder_input_ids_from_labels(self, labels: Tensor) -> Tensor:
        return shift_labels(self.config, labels)

    @torch.no_grad()
    def generate(
        self,
        inputs: Tensor | None = None,
        generation_config: GenerationConfig | None = None,
        logits_processor: LogitsProcessorList | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Translate a batch. Without a maximum length, a translation has at most 1.5 * source tokens + 10 tokens.

        Args:
            inputs: The `input_ids` of the sources.
            kwargs: The other inputs of [`VtlmModel`], and any argument of `GenerationMixin.generate`.

        Returns:
            `[sources * num_return_sequences, length]` token ids, or a `ModelOutput` with `return_dict_in_generate`.
        """
        inputs = kwargs.pop("input_ids", inputs)
        configs = [config.to_dict() for config in (self.generation_config, generation_config) if config is not None]
        settings = {name: value for layer in (*configs, kwargs) for name, value in layer.items() if value is not None}
        if inputs is not None and not (settings.get("max_length") or settings.get("max_new_tokens")):
            lengths = settings.get("attention_mask", inputs != self.config.pad_token_id).sum(1)
            limits = LengthLimits(self.get_length_limits(lengths), self.config.eos_token_id)
            logits_processor = LogitsProcessorList([*(logits_processor or ()), limits])
            if generation_config is None:
                kwargs["max_length"] = limits.max_limit
            else:
                generation_config = copy.deepcopy(generation_config)
                generation_config.max_length = limits.max_limit

        source_inputs = {name: kwargs.pop(name) for name in SOURCE_ARGUMENTS & kwargs.keys()} | {"input_ids": inputs}
        if (encoded := kwargs.get("encoder_outputs")) is None:
            encoded = self.vtlm(
                **{
                    name: value.to(self.device) if torch.is_tensor(value) else value
                    for name, value in source_inputs.items()
                },
                return_dict=True,
            )
        # transformers repeats each tensor for every beam. The decoder shares a source among its beams, so wrap it.
        kwargs["encoder_outputs"] = {"source": SimpleNamespace(**encoded)}
        if inputs is None:  # Only its shape is read.
            inputs = torch.full_like(encoded.attention_mask, IGNORE_INDEX, dtype=torch.long)

        arguments = inputs, generation_config, logits_processor, *args
        if settings.get("use_cache", True) and not settings.keys() & {"cache", "past_key_values"}:
            kwargs[CACHE_ARGUMENT] = self.decoder.build_cache(_pack_source(encoded))
            is_sharded = settings.get("synced_gpus", is_deepspeed_zero3_enabled() or is_fsdp_managed_module(self))
            is_generic = args or is_sharded or settings.keys() & GENERIC_SEARCH_ARGUMENTS
            if settings.get("num_beams", 1) > 1 and settings.get("early_stopping") == "never" and not is_generic:
                sequences = super().generate(*arguments, **kwargs | {"custom_generate": _try_beam_search})
                if sequences is not None:
                    return sequences
        return super().generate(*arguments, **kwargs)

    def get_length_limits(self, source_lengths: Tensor) -> Tensor:
        """Return the default limit of each translation's tokens, both `</s>` included."""
        return (source_lengths * 3 // 2 + 10).clamp(max=self.config.max_position_embeddings)


def _try_beam_search(
    model: VtlmForConditionalGeneration,
    input_ids: Tensor,
    logits_processor: LogitsProcessorList,
    stopping_criteria: StoppingCriteriaList,
    generation_config: GenerationConfig,
    **model_kwargs: Any,
) -> Tensor | None:
    """The `custom_generate` function. Return None, with the cache unchanged, if `beam_search` does not apply."""
    config, cache = generation_config, model_kwargs[CACHE_ARGUMENT]
    if not is_supported_search(config, [*logits_processor, *stopping_criteria], model.config.eos_token_id):
        return None
    limits = next((processor for processor in logits_processor if isinstance(processor, LengthLimits)), None)

    def compute_logits(tokens: Tensor) -> Tensor:
        return model.lm_head(model.decoder.decode_step(tokens, cache)[:, -1])

    with packed_weights(model.decoder, model.lm_head):
        return beam_search(compute_logits, cache, input_ids[:: config.num_beams].to(model.device), config, limits)[0]


def _pack_source(encoded: Any) -> Context:
    """Use every position of the encoder's padded output as a row. The mask hides the padding."""
    states, mask = encoded.last_hidden_state, encoded.attention_mask.bool()
    return states.flatten(0, 1), Packing(len(mask), mask.shape[1], mask=mask)
