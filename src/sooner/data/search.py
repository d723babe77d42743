"""Chooses a loader's setting from how long the loop waits for each batch, and works on it."""

import math
import statistics
from collections import deque
from typing import NamedTuple

from sooner.data.workers import Setting

# Below this share of the time, waiting is not worth a process.
_LEAST_WAIT, _LEAST_GAIN = 0.04, 0.03
# Beyond this gain, going without workers is tried again only for this share of the time so far.
_CLEAR_GAIN, _SECOND_LOOK_SHARE = 0.25, 0.01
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

    def saved_over(self, own: "Pace") -> float:
        """Workers can only slow the loop's work. If that got quicker, another method did it."""
        return own.wait - self.wait - max(0.0, self.work - own.work)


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
        # What shared memory has room for.
        self.most_batches = 0
        # Whether loading is known to compute all the time, so that it gains from free cores only.
        self.is_cpu_bound = False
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

    @property
    def saving(self) -> tuple[float, float]:
        """What the best saves on each batch, and its standard error."""
        own, best = self.paces.get(None), self.paces.get(self.best)
        if own is None or best is None or own is best:
            return 0.0, 0.0
        return best.saved_over(own), math.hypot(own.error, best.error)

    def leave_own_workers(self) -> None:
        if self.setting is None:
            self.setting = self.best = self._own

    def discard_stretch(self) -> None:
        self._waits.clear()
        self._works.clear()
        self._unmeasured, self._next_sum = _WARM_UP_BATCHES, _TRIAL_BATCHES

    def observe(self, wait: float, work: float) -> None:
        self._seconds += wait + work
        if self._unmeasured:
            self._unmeasured -= 1
            return
        self._waits.append(wait)
        self._works.append(work)
        self._next_sum -= 1
        if self._next_sum > 0:
            return
        self._next_sum = 1 + len(self._waits) // 4
        if (pace := self._pace()) is None:
            return
        self.paces[self.setting] = pace
        # The choice is still measured after it is made, so that a wrong one does not last.
        is_harmful = len(self._waits) > 2 * _TRIAL_BATCHES and sum(self.saving) < 0
        if self._seconds >= self._next_look or (is_harmful and not self._own.workers):
            self._next_look = 0.0
            self._judge(pace)

    def _pace(self) -> Pace | None:
        """None until the stretch is long enough, also to outlast what was loaded ahead."""
        count, (workers, prefetch) = len(self._waits), self.setting or self._own
        # One validation or checkpoint between two batches must not decide.
        works = sorted(self._works)
        works[-1] = works[-2]
        wait, work = statistics.fmean(self._waits), statistics.fmean(works)
        is_short = count < 2 * workers * prefetch or count * (wait + work) < _TRIAL_SECONDS
        if is_short and count != self._waits.maxlen:
            return None
        squares = math.dist(self._waits, [wait] * count), math.dist(works, [work] * count)
        return Pace(wait, work, math.hypot(*squares) / count)

    def _judge(self, pace: Pace) -> None:
        has_waited = sum(self._waits) > _START_SECONDS or len(self._waits) == self._waits.maxlen
        if not self.has_tried and not (pace.is_starved and has_waited):
            return
        self._tried.add(self.setting)
        best = self.paces[self.best]
        if self._is_better(pace, best):
            self.best = self.setting
        elif self.best is None and self.setting is not None and self._own.workers:
            # The user's own workers are never given back: persistent ones cannot be slower.
            self.best, self.paces[self._own] = self._own, best
        self._move_on()

    def _is_better(self, pace: Pace, best: Pace) -> bool:
        """Whichever has more processes must earn them."""
        if self.setting is None:
            return best.saved_over(pace) < _LEAST_GAIN * pace.total
        if self.best is None:
            return pace.saved_over(best) > _LEAST_GAIN * best.total
        margin = _LEAST_GAIN if self.setting < self.best else -_LEAST_GAIN
        return pace.total < best.total * (1 + margin)

    def _move_on(self) -> None:
        before = self.setting
        fitting = (
            s for s in self._candidates() if not s or s.workers * s.prefetch <= self.most_batches
        )
        if untried := [setting for setting in fitting if setting not in self._tried]:
            self.setting = untried[0]
        else:
            self.setting, self._next_look = self.best, _LOOK_GROWTH * self._seconds
            self._tried.clear()
        self.has_tried = True
        if self.setting != before:
            self.discard_stretch()

    def _candidates(self) -> list[Setting | None]:
        pace, (workers, prefetch) = self.paces[self.best], self.best or self._own
        limit = self._cores if self.is_cpu_bound else min(4 * self._cores, _MOST_WORKERS)
        found: list[Setting | None] = []
        if self.best is None and pace.is_starved:
            load = pace.total * workers if workers else pace.wait
            enough = math.ceil(1.25 * load / max(pace.work, 1e-6))
            most = max(1, min(enough, self._cores, self.most_batches // prefetch))
            found += [Setting(most, prefetch), Setting(max(1, most // 2), prefetch)]
        elif pace.is_starved and self._seconds * pace.wait / pace.total > 2 * _START_SECONDS:
            found += [Setting(min(2 * workers, max(limit, workers)), prefetch)]
            # Short waits come from uneven batches, which a longer queue evens out.
            found += [Setting(workers, _DEEP_PREFETCH)] * (
                pace.wait < pace.work / 2 and workers < limit
            )
        if self.best is not None and workers >= self._cores > 1:
            own = self.paces.get(None)
            # Fewer can only win if these slow the loop, and if their loading would keep up.
            slows = own is not None and pace.work > own.work * (1 + _LEAST_GAIN)
            if self._own.workers or (own and slows and own.wait / (workers // 2) < pace.total):
                found.append(Setting(workers // 2, prefetch))
        saved, error = self.saving
        cost = (_TRIAL_BATCHES + _WARM_UP_BATCHES) * saved + _START_SECONDS
        is_due = (
            saved - error < _CLEAR_GAIN * pace.total or cost < _SECOND_LOOK_SHARE * self._seconds
        )
        return [*found, None] if is_due and not self._own.workers else found
