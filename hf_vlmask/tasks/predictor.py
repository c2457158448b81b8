"""A fine-tuned model with its task. Evaluation during training and `vlmask evaluate` both use it."""

import logging
from dataclasses import dataclass, field
from os import PathLike
from typing import Any, Self

from datasets import Dataset

from ..errors import InputError
from ..features import ImageSource
from ..files import read_config
from ..hardware import choose_device
from ..models.registry import get_model_family
from ..text import count_tokens, load_tokenizer
from .base import Evaluation, Task
from .registry import find_task
from .runner import InferenceRunner

logger = logging.getLogger(__name__)

RETRIEVAL_OPTIONS = ("num_candidates", "shortlist_size", "shortlist_model", "shortlist_weight")


@dataclass
class Predictor(InferenceRunner):
    """Predicts and scores with a model that is fine-tuned for vqa, gqa, nlvr2 or retrieval.

    Args:
        model: The fine-tuned model.
        tokenizer: Its tokenizer.
        store: The images: a `FeatureStore`, or a `PixelSource` for a model that reads pixels.
        batch_size: The number of sentences in one forward pass.
        num_workers: The number of data loader workers.
        show_progress: Whether to show a progress bar.
        start_worker: The data loader's `worker_init_fn`.
        processes: The distributed processes. All make the same calls, and each computes a shard of the batches.
        task: An entry of `TASKS`.

    Raises:
        InputError: If `store` does not match the model, or `batch_size` is not positive.
    """

    task: Task = field(kw_only=True)

    @classmethod
    def from_pretrained(
        cls, name_or_path: str | PathLike[str], store: ImageSource, device: str | None = None, **options: Any
    ) -> Self:
        """Load a fine-tuned model in float32.

        Args:
            name_or_path: A directory or a Hub ID.
            store: The images: a `FeatureStore`, or a `PixelSource` for a model that reads pixels.
            device: The default is an accelerator, if there is one.
            options: Other arguments of `Predictor`, and for retrieval `num_candidates`, `shortlist_size`,
                `shortlist_model` and `shortlist_weight`.

        Returns:
            A predictor for the task that the checkpoint records.

        Raises:
            InputError: If the checkpoint is not fine-tuned, or is missing weights.
        """
        saved_config = read_config(name_or_path)
        if not (name := saved_config.get("finetuning_task")):
            raise InputError(f"{name_or_path} is not fine-tuned. Run: vlmask finetune --task TASK")
        task = find_task(name, **{option: options.pop(option, None) for option in RETRIEVAL_OPTIONS})
        model = get_model_family(saved_config["model_type"]).load_model(name, name_or_path)
        return cls(model.to(choose_device(device)), load_tokenizer(str(name_or_path)), store, task=task, **options)

    def evaluate(self, rows: Dataset) -> Evaluation:
        """Predict for `rows`, and compute the task's metrics if they have labels.

        Args:
            rows: Rows from `annotate`, with this model's tokenizer.

        Returns:
            The predictions and the metrics.

        Raises:
            InputError: If an image is not in the store, or the logits are not finite.
        """
        max_length = self.model.config.max_text_length
        if truncated_count := int((count_tokens(rows) > max_length).sum()):
            logger.warning(f"{truncated_count:,} of {len(rows):,} sentences are truncated to {max_length} tokens.")
        return self.task.evaluate(self, rows)
