"""Pretrained translators as a `ModelFamily`."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from os import PathLike
from typing import Any

import numpy as np
import torch
from huggingface_hub.errors import StrictDataclassError
from torch import Tensor
from torch.nn import functional
from transformers import AutoConfig, AutoModelForSeq2SeqLM, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from ...collators import BatchPacker
from ...errors import InputError
from ...files import load_model_strict, read_config
from ...masking import MaskingStrategy
from ...masking.units import WORD_CLASSES
from ...preparation.run_data import PairData, RunData
from ...settings import PRETRAIN, TRANSLATION, PretrainSettings, RunSettings
from ...text import encode_masked_text
from ..building import should_reset_feature_layers, validate_nested_overrides, validate_overrides
from ..common.buckets import Buckets
from ..common.losses import IGNORE_INDEX, Targets
from ..family import Batch, ModelFamily
from ..native.configs import apply_overrides
from ..native.layers import use_fast_layers
from .collator import DataCollatorForMaskedSource, Seq2SeqBatch, Seq2SeqPacker, build_token_type_ids
from .configuration_visual_seq2seq import VisualSeq2SeqConfig
from .modeling_visual_seq2seq import VisualSeq2SeqForConditionalGeneration

MODEL_SETTINGS = ("kl_weight", "task_prefix", "text_only", "text_config.dropout", "text_config.dropout_rate")
SENTINEL_TOKEN = "<extra_id_0>"
MAX_POSITIONS = 512
RESERVED_POSITIONS = 128  # For the prefix and the regions.
PRETRAINED_BEAM_COUNT = 4  # As in the configs of T5 and of most Marian models.
VISUAL_LAYERS = ("visual_embeddings.",)


class Seq2SeqFamily(ModelFamily):
    """Pretraining predicts the masked source tokens with the encoder, and the whole translation with the decoder."""

    model_types = ("seq2seq",)
    tasks = dict.fromkeys((PRETRAIN, TRANSLATION), VisualSeq2SeqForConditionalGeneration)
    text_format = "pair"
    image_ablations = ("swapped", "removed", "zeroed")
    option_names = ("languages", "text_form", "pronouns")
    starting_model_types = ("t5", "mt5", "marian", "mbart", "m2m_100")
    card_template = "seq2seq.md"
    supports_compile = False
    sampling_defaults = {"train_sampling_strategy": "group_by_length"}  # noqa: RUF012

    # Building and loading

    def get_position_limit(self, config: PreTrainedConfig) -> int:
        return config.max_position_embeddings

    def get_model_settings(self, task: str) -> Collection[str]:
        return MODEL_SETTINGS

    def read_starting_config(self, settings: RunSettings) -> dict[str, Any]:
        if not (saved := super().read_starting_config(settings)):
            raise InputError("seq2seq needs a pretrained translator. Set `model_name_or_path=google-t5/t5-small`.")
        return (
            saved if saved["model_type"] in self.model_types else self._wrap_config(str(settings.model_name_or_path))
        )

    def _wrap_config(self, name_or_path: str) -> dict[str, Any]:
        """Return the config values for a translator of transformers."""
        config = AutoConfig.from_pretrained(name_or_path, trust_remote_code=False)
        if not getattr(config, "share_encoder_decoder_embeddings", True):
            raise InputError(f"{name_or_path} has two vocabularies, which is not supported. Use another translator.")
        limit = min(getattr(config, "max_position_embeddings", MAX_POSITIONS), MAX_POSITIONS)
        limit = max(limit - RESERVED_POSITIONS, limit // 2)
        return {"text_config": config.to_dict(), "reference_model": name_or_path, "max_position_embeddings": limit}

    def build_model(self, task: str, settings: RunSettings, data: RunData) -> PreTrainedModel:
        assert isinstance(data, PairData)
        saved, overrides = self.read_starting_config(settings), validate_overrides(settings, MODEL_SETTINGS)
        validate_nested_overrides(settings, saved)
        if [saved.get("source_language"), saved.get("target_language")] != list(data.languages):
            saved = saved | {"task_prefix": None}
        values = apply_overrides(saved, overrides) | {"text_form": data.text_form}
        values |= {"finetuning_task": None if task == PRETRAIN else task, "is_encoder_decoder": task != PRETRAIN}
        if data.store is None:
            values |= {"extractor": None, "has_feature_statistics": False}
        elif saved.get("extractor") and should_reset_feature_layers(settings, saved, data.store.extractor):
            raise InputError("`on_new_extractor=reset` is not supported for seq2seq. Use keep.")
        else:
            values |= {"visual_feat_dim": data.store.feature_dim, "extractor": data.store.extractor}
        return self._create_model(str(settings.model_name_or_path), values, data.tokenizer, data.languages)

    def _create_model(
        self, source: str, values: dict[str, Any], tokenizer: PreTrainedTokenizerBase, languages: Sequence[str]
    ) -> PreTrainedModel:
        from .prompts import build_prompt_settings  # `langcodes` is slow to import.

        try:
            config = VisualSeq2SeqConfig.from_dict(values)
        except (ValueError, StrictDataclassError) as error:
            raise InputError(str(error)) from None
        config.update(build_prompt_settings(config.text_config, tokenizer, languages, config.task_prefix))
        if "model_type" in values:  # A checkpoint of this family, which may be text-only.
            return load_model_strict(self.tasks[PRETRAIN], source, VISUAL_LAYERS, config=config, dtype=torch.float32)
        model = VisualSeq2SeqForConditionalGeneration(config, _load_text_model(source, config))
        config.embedding_scale = (
            model.embed_words(torch.arange(min(len(tokenizer), 2**15))).square().mean().sqrt().item()
        )
        return model.eval()

    def load_translator(
        self, name_or_path: str | PathLike[str], tokenizer: PreTrainedTokenizerBase, languages: Sequence[str] | None
    ) -> PreTrainedModel:
        if read_config(name_or_path)["model_type"] in self.model_types:
            model = super().load_translator(name_or_path, tokenizer, languages)
        elif not languages or len(languages) != 2:
            raise InputError(f"{name_or_path} records no direction. Set `languages` to a source and a target: en de.")
        else:
            values = self._wrap_config(str(name_or_path)) | {"text_only": True, "finetuning_task": TRANSLATION}
            model = self._create_model(str(name_or_path), values, tokenizer, languages)
            model.config.name_or_path = name_or_path
            model.set_search(model.text_model.generation_config.num_beams or PRETRAINED_BEAM_COUNT)
        self.configure_model(model, tokenizer)
        return model

    def configure_model(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        """T5 reuses its first sentinel as `mask_token`, and Marian its unknown token, to keep the vocabulary."""
        for module in model.modules():  # Loading makes Marian's position tables trainable, but they are not saved.
            if type(module).__name__.endswith("SinusoidalPositionalEmbedding"):
                module.requires_grad_(False)
        if tokenizer.mask_token is None:
            tokenizer.mask_token = SENTINEL_TOKEN if SENTINEL_TOKEN in tokenizer.get_vocab() else tokenizer.unk_token
        use_fast_layers(model)
        super().configure_model(model, tokenizer)

    def initialize_from_data(self, model: PreTrainedModel, batches: Iterable[Batch]) -> None:
        """Set the statistics that standardize the visual features, unless the model has them."""
        if not model.config.has_feature_statistics:
            regions = [batch.source["visual_feats"][batch.source["visual_attention_mask"].bool()] for batch in batches]
            model.visual_embeddings.set_statistics(torch.cat(regions)[:, None])
            model.config.has_feature_statistics = True

    # Batches

    def build_collator(
        self, settings: PretrainSettings, data: RunData, config: PreTrainedConfig, shares_images: bool, **options: Any
    ) -> DataCollatorForMaskedSource:
        if config.source_language != "en" and options["strategy"].text_rule.named_classes & set(WORD_CLASSES):
            raise InputError(
                "seq2seq masks the source, and in pairs only English has word classes. Translate from English, or "
                "use a `strategy` such as whole_word or pronouns."
            )
        return DataCollatorForMaskedSource(data.tokenizer, data.store, has_target_labels=True, **options)

    def build_evaluation_collator(
        self, training: Any, strategy: MaskingStrategy, seed: int
    ) -> DataCollatorForMaskedSource:
        return DataCollatorForMaskedSource(training.tokenizer, training.store, strategy, False, seed=seed)

    def build_packer(self, model: PreTrainedModel, buckets: Buckets | None = None) -> BatchPacker:
        return Seq2SeqPacker(model.config)

    def build_text_inputs(
        self, config: PreTrainedConfig, rows: Sequence[Mapping[str, Any]], mask: np.ndarray
    ) -> dict[str, np.ndarray]:
        return {"token_type_ids": build_token_type_ids(rows, mask.shape[1])}

    def encode_masked_texts(
        self, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase, texts: Sequence[str | None]
    ) -> dict[str, list[int]]:
        columns: dict[str, list[int]] = {"input_ids": [], "token_type_ids": []}
        for side, (language, text) in enumerate(zip(config.languages, texts, strict=True)):
            if text:
                ids = encode_masked_text(text, tokenizer, language, config.text_form)
                columns["input_ids"] += [config.eos_token_id, *ids, config.eos_token_id]
                columns["token_type_ids"] += [side] * (len(ids) + 2)
        return columns

    # Computing

    def get_loss_names(self, config: PreTrainedConfig) -> list[str]:
        return ["mlm", "kl"] if config.kl_weight else ["mlm"]

    def count_targets(self, batch: Batch) -> Mapping[str, Tensor | int]:
        penalty_count = {"kl": (batch.labels != IGNORE_INDEX).sum()} if batch.has_kl_loss else {}
        return {"mlm": len(batch.word_targets.labels)} | penalty_count

    def get_word_targets(self, batch: Batch) -> tuple[Targets, int]:
        return batch.word_targets, len(batch.labels)

    def compute_masked_logits(self, model: PreTrainedModel, batch: Batch) -> Tensor:
        source = model.encode(**batch.source)
        logits = model.decode(source, batch.decoder_input_ids).logits[batch.labels != IGNORE_INDEX]
        if batch.source_labels is None:
            return logits
        sequences, columns = (batch.source_labels != IGNORE_INDEX).nonzero(as_tuple=True)
        states = source.outputs.last_hidden_state[sequences, source.columns[sequences, columns]]
        return torch.cat([model.predict_source_tokens(states), logits])[batch.word_targets.rows]

    def compute_loss_sums(self, model: PreTrainedModel, batch: Batch) -> dict[str, Tensor]:
        """The penalty compares the two models on the unmasked source, which the reference reads without an image."""
        logits = self.compute_masked_logits(model, batch).float()
        sums = {"mlm": functional.cross_entropy(logits, batch.word_targets.labels, reduction="sum")}
        if not batch.has_kl_loss:
            return sums
        if batch.source_labels is not None:
            batch = _unmask_source(batch)
            logits = self.compute_masked_logits(model, batch).float()
        with torch.no_grad():
            expected = self.compute_masked_logits(_load_reference_model(model), batch).float().log_softmax(1)
        divergence = functional.kl_div(logits.log_softmax(1), expected, reduction="sum", log_target=True)
        return sums | {"kl": model.config.kl_weight * divergence}

    def compute_pipeline_logits(self, model: PreTrainedModel, inputs: Mapping[str, Tensor]) -> Tensor:
        is_word = inputs["attention_mask"].bool() & (inputs["input_ids"] != model.config.eos_token_id)
        batch = self.build_packer(model).pack({**inputs, "labels": inputs["input_ids"].where(is_word, IGNORE_INDEX)})
        logits = self.compute_masked_logits(model, batch)
        return logits.new_zeros(*is_word.shape, logits.shape[1]).index_put_((is_word,), logits)


def _load_text_model(name_or_path: str, config: PreTrainedConfig) -> PreTrainedModel:
    options = {"config": config.text_config, "dtype": torch.float32, "trust_remote_code": False}
    return load_model_strict(AutoModelForSeq2SeqLM, name_or_path, **options)


def _unmask_source(batch: Seq2SeqBatch) -> Seq2SeqBatch:
    assert batch.source_labels is not None
    input_ids = batch.source["input_ids"].where(batch.source_labels == IGNORE_INDEX, batch.source_labels)
    return batch._replace(source=batch.source | {"input_ids": input_ids}, source_labels=None)


def _load_reference_model(model: PreTrainedModel) -> PreTrainedModel:
    """Load the original translator once. It is not a submodule, so it is neither trained nor saved."""
    if "reference" not in vars(model):
        config = VisualSeq2SeqConfig.from_dict(model.config.to_dict() | {"text_only": True})
        try:
            with torch.random.fork_rng(devices=[]):  # A resumed run loads it at another step.
                reference = type(model)(config, _load_text_model(config.reference_model, config))
        except OSError as error:
            raise InputError(
                f"`kl_weight` needs the original translator, {config.reference_model}. Restore it, or set "
                f"`config_overrides=kl_weight=0`. ({error})"
            ) from None
        vars(model)["reference"] = reference.to(model.device).eval()
    return vars(model)["reference"]
