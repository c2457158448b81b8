"""VTLM as a `ModelFamily`."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from ...masking import MaskingStrategy
from ...preparation.run_data import PairData, RunData
from ...settings import PRETRAIN, TRANSLATION, PretrainSettings, RunSettings
from ...text import encode_masked_text
from ..family import PackedFamily
from . import building
from .classes_vtlm import VtlmForConditionalGeneration, VtlmForPreTraining
from .collator import DataCollatorForVtlm, build_pair_inputs


class VtlmFamily(PackedFamily):
    model_types = ("vtlm",)
    tasks = {PRETRAIN: VtlmForPreTraining, TRANSLATION: VtlmForConditionalGeneration}  # noqa: RUF012
    text_format = "pair"
    option_names = ("languages", "text_form", "pronouns", "losses", "people", "model_size")
    optional_key_prefixes = ("region_head.",)
    new_module_patterns = ("*.region_embeddings",)
    card_template = "vtlm.md"
    sampling_defaults = {"train_sampling_strategy": "group_by_length"}  # noqa: RUF012

    def get_model_settings(self, task: str) -> Collection[str]:
        return building.MODEL_SETTINGS

    def build_model(self, task: str, settings: RunSettings, data: RunData) -> PreTrainedModel:
        assert isinstance(data, PairData)
        model, copy_report = building.build_vtlm(settings, self.read_starting_config(settings), data)
        model.build_report = {} if task == PRETRAIN else {"weights": copy_report and asdict(copy_report)}
        return model

    def build_collator(
        self, settings: PretrainSettings, data: RunData, config: PreTrainedConfig, shares_images: bool, **options: Any
    ) -> DataCollatorForVtlm:
        assert isinstance(data, PairData)
        options |= {"languages": config.languages, "people": settings.people, "feature_dtype": torch.float16}
        return DataCollatorForVtlm(data.tokenizer, data.store, **options)

    def build_evaluation_collator(self, training: Any, strategy: MaskingStrategy, seed: int) -> DataCollatorForVtlm:
        options = {"languages": training.languages, "feature_dtype": training.feature_dtype}
        return DataCollatorForVtlm(training.tokenizer, training.store, strategy, seed, **options)

    def build_text_inputs(
        self, config: PreTrainedConfig, rows: Sequence[Mapping[str, Any]], mask: np.ndarray
    ) -> dict[str, np.ndarray]:
        return build_pair_inputs([row["source_length"] for row in rows], mask, config.languages)

    def encode_masked_texts(
        self, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase, texts: Sequence[str | None]
    ) -> dict[str, list[int]]:
        columns: dict[str, list[int]] = {"input_ids": [], "langs": [], "position_ids": []}
        for language, text in zip(config.languages, texts, strict=True):
            if text:
                ids = [
                    config.eos_token_id,
                    *encode_masked_text(text, tokenizer, language, config.text_form),
                    config.eos_token_id,
                ]
                columns["input_ids"] += ids
                columns["langs"] += [config.lang2id[language]] * len(ids)
                columns["position_ids"] += range(len(ids))
        return columns

    def generate(self, model: PreTrainedModel, batch: Mapping[str, Tensor]) -> Tensor:
        encoder = model.get_encoder()
        text = send_to_device({name: batch[name] for name in ("input_ids", "attention_mask")}, model.device)
        encoded = encoder(packed_inputs=self.build_packer(encoder)(batch).load(model.device), return_dict=True)
        return model.generate(**text, encoder_outputs=encoded)
