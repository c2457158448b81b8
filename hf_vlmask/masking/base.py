"""The base class of rules: a frozen value that selects units for an entire batch with array operations."""

import inspect
import math
from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, Literal

import numpy as np

from ..errors import InputError
from .randomness import KeyedRandomGenerator
from .units import ANY, CLASS_BITS, Units


@dataclass(frozen=True, kw_only=True)
class Rule(ABC):
    """Selects units. A subclass implements `select`.

    Args:
        unit: On text, whether the units are words ("word") or subword tokens ("piece").
    """

    unit: Literal["word", "piece"] = "word"

    _by_name: ClassVar[dict[str, type["Rule"]]] = {}

    def __init_subclass__(cls) -> None:
        cls._by_name[cls.__name__] = cls

    def __post_init__(self) -> None:
        if self.unit not in ("word", "piece"):
            raise InputError(f"Unknown unit {self.unit!r}. Choose 'word' or 'piece'.")

    @property
    def uses_tags(self) -> bool:
        return True

    @property
    def named_classes(self) -> set[str]:
        """The classes that the data must have been tagged with."""
        return set()

    @abstractmethod
    def select(self, units: Units, draws: KeyedRandomGenerator) -> np.ndarray:
        """Select units of a batch.

        Args:
            units: The candidates, with their classes and scores.
            draws: The source of all random numbers.

        Returns:
            A boolean mask, `[batch, units]`. Only valid units may be selected.
        """

    def to_dict(self) -> dict[str, Any]:
        return {"type": type(self).__name__, **asdict(self)}

    @classmethod
    def from_dict(cls, settings: dict[str, Any]) -> "Rule":
        settings = {name: _convert_lists(value) for name, value in settings.items()}
        name = settings.pop("type", None)
        if name not in (
            rule_names := [key for key, rule_class in cls._by_name.items() if not inspect.isabstract(rule_class)]
        ):
            raise InputError(f"Unknown rule type {name!r}. Choose from {', '.join(rule_names)}.")
        return cls._by_name[name](**settings)


def mark_one(index: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    return allowed & (np.arange(allowed.shape[1]) == index[:, None])


def select_spans(starts_span: np.ndarray, rate: float, draws: KeyedRandomGenerator) -> np.ndarray:
    """Select each span with probability `rate`. A unit that starts no span repeats the draw of the previous unit."""
    unit_count = starts_span.shape[1]
    span_starts = np.maximum.accumulate(starts_span * np.arange(unit_count), axis=1)
    return np.take_along_axis(draws.uniform("rate", unit_count), span_starts, axis=1) < rate


def _convert_lists(value: Any) -> Any:
    return tuple(map(_convert_lists, value)) if isinstance(value, list) else value


def check_classes(*names: str) -> None:
    for name in names:
        if name != ANY and name not in CLASS_BITS:
            raise InputError(f"Unknown class {name!r}. Choose from {', '.join([*CLASS_BITS, ANY])}.")


def check_fraction(name: str, value: float) -> None:
    if not 0 <= value <= 1:
        raise InputError(f"The {name} {value} is not between 0 and 1. For 15%, write 0.15.")


def check_weights(weights: tuple[float, ...], max_count: int) -> None:
    if not 0 < len(weights) <= max_count or min(weights) < 0 or not math.isclose(sum(weights), 1):
        raise InputError(f"The weights {weights} must be at most {max_count} probabilities that add up to 1.")
