"""Reads a script's score from what it prints."""

import math
import re

from sooner.errors import ConfigError

_COLOURS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class NoScore(Exception):
    """The message says what was found instead."""


def compiled(pattern: str | None) -> re.Pattern[str]:
    if not pattern:
        raise ConfigError("Say where the script prints its score, as in --score 'acc=([0-9.]+)'.")
    try:
        expression = re.compile(pattern, re.MULTILINE)
    except re.error as error:
        raise ConfigError(f"--score {pattern!r} is no regular expression ({error}).") from None
    if expression.groups > 1:
        raise ConfigError(
            f"--score {pattern!r} has {expression.groups} groups. Keep one around the number, and "
            "write the others as (?:...)."
        )
    return expression


def matches_in(output: str, pattern: re.Pattern[str]) -> list[str]:
    return pattern.findall(re.sub(r"\r\n?", "\n", _COLOURS.sub("", output)))


def number_in(match: str) -> float | None:
    try:
        number = float(match.strip().rstrip(".,;%"))
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def score_in(output: str, pattern: re.Pattern[str]) -> float:
    """The last match, since a script prints its final score last."""
    if not (matches := matches_in(output, pattern)):
        raise NoScore(f"--score {pattern.pattern!r} matches nothing that the script prints")
    if (score := number_in(matches[-1])) is None:
        raise NoScore(f"--score {pattern.pattern!r} finds {matches[-1]!r:.60}, which is no number")
    return score
