"""The running statistics that determine the masking probabilities of the strategy `adaptive`."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from safetensors.numpy import load_file, save_file
from torch import Tensor
from torch.nn import functional
from transformers import Trainer, TrainerCallback, TrainerState, TrainingArguments

from ..errors import InputError
from ..masking import Adaptive, Rate
from ..models.common.losses import IGNORE_INDEX
from .evaluation import EvaluationCollator
from .sampling import MAX_PREFETCHED_BATCHES, EpochIndexedDataset

logger = logging.getLogger(__name__)

STATISTICS_FILE = "token_statistics.safetensors"
UPDATE_STEPS = 50
SAMPLE_SIZE = 256
SAMPLE_RULE = Rate(0.3, unit="word")
DECAY = 0.9  # Of the earlier measurements, at each update.
PRIOR_COUNT = 2
SCORE_FLOOR = 0.25  # As a fraction of the mean score, so that every word keeps a positive probability.


class TokenStatistics(TrainerCallback):
    """Measures the model on a sample of the training rows every `UPDATE_STEPS`, and scores each token ID.

    An update takes effect `UPDATE_STEPS` after it was measured, so that the masks do not depend on the loader's
    prefetch depth.
    """

    def __init__(self, trainer: Trainer, rule: Adaptive) -> None:
        collator, args = trainer.data_collator, trainer.args
        if not isinstance(trainer.train_dataset, Dataset):
            raise InputError("The strategy 'adaptive' samples the entire corpus. Load the dataset without streaming.")
        prefetched_count = args.dataloader_num_workers * (args.dataloader_prefetch_factor or 2)
        if max(prefetched_count, MAX_PREFETCHED_BATCHES) >= UPDATE_STEPS * args.gradient_accumulation_steps:
            raise InputError(
                f"The strategy 'adaptive' needs fewer than {UPDATE_STEPS} prefetched steps. Lower "
                "`dataloader_num_workers` or `dataloader_prefetch_factor`."
            )
        uses_gap = rule.statistic == "image_gap" or (rule.statistic is None and collator.store is not None)
        self._collator = EvaluationCollator(
            trainer.family, collator, trainer.train_dataset, {"sample": SAMPLE_RULE}, args.seed, uses_gap
        )
        if uses_gap and not self._collator.other_images:
            raise InputError("The statistic 'image_gap' needs two images or more. Use Adaptive(statistic='loss').")
        logger.info(f"Adaptive statistic: each word's {'loss gap to a swapped image' if uses_gap else 'loss'}.")
        self._trainer, self._rows = trainer, EpochIndexedDataset(trainer.train_dataset)
        self._reset_state()

    def _reset_state(self) -> None:
        size = len(self._trainer.data_collator.tokenizer)
        self._state: dict[str, np.ndarray] = {"sums": np.zeros(size), "counts": np.zeros(size)}
        self._state["scores"] = np.ones((2, size), np.float32)  # Of the last two updates.

    def save(self, checkpoint_directory: Path) -> None:
        save_file(self._state, checkpoint_directory / STATISTICS_FILE)

    def load(self, checkpoint_directory: Path) -> None:
        self._state = load_file(checkpoint_directory / STATISTICS_FILE)

    def get_scores(self, completed_steps: int) -> np.ndarray:
        """Return the score of each token ID for the step that follows `completed_steps`."""
        return self._state["scores"][(completed_steps // UPDATE_STEPS - 1) % 2]

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        if not state.global_step:
            self._reset_state()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        update, remainder = divmod(state.global_step, UPDATE_STEPS)
        if remainder:
            return
        token_ids, values = self._trainer.processes.broadcast_object(self._measure_sample(update))
        sums, counts, scores = self._state["sums"], self._state["counts"], self._state["scores"].copy()
        sums = DECAY * sums + np.bincount(token_ids, values, len(sums))
        counts = DECAY * counts + np.bincount(token_ids, minlength=len(counts))
        scores[update % 2] = compute_token_scores(sums, counts)
        self._state = {"sums": sums, "counts": counts, "scores": scores}

    @torch.no_grad()
    def _measure_sample(self, update: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the masked tokens of a uniform sample, and their values of the statistic."""
        args, model = self._trainer.args, self._trainer.model.eval()
        generator = np.random.default_rng([args.seed, update])
        examples = generator.choice(len(self._rows), min(SAMPLE_SIZE, len(self._rows)), replace=False).tolist()
        rows = self._rows.__getitems__([(update, example) for example in examples])
        rows.sort(key=lambda row: len(row["input_ids"]))
        parts, size = [], self._trainer.get_device_batch_size()
        for start in range(0, len(rows), size):
            views = self._collator(rows[start : start + size])
            token_ids, values = self._compute_losses(views["sample"])
            if "sample_swapped" in views:
                values = self._compute_losses(views["sample_swapped"])[1] - values
            parts.append((token_ids, values.nan_to_num(0, 0, 0)))  # `StepMonitor` reports a divergence.
        model.train()
        token_ids, values = (torch.cat(column).cpu() for column in zip(*parts, strict=True))
        return token_ids.numpy(), values.numpy()

    def _compute_losses(self, inputs: dict[str, Any]) -> tuple[Tensor, Tensor]:
        trainer = self._trainer
        batch = trainer.packer(inputs).load(trainer.args.device)
        with trainer.accelerator.autocast():
            logits = trainer.family.compute_masked_logits(trainer.model, batch)
        labels = trainer.family.get_word_targets(batch)[0].labels
        losses = functional.cross_entropy(logits.float(), labels, reduction="none")
        return labels[labels != IGNORE_INDEX], losses[labels != IGNORE_INDEX]


def compute_token_scores(sums: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return each token's mean, smoothed towards the mean of the distinct tokens, plus a floor.

    >>> compute_token_scores(np.array([8.0, 0, 0]), np.array([2.0, 2, 0])).tolist()
    [3.5, 1.5, 2.5]
    """
    if not (is_measured := counts > 0).any():
        return np.ones_like(sums)
    prior = (sums[is_measured] / counts[is_measured]).mean()
    means = ((sums + PRIOR_COUNT * prior) / (counts + PRIOR_COUNT)).clip(min=0)
    floor = SCORE_FLOOR * np.average(means, weights=counts)
    return means + floor if floor > np.finfo(np.float32).eps else np.ones_like(sums)
