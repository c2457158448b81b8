"""The rules that select at random, optionally by class."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from ..errors import InputError
from .base import Rule, check_classes, check_fraction, check_weights, mark_one, select_spans
from .randomness import KeyedRandomGenerator
from .units import ANY, Units


@dataclass(frozen=True)
class Rate(Rule):
    """Selects each unit of a class independently.

    Args:
        rate: The probability of each unit.
        among: The class.
        at_least_one: Select one unit in an example that would have none (Bitton et al., Appendix B.2).
        at_most_one: Keep only one of an example's selected units.
    """

    rate: float = 0.15
    among: str = ANY
    at_least_one: bool = False
    at_most_one: bool = False
    unit: Literal["word", "piece"] = field(default="piece", kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_classes(self.among)
        check_fraction("rate", self.rate)

    @property
    def uses_tags(self) -> bool:
        return self.among != ANY

    @property
    def named_classes(self) -> set[str]:
        return {self.among} - {ANY}

    def select(self, units: Units, draws: KeyedRandomGenerator) -> np.ndarray:
        candidates = units.mark_class(self.among)
        noise = draws.uniform("rate", candidates.shape[1])
        selected = candidates & (noise < self.rate)
        if self.at_least_one or self.at_most_one:
            # The lowest draw is a uniform candidate, and is selected whenever any is.
            lowest = mark_one(np.where(candidates, noise, 1).argmin(axis=1), candidates)
            selected = selected | lowest if self.at_least_one else selected
            selected = selected & lowest if self.at_most_one else selected
        return selected


@dataclass(frozen=True)
class VariableRate(Rule):
    """Draws a rate for each example, uniformly from `min_rate` to `max_rate`, and selects each unit at that rate."""

    min_rate: float = 0.3
    max_rate: float = 1.0
    unit: Literal["word", "piece"] = field(default="piece", kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_fraction("rate", self.min_rate)
        check_fraction("rate", self.max_rate)
        if self.min_rate > self.max_rate:
            raise InputError(f"The min_rate {self.min_rate} exceeds the max_rate {self.max_rate}. Swap them.")

    @property
    def uses_tags(self) -> bool:
        return False

    def select(self, units: Units, draws: KeyedRandomGenerator) -> np.ndarray:
        rates = self.min_rate + (self.max_rate - self.min_rate) * draws.uniform("example rate")
        return units.valid & (draws.uniform("rate", units.valid.shape[1]) < rates)


@dataclass(frozen=True)
class RateByClass(Rule):
    """Selects each unit independently, at the rate of its class.

    >>> RateByClass(("object", "stop"), (0.5, 0.0), rate=0.15).named_classes == {"object", "stop"}
    True

    Args:
        classes: The first that contains a unit applies.
        rates: The probability for each of `classes`.
        rate: The probability for all other units.
    """

    classes: tuple[str, ...]
    rates: tuple[float, ...]
    rate: float = 0.15

    def __post_init__(self) -> None:
        super().__post_init__()
        check_classes(*self.classes)
        if not 0 < len(self.classes) == len(self.rates):
            raise InputError(f"The classes {self.classes} have the rates {self.rates}. Specify one rate per class.")
        if "object" in self.classes and "content" in self.classes[: self.classes.index("object")]:
            raise InputError("Every object is a content word, and the first matching class applies. Put object first.")
        for rate in (*self.rates, self.rate):
            check_fraction("rate", rate)

    @property
    def named_classes(self) -> set[str]:
        return set(self.classes) - {ANY}

    def select(self, units: Units, draws: KeyedRandomGenerator) -> np.ndarray:
        rates = np.select([units.mark_class(name) for name in self.classes], self.rates, self.rate)
        return units.valid & (draws.uniform("rate", rates.shape[1]) < rates)


@dataclass(frozen=True)
class Span(Rule):
    """Selects spans of adjacent units, with geometric lengths.

    Args:
        rate: The probability of each unit, at any position.
        mean_length: The mean span length, unless the text ends first. It is at least 1 / (1 - rate), which
            independent selection produces.
    """

    rate: float = 0.15
    mean_length: float = 3.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_fraction("rate", self.rate)
        if not self.mean_length >= 1:
            raise InputError(f"The mean_length {self.mean_length} must be 1 or more.")

    @property
    def uses_tags(self) -> bool:
        return False

    def select(self, units: Units, draws: KeyedRandomGenerator) -> np.ndarray:
        starts_span = draws.uniform("span", units.valid.shape[1]) * self.mean_length * (1 - self.rate) < 1
        return units.valid & select_spans(starts_span, self.rate, draws)


@dataclass(frozen=True)
class OneOf(Rule):
    """Selects one unit, uniformly within a class.

    Args:
        classes: If an example has no unit of the drawn class, the first class that it has is used. With none of them,
            nothing is selected.
        weights: The probabilities of drawing the leading `classes`.
    """

    classes: tuple[str, ...] = (ANY,)
    weights: tuple[float, ...] = (1.0,)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_classes(*self.classes)
        check_weights(self.weights, len(self.classes))

    @property
    def named_classes(self) -> set[str]:
        return set(self.classes) - {ANY}

    def select(self, units: Units, draws: KeyedRandomGenerator) -> np.ndarray:
        pools = np.stack([units.mark_class(name) for name in self.classes])
        examples = np.arange(pools.shape[1])
        is_nonempty = np.asarray(pools.any(axis=2))
        drawn = draws.choice("class", np.array(self.weights))
        pool = pools[np.where(is_nonempty[drawn, examples], drawn, is_nonempty.argmax(axis=0)), examples]
        return mark_one(draws.choice("unit", pool), pool)


@dataclass(frozen=True)
class Quota(Rule):
    """Selects as many units of the batch as `Rate(rate)` would, with a fixed fraction from one class.

    Units inside and outside the class are drawn uniformly from the entire batch, and a shortage of either is filled
    with the other. The tokens of a word of the class are selected together.

    Args:
        among: The class.
        share: Its fraction of the selected units.
        rate: The selected fraction of all units.
        floor: Treat `share` as a minimum, and keep any larger fraction that uniform selection produces.
    """

    among: str
    share: float = 1 / 3
    rate: float = 0.15
    floor: bool = False
    unit: Literal["word", "piece"] = field(default="piece", kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_classes(self.among)
        check_fraction("share", self.share)
        check_fraction("rate", self.rate)

    @property
    def named_classes(self) -> set[str]:
        return {self.among} - {ANY}

    def select(self, units: Units, draws: KeyedRandomGenerator) -> np.ndarray:
        candidates = units.mark_class(self.among)
        others = units.valid & ~candidates
        uniform_selection = Rate(self.rate).select(units, draws)
        total = int(uniform_selection.sum())
        class_count = int(self.share * total + draws.uniform("rounding")[0, 0])
        class_count = max(
            class_count, total - int(others.sum()), int((uniform_selection & candidates).sum()) if self.floor else 0
        )
        # The position breaks ties between rows that share a key.
        generator = KeyedRandomGenerator.keyed(draws.keys, np.arange(len(candidates)))
        noise = generator.uniform("quota", candidates.shape[1])
        by_word = noise if units.words is None else np.take_along_axis(noise, units.words % noise.shape[1], axis=1)
        selected = _select_lowest(by_word, candidates, class_count)
        return selected | _select_lowest(noise, others, total - int(selected.sum()))


def _select_lowest(noise: np.ndarray, allowed: np.ndarray, count: int) -> np.ndarray:
    """Select the `count` lowest of the batch, and any that tie with the last."""
    values = noise[allowed]
    if count <= 0 or count >= len(values):
        return allowed & (count > 0)
    return allowed & (noise <= np.partition(values, count - 1)[count - 1])
