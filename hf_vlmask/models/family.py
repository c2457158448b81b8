"""`ModelFamily`: all that training, evaluation, probes, studies, cards and pipelines need to know about a model."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from ..collators import BatchPacker, DataCollatorForInformedMasking
from ..errors import InputError
from ..features import FeatureStore, ImageSource, PixelSource
from ..files import load_model_strict
from ..masking import MaskingStrategy
from ..preparation.run_data import RunData
from ..settings import PRETRAIN, TRANSLATION, PretrainSettings, RunSettings
from ..text import encode_masked_text
from .building import get_config_field_names, read_saved_config, should_reset_feature_layers, validate_overrides
from .common.buckets import Buckets
from .common.losses import IGNORE_INDEX, Targets, divide_by_target_count, score_sentences
from .padded import DataCollatorWithImages, PaddedPacker, load_image_inputs

Batch = Any  # What the family's packer returns. By default it is a dictionary of tensors.
# What a run records in a config, with the values for a config that has none.
METADATA_DEFAULTS = dict.fromkeys(("extractor", "masking_strategy", "answers", "finetuning_task")) | {
    "text_only": False
}
DATA_SETTINGS = {*METADATA_DEFAULTS, "vocab_size", "pad_token_id", "visual_feat_dim", "max_text_length"}
DATA_SETTINGS |= {"has_contrastive_head"}


class ModelFamily:
    """The adapter between this package and one architecture. Subclass it, and call `register_model_family`.

    The defaults suit a transformers model that takes `input_ids`, `attention_mask` and an `ImageSource`'s arguments,
    and returns `logits`. Its config needs `vocab_size`, `max_position_embeddings` and `visual_feat_dim`.

    Attributes:
        model_types: The config types that it loads. The first is its name.
        tasks: The model class for "pretrain", and for any of "vqa", "gqa", "nlvr2", "retrieval" and "translation".
        text_format: Whether a row is one sentence, or a sentence and its translation.
        image_input: What its `ImageSource` must supply, or None for a text-only family.
        image_ablations: The valid ways to withhold the image, of "removed", "zeroed" and "swapped". The first is the
            default. "removed" needs a model that accepts `text_only=True`.
        option_names: The family-specific run settings that apply to it.
        starting_model_types: Other config types that a run may start from.
        optional_key_prefixes: The weights that a checkpoint may omit for predicting masked tokens.
        new_module_patterns: The encoder's modules that may not be pretrained, and that LoRA therefore trains in full.
        card_template: The name of its model card's template.
        supports_cuda_graphs: Whether its packer produces static shapes, and its forward pass reads no tensor value.
        supports_compile: Whether it calls the model's `forward`, which is what `torch_compile` compiles.
        supports_contrastive_head: Whether it builds retrieval models with `config.has_contrastive_head`, and
            implements `compute_embeddings`.
        sampling_defaults: Its defaults for `sentences_per_image` and `train_sampling_strategy`.
        shares_images: Whether the model takes each distinct image once, with an `image_index`.
    """

    model_types: ClassVar[tuple[str, ...]]
    tasks: ClassVar[Mapping[str, type[PreTrainedModel]]]
    text_format: ClassVar[Literal["sentence", "pair"]] = "sentence"
    image_input: ClassVar[Literal["features", "pixels"] | None] = "features"
    image_ablations: ClassVar[tuple[str, ...]] = ("swapped", "zeroed")
    option_names: ClassVar[tuple[str, ...]] = ()
    starting_model_types: ClassVar[tuple[str, ...]] = ()
    optional_key_prefixes: ClassVar[tuple[str, ...]] = ()
    new_module_patterns: ClassVar[tuple[str, ...]] = ("*.pooler", "*.visual_projection", "*.visual_embeddings")
    card_template: ClassVar[str] = "model.md"
    supports_cuda_graphs: ClassVar[bool] = False
    supports_compile: ClassVar[bool] = True
    supports_contrastive_head: ClassVar[bool] = False
    sampling_defaults: ClassVar[Mapping[str, Any]] = {}
    shares_images: ClassVar[bool] = False

    def supports_model_type(self, model_type: str | None) -> bool:
        return model_type in self.model_types

    def get_model_class(self, task: str, model_type: str | None) -> type[PreTrainedModel]:
        return self.tasks[task]

    def get_position_limit(self, config: PreTrainedConfig) -> int:
        """Return the most text tokens that the model can read."""
        return config.get_text_config().max_position_embeddings

    def extend_tokenizer(self, tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
        """Return the tokenizer of a new model, with any tokens that it needs appended."""
        return tokenizer

    def get_model_settings(self, task: str) -> Collection[str]:
        """Return the config fields that `config_overrides` may set, and that a resumed run must keep."""
        return get_config_field_names(self.tasks[task].config_class) - DATA_SETTINGS

    def read_starting_config(self, settings: RunSettings) -> dict[str, Any]:
        """Return the config of `settings.model_name_or_path`, or an empty one for a run from scratch."""
        return read_saved_config(settings, (*self.model_types, *self.starting_model_types), self.supports_model_type)

    def build_model(self, task: str, settings: RunSettings, data: RunData) -> PreTrainedModel:
        """Return a run's model, from scratch or from its checkpoint. A `build_report` on it is added to the result."""
        assert isinstance(data.store, FeatureStore)
        model_class, saved = self.tasks[task], self.read_starting_config(settings)
        if saved and should_reset_feature_layers(settings, saved, data.store.extractor):
            raise InputError(f"`on_new_extractor=reset` is not supported for {self.model_types[0]}. Use keep.")
        values = (saved or {"vocab_size": len(data.tokenizer)}) | validate_overrides(
            settings, self.get_model_settings(task)
        )
        values |= {"pad_token_id": data.tokenizer.pad_token_id, "visual_feat_dim": data.store.feature_dim}
        values |= {"extractor": data.store.extractor, "answers": data.answers, "max_text_length": settings.max_length}
        config = model_class.config_class(**values | {"finetuning_task": None if task == PRETRAIN else task})
        if not saved:
            return model_class(config)
        return model_class.from_pretrained(settings.model_name_or_path, config=config, dtype=torch.float32)

    def load_model(self, task: str, name_or_path: str | PathLike[str]) -> PreTrainedModel:
        """Load a saved model in float32. A missing weight is an error."""
        model_class = self.tasks[task]
        config = model_class.config_class.from_dict(PreTrainedConfig.get_config_dict(name_or_path)[0])
        optional_keys = self.optional_key_prefixes if task == PRETRAIN else ()
        return load_model_strict(model_class, name_or_path, optional_keys, config=config, dtype=torch.float32)

    def load_translator(
        self, name_or_path: str | PathLike[str], tokenizer: PreTrainedTokenizerBase, languages: Sequence[str] | None
    ) -> PreTrainedModel:
        """Load a model for translation, which must have any `languages` that are passed."""
        model = self.load_model(TRANSLATION, name_or_path)
        if languages and list(languages) != list(model.config.languages):
            raise InputError(f"{name_or_path} translates {' to '.join(model.config.languages)}. Remove `languages`.")
        return model

    def configure_model(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        """Make a built or loaded model ready for the other methods. It sets what a run records, if that is missing."""
        config = model.config
        for name, default in METADATA_DEFAULTS.items():
            setattr(config, name, getattr(config, name, default))
        if self.text_format == "sentence":
            config.max_text_length = getattr(config, "max_text_length", None) or self.get_position_limit(config)

    def validate_image_source(self, source: ImageSource) -> None:
        """Raise `InputError` if `source` is not of the type `image_input`."""
        name, has_pixels = self.model_types[0], isinstance(source, PixelSource)
        if self.image_input == "pixels" and not has_pixels:
            raise InputError(f"{name} reads pixels, and the data has region features. Set `images` to the images.")
        if self.image_input == "features" and has_pixels:
            raise InputError(
                f"{name} reads region features, and the data has pixels. Run `vlmask extract` and set `features`, or "
                "choose a `model_type` that reads pixels."
            )

    def bind_images(self, source: ImageSource, config: PreTrainedConfig) -> ImageSource:
        """Return `source`, validated, and with any image processor that the model of `config` needs."""
        self.validate_image_source(source)
        return source

    def reads_pixels(self, config: PreTrainedConfig) -> bool:
        return self.image_input == "pixels"

    def cache_images(
        self, source: ImageSource, model: PreTrainedModel, image_ids: Iterable[str], is_training: bool
    ) -> ImageSource:
        """Return a source from `bind_images`, with whatever the model can compute in advance for `image_ids`."""
        return source

    def initialize_from_data(self, model: PreTrainedModel, batches: Iterable[Batch]) -> None:
        """Set any weights that depend on the data. `batches` lazily yields a fixed sample of the training rows."""

    def get_module_learning_rates(self, config: PreTrainedConfig) -> Mapping[str, float]:
        """Return the peak learning rates that differ from the run's, by module name."""
        return {}

    def save_processor(
        self, source: ImageSource, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase, directory: Path
    ) -> None:
        """Save the processor of a source from `bind_images`, beside the model."""

    def get_loss_names(self, config: PreTrainedConfig) -> list[str]:
        return ["mlm"]

    def build_collator(
        self, settings: PretrainSettings, data: RunData, config: PreTrainedConfig, shares_images: bool, **options: Any
    ) -> DataCollatorForInformedMasking:
        """Return the pretraining collator.

        Args:
            shares_images: Whether a batch has several sentences of each image.
            options: `strategy`, `seed` and `return_counts`.
        """
        options |= {"max_length": config.max_text_length, "shares_images": self.shares_images}
        return DataCollatorWithImages(data.tokenizer, data.store, **options)

    def build_evaluation_collator(
        self, training: Any, strategy: MaskingStrategy, seed: int
    ) -> DataCollatorForInformedMasking:
        """Return a collator like `training` that masks by `strategy`, and keeps each text with its image."""
        options = {"seed": seed, "max_length": training.max_length}
        return DataCollatorWithImages(training.tokenizer, training.store, strategy, self.shares_images, **options)

    def build_packer(self, model: PreTrainedModel, buckets: Buckets | None = None) -> BatchPacker:
        """Return what turns a collator's batch into the `batch` of the methods below. It runs in loader workers."""
        return PaddedPacker()

    def count_targets(self, batch: Batch) -> Mapping[str, Tensor | int]:
        """Return what each loss is a mean over: a pretraining batch's labelled tokens, or a task's examples."""
        labels = batch["labels"]
        return {"task": len(labels)} if "image_index" in batch else {"mlm": (labels != IGNORE_INDEX).sum()}

    def compute_loss_sums(self, model: PreTrainedModel, batch: Batch) -> dict[str, Tensor]:
        """Return each loss of `count_targets`, summed over its targets."""
        labels = batch["labels"]
        if "image_index" not in batch:
            logits, labels = self.compute_masked_logits(model, batch).float(), labels[labels != IGNORE_INDEX]
            return {"mlm": functional.cross_entropy(logits, labels, reduction="sum")}
        return {"task": self.compute_task_loss_sum(self.compute_task_logits(model, batch), labels)}

    def compute_task_loss_sum(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Binary cross-entropy for soft scores, and cross-entropy for indices."""
        is_soft = labels.is_floating_point()
        loss_function = functional.binary_cross_entropy_with_logits if is_soft else functional.cross_entropy
        return loss_function(logits.float(), labels, reduction="sum")

    def compute_losses(
        self, model: PreTrainedModel, batch: Batch, target_counts: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        """Return each `NAME_loss` and then their total as "loss", divided by the whole step's `target_counts`."""
        sums = self.compute_loss_sums(model, batch)
        losses = {f"{name}_loss": divide_by_target_count(total, target_counts[name]) for name, total in sums.items()}
        return losses | {"loss": torch.stack(list(losses.values())).sum()}

    def compute_masked_logits(self, model: PreTrainedModel, batch: Batch) -> Tensor:
        """Return `[labelled tokens, vocabulary]` logits, in row-major order. Padding rows may follow."""
        return self.compute_task_logits(model, batch)[batch["labels"] != IGNORE_INDEX]

    def compute_task_logits(self, model: PreTrainedModel, batch: Batch) -> Tensor:
        """Return `[texts, answers]`, `[texts, 2]` or `[texts, images]`. `image_index` pairs the texts with images."""
        return model(**{name: value for name, value in batch.items() if name != "labels"}).logits

    def compute_embeddings(self, model: PreTrainedModel, batch: Batch) -> Tensor:
        """Return `[texts, 2, size]`: the embedding of each text and of its image. Their dot product is a logit."""
        raise NotImplementedError

    def compute_ablation_logits(self, model: PreTrainedModel, batches: Sequence[Batch]) -> Iterator[Tensor]:
        """Yield `compute_masked_logits` of batches that differ only in their images."""
        return (self.compute_masked_logits(model, batch) for batch in batches)

    def get_word_targets(self, batch: Batch) -> tuple[Targets, int]:
        """Return the labelled tokens, in the order of `compute_masked_logits`, and the batch size."""
        sequences, columns = (batch["labels"] != IGNORE_INDEX).nonzero(as_tuple=True)
        return Targets(columns, batch["labels"][sequences, columns], sequences), len(batch["labels"])

    def score_masked_tokens(self, model: PreTrainedModel, batch: Batch) -> Tensor:
        """Return `[texts, 4]`: each text's target count, summed loss, top-1 hits and top-5 hits."""
        return score_sentences(self.compute_masked_logits(model, batch), *self.get_word_targets(batch))

    def load_probe_images(self, source: ImageSource, indices: np.ndarray, is_zeroed: bool) -> dict[str, Tensor]:
        """Return the image arguments for texts that have these image indices."""
        inputs = load_image_inputs(source, indices, self.shares_images)
        name = "pixel_values" if "pixel_values" in inputs else "visual_feats"
        return inputs | ({name: torch.zeros_like(inputs[name])} if is_zeroed else {})

    def compute_pipeline_logits(self, model: PreTrainedModel, inputs: Mapping[str, Tensor]) -> Tensor:
        """Return the logits of every token, or of every answer, for padded text with one image each."""
        return model(**inputs).logits

    def build_text_inputs(
        self, config: PreTrainedConfig, rows: Sequence[Mapping[str, Any]], mask: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Return any text arguments other than `input_ids` and `attention_mask`, for annotated rows."""
        return {}

    def encode_masked_texts(
        self, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase, texts: Sequence[str | None]
    ) -> dict[str, list[int]]:
        """Return the text arguments for a sentence with `[MASK]`. For pairs, `texts` has one entry per language."""
        return {"input_ids": encode_masked_text(texts[0] or "", tokenizer)}

    def generate(self, model: PreTrainedModel, batch: Mapping[str, Tensor]) -> Tensor:
        """Return the translations' token IDs, for a batch of `DataCollatorForTranslation`."""
        return model.generate(**PaddedPacker()(batch).load(model.device))


class PackedFamily(ModelFamily):
    """A family of `PackedModel` classes, whose batches have no padding between texts."""

    image_ablations = ("swapped", "removed", "zeroed")
    supports_cuda_graphs = True

    def get_loss_names(self, config: PreTrainedConfig) -> list[str]:
        return config.active_losses

    def build_packer(self, model: PreTrainedModel, buckets: Buckets | None = None) -> BatchPacker:
        return BatchPacker(model, buckets)

    def count_targets(self, batch: Batch) -> Mapping[str, Tensor | int]:
        return batch.count_targets()

    def compute_loss_sums(self, model: PreTrainedModel, batch: Batch) -> dict[str, Tensor]:
        ones = {name: torch.ones((), device=model.device) for name in batch.count_targets()}
        outputs = model(packed_inputs=batch, num_targets=ones)
        return outputs.get("losses") or dict.fromkeys(ones, outputs.loss)

    def compute_losses(
        self, model: PreTrainedModel, batch: Batch, target_counts: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        outputs = model(packed_inputs=batch, num_targets=target_counts)
        return {f"{name}_loss": loss for name, loss in outputs.get("losses", {}).items()} | {"loss": outputs.loss}

    def compute_masked_logits(self, model: PreTrainedModel, batch: Batch) -> Tensor:
        return model(packed_inputs=batch).labelled_logits

    def compute_task_logits(self, model: PreTrainedModel, batch: Batch) -> Tensor:
        return model(packed_inputs=batch).logits

    def get_word_targets(self, batch: Batch) -> tuple[Targets, int]:
        return batch.word_targets, batch.batch_size
