"""Strategies, and the table of presets."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from fractions import Fraction
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError
from ..files import read_versioned, write_versioned
from .base import Rule
from .corruption import Corruption
from .rules import OneOf, Quota, Rate, RateByClass, Span, VariableRate
from .scored_rules import Adaptive, Collocations, ScoredRule, TopRanked, Weighted
from .units import IMAGE_NEED, PERSON, PRONOUN

STRATEGY_FILE = "masking_strategy.json"
FORMAT_VERSION = 2  # Version 1 has no schedule, and no column of scores.


@dataclass(frozen=True)
class MaskingStrategy:
    """What to mask in the text and in the image, and how. It is saved as JSON with each checkpoint.

    >>> MaskingStrategy.load("objects").text_rule
    OneOf(unit='word', classes=('object', 'content', 'any'), weights=(1.0,))
    >>> MaskingStrategy.load("baseline").with_rate(0.4).text_rule.rate
    0.4

    Args:
        name: The name in results and model cards.
        text_rule: Selects words or tokens.
        region_rule: Selects image regions.
        corruption: What happens to a selected unit.
        rate_schedule: The text rule's rates at evenly spaced points of a run, from its first step to its last.

    Raises:
        InputError: If a rule names a class or scores that its units cannot have.
    """

    name: str
    text_rule: Rule
    region_rule: Rule = Rate(0.15)
    corruption: Corruption = Corruption()
    rate_schedule: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        for rate in self.rate_schedule or ():
            self._replace_text_rate(rate)
        if isinstance(self.region_rule, ScoredRule):
            raise InputError("Only words have scores. Use a region rule such as Rate(0.15) or Quota('person').")
        if self.region_rule.named_classes - {PERSON}:
            raise InputError("Regions have no word classes. Use a region rule such as Rate(0.15) or Quota('person').")
        if PERSON in self.text_rule.named_classes:
            raise InputError("Only regions have the class 'person'. Use it in the region rule.")

    @classmethod
    def load(cls, source: "str | PathLike[str] | MaskingStrategy") -> "MaskingStrategy":
        """Load a strategy.

        Args:
            source: A preset's name, a JSON file, a checkpoint directory or a strategy.

        Returns:
            The strategy.

        Raises:
            InputError: If `source` is unknown or invalid.
        """
        if isinstance(source, MaskingStrategy):
            return source
        if isinstance(source, str) and source in PRESETS:
            return PRESETS[source]
        path = Path(source, STRATEGY_FILE) if Path(source).is_dir() else Path(source)
        if not path.is_file():
            raise InputError(f"Unknown strategy {str(source)!r}. Pass a JSON file or one of: {', '.join(PRESETS)}.")
        settings = read_versioned(path, FORMAT_VERSION)
        try:
            return cls.from_dict(settings)
        except (InputError, TypeError, AttributeError) as error:
            raise InputError(f"{path} is not a valid strategy: {error}") from None

    @classmethod
    def from_dict(cls, settings: dict[str, Any]) -> "MaskingStrategy":
        rules: dict[str, Any] = {
            name: Rule.from_dict(settings[name]) for name in settings.keys() & {"text_rule", "region_rule"}
        }
        corruption, schedule = Corruption(**settings.get("corruption", {})), settings.get("rate_schedule")
        return cls(**{**settings, **rules, "corruption": corruption, "rate_schedule": schedule and tuple(schedule)})

    def with_rate(self, rate: float | None) -> "MaskingStrategy":
        """Return a copy with the text rate `rate` and no schedule. None changes nothing."""
        return self if rate is None else replace(self, text_rule=self._replace_text_rate(rate), rate_schedule=None)

    def with_rate_range(self, rates: Sequence[float] | None) -> "MaskingStrategy":
        """Return a copy whose variable rate has these two bounds. None changes nothing."""
        if rates is None:
            return self
        if not isinstance(self.text_rule, VariableRate):
            raise InputError(f"The strategy {self.name!r} has no range of rates. Omit it, or use 'variable_rate'.")
        if len(rates) != 2:
            raise InputError(f"`mask_rate_range` is {list(rates)}. Specify a minimum and a maximum, such as 0.3 1.")
        return replace(self, text_rule=replace(self.text_rule, min_rate=rates[0], max_rate=rates[1]))

    def with_schedule(self, rates: Sequence[float] | None) -> "MaskingStrategy":
        """Return a copy whose text rate interpolates `rates` linearly over a run. None changes nothing.

        >>> MaskingStrategy.load("baseline").with_schedule([0.4, 0.2, 0.1]).at(0.5).text_rule.rate
        0.2
        """
        if rates is None:
            return self
        if len(rates) < 2:
            raise InputError("A schedule needs a first and a last rate, such as 0.3 0.15.")
        return replace(self.with_rate(rates[0]), rate_schedule=tuple(rates))

    def at(self, progress: float) -> "MaskingStrategy":
        """Return the strategy at the fraction `progress` of a run, from 0 to 1."""
        if not (rates := self.rate_schedule):
            return self
        return self.with_rate(float(np.interp(progress, np.linspace(0, 1, len(rates)), rates)))

    def with_class_rates(self, rates: Mapping[str, float] | None) -> "MaskingStrategy":
        """Return a copy with a rate per class. The first matching class applies. "person" is a class of regions."""
        rules: dict[str, Any] = {}
        for field_name, rule in (("text_rule", self.text_rule), ("region_rule", self.region_rule)):
            rule_rates = {
                name: rate for name, rate in (rates or {}).items() if (name == PERSON) == (field_name == "region_rule")
            }
            if not rule_rates:
                continue
            if not isinstance(rule, Rate) or rule != Rate(rule.rate, unit=rule.unit):
                raise InputError(f"The strategy {self.name!r} takes no rates by class. Use baseline or whole_word.")
            rules[field_name] = RateByClass(tuple(rule_rates), tuple(rule_rates.values()), rule.rate, unit=rule.unit)
        return replace(self, **rules)

    def with_corruption(self, mask: float | None, random: float | None = None) -> "MaskingStrategy":
        """Return a copy with these probabilities. None keeps one, but lowers `random` to at most 1 - `mask`.

        >>> MaskingStrategy.load("baseline").with_corruption(1.0).corruption
        Corruption(mask=1.0, random=0.0)
        """
        mask = self.corruption.mask if mask is None else mask
        if random is None:
            random = self.corruption.random if mask + self.corruption.random <= 1 else max(0.0, 1 - mask)
        return replace(self, corruption=Corruption(mask, random))

    def with_scores(self, column: str | None) -> "MaskingStrategy":
        """Return a copy that reads its word scores from `column`. None changes nothing."""
        if column is None:
            return self
        if not isinstance(self.text_rule, ScoredRule):
            raise InputError(f"The strategy {self.name!r} reads no scores. Use 'image_need' or 'top_concrete'.")
        return replace(self, text_rule=replace(self.text_rule, scores=column))

    @property
    def score_column(self) -> str | None:
        rule = self.text_rule
        return rule.scores if isinstance(rule, ScoredRule) and not isinstance(rule, Adaptive) else None

    def with_share(self, share: float | str | None) -> "MaskingStrategy":
        """Return a copy whose quotas have the fraction `share`, such as 0.5 or "1/2". None changes nothing."""
        if share is None:
            return self
        try:
            share = float(Fraction(share))
        except (ValueError, ZeroDivisionError):
            raise InputError(f"The share is {share!r}. Write it as 1/2 or 0.5.") from None
        rules = {"text_rule": self.text_rule, "region_rule": self.region_rule}
        quotas: dict[str, Any] = {
            name: replace(rule, share=share) for name, rule in rules.items() if isinstance(rule, Quota)
        }
        if not quotas:
            raise InputError(f"The strategy {self.name!r} has no share to set. Omit the share, or use 'people'.")
        return replace(self, **quotas)

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "text_rule": self.text_rule.to_dict(), "region_rule": self.region_rule.to_dict()}

    def save_pretrained(self, directory: str | PathLike[str]) -> None:
        """Write `masking_strategy.json` into `directory`."""
        save_strategy(self.to_dict(), directory)

    def _replace_text_rate(self, rate: float) -> Rule:
        if isinstance(self.text_rule, VariableRate):
            raise InputError(f"The strategy {self.name!r} draws its rates. Set `mask_rate_range` instead.")
        if not hasattr(self.text_rule, "rate"):
            raise InputError(f"The strategy {self.name!r} has no rate to set. Omit the rate, or use 'baseline'.")
        return replace(self.text_rule, rate=rate)  # type: ignore[call-arg]


def save_strategy(settings: dict[str, Any], directory: str | PathLike[str]) -> None:
    """Save the output of `to_dict`. It may name custom rules that this process has not imported."""
    Path(directory).mkdir(parents=True, exist_ok=True)
    write_versioned(Path(directory, STRATEGY_FILE), FORMAT_VERSION, settings)


PRESETS = {
    strategy.name: strategy
    for strategy in (
        # Bitton et al. 2021: the pretraining strategies.
        MaskingStrategy("baseline", Rate(0.15)),
        MaskingStrategy("objects", OneOf(("object", "content", "any"))),
        MaskingStrategy("content_words", OneOf(("content", "stop", "any"), weights=(0.8, 0.2))),
        MaskingStrategy("top_concrete", TopRanked()),
        MaskingStrategy("stop_words", Rate(0.15, among="stop")),
        MaskingStrategy("random_word", OneOf(("any",))),
        MaskingStrategy("at_least_one", Rate(0.15, at_least_one=True)),
        MaskingStrategy("at_most_one", Rate(0.15, at_most_one=True)),
        # Bitton et al. 2021: the evaluation masks of Tables 1 and 2.
        MaskingStrategy("attributes", OneOf(("attribute",))),
        MaskingStrategy("relationships", OneOf(("relationship",))),
        MaskingStrategy("content_rate", Rate(0.15, among="content")),
        # Sato et al. 2023.
        MaskingStrategy("people", Rate(0.15), Quota(PERSON, 1 / 3)),
        MaskingStrategy("pronouns", Quota(PRONOUN, 1 / 3)),
        MaskingStrategy("people_pronouns", Quota(PRONOUN, 1 / 6), Quota(PERSON, 1 / 6)),
        # Beyond the papers.
        MaskingStrategy("whole_word", Rate(0.15, unit="word")),
        MaskingStrategy("span", Span(0.15)),
        MaskingStrategy("image_need", Weighted(0.15, scores=IMAGE_NEED)),
        MaskingStrategy("content_heavy", RateByClass(("content",), (0.6,), 0.15)),
        MaskingStrategy("variable_rate", VariableRate(0.3, 1.0)),
        MaskingStrategy("pmi", Collocations(0.15)),
        MaskingStrategy("adaptive", Adaptive(0.4)),
    )
}
