"""Builds a strategy from a command's settings."""

from collections.abc import Sequence
from typing import Any

from ..errors import InputError
from .strategy import MaskingStrategy
from .units import IMAGE_NEED


def choose_strategy(settings: Any, schedule: Sequence[float] | None = None) -> MaskingStrategy:
    """`settings` has the masking fields of `PretrainSettings`, except the schedule."""
    if schedule and settings.mask_rate is not None:
        raise InputError("Set `mask_rate` or `mask_rate_schedule`, not both. To unset one: `mask_rate=null`.")
    strategy = MaskingStrategy.load(settings.strategy).with_class_rates(_parse_class_rates(settings.class_rates or ()))
    strategy = strategy.with_rate(settings.mask_rate).with_schedule(schedule).with_share(settings.mask_share)
    strategy = strategy.with_scores(settings.score_column).with_rate_range(settings.mask_rate_range)
    strategy = strategy.with_corruption(settings.mask_replace_prob, settings.random_replace_prob)
    if settings.image_need and strategy.score_column != IMAGE_NEED:
        raise InputError("Only `strategy=image_need` reads `image_need`, and only without `score_column`.")
    return strategy


def _parse_class_rates(values: Sequence[str]) -> dict[str, float]:
    try:
        rates = {name: float(rate) for name, rate in (value.split("=") for value in values)}
    except ValueError:
        raise InputError(f"`class_rates` is {' '.join(values)!r}. Write it as object=0.5 stop=0.05.") from None
    if len(rates) < len(values):
        raise InputError("`class_rates` names a class twice. Specify one rate per class.")
    return rates
