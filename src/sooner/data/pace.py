"""Measures how long a loop waits for its batches, and works out how many workers would pay."""

import math
import statistics
from collections import deque
from typing import NamedTuple

_WINDOW, _LEAST_BATCHES, _MOST_WORKERS = 32, 4, 32
# Workers that take cores from the step cost more than their CPU time, so they must promise more.
_LEAST_GAIN, _LEAST_GAIN_IF_CROWDED = 0.04, 0.15
_SPARE_CAPACITY, _FORK_SECONDS = 1.5, 0.02


class Times(NamedTuple):
    """Seconds for one batch: in the loader and in the loop, by the clock and on all cores."""

    wait: float
    work: float
    wait_cpu: float = 0.0
    work_cpu: float = 0.0

    @property
    def total(self) -> float:
        return self.wait + self.work


class Pace:
    """The latest batches that were loaded in one way."""

    def __init__(self) -> None:
        self._batches: deque[Times] = deque(maxlen=_WINDOW)

    def add(self, times: Times) -> None:
        self._batches.append(times)

    @property
    def is_full(self) -> bool:
        return len(self._batches) == _WINDOW

    @property
    def usual(self) -> Times | None:
        """Means, since both come in bursts, but without one warm-up, validation or checkpoint."""
        if len(self._batches) < _LEAST_BATCHES:
            return None
        columns = zip(*self._batches, strict=True)
        return Times(*(statistics.fmean(sorted(column)[:-1]) for column in columns))

    @property
    def error(self) -> float:
        """The standard error of the wait."""
        return statistics.stdev(t.wait for t in self._batches) / math.sqrt(len(self._batches))


def workers_that_pay(alone: Times, cores: int, batches: float = math.inf) -> int:
    """For so many batches of a loop that has these times without workers. It may be none."""
    on_cores = (alone.wait_cpu + alone.work_cpu) / cores
    least = max(alone.work, on_cores, alone.wait / _MOST_WORKERS)
    if not least:
        return 0
    # More workers than cores help only while some of them wait for a disk.
    useful = max(cores, round(cores * alone.wait / max(alone.wait_cpu, alone.wait / 4, 1e-9)))
    count = min(math.ceil(_SPARE_CAPACITY * alone.wait / least), useful, _MOST_WORKERS)
    saved = alone.total - max(least, alone.wait / max(1, count))
    is_crowded = alone.work_cpu > (cores - 0.5) * alone.work
    if saved <= (_LEAST_GAIN_IF_CROWDED if is_crowded else _LEAST_GAIN) * alone.total:
        return 0
    return count if saved * batches > 2 * _FORK_SECONDS * count else 0
