"""The rules that select by a score for each word."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from ..errors import InputError
from .base import Rule, check_classes, check_fraction, check_weights, mark_one, select_spans
from .randomness import KeyedRandomGenerator
from .units import ANY, COLLOCATIONS, CONCRETENESS, TOKEN_SCORES, Units


@dataclass(frozen=True, kw_only=True)
class ScoredRule(Rule):
    """A text rule whose units carry scores. `scores` names their column, which contains one number per word."""

    scores: str = CONCRETENESS


@dataclass(frozen=True)
class TopRanked(ScoredRule):
    """Selects one of the units with the highest scores. Units without a score rank last.

    Args:
        weights: `weights[n - 1]` is the probability of each rank among n candidates. The last entry applies to more.
        exclude: The class whose units are not candidates. Without a candidate, any one unit is selected.
    """

    weights: tuple[tuple[float, ...], ...] = ((1.0,), (0.75, 0.25), (0.55, 0.30, 0.15))
    exclude: str = "stop"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_classes(self.exclude)
        for candidates, weights in enumerate(self.weights or ((),), 1):
            check_weights(weights, candidates)

    @property
    def named_classes(self) -> set[str]:
        return {self.exclude} - {ANY}

    def select(self, units: Units, draws: KeyedRandomGenerator) -> np.ndarray:
        assert units.scores is not None and units.order is not None
        candidates = units.valid & ~units.mark_class(self.exclude)
        counts = candidates.sum(axis=1)
        ranking = np.lexsort((-units.order, np.where(candidates, -units.scores, np.nan), ~candidates))
        depth = len(self.weights)
        table = np.array([(*weights, *[0] * (depth - len(weights))) for weights in self.weights])
        rank = draws.choice("rank", table[counts.clip(1, depth) - 1])
        ranked = ranking[np.arange(len(rank)), rank]
        return mark_one(np.where(counts > 0, ranked, draws.choice("unit", units.valid)), units.valid)


@dataclass(frozen=True)
class Weighted(ScoredRule):
    """Selects units with probabilities proportional to their scores.

    Probabilities are capped at 1, and the excess is redistributed. A unit whose score is missing, zero or negative is
    never selected.

    >>> units = Units(np.ones((1, 4), bool), scores=np.array([[12.0, 3, 1, 0]]))
    >>> Weighted(0.5).compute_probabilities(units).tolist()
    [[1.0, 0.75, 0.25, 0.0]]

    Args:
        rate: The fraction of each example's units to select. The count is rounded up or down at random.
    """

    rate: float = 0.15

    def __post_init__(self) -> None:
        super().__post_init__()
        check_fraction("rate", self.rate)

    @property
    def uses_tags(self) -> bool:
        return False

    def compute_probabilities(self, units: Units) -> np.ndarray:
        assert units.scores is not None
        weights = np.where(units.valid & (units.scores > 0), np.nan_to_num(units.scores), 0).astype(np.float64)
        # If the k largest have probability 1, the others divide the remainder. The correct k has the largest scale.
        remaining_weights = np.sort(weights, axis=1).cumsum(axis=1)[:, ::-1]
        remaining = self.rate * units.valid.sum(axis=1, keepdims=True) - np.arange(weights.shape[1])
        scales = np.divide(
            remaining, remaining_weights, out=np.zeros_like(remaining_weights), where=remaining_weights > 0
        )
        return np.minimum(weights * scales.max(axis=1, keepdims=True), 1)

    def select(self, units: Units, draws: KeyedRandomGenerator) -> np.ndarray:
        # Systematic sampling: the probabilities are consecutive intervals in a random order, sampled at steps of 1.
        examples, order = np.arange(len(units.valid))[:, None], draws.uniform("order", units.valid.shape[1]).argsort()
        points = np.floor(self.compute_probabilities(units)[examples, order].cumsum(axis=1) + draws.uniform("start"))
        selected = np.empty_like(units.valid)
        selected[examples, order] = np.diff(points, axis=1, prepend=0) > 0
        return selected


@dataclass(frozen=True)
class Adaptive(Weighted):
    """`Weighted` by statistics that `MaskingTrainer` measures during training. A word has its first token's score.

    Args:
        statistic: "loss", or "image_gap": the loss with a swapped image minus that with the right one. By default
            "image_gap" if the model reads images.
    """

    rate: float = 0.4
    statistic: Literal["image_gap", "loss"] | None = None
    scores: str = field(default=TOKEN_SCORES, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.statistic not in (None, "image_gap", "loss"):
            raise InputError(f"Unknown statistic {self.statistic!r}. Choose 'image_gap' or 'loss'.")
        if self.scores != TOKEN_SCORES:
            raise InputError("An adaptive rule measures its own scores. Omit `score_column`, or use 'image_need'.")


@dataclass(frozen=True)
class Collocations(ScoredRule):
    """Selects each collocation, and each word outside one, with probability `rate`.

    A word's score is 1 if it continues the previous word's collocation, and otherwise 0.
    """

    rate: float = 0.15
    scores: str = field(default=COLLOCATIONS, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_fraction("rate", self.rate)
        if self.unit != "word":
            raise InputError("A collocation consists of words. Omit `unit`.")

    @property
    def uses_tags(self) -> bool:
        return False

    def select(self, units: Units, draws: KeyedRandomGenerator) -> np.ndarray:
        assert units.scores is not None
        return units.valid & select_spans(units.scores != 1, self.rate, draws)
