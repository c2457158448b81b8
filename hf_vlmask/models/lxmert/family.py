"""LXMERT as a `ModelFamily`."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from ...features import FeatureStore
from ...masking import MaskingStrategy
from ...preparation.run_data import RunData, drop_unused_columns
from ...settings import PRETRAIN, FinetuneSettings, PretrainSettings, RunSettings
from ..common.packing import concatenate_rows
from ..family import Batch, PackedFamily
from . import building
from .classes_lxmert_mlm import (
    LxmertMlmForImageAndTextRetrieval,
    LxmertMlmForImagesAndTextClassification,
    LxmertMlmForPreTraining,
    LxmertMlmForQuestionAnswering,
)
from .collator import DataCollatorForLxmertMlm

MAX_ANSWER_COUNT = 9500  # The size of LXMERT's answer table.


class LxmertFamily(PackedFamily):
    model_types = ("lxmert_mlm", "lxmert")
    tasks = {  # noqa: RUF012
        PRETRAIN: LxmertMlmForPreTraining,
        "vqa": LxmertMlmForQuestionAnswering,
        "gqa": LxmertMlmForQuestionAnswering,
        "nlvr2": LxmertMlmForImagesAndTextClassification,
        "retrieval": LxmertMlmForImageAndTextRetrieval,
    }
    option_names = ("checkpoint_answers", "mismatch_probability", "transfer_answers", "losses", "people", "model_size")
    starting_model_types = ("bert",)
    optional_key_prefixes = ("obj_predict_head.", "answer_head.", "cls.seq_relationship.")
    new_module_patterns = ("*.pooler", "*.encoder.visn_fc")
    card_template = "lxmert_mlm.md"
    supports_contrastive_head = True
    shares_images = True

    def get_model_settings(self, task: str) -> Collection[str]:
        return building.MODEL_SETTINGS if task == PRETRAIN else building.TASK_SETTINGS

    def build_model(self, task: str, settings: RunSettings, data: RunData) -> PreTrainedModel:
        assert isinstance(data.store, FeatureStore)
        saved = building.add_checkpoint_answers(settings, self.read_starting_config(settings))
        if isinstance(settings, PretrainSettings):
            answers = data.prepared.get_answer_table(MAX_ANSWER_COUNT)
            return building.build_for_pretraining(settings, saved, data.tokenizer, data.store, answers)
        assert isinstance(settings, FinetuneSettings)
        model, count = building.build_for_task(
            settings, saved, self.tasks[task], data.tokenizer, data.store, data.answers, data.has_contrastive_head
        )
        model.build_report = {"answers": data.answers and {"size": len(data.answers), "transferred": count}}
        return model

    def build_collator(
        self, settings: PretrainSettings, data: RunData, config: PreTrainedConfig, shares_images: bool, **options: Any
    ) -> DataCollatorForLxmertMlm:
        assert isinstance(data.store, FeatureStore)
        return DataCollatorForLxmertMlm(
            data.tokenizer,
            data.store,
            max_length=config.max_text_length,
            mismatch_probability=settings.mismatch_probability if "matched" in config.active_losses else 0.0,
            mismatch_pool=None if data.stream else drop_unused_columns(data.train),
            answers=config.answers,
            share_images=shares_images,
            feature_dtype=torch.float16,
            people=settings.people,
            corrupt_in_model=True,
            **options,
        )

    def build_evaluation_collator(
        self, training: Any, strategy: MaskingStrategy, seed: int
    ) -> DataCollatorForLxmertMlm:
        options: dict[str, Any] = {
            "mismatch_probability": 0.0,
            "share_images": True,
            "feature_dtype": training.feature_dtype,
        }
        return DataCollatorForLxmertMlm(
            training.tokenizer, training.store, strategy, seed, training.max_length, **options
        )

    def compute_embeddings(self, model: PreTrainedModel, batch: Batch) -> Tensor:
        return model.embed_pairs(batch, *model.lxmert.encode_modalities(batch))

    def compute_ablation_logits(self, model: PreTrainedModel, batches: Sequence[Batch]) -> Iterator[Tensor]:
        """The language layers receive no image, so they run once for all batches."""
        lxmert, (text_inputs, _, targets, *_) = model.lxmert, batches[0]
        text, (rows, sizes) = lxmert.encode_text(text_inputs), concatenate_rows([targets.rows])
        for _, image_inputs, *_ in batches:
            image = (
                (lxmert.encode_image(image_inputs), image_inputs.stream.pair_packing) if image_inputs else (None, None)
            )
            states, _ = lxmert.encoder(text, text_inputs.stream.pair_packing, *image, rows, output_image=False)
            yield model.cls.predictions(states[: sizes[0]])
