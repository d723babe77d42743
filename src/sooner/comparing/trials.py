"""The record of one run."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Trial:
    recipe: str
    steps: int
    seed: int
    score: float = 0.0
    # From the call of `boost` on, and with the process's start and the task's own set-up.
    seconds: float = 0.0
    wall_seconds: float = 0.0
    # The methods at work, and those of them that change the result.
    applied: list[str] = field(default_factory=list)
    changing: list[str] = field(default_factory=list)
    error: str | None = None
    traceback: str = ""
    # The recipe, as a config.
    config: dict[str, Any] = field(default_factory=dict)
    # What `Run.report` said at the end.
    report: str = ""
    # Pairs of seconds and score, if the task recorded any on its way.
    history: list[list[float]] = field(default_factory=list)
