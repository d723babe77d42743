"""The library's own errors and warnings, and helpers to word them."""

import contextlib
import difflib
import operator
import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any


class SoonerWarning(UserWarning):
    """Something that was asked for is not happening, or the loop works against a method."""


class ConfigError(ValueError):
    """A level, argument or config that cannot be used."""


class ConfigTypeError(ConfigError, TypeError):
    """A setting of the wrong type."""


class TaskError(RuntimeError):
    """The plain run of a comparison fails, so there is nothing to compare with."""


def printable(text: str) -> str:
    """Without control characters, which a terminal would obey."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def writable_folder(name: str, value: Any) -> Path:
    """`value` as a path, made if it is not there."""
    if not isinstance(value, str | os.PathLike):
        raise ConfigTypeError(f"{name} must be the path of a folder, got {value!r}.")
    path = Path(value).expanduser()
    with contextlib.suppress(OSError):
        path.mkdir(parents=True, exist_ok=True)
    if not (path.is_dir() and os.access(path, os.W_OK)):
        raise ConfigError(f"The folder {str(path)!r} cannot be written. Choose another {name}.")
    return path


def warn(message: str) -> None:
    warnings.warn(f"sooner: {message}", SoonerWarning, stacklevel=3)


def suggest(given: object, known: Iterable[str]) -> str:
    """The remedy for an unknown name: the nearest known one, then the whole list."""
    by_lower_case = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(str(given).lower(), by_lower_case, n=1, cutoff=0.5)
    hint = f"Did you mean {by_lower_case[nearest[0]]!r}? " if nearest else ""
    return f"{hint}Choose from: {', '.join(by_lower_case.values()) or 'nothing'}."


def summarize(error: BaseException) -> str:
    """An exception in one line, for the report."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:200] if lines else 'no message'}"


def whole_number(name: str, value: Any, minimum: int | None = None) -> int:
    """`value` as an int. NumPy's integers and floats such as 1e5 count; bools do not."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise ConfigTypeError(f"{name} must be a whole number, got {value!r}.")
    number = operator.index(value)
    if minimum is not None and number < minimum:
        raise ConfigError(f"{name} must be at least {minimum}, got {number}.")
    return number


def real_number(name: str, value: Any, *, zero_allowed: bool = False) -> float:
    """`value` as a finite, positive float."""
    if isinstance(value, bool | str) or not hasattr(value, "__float__"):
        raise ConfigTypeError(f"{name} must be a number, got {value!r}.")
    number = float(value)
    if not (0 < number < float("inf") or (zero_allowed and number == 0)):
        bound = "zero or more" if zero_allowed else "above zero"
        raise ConfigError(f"{name} must be finite and {bound}, got {value!r}.")
    return number
