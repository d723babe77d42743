"""What autotuning has gained on the run's own steps."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from sooner.autotune.method import Autotuned, Phase
from sooner.autotune.search import Search
from sooner.runtime.events import StepTimes


class Gain(NamedTuple):
    # The time of a plain update over that of a present one, and the standard error of that.
    ratio: float
    error: float
    # The methods at work whose share has not been timed, such as pinned ones.
    unmeasured: list[str]


def measured_gain(
    methods: Sequence[Autotuned], searches: Mapping[Phase, Search], steps: Sequence[StepTimes]
) -> Gain | None:
    if not steps:
        return None
    total = statistics.median(step.total for step in steps)
    saved = sum(method.saved_seconds for method in methods if method.applied)
    measured, variance = {method for method in methods if method.saved_seconds}, 0.0
    for phase, search in searches.items():
        gains = {m: found for m, found in search.gains.items() if m is None or m.applied}
        seconds = statistics.median(getattr(step, phase) for step in steps)
        plain = seconds * math.exp(sum(found.log_ratio for found in gains.values()))
        saved += plain - seconds
        variance += plain**2 * sum(found.error**2 for found in gains.values())
        timed = (m for m in methods if m.phase == phase and m.use == "auto")
        measured.update(m for m in timed if m in gains or None in gains)
    unmeasured = [method.name for method in methods if method.applied and method not in measured]
    return Gain(1 + saved / total, math.sqrt(variance) / total, unmeasured)
