"""The interface of a task: its examples, collator, metrics and submission file."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
from datasets import Dataset

from ..collators import DataCollatorForImageAndText
from ..errors import InputError
from ..preparation import PreparedData
from ..text import get_arrow_column
from .runner import InferenceRunner


@dataclass(frozen=True)
class Evaluation:
    """The result of `Predictor.evaluate`.

    Attributes:
        predictions: One for each row.
        metrics: Scores from 0 to 100. It is empty if the rows have no labels.
        signature: A one-line description of how they were computed.
        components: For retrieval, the metrics of each source of embeddings alone.
    """

    predictions: list[Any]
    metrics: dict[str, float]
    signature: str
    components: dict[str, dict[str, float]] = field(default_factory=dict)


@dataclass(frozen=True)
class Task:
    """The base class of the entries of `TASKS`.

    Args:
        name: The task's key in `TASKS` and in `ModelFamily.tasks`.
    """

    name: str

    collator: ClassVar[type[DataCollatorForImageAndText]]
    metric_names: ClassVar[tuple[str, ...]]  # The first one selects the best checkpoint.

    def select_examples(self, data: PreparedData, split: str) -> Dataset:
        """Return the rows of `split` that are examples of this task.

        Raises:
            InputError: If `data` was prepared for another task.
        """
        rows = data.split(split)
        required_columns = ("input_ids", *self.collator.image_columns, *self.collator.label_columns)
        if missing := [name for name in required_columns if name not in rows.column_names]:
            raise InputError(f"The data has no {missing[0]!r} column. Use data prepared for the task {self.name}.")
        if "right_image_id" in rows.column_names and "right_image_id" not in required_columns:
            raise InputError(f"The data's sentences are about two images, so its task is nlvr2, not {self.name}.")
        return rows

    def get_answer_table(self, data: PreparedData) -> list[str] | None:
        """Return the answers that the model chooses from, if the task has any."""
        return None

    def get_collator_options(self, answers: list[str] | None, train: Dataset, seed: int) -> dict[str, Any]:
        """Return the arguments of `collator` other than the tokenizer, the store and `max_length`."""
        return {}

    def evaluate(self, runner: InferenceRunner, rows: Dataset) -> Evaluation:
        """Return the predictions for `rows`, and their metrics if `rows` has labels."""
        raise NotImplementedError

    def build_submission_writer(self, rows: Dataset) -> Callable[[Sequence[Any]], str]:
        """Return a function that formats the predictions for `rows` as a submission file.

        Raises:
            InputError: If the task has no submission format, or `rows` has no valid question IDs.
        """
        raise InputError(f"The task {self.name} has no submission format. Use `output` for its predictions.")

    def _get_question_ids(self, rows: Dataset) -> list[str]:
        if "question_id" not in rows.column_names:
            raise InputError(f"These questions have no IDs to submit. Use data from `vlmask prepare {self.name}`.")
        return get_column_or_nulls(rows, "question_id")

    def _predict_classes(self, runner: InferenceRunner, rows: Dataset) -> list[int]:
        """Return each row's argmax. Rows are batched by image, so that an image is encoded once."""
        columns = (get_arrow_column(rows, name) for name in self.collator.image_columns)
        images = np.stack([runner.store.get_image_indices(column) for column in columns], 1)
        order = images[:, 0].argsort(kind="stable")
        batches = np.split(order, range(runner.batch_size, len(order), runner.batch_size))
        best = runner(rows, [(indices, images[indices]) for indices in batches], lambda logits: logits.argmax(1))
        return np.concatenate(best)[order.argsort()].tolist()


def get_column_or_nulls(rows: Dataset, name: str) -> list[Any]:
    """Return the column `name` as a list, or a list of None if it is missing."""
    return get_arrow_column(rows, name).to_pylist() if name in rows.column_names else [None] * len(rows)
