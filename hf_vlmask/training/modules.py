"""Selects a model's modules by name, to freeze them or to give them their own learning rates."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from torch import nn

from ..errors import InputError


def match_modules(model: nn.Module, pattern: str) -> dict[str, nn.Module]:
    """Return the modules whose dotted names match `pattern`, in which `*` matches any characters."""
    return {name: module for name, module in model.named_modules() if name and fnmatchcase(name, pattern)}


def find_modules(model: nn.Module, patterns: Iterable[str], parameter: str) -> dict[str, nn.Module]:
    """Raise `InputError`, naming `parameter`, if one of `patterns` matches no module."""
    modules: dict[str, nn.Module] = {}
    for pattern in patterns:
        if not (matches := match_modules(model, pattern)):
            names = [name for name, module in model.named_modules() if name.count(".") < 2 and _has_weights(module)]
            raise InputError(
                f"`{parameter}` has {pattern!r}, which matches no module. Choose from {', '.join(names[1:])}, or "
                "their submodules."
            )
        modules |= matches
    return modules


def freeze_modules(model: nn.Module, patterns: Iterable[str]) -> None:
    for module in find_modules(model, patterns, "freeze_modules").values():
        module.requires_grad_(False)


def parse_learning_rates(entries: Iterable[str]) -> list[tuple[str, float]]:
    """
    >>> parse_learning_rates(["classifier=1e-3"])
    [('classifier', 0.001)]
    """
    rates = []
    for entry in entries:
        pattern, _, text = entry.partition("=")
        try:
            rate = float(text)
        except ValueError:
            raise InputError(f"`module_learning_rates` has {entry!r}. Write it as MODULE=RATE.") from None
        if not 0 < rate < float("inf"):
            raise InputError(f"`module_learning_rates` has {entry!r}. Use a positive rate, or `freeze_modules`.")
        rates.append((pattern, rate))
    return rates


def resolve_learning_rates(model: nn.Module, entries: Iterable[str]) -> list[tuple[str, float]]:
    """Return each matching module's name and rate, in the order of `entries`."""
    rates = []
    for pattern, rate in parse_learning_rates(entries):
        modules = find_modules(model, [pattern], "module_learning_rates")
        if not any(map(is_trainable, modules.values())):
            raise InputError(f"`module_learning_rates` has {pattern!r}, which is frozen. Remove it.")
        rates += [(name, rate) for name in modules]
    return rates


def is_trainable(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None
