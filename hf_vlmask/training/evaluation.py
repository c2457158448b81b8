"""Validation on fixed masks that are the same for every strategy and seed, with the right image and with another."""

from typing import Any

import numpy as np
from datasets import Dataset

from ..collators.base import Rows
from ..masking import PRESETS, PRONOUN, Corruption, MaskingStrategy, OneOf, Rate, Rule
from ..masking.sentences import UNTAGGED
from ..models.family import ModelFamily
from ..preparation.subsets import choose_other_images

SEED = 0
EVALUATION_MASKS: dict[str, dict[str, Rule]] = {  # By text format.
    "sentence": {"baseline": PRESETS["baseline"].text_rule, "noun": OneOf(("object",))},
    "pair": {"baseline": PRESETS["at_least_one"].text_rule, "pronoun": OneOf((PRONOUN,))},
}
SCORES = ("loss", "accuracy", "top5")
REGION_TARGETS = ("obj_labels", "region_labels")


def list_metric_names(family: ModelFamily, has_images: bool) -> list[str]:
    suffixes = ("", "_swapped") if has_images else ("",)
    views = [f"{masks}{suffix}" for masks in EVALUATION_MASKS[family.text_format] for suffix in suffixes]
    return ["loss", "accuracy", *(f"{view}_{score}" for view in views for score in SCORES)]


class EvaluationCollator:
    """Returns a batch for each evaluation rule and image pairing, with clean regions and always the mask token.

    A swapped view replaces each image by one other image of the split. A split of one image has no such view.

    Args:
        rules: The rules by name. By default, those of `EVALUATION_MASKS`.
        swaps_images: Whether to add the swapped views.
    """

    def __init__(
        self,
        family: ModelFamily,
        training: Any,
        dataset: Dataset,
        rules: dict[str, Rule] | None = None,
        seed: int = SEED,
        swaps_images: bool = True,
    ) -> None:
        self._collators = {}
        for name, rule in (rules or EVALUATION_MASKS[family.text_format]).items():
            if not (rule.named_classes and UNTAGGED in dataset.column_names):
                strategy = MaskingStrategy(name, rule, Rate(0.0), Corruption(1.0, 0.0))
                self._collators[name] = family.build_evaluation_collator(training, strategy, seed)
                self._collators[name].logs_truncation = False
        self.other_images = choose_other_images(dataset, seed) if swaps_images and training.store is not None else {}

    def __call__(self, rows: Rows) -> dict[str, dict[str, Any]]:
        pairings = {"": rows}
        if self.other_images:
            pairings["_swapped"] = [{**row, "image_id": self.other_images[row["image_id"]]} for row in rows]
        return {
            f"{masks}{suffix}": {name: value for name, value in collator(paired).items() if name not in REGION_TARGETS}
            for masks, collator in self._collators.items()
            for suffix, paired in pairings.items()
        }


def average_scores(by_sentence: np.ndarray) -> dict[str, float]:
    """Average the output of `ModelFamily.score_masked_tokens` over the labelled tokens, if there are any."""
    token_count, *sums = by_sentence.sum(axis=0, dtype=np.float64).tolist()
    return {name: total / token_count for name, total in zip(SCORES, sums, strict=True)} if token_count else {}


def summarize_scores(scores: dict[str, np.ndarray]) -> dict[str, float]:
    """Return every view's averages. "loss" and "accuracy" are the baseline's."""
    metrics = {f"{view}_{name}": value for view in scores for name, value in average_scores(scores[view]).items()}
    return {name: metrics[f"baseline_{name}"] for name in ("loss", "accuracy") if "baseline_loss" in metrics} | metrics
