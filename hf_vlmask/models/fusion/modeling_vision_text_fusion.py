"""A text encoder of transformers that reads visual tokens before its text."""

import inspect
from os import PathLike
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import MODEL_MAPPING, AutoConfig, AutoModel, AutoModelForMaskedLM, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPooling, MaskedLMOutput, SequenceClassifierOutput
from transformers.utils import can_return_tuple, logging

from ..common.contrastive import ContrastiveHead
from ..common.visual_embeddings import VisualEmbeddings
from .configuration_vision_text_fusion import VisionTextFusionConfig


class VisionTextFusionPreTrainedModel(PreTrainedModel):
    config: VisionTextFusionConfig
    base_model_prefix = "fusion"
    supports_gradient_checkpointing = True
    accepts_loss_kwargs = False  # A loss is a mean over one batch, so `Trainer` must scale it for accumulation.
    _supports_sdpa = True

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, VisualEmbeddings | ContrastiveHead):
            module.initialize_weights()

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> nn.Embedding:
        return self.base_model.text_model.resize_token_embeddings(*args, **kwargs)

    @classmethod
    def from_vision_text_pretrained(
        cls,
        vision_model_name_or_path: str | PathLike[str] | None,
        text_model_name_or_path: str | PathLike[str],
        **config_values: Any,
    ) -> Self:
        """Join two pretrained models.

        Args:
            vision_model_name_or_path: A vision transformer, or a model that has one, such as SigLIP or CLIP.
                With None, the model reads region features of the dimension `visual_feat_dim`.
            text_model_name_or_path: A checkpoint of `AutoModelForMaskedLM`.
            **config_values: Settings of `VisionTextFusionConfig`. `text_config` and `vision_config` are dictionaries
                that override the checkpoints' settings.

        Returns:
            The model, in float32 and in evaluation mode.

        Raises:
            ValueError: If a checkpoint is of an unsupported type, or is missing weights.
        """
        if (vision_model_name_or_path is None) == (config_values.get("visual_feat_dim") is None):
            raise ValueError("Pass either a vision model or `visual_feat_dim`.")
        if unknown := [name for name in config_values if not hasattr(VisionTextFusionConfig, name)]:
            raise ValueError(f"VisionTextFusionConfig has no setting {unknown[0]!r}. Remove it.")
        names = {"text_config": text_model_name_or_path, "vision_config": vision_model_name_or_path}
        for key, name in names.items():
            overrides = config_values.get(key) or {}
            config_values[key] = name and _load_config(str(name), key, overrides)
        config = VisionTextFusionConfig(**{"freeze_word_embeddings": True} | config_values)
        encoders = {"text_model": _load_weights(AutoModelForMaskedLM, config.text_config)}
        if config.vision_config:
            encoders["vision_model"] = _load_weights(AutoModel, config.vision_config, **_omit_pooler(config))
        return cls(config, **encoders).eval()


def _load_config(name: str, key: str, overrides: dict[str, Any]) -> PreTrainedConfig:
    config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    config = getattr(config, key, None) or config if key == "vision_config" else config
    if unknown := [setting for setting in overrides if not hasattr(config, setting)]:
        raise ValueError(f"{name} has no setting {unknown[0]!r}. Remove it from `{key}`.")
    config.update(overrides | {"name_or_path": name})
    return config


def _load_weights(auto_class: Any, config: PreTrainedConfig, **options: Any) -> PreTrainedModel:
    options |= {"config": config, "dtype": torch.float32, "output_loading_info": True, "ignore_mismatched_sizes": True}
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # Otherwise it lists the weights of every unused head and text tower.
    try:
        model, loading_info = auto_class.from_pretrained(config.name_or_path, trust_remote_code=False, **options)
    finally:
        logging.set_verbosity(verbosity)
    if keys := [*loading_info["missing_keys"], *(key for key, *_ in loading_info["mismatched_keys"])]:
        raise ValueError(f"{config.name_or_path} has no {min(keys)} of the expected shape. Use a complete checkpoint.")
    return model


def _omit_pooler(config: VisionTextFusionConfig) -> dict[str, bool]:
    """ViT's checkpoints have no weights for its pooler."""
    parameters = inspect.signature(MODEL_MAPPING[type(config.vision_config)].__init__).parameters
    return {"add_pooling_layer": False} if "add_pooling_layer" in parameters else {}


def encode_pixels(vision_model: PreTrainedModel, pixel_values: Tensor, grid_size: int) -> Tensor:
    """Compute `VisionTextFusionModel.get_image_features`."""
    outputs = vision_model(pixel_values=pixel_values.to(next(vision_model.parameters()).dtype))
    states, pooled = outputs.last_hidden_state, outputs.get("pooler_output")
    rows, columns = (side // vision_model.config.patch_size for side in pixel_values.shape[2:])
    patches = states[:, -rows * columns :].transpose(1, 2).unflatten(2, (rows, columns))
    cells = functional.adaptive_avg_pool2d(patches, grid_size).flatten(2).transpose(1, 2)
    if pooled is None:
        pooled = states[:, 0] if states.shape[1] > rows * columns else states.mean(1)
    return torch.cat([pooled[:, None].to(cells.dtype), cells], 1)


def _select_first_token(states: Tensor, mask: Tensor) -> Tensor:
    return states[torch.arange(mask.shape[0], device=mask.device), mask.argmax(1)]


class VisionTextFusionModel(VisionTextFusionPreTrainedModel):
    """The encoder. Without an image, its output is exactly that of the text model.

    A visual token is the embedding of the text's first token, plus the projected features. It has that token's
    position, so the words keep theirs. The text model includes its prediction head, which only the masked model uses.
    """

    def __init__(
        self,
        config: VisionTextFusionConfig,
        text_model: PreTrainedModel | None = None,
        vision_model: PreTrainedModel | None = None,
    ) -> None:
        super().__init__(config)
        self.text_model = text_model or AutoModelForMaskedLM.from_config(config.text_config)
        if config.vision_config and vision_model is None:
            vision_model = AutoModel.from_config(config.vision_config, **_omit_pooler(config))
        # `from_pretrained` copies a config, and a later change, such as a new vocabulary size, must be saved.
        config.text_config, config.vision_config = self.text_model.config, vision_model and vision_model.config
        self.vision_model, self._was_frozen = vision_model, dict[str, bool]()
        size = config.visual_feat_dim or config.vision_config.hidden_size
        token_count = 1 + config.grid_size**2 if config.vision_config else None
        self.visual_embeddings = VisualEmbeddings(size, self.get_input_embeddings().embedding_dim, token_count)
        self.post_init()

    def get_input_embeddings(self) -> nn.Embedding:
        return self.text_model.get_input_embeddings()

    @property
    def first_position(self) -> int:
        """RoBERTa's positions start after its padding index."""
        embeddings = getattr(self.text_model.base_model, "embeddings", None)
        padding_index = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
        return 0 if padding_index is None else padding_index + 1

    def train(self, mode: bool = True) -> Self:
        """Also freeze what the config specifies, since `from_pretrained` replaces the parameters."""
        super().train(mode)
        is_vision_frozen = self.config.vision_learning_rate is None
        modules = {"text": self.get_input_embeddings(), "vision": self.vision_model or nn.Identity()}
        for name, is_frozen in {"text": self.config.freeze_word_embeddings, "vision": is_vision_frozen}.items():
            if is_frozen or self._was_frozen.get(name):  # Otherwise keep what the caller has frozen.
                modules[name].requires_grad_(not is_frozen)
            self._was_frozen[name] = is_frozen
        if is_vision_frozen:
            modules["vision"].eval()
        return self

    def get_image_features(self, pixel_values: Tensor) -> Tensor:
        """Return `[images, 1 + grid_size², size]`: the pooled vector, and the patches' averages in row-major order."""
        if self.vision_model is None:
            raise ValueError("This model reads region features. Pass `visual_feats` instead of `pixel_values`.")
        return encode_pixels(self.vision_model, pixel_values, self.config.grid_size)

    def build_encoder_inputs(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        pixel_values: Tensor | None = None,
        visual_feats: Tensor | None = None,
        visual_pos: Tensor | None = None,
        visual_attention_mask: Tensor | None = None,
        image_index: Tensor | None = None,
        **options: Any,
    ) -> dict[str, Any]:
        """Return the text model's arguments, with `options`. The last positions are those of `input_ids`."""
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask.long()
        states = self.get_input_embeddings()(input_ids)
        positions = (mask.cumsum(1) - 1).clamp(min=0) + self.first_position
        features = visual_feats if pixel_values is None else self.get_image_features(pixel_values)
        if features is not None:
            if self.training and not self.config.has_feature_statistics:  # The projection now depends on the defaults.
                self.config.has_feature_statistics = True
            tokens = self.visual_embeddings(features, visual_pos)
            image_mask = mask.new_ones(tokens.shape[:2]) if visual_attention_mask is None else visual_attention_mask
            if image_index is not None:
                tokens, image_mask = tokens.index_select(0, image_index), image_mask.index_select(0, image_index)
            image_mask = image_mask.expand(mask.shape[0], -1)  # One image may serve all texts.
            first_token = _select_first_token(states, mask)[:, None]
            states, mask = torch.cat([first_token + tokens, states], 1), torch.cat([image_mask, mask], 1)
            positions = functional.pad(positions, (tokens.shape[1], 0), value=self.first_position)
        return {"inputs_embeds": states, "attention_mask": mask, "position_ids": positions, **options}

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        pixel_values: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPooling:
        """Encode texts with their images.

        Args:
            input_ids: `[texts, length]`.
            attention_mask: `[texts, length]`, with padding on either side.
            pixel_values: `[images, 3, height, width]`, from the vision model's image processor.
            token_type_ids: Accepted from a tokenizer and unused, since the input is one sentence.
            **kwargs: `visual_feats` replaces `pixel_values`: the output of `get_image_features`, or region
                features with their `visual_pos` and `visual_attention_mask`. `image_index` has each text's image, if
                texts share images. The text model gets the others, such as `output_hidden_states`.

        Returns:
            The states of the text tokens, and as `pooler_output` that of the first. Any `hidden_states` and
            `attentions` start with the visual tokens.
        """
        inputs = self.build_encoder_inputs(input_ids, attention_mask, pixel_values, **kwargs)
        length = input_ids.shape[1]
        states = (outputs := self.text_model.base_model(**inputs)).last_hidden_state[:, -length:]
        pooled = _select_first_token(states, inputs["attention_mask"][:, -length:])
        return BaseModelOutputWithPooling(states, pooled, outputs.hidden_states, outputs.attentions)


class VisionTextFusionForMaskedLM(VisionTextFusionPreTrainedModel):
    """Predicts masked tokens with the text model's head."""

    def __init__(self, config: VisionTextFusionConfig, **encoders: PreTrainedModel) -> None:
        super().__init__(config)
        self.fusion = VisionTextFusionModel(config, **encoders)
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        pixel_values: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        labels: Tensor | None = None,
        **kwargs: Any,
    ) -> MaskedLMOutput:
        """Take the arguments of `VisionTextFusionModel`, and `labels` that are -100 where a token is not predicted."""
        inputs = self.fusion.build_encoder_inputs(input_ids, attention_mask, pixel_values, **kwargs)
        outputs, loss = self.fusion.text_model(**inputs), None
        logits = outputs.logits[:, -input_ids.shape[1] :]
        if labels is not None:
            total = functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="sum")
            loss = total / (labels != -100).sum().clamp(min=1)
        return MaskedLMOutput(loss, logits, outputs.hidden_states, outputs.attentions)


class VisionTextFusionForSequenceClassification(VisionTextFusionPreTrainedModel):
    """Scores `config.num_labels` answers or, with one label, the match of a text and an image."""

    def __init__(self, config: VisionTextFusionConfig, **encoders: PreTrainedModel) -> None:
        super().__init__(config)
        self.fusion, size = VisionTextFusionModel(config, **encoders), config.text_config.hidden_size
        layers = nn.Linear(size, 2 * size), nn.LayerNorm(2 * size), nn.GELU()
        self.classifier = nn.Sequential(*layers, nn.Linear(2 * size, config.num_labels))
        if config.has_contrastive_head:
            self.contrastive_head = ContrastiveHead(size, self.fusion.visual_embeddings.projection.shape[1])
        self.post_init()

    def embed_texts(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """Return `[texts, size]`. The dot product with a row of `embed_images` is the logit of a match."""
        states = self.fusion(input_ids, attention_mask).last_hidden_state
        return self.contrastive_head.embed_texts(states, attention_mask)

    def embed_images(self, visual_feats: Tensor, visual_attention_mask: Tensor | None = None) -> Tensor:
        """Return `[images, size]`, from the output of `fusion.get_image_features` or from region features."""
        features = self.fusion.visual_embeddings.standardize(visual_feats)
        features = features[:, :1] if self.config.vision_config else features  # The pooled vector.
        return self.contrastive_head.embed_images(features, visual_attention_mask)

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        pixel_values: Tensor | None = None,
        labels: Tensor | None = None,
        **kwargs: Any,
    ) -> SequenceClassifierOutput:
        """Take the arguments of `VisionTextFusionModel`, and `labels` as transformers' classifiers do."""
        outputs = self.fusion(input_ids, attention_mask, pixel_values, **kwargs)
        logits = self.classifier(outputs.pooler_output)
        loss = None if labels is None else self.loss_function(labels=labels, pooled_logits=logits, config=self.config)
        return SequenceClassifierOutput(loss, logits, outputs.hidden_states, outputs.attentions)
