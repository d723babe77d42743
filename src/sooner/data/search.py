"""Chooses a loader's setting from how long the loop waits for each batch, and works on it."""

import math
import statistics
from collections import deque
from typing import NamedTuple

from sooner.data.workers import Setting

# Below this share of the time, waiting is not worth a process.
_LEAST_WAIT, _LEAST_GAIN = 0.04, 0.03
# Beyond this gain, going without workers is not tried again.
_CLEAR_GAIN = 0.4
# Workers start once the loop has waited about twice as long as that takes.
_START_SECONDS, _TRIAL_SECONDS, _TRIAL_BATCHES = 0.15, 0.2, 8
_WARM_UP_BATCHES, _LOOK_GROWTH, _DEEP_PREFETCH, _MOST_WORKERS = 2, 8, 8, 32


class Pace(NamedTuple):
    """Seconds for each batch, and the standard error of their sum."""

    wait: float
    work: float
    error: float

    @property
    def total(self) -> float:
        return self.wait + self.work

    @property
    def is_starved(self) -> bool:
        return self.wait > _LEAST_WAIT * self.total


class Search:
    """Workers cannot take turns batch by batch, so each setting gets a stretch of batches.

    The loop's own work counts too, since workers may take cores from it.
    """

    def __init__(self, own: Setting, cores: int) -> None:
        self._own, self._cores = own, cores
        # None stands for the loader as the user built it.
        self.setting: Setting | None = None
        self.best: Setting | None = None
        self.paces: dict[Setting | None, Pace] = {}
        # What the best saves on each batch, and its standard error.
        self.saved = self.error = 0.0
        # What shared memory has room for.
        self.most_batches = 0
        self.has_tried = False
        self._tried: set[Setting | None] = set()
        self._waits: deque[float] = deque(maxlen=512)
        self._works: deque[float] = deque(maxlen=512)
        self._unmeasured, self._seconds, self._next_look = _WARM_UP_BATCHES, 0.0, 0.0
        self._next_sum = _TRIAL_BATCHES

    @property
    def is_settled(self) -> bool:
        pace = self.paces.get(self.best)
        return self._seconds < self._next_look or bool(
            pace and not pace.is_starved and not self._tried
        )

    def leave_own_workers(self) -> None:
        if self.setting is None:
            self.setting = self.best = self._own

    def discard_stretch(self) -> None:
        self._waits.clear()
        self._works.clear()
        self._unmeasured, self._next_sum = _WARM_UP_BATCHES, _TRIAL_BATCHES

    def observe(self, wait: float, work: float) -> None:
        self._seconds += wait + work
        if self._seconds < self._next_look:
            return
        if self._unmeasured:
            self._unmeasured -= 1
            return
        self._waits.append(wait)
        self._works.append(work)
        self._next_sum -= 1
        if self._next_sum <= 0:
            self._next_sum = 1 + len(self._waits) // 4
            self._judge()

    def _judge(self) -> None:
        count, waited = len(self._waits), sum(self._waits)
        is_full = count == self._waits.maxlen
        if count < 3 * (self.setting or self._own).workers:
            return
        # The median leaves out the odd validation or checkpoint between two batches.
        work = statistics.median(self._works)
        spread = statistics.median(abs(seconds - work) for seconds in self._works) * 1.86
        error = math.hypot(spread, statistics.pstdev(self._waits)) / math.sqrt(count)
        pace = Pace(waited / count, work, error)
        if count * pace.total < _TRIAL_SECONDS and not is_full:
            return
        self.paces[self.setting] = pace
        if not self.has_tried and not (pace.is_starved and (waited > _START_SECONDS or is_full)):
            return
        self._tried.add(self.setting)
        best = self.paces[self.best]
        is_leaner = self.setting is None or (self.best is not None and self.setting < self.best)
        # The user's own workers are never given back: persistent ones cannot be slower.
        must_leave = self.best is None and self.setting is not None and self._own.workers > 0
        if self.setting is None and self.best is not None:
            self.saved, self.error = pace.total - best.total, math.hypot(pace.error, best.error)
        if pace.total < best.total * (1 if is_leaner else 1 - _LEAST_GAIN):
            self.best, self.saved = self.setting, self.saved + best.total - pace.total
            self.error = math.hypot(self.error, pace.error, best.error)
        elif must_leave:
            self.best, self.paces[self._own] = self._own, best
        self._move_on()

    def _move_on(self) -> None:
        fitting = (
            s for s in self._candidates() if not s or s.workers * s.prefetch <= self.most_batches
        )
        if untried := [setting for setting in fitting if setting not in self._tried]:
            self.setting = untried[0]
        else:
            self.setting, self._next_look = self.best, _LOOK_GROWTH * self._seconds
            self._tried.clear()
        self.has_tried = True
        self.discard_stretch()

    def _candidates(self) -> list[Setting | None]:
        pace, (workers, prefetch) = self.paces[self.best], self.best or self._own
        found: list[Setting | None] = []
        if self.best is None and pace.is_starved:
            load = pace.total * workers if workers else pace.wait
            enough = math.ceil(1.25 * load / max(pace.work, 1e-6))
            most = max(1, min(enough, self._cores, self.most_batches // prefetch))
            found += [Setting(most, prefetch), Setting(max(1, most // 2), prefetch)]
        elif pace.is_starved:
            found += [Setting(min(2 * workers, 4 * self._cores, _MOST_WORKERS), prefetch)]
            # Short waits come from uneven batches, which a longer queue evens out.
            found += [Setting(workers, _DEEP_PREFETCH)] * (pace.wait < pace.work / 2)
        if self.best is not None and workers >= self._cores > 1:
            found.append(Setting(workers // 2, prefetch))
        is_close = self.saved < _CLEAR_GAIN * pace.total
        return [*found, None] if is_close and not self._own.workers else found
