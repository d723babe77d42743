"""Decides whether compilation repays, which only real updates can show."""

import math
import statistics
from typing import Any

import torch

from sooner.autotune.trial import Trial
from sooner.hardware.devices import Timer
from sooner.hardware.timings import Seconds, Timing
from sooner.profile.profile import Profile
from sooner.runtime.context import Context
from sooner.transforms.base import Choice
from sooner.transforms.compilation import Compile

# The update at which the first decision falls, when the length of an eager one is known.
_DECIDING_UPDATE, _WARM_UPDATES = 12, 2
# A trial may cost the share of the remaining time that compiled code usually saves.
_SHARE_ON_CUDA, _SHARE_FOR_A_PASS, _SHARE_FOR_BLOCKS = 0.25, 0.1, 0.06
# Compiled code stays if it saves this share of an update.
_LEAST_GAIN = 0.03
_RESULT = ("eager", "compiled", "compiling")
_TRIED = "this first run tried it, so later runs will differ from it by rounding"


class CompileSearch:
    """All its decisions follow from stored times, so a second run makes the same, without a trial.

    Under several ranks, the first one's times decide.
    """

    def __init__(self, transform: Compile, context: Context) -> None:
        self._transform, self._context = transform, context
        self.stop()

    def stop(self) -> None:
        self._profile: Profile | None = None
        self._timers: list[Timer] = []
        # The update at which a way is to start, and whether it is still to be tried.
        self._due: tuple[int, Any, bool] | None = None
        self._trial: Trial | None = None
        self._is_measuring = self._is_timing = False
        self._size = 1

    def start(self, profile: Profile) -> None:
        """After a plan. With ranks it may come on one alone, so it starts nothing by itself."""
        if self._context.collectives is not None:
            self._profile = self._profile or profile
        elif self._transform.is_open and not self._transform.is_on:
            self.stop()
            self._profile, self._is_measuring = profile, True
            if (stored := self._timing("eager").load()) is not None:
                self._schedule(stored["eager"])

    def refuse(self, reason: str) -> None:
        if self._transform.use == "auto" and (self._transform.is_open or self._transform.is_on):
            self._transform.stand_aside(reason, for_good=True)

    @property
    def is_busy(self) -> bool:
        return self._is_measuring or self._trial is not None

    @property
    def idle_updates(self) -> float:
        if self.is_busy:
            return 0
        return math.inf if self._due is None else max(0, self._due[0] - self._context.updates)

    def _timing(self, what: Any) -> Timing:
        assert self._profile is not None
        chosen = {k: v for k, v in self._profile.chosen.items() if k != self._transform.name}
        subject = ["update", self._profile.signature, chosen, what]
        return Timing(self._profile.device, subject, ["eager"] if what == "eager" else _RESULT)

    def begin_update(self, profile: Profile | None, size: int, count: int) -> None:
        """`count` is the same on all ranks."""
        context, transform = self._context, self._transform
        if context.collectives is not None and count == _WARM_UPDATES:
            self._profile = profile
            self._is_measuring = all(context.gather(transform.is_open and profile is not None))
        is_due = self._due is not None and context.updates >= self._due[0]
        if not (self.is_busy or is_due) or self._profile is None:
            return
        if not all(context.gather(transform.is_open)):
            if transform.is_open:
                transform.stand_aside("another rank cannot compile", for_good=True)
            return self.stop()
        if self._trial is not None:
            self._take_turn(self._trial)
        elif is_due:
            self._begin_way()
        elif len(self._timers) >= _DECIDING_UPDATE - _WARM_UPDATES:
            eager = statistics.median(timer.seconds for timer in self._timers[_WARM_UPDATES:])
            self._schedule(
                (self._timing("eager").store({"eager": eager}) or {}).get("eager", eager)
            )
        if self.is_busy:
            self._timers.append(Timer(self._profile.device))
            self._is_timing, self._size = True, size

    def end_update(self) -> None:
        if self._is_timing:
            self._timers[-1].stop()
            self._is_timing = False

    def _schedule(self, eager: float) -> None:
        self._is_measuring, self._timers = False, []
        self._due, reason = self._context.broadcast(self._best_start(eager))
        self._transform.adopt(self._transform.off(reason))
        self._transform.is_open = self._due is not None

    def _best_start(self, eager: float) -> tuple[tuple[int, Any, bool] | None, str]:
        """The whole pass gains more than its blocks, so it comes first if the run can repay it."""
        starts, reason = [], ""
        for way, cost in self._transform.ways.items():
            if (result := self._timing(way).load()) is None:
                is_cuda = self._profile is not None and self._profile.device.type == "cuda"
                share = _SHARE_FOR_A_PASS if way is True else _SHARE_FOR_BLOCKS
                needed = cost / (_SHARE_ON_CUDA if is_cuda else share) / eager
                reason = f"about {cost:.0f} s of compiling would not repay in this run"
            elif result["compiled"] < (1 - _LEAST_GAIN) * result["eager"]:
                needed = result["compiling"] / (result["eager"] - result["compiled"])
                reason = f"{_saving(result)}, which would not repay {result['compiling']:.0f} s"
            else:
                return None, f"no gain: {_saving(result)}"
            if (start := self._start_for(needed)) is not None:
                starts.append((start, way, result is None))
        if not starts:
            return None, reason
        due = min(starts, key=lambda start: start[0])
        return due, f"it starts at update {due[0] + 1}, where it can repay"

    def _start_for(self, needed_updates: float) -> int | None:
        """Without a length, a run is taken to last as long again as it has so far."""
        updates, length = self._context.updates, self._context.budget.expected_updates
        if length is None:
            return max(updates, math.ceil(needed_updates))
        return updates if needed_updates < length - max(updates, _DECIDING_UPDATE) else None

    def _begin_way(self) -> None:
        assert self._due is not None
        (_, way, is_untried), self._due = self._due, None
        transform = self._transform
        stored = self._context.broadcast(self._timing(way).load())
        if torch.are_deterministic_algorithms_enabled():
            transform.adopt(transform.off("deterministic algorithms were asked for"))
        elif is_untried or stored is None:
            transform.adopt(transform.choice_of(way, "on trial"))
            self._trial, self._way, self._compiling = Trial(), way, 0.0
            self._compiled: list[float] = []
            return
        else:
            transform.adopt(transform.choice_of(way, _saving(stored)))
        transform.is_open = False

    def _take_turn(self, trial: Trial) -> None:
        """The first updates compile, and are not compared."""
        seconds = self._context.broadcast(self._timers[-1].seconds)
        if len(self._timers) <= _WARM_UPDATES:
            self._compiling += seconds
        else:
            trial.add(seconds, self._context.broadcast(self._size))
        length, updates = self._context.budget.expected_updates, self._context.updates
        if not trial.is_over(math.log1p(-_LEAST_GAIN), (length or 2 * updates) - updates):
            is_warm = len(self._timers) >= _WARM_UPDATES
            self._transform.is_resting = is_warm and not trial.is_challengers_turn
            return
        eager = trial.incumbent_seconds
        compiled = eager * math.exp(trial.estimate().log_ratio)
        result = {"eager": eager, "compiled": compiled, "compiling": self._compiling}
        self._timing(self._way).store(result)
        self._settle(result)

    def _settle(self, result: Seconds) -> None:
        transform, detail = self._transform, f"{_saving(result)}; {_TRIED}"
        wins = result["compiled"] < (1 - _LEAST_GAIN) * result["eager"]
        lost = Choice(False, f"no gain: {detail}")
        transform.adopt(transform.choice_of(self._way, detail) if wins else lost)
        transform.is_open = transform.is_resting = False
        self.stop()


def _saving(result: Seconds) -> str:
    digits = 0 if result["compiled"] > 0.01 else 2
    compiled, eager = (f"{result[way] * 1e3:,.{digits}f}" for way in ("compiled", "eager"))
    return f"an update takes {compiled} ms, against {eager}"
