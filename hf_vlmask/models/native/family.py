"""`TransformersFamily`: the base of the families whose models are classes of transformers."""

import re
from collections.abc import Collection, Mapping
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from huggingface_hub.errors import StrictDataclassError
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import PROCESSOR_NAME

from ...collators import BatchPacker
from ...errors import InputError
from ...features import ImageSource, PixelSource
from ...files import load_model_strict, read_config
from ...preparation.run_data import RunData
from ...settings import PRETRAIN, RunSettings
from ..building import validate_overrides
from ..common.buckets import DYNAMIC_BUCKETS, Buckets, get_device_buckets
from ..common.losses import IGNORE_INDEX, Targets
from ..family import DATA_SETTINGS, Batch, ModelFamily
from .batches import PairBatch, PairPacker
from .configs import apply_overrides, list_field_names
from .layers import use_fast_layers

REPLACEABLE_KEY = re.compile(r"pooler\.|visual_projection\.")  # Unused in pretraining, or sized by the features.
SMALL_LAYERS = {"hidden_size": 128, "num_attention_heads": 4, "intermediate_size": 512, "num_hidden_layers": 2}


class TransformersFamily(ModelFamily):
    """A family whose checkpoints are ordinary ones of transformers, with their processors.

    It computes what the model's `forward` does, from the model's submodules. Each distinct image of a batch is
    encoded once, and vocabulary logits are computed only for masked tokens. A subclass implements `encode_pairs`,
    `predict_tokens` and, for tasks, `score_pairs`.

    Attributes:
        small_sizes: The config values of `model_size="small"`, by dotted name.
    """

    image_input: ClassVar[Literal["features", "pixels"] | None] = "pixels"
    option_names: ClassVar[tuple[str, ...]] = ("model_size",)
    card_template = "transformers.md"
    supports_cuda_graphs = True
    supports_compile = False
    shares_images = True
    sampling_defaults: ClassVar[Mapping[str, Any]] = {
        "sentences_per_image": 5,
        "train_sampling_strategy": "group_by_length",
    }
    small_sizes: ClassVar[Mapping[str, Any]] = SMALL_LAYERS

    # What a subclass implements

    def encode_pairs(self, model: Any, batch: PairBatch) -> Tensor:
        """Return the last hidden states of the text, as `[pairs, length, hidden_size]`."""
        raise NotImplementedError

    def predict_tokens(self, model: Any, states: Tensor) -> Tensor:
        """Return the vocabulary logits of `[tokens, hidden_size]` states."""
        raise NotImplementedError

    def score_pairs(self, model: Any, batch: PairBatch) -> Tensor:
        """Return `[pairs, answers]` logits or, for retrieval, `[pairs, 1]` log-odds of a match."""
        raise NotImplementedError

    def pack_images(self, config: PreTrainedConfig, batch: Mapping[str, Any], buckets: Buckets) -> tuple[Tensor, ...]:
        """Return `PairBatch.images`. It runs in loader workers."""
        if "pixel_mask" in batch:
            raise InputError("The image processor returns several sizes, and this model needs one. Make it crop.")
        return (batch["pixel_values"],)

    def build_image_processor(self, config: PreTrainedConfig) -> Any:
        """Return the image processor of a model that is not from a checkpoint."""
        raise NotImplementedError

    # Building and loading

    def get_model_settings(self, task: str) -> Collection[str]:
        return _list_settings(self.tasks[task].config_class)

    def get_data_settings(self, settings: RunSettings, saved: dict[str, Any], data: RunData) -> dict[str, Any]:
        """Return the config values that follow from the data, by dotted name."""
        prefix = "text_config." if any("text_config." in name for name in self.small_sizes) else ""
        values = {f"{prefix}vocab_size": len(data.tokenizer), f"{prefix}pad_token_id": data.tokenizer.pad_token_id}
        return {} if saved else values

    def build_model(self, task: str, settings: RunSettings, data: RunData) -> PreTrainedModel:
        saved = self.read_starting_config(settings)
        values = dict(self.small_sizes if not saved and settings.size == "small" else {})
        values |= validate_overrides(settings, self.get_model_settings(task))
        values |= self.get_data_settings(settings, saved, data)
        values |= {"extractor": None if data.store is None else data.store.extractor, "answers": data.answers}
        values |= {"max_text_length": settings.max_length, "finetuning_task": None if task == PRETRAIN else task}
        if task != PRETRAIN:
            labels = dict(enumerate(data.answers or ["match"]))
            values |= {"id2label": labels, "label2id": {label: index for index, label in labels.items()}}
        return self.create_model(self.get_model_class(task, saved.get("model_type")), settings, values)

    def create_model(self, model_class: Any, settings: RunSettings, values: dict[str, Any]) -> PreTrainedModel:
        """Return a new model or the starting checkpoint's, with the config `values`, which have dotted names."""
        saved = {name: value for name, value in self.read_starting_config(settings).items() if name != "num_labels"}
        try:
            config = model_class.config_class.from_dict(apply_overrides(saved, values))
            return (
                _load_encoder(model_class, str(settings.model_name_or_path), config) if saved else model_class(config)
            )
        except (ValueError, StrictDataclassError) as error:
            raise InputError(str(error)) from None

    def load_model(self, task: str, name_or_path: str | PathLike[str]) -> PreTrainedModel:
        model_class = self.get_model_class(task, read_config(name_or_path).get("model_type"))
        optional_keys = self.optional_key_prefixes if task == PRETRAIN else ()
        return load_model_strict(model_class, name_or_path, optional_keys, dtype=torch.float32)

    def configure_model(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        use_fast_layers(model)
        super().configure_model(model, tokenizer)

    def bind_images(self, source: ImageSource, config: PreTrainedConfig) -> ImageSource:
        source = super().bind_images(source, config)
        if not isinstance(source, PixelSource):
            return source
        processor = self.adapt_image_processor(source.processor or self.load_image_processor(config))
        return source if processor is source.processor else source.with_processor(processor)

    def adapt_image_processor(self, processor: Any) -> Any:
        """Return `processor`, or a copy with the settings that this family needs."""
        return processor

    def load_image_processor(self, config: PreTrainedConfig) -> Any:
        """Return the image processor of the checkpoint that `config` is from, or else a new one."""
        name = config.name_or_path
        return self.adapt_image_processor(load_image_processor(name) if name else self.build_image_processor(config))

    def save_processor(
        self, source: ImageSource, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase, directory: Path
    ) -> None:
        if isinstance(source, PixelSource):
            source.processor.save_pretrained(directory)
            (directory / PROCESSOR_NAME).unlink(missing_ok=True)  # An earlier model's would take precedence.

    # Computing

    def build_packer(self, model: PreTrainedModel, buckets: Buckets | None = None) -> BatchPacker:
        buckets = (buckets or get_device_buckets(model.device)) if self.supports_cuda_graphs else DYNAMIC_BUCKETS
        return PairPacker(self.pack_images, model.config, buckets, self.get_position_limit(model.config))

    def count_targets(self, batch: Batch) -> Mapping[str, Tensor | int]:
        targets = batch.word_targets
        return {"task": batch.text_count} if targets is None else {"mlm": (targets.labels != IGNORE_INDEX).sum()}

    def compute_loss_sums(self, model: PreTrainedModel, batch: Batch) -> dict[str, Tensor]:
        if batch.word_targets is None:
            return {"task": self.compute_task_loss_sum(self.compute_task_logits(model, batch), batch.task_labels)}
        logits = self.compute_masked_logits(model, batch).float()
        return {"mlm": functional.cross_entropy(logits, batch.word_targets.labels, reduction="sum")}

    def compute_masked_logits(self, model: PreTrainedModel, batch: Batch) -> Tensor:
        states = self.encode_pairs(model, batch).flatten(0, 1)
        return self.predict_tokens(model, states.index_select(0, batch.word_targets.rows))

    def compute_task_logits(self, model: PreTrainedModel, batch: Batch) -> Tensor:
        return self.score_pairs(model, batch).reshape(batch.text_count, -1)

    def get_word_targets(self, batch: Batch) -> tuple[Targets, int]:
        return batch.word_targets, batch.text_count

    def compute_pipeline_logits(self, model: PreTrainedModel, inputs: Mapping[str, Tensor]) -> Tensor:
        input_ids, packer = inputs["input_ids"], self.build_packer(model, DYNAMIC_BUCKETS)
        if model.config.finetuning_task:
            index = torch.arange(len(input_ids), device=input_ids.device)[:, None]
            return self.compute_task_logits(model, packer.pack({**inputs, "image_index": index}))
        return self.compute_masked_logits(model, packer.pack({**inputs, "labels": input_ids})).unflatten(
            0, input_ids.shape
        )


def load_image_processor(name_or_path: str) -> Any:
    from transformers import AutoImageProcessor  # A slow import.

    try:
        return AutoImageProcessor.from_pretrained(name_or_path, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot load the image processor of {name_or_path}. Save the model's processor there with "
            f"`save_pretrained`. ({error})"
        ) from None


def compute_match_log_odds(logits: Tensor, match_index: int) -> Tensor:
    """From a matching head's `[pairs, 2]` logits to `[pairs, 1]`."""
    return (logits[:, match_index].float() - logits[:, 1 - match_index].float())[:, None]


@cache
def _list_settings(config_class: type[PreTrainedConfig]) -> frozenset[str]:
    names = list_field_names(config_class())
    return frozenset(
        name for name in names if name not in DATA_SETTINGS and name.removeprefix("text_config.") not in DATA_SETTINGS
    )


def _load_encoder(model_class: type[PreTrainedModel], source: str, config: PreTrainedConfig) -> PreTrainedModel:
    """Load a checkpoint whose heads may be missing, or be for another task."""
    model, loading_info = model_class.from_pretrained(
        source, config=config, dtype=torch.float32, ignore_mismatched_sizes=True, output_loading_info=True
    )
    keys = [*loading_info["missing_keys"], *(key for key, *_ in loading_info["mismatched_keys"])]
    prefix = f"{model.base_model_prefix}."
    if invalid_keys := [key for key in keys if key.startswith(prefix) and not REPLACEABLE_KEY.search(key)]:
        raise InputError(
            f"{len(invalid_keys)} weights of {source} are missing or have another shape, such as {min(invalid_keys)}. "
            "Use a complete checkpoint, and keep its sizes in `config_overrides`."
        )
    return model
