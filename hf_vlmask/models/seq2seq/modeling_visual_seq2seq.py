"""A translator of transformers whose encoder reads visual tokens after the source."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoModelForSeq2SeqLM, GenerationConfig, GenerationMixin, LogitsProcessorList, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput, Seq2SeqLMOutput
from transformers.utils import can_return_tuple

from ..common.search import DEFAULT_BEAMS, LengthLimits, configure_search
from ..common.visual_embeddings import PROJECTION_SCALE, VisualEmbeddings
from .configuration_visual_seq2seq import VisualSeq2SeqConfig

INHERITED_SEARCH_OPTIONS = ("bad_words_ids", "renormalize_logits")  # With these, Marian never predicts padding.


class EncodedSource(NamedTuple):
    """The encoder's output, its attention mask, and the column that it has for each column of `input_ids`."""

    outputs: BaseModelOutput
    mask: Tensor
    columns: Tensor


def shift_labels(labels: Tensor, config: VisualSeq2SeqConfig) -> Tensor:
    """Return the decoder's inputs: the target prefix, and all labels but the last."""
    prefix = labels.new_tensor(config.target_prefix_ids).expand(len(labels), -1)
    return torch.cat([prefix, labels.masked_fill(labels == -100, config.pad_token_id)[:, :-1]], 1)


class VisualSeq2SeqForConditionalGeneration(PreTrainedModel, GenerationMixin):
    """Without an image, it computes exactly what its translator does. It adds the task prefix or language codes."""

    config: VisualSeq2SeqConfig
    base_model_prefix = "text_model"
    supports_gradient_checkpointing = True
    accepts_loss_kwargs = False  # A loss is a mean over one batch, so `Trainer` must scale it for accumulation.
    _supports_sdpa = True

    def __init__(self, config: VisualSeq2SeqConfig, text_model: PreTrainedModel | None = None) -> None:
        super().__init__(config)
        self.text_model = text_model or AutoModelForSeq2SeqLM.from_config(config.text_config)
        config.text_config, size = self.text_model.config, config.text_config.hidden_size
        self.visual_embeddings = None if config.text_only else VisualEmbeddings(config.visual_feat_dim, size)
        self.source_head = nn.Sequential(nn.Linear(size, size), nn.LayerNorm(size))
        original = self.text_model.generation_config
        self.generation_config = GenerationConfig(
            eos_token_id=config.eos_token_id,
            pad_token_id=config.pad_token_id,
            **{name: getattr(original, name) for name in INHERITED_SEARCH_OPTIONS},
        )
        self.set_search()
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, VisualEmbeddings):
            module.initialize_weights()

    def get_input_embeddings(self) -> nn.Embedding:
        return self.text_model.get_input_embeddings()

    def set_search(self, num_beams: int = DEFAULT_BEAMS, length_penalty: float = 1.0) -> None:
        """Set the search options of `generate`, which are saved with the model."""
        configure_search(self.generation_config, num_beams, length_penalty, early_stopping=False)

    def embed_words(self, input_ids: Tensor) -> Tensor:
        encoder = self.text_model.get_encoder()
        return encoder.embed_tokens(input_ids) * getattr(encoder, "embed_scale", 1.0)  # Marian scales them itself.

    def encode(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        visual_feats: Tensor | None = None,
        visual_pos: Tensor | None = None,
        visual_attention_mask: Tensor | None = None,
        **options: Any,
    ) -> EncodedSource:
        """Encode each row as its prefix, words, suffix and regions, with no padding between them."""
        config, row_count = self.config, len(input_ids)
        prefix, suffix = (
            input_ids.new_tensor(ids or []).expand(row_count, -1)
            for ids in (config.source_prefix_ids, config.source_suffix_ids)
        )
        is_word = ~torch.isin(input_ids, input_ids.new_tensor(config.ignored_token_ids or []))
        is_word &= input_ids != config.pad_token_id if attention_mask is None else attention_mask.bool()
        states = self.embed_words(torch.cat([prefix, input_ids, suffix], 1))
        mask = functional.pad(is_word, (prefix.shape[1], suffix.shape[1]), value=True)
        if visual_feats is not None and self.visual_embeddings is not None:
            tokens = self.visual_embeddings(visual_feats, visual_pos) * (config.embedding_scale / PROJECTION_SCALE)
            image_mask = mask.new_ones(tokens.shape[:2]) if visual_attention_mask is None else visual_attention_mask
            states, mask = torch.cat([states, tokens.to(states.dtype)], 1), torch.cat([mask, image_mask.bool()], 1)
        length = int(mask.sum(1).max())
        if length > (limit := getattr(config.text_config, "max_position_embeddings", length)):
            raise ValueError(
                f"Got {length} tokens and regions, and text_config.max_position_embeddings={limit}. "
                "Shorten the source, or extract fewer regions."
            )
        order = (~mask).argsort(dim=1, stable=True)[:, :length]
        states, mask = states.take_along_dim(order[:, :, None], 1), mask.gather(1, order).long()
        outputs = self.text_model.get_encoder()(inputs_embeds=states, attention_mask=mask, **options)
        return EncodedSource(outputs, mask, (is_word.cumsum(1) - 1).clamp(min=0) + prefix.shape[1])

    def decode(self, source: EncodedSource, decoder_input_ids: Tensor, **options: Any) -> Seq2SeqLMOutput:
        """Return the logits that follow the target prefix."""
        inputs = {"encoder_outputs": source.outputs, "attention_mask": source.mask, "use_cache": False}
        outputs = self.text_model(decoder_input_ids=decoder_input_ids, **inputs, **options)
        outputs.logits = outputs.logits[:, len(self.config.target_prefix_ids) - 1 :]
        return outputs

    def predict_source_tokens(self, states: Tensor) -> Tensor:
        """From the encoder's states at masked tokens to logits, through the translator's output layer."""
        head = self.text_model.get_output_embeddings()
        return head(self.source_head(states) / head.weight.detach().norm(dim=1).mean())

    def prepare_decoder_input_ids_from_labels(self, labels: Tensor) -> Tensor:
        return shift_labels(labels, self.config)

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        visual_feats: Tensor | None = None,
        visual_pos: Tensor | None = None,
        visual_attention_mask: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        labels: Tensor | None = None,
        **kwargs: Any,
    ) -> Seq2SeqLMOutput:
        """Score translations.

        Args:
            input_ids: `[batch, length]`: the sources, without a task prefix. Special tokens are optional.
            visual_feats: `[batch, regions, visual_feat_dim]`. Without them, the model reads only the text.
            visual_pos: `[batch, regions, 4]`: x1, y1, x2, y2 between 0 and 1.
            visual_attention_mask: `[batch, regions]`, 0 at padding.
            decoder_input_ids: `config.target_prefix_ids`, then the target. By default they follow from `labels`.
            labels: `[batch, length]`: `target </s>`, then -100.
            **kwargs: `output_attentions` and `output_hidden_states`.

        Returns:
            The logits of each target position, and the loss if `labels` are passed.
        """
        if decoder_input_ids is None:
            if labels is None:
                raise ValueError("Pass `labels` or `decoder_input_ids`. To translate, call `generate`.")
            decoder_input_ids = self.prepare_decoder_input_ids_from_labels(labels)
        source = self.encode(input_ids, attention_mask, visual_feats, visual_pos, visual_attention_mask, **kwargs)
        outputs, loss = self.decode(source, decoder_input_ids, **kwargs), None
        if labels is not None:
            loss = functional.cross_entropy(outputs.logits.flatten(0, 1).float(), labels.flatten())
        return Seq2SeqLMOutput(loss=loss, **outputs)

    @torch.no_grad()
    def generate(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        visual_feats: Tensor | None = None,
        visual_pos: Tensor | None = None,
        visual_attention_mask: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        """Translate. The inputs are those of `forward`, and `kwargs` those of transformers' `generate`."""
        source = self.encode(input_ids, attention_mask, visual_feats, visual_pos, visual_attention_mask)
        prefix = input_ids.new_tensor(self.config.target_prefix_ids).repeat(len(input_ids), 1)
        search = self.text_model.generation_config = self.generation_config  # Not the original's forced tokens.
        if not (kwargs.keys() & {"max_length", "max_new_tokens"} or search.max_length or search.max_new_tokens):
            mask = input_ids.ne(self.config.pad_token_id) if attention_mask is None else attention_mask
            limits = LengthLimits(self.get_length_limits(mask.sum(1)), self.config.eos_token_id)
            kwargs["logits_processor"] = LogitsProcessorList([*(kwargs.get("logits_processor") or ()), limits])
            kwargs["max_length"] = limits.max_limit
        inputs = {"encoder_outputs": source.outputs, "attention_mask": source.mask, "decoder_input_ids": prefix}
        return self.text_model.generate(**inputs, decoder_start_token_id=self.config.target_prefix_ids[0], **kwargs)

    def get_length_limits(self, source_lengths: Tensor) -> Tensor:
        """Return the default limit of each translation's tokens. A target may need many more than its source."""
        return (3 * source_lengths + 10).clamp(max=self.config.max_position_embeddings)
