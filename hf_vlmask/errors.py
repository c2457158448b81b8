"""Errors that the user can fix.

A message quotes a parameter in backticks, as `max_length` or `max_length=20`. The CLI prints those as flags.
"""

from importlib import import_module
from types import ModuleType

EXTRAS = {"av": "video", "matplotlib": "plots", "nltk": "meteor", "sacremoses": "moses", "timm": "detectors"}
EXTRAS |= {"torchvision": "detectors", "peft": "lora"}


class InputError(ValueError):
    """An invalid file or parameter. The message names its location and the fix."""


def check_positive(parameter: str, value: int | None) -> None:
    if value is not None and value < 1:
        raise InputError(f"`{parameter}` must be 1 or more, not {value}.")


def import_optional(name: str) -> ModuleType:
    """Import a module of an optional dependency.

    Raises:
        InputError: If it is not installed. The message has the install command.
    """
    package = name.partition(".")[0]
    try:
        import_module(package)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        raise InputError(
            f"This needs {package}. Install it with: pip install 'hf_vlmask[{EXTRAS[package]}]'"
        ) from error
    return import_module(name)
