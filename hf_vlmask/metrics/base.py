"""Base classes of the metrics."""

import re
from collections.abc import Sequence
from statistics import fmean
from typing import Any, ClassVar

import datasets
import evaluate

from ..errors import InputError

EMPTY_INPUT_MESSAGE = "There is nothing to score. Pass at least one prediction and its reference."


class OfflineMetric(evaluate.Metric):
    inputs: ClassVar[tuple[Any, Any]]  # The types of one prediction and of its reference.

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{"keep_in_memory": True, "seed": 0, **kwargs})

    def _info(self) -> evaluate.MetricInfo:
        features = datasets.Features(predictions=self.inputs[0], references=self.inputs[1])
        return evaluate.MetricInfo(description=type(self).__doc__ or "", citation="", features=features)


class TranslationMetric(OfflineMetric):
    """A corpus-level metric, with one reference per sentence.

    `compute(predictions=, references=)` returns the score as `<key>`, and its settings as `<key>_signature`.

    Args:
        language: The language of the predictions.
        text_form: "plain", or "tokenized" or "moses" for text that is split only at spaces.

    Raises:
        InputError: If the metric does not support `language`, or a package or data file that it needs is missing.
    """

    key: ClassVar[str]
    inputs = (datasets.Value("string"), datasets.Value("string"))

    def __init__(self, language: str = "en", text_form: str = "plain", **kwargs: Any) -> None:
        self.language, self.tokenization = language, {"plain": "13a", "tokenized": "none", "moses": "none"}[text_form]
        self.text_form, self.language_code = text_form, re.split("[-_]", language)[0].lower()  # "pt" for "pt-BR".
        super().__init__(**kwargs)

    def _compute(self, predictions: list[str], references: list[str]) -> dict[str, Any]:
        if not references:
            raise InputError(EMPTY_INPUT_MESSAGE)
        score, signature = self.score(list(predictions), list(references))
        return {self.key: score, f"{self.key}_signature": signature}

    def score(self, predictions: list[str], references: list[str]) -> tuple[float | None, str]:
        raise NotImplementedError


class TaskMetric(OfflineMetric):
    """`compute(predictions=, references=)` returns scores by name. So does `score`, without conversion to Arrow."""

    def _compute(self, predictions: Sequence[Any], references: Sequence[Any], **details: Any) -> dict[str, float]:
        return self.score(list(predictions), list(references), **details)

    def score(self, predictions: Sequence[Any], references: Sequence[Any]) -> dict[str, float]:
        raise NotImplementedError


def compute_mean_percent(values: Sequence[float]) -> float:
    if not values:
        raise InputError(EMPTY_INPUT_MESSAGE)
    return 100 * fmean(values)
