"""Works through the alternatives for one phase of a step, one trial at a time."""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from sooner.autotune.method import Autotuned, Phase
from sooner.autotune.options import Options, SetUp
from sooner.autotune.trial import Estimate, Trial
from sooner.runtime.events import StepTimes
from sooner.runtime.method import AUTO, Stage

# The most of the remaining time that a trial may cost up front, since it may gain nothing.
_AFFORDABLE_SHARE = 0.1
_LEAST_REMAINING = 20
# A trial takes at least this many of the challenger's updates.
_USUAL_TURNS = 5
# The most of the updates so far that a second look at a known loser may waste.
_SECOND_LOOK_SHARE = 0.005
_REMAINING_TO_MEASURE_GAIN = 100


@dataclass(frozen=True)
class Outlook:
    updates: int
    # In an open-ended run, a guess.
    remaining: float
    is_open_ended: bool


@dataclass
class Challenge:
    # None when everything is turned off at once, only to measure the gain.
    method: Autotuned | None
    set_up: SetUp
    is_checked: bool
    warm_updates: int = 0
    trial: Trial = field(default_factory=Trial)


class Search:
    """Given the same times, it does the same on every rank."""

    def __init__(self, phase: Phase, options: Options) -> None:
        self._phase, self._options = phase, options
        self._queue: deque[tuple[Autotuned | None, Any]] = deque()
        self.challenge: Challenge | None = None
        # For each method: what became of each choice, and its last known log ratio.
        self._notes: dict[Autotuned, dict[str, str]] = {}
        self._losses: dict[tuple[Autotuned, str], float] = {}
        # The plain time over the present one, as the trials' log ratios that lead to it.
        self.gains: dict[Autotuned | None, Estimate] = {}
        # The seconds that trials have cost up front, which share one allowance.
        self._spent = 0.0

    @property
    def methods(self) -> list[Autotuned]:
        return [m for m in self._options.open_methods if m.phase == self._phase and m.use == AUTO]

    @property
    def is_settled(self) -> bool:
        return self.challenge is None and not self._queue

    def restart(self) -> None:
        self._notes, self._losses, self.gains = {}, {}, {}
        self._spent = 0.0
        self.look(self.methods)

    def look(self, methods: Iterable[Autotuned]) -> None:
        self._queue, self.challenge = deque(), None
        is_lowered = self._options.is_lowered({})
        for method in methods:
            if isinstance(found := self._options.candidates(method, is_lowered), list):
                self._queue += [(method, choice) for choice in (*found, method.choices[0])]
        self._queue = deque(
            entry for entry in self._queue if entry[0] and entry[1] != entry[0].kept
        )
        self._queue += [(None, None)] * bool(self._queue)

    def stop(self) -> None:
        self._queue, self.challenge = deque(), None

    @property
    def turn(self) -> SetUp:
        """What the coming update is to run with, where that is not the kept choice."""
        challenge = self.challenge
        if challenge is None or not challenge.is_checked:
            return {}
        return challenge.set_up if challenge.trial.is_challengers_turn else {}

    def advance(self, times: StepTimes | None, outlook: Outlook, step_seconds: float) -> None:
        """After an update. `times` is None if it ran with anything but `turn`."""
        challenge = self.challenge
        if challenge and any(method.given is not None for method in challenge.set_up):
            challenge = self.challenge = None
        if challenge and challenge.is_checked and times is not None:
            self._record(challenge, times, outlook)
        while self.challenge is None and self._queue:
            self._open(*self._queue.popleft(), outlook, step_seconds)

    def reject(self, reason: str) -> None:
        if self.challenge and (method := self.challenge.method):
            self._losses[method, repr(self.challenge.set_up[method])] = math.inf
            self._note(method, self.challenge.set_up[method], reason)
        self.challenge = None

    def _open(
        self, method: Autotuned | None, choice: Any, outlook: Outlook, seconds: float
    ) -> None:
        if method is None:
            on = [m for m in self.methods if m.applied]
            if len(on) > 1 and outlook.remaining >= _REMAINING_TO_MEASURE_GAIN:
                self.challenge = Challenge(None, {m: m.choices[0] for m in on}, is_checked=True)
            return
        if method.given is not None or choice == method.kept:
            return
        wasted = _USUAL_TURNS * math.expm1(self._losses.get((method, repr(choice)), 0.0))
        if wasted > _SECOND_LOOK_SHARE * outlook.updates:
            return
        # An open-ended run is taken to last about as long again.
        left = seconds * (outlook.updates if outlook.is_open_ended else outlook.remaining)
        cost = method.seconds_to_try(choice) if choice != method.choices[0] else 0.0
        rivals = [m.name for m in self.methods if m.applied and m.name in method.needless_beside]
        rivals += [m.name for m in self.methods if m.applied and method.name in m.outdoes]
        if rivals:
            self._note(method, choice, f"needless beside {rivals[0]}")
        elif outlook.remaining < _LEAST_REMAINING:
            self._note(method, choice, f"not timed, with {outlook.remaining:.0f} updates to go")
        elif cost and self._spent + cost > _AFFORDABLE_SHARE * left:
            where = (
                "yet, without total_steps" if outlook.is_open_ended else f"in the {left:.0f} s left"
            )
            self._note(method, choice, f"about {cost:.0f} s would not repay {where}")
        else:
            self._spent += cost
            set_up = self._options.with_its_kernels(method, choice)
            self.challenge = Challenge(method, set_up, self._options.has_passed(set_up))

    def _record(self, challenge: Challenge, times: StepTimes, outlook: Outlook) -> None:
        if challenge.warm_updates < (challenge.method.warm_updates if challenge.method else 1):
            challenge.warm_updates += 1
            return
        trial, method = challenge.trial, challenge.method
        trial.add(
            *((times.passes, times.size) if self._phase == "passes" else (times.optimizer, 1))
        )
        # Whatever turns a method off wins a close call, and whatever turns it on must earn that.
        margin = 0.0
        if method is not None:
            margin = method.least_gain * (
                1 if challenge.set_up[method] == method.choices[0] else -1
            )
        if not trial.is_over(margin, outlook.remaining):
            return
        self.challenge, estimate = None, trial.estimate()
        if method is None:
            self.gains = {None: estimate}
        else:
            self._conclude(method, challenge, estimate, estimate.log_ratio < margin)

    def _conclude(
        self, method: Autotuned, challenge: Challenge, found: Estimate, wins: bool
    ) -> None:
        choice, before, off = challenge.set_up[method], method.kept, method.choices[0]
        self._losses[method, repr(before if wins else choice)] = abs(found.log_ratio)
        seconds = challenge.trial.incumbent_seconds
        times = [seconds * math.exp(found.log_ratio), seconds]
        # The note is about the choice that is on, whichever side it was.
        noted, has_won = (before, not wins) if choice == off else (choice, wins)
        own, other = map(_milliseconds, times[::-1] if choice == off else times)
        what = "an update's passes" if self._phase == "passes" else "the optimizer's step"
        self._note(
            method, noted, f"{'' if has_won else 'no gain, '}{own} for {what}, against {other}"
        )
        if wins or (choice == off and None not in self.gains):
            self._count_gain(method, choice == off, found, wins)
        if wins:
            for changed, value in challenge.set_up.items():
                changed.settle(value, changed.detail)
            if method.stage == Stage.PRECISION:
                self.look(m for m in self.methods if m.stage != Stage.PRECISION)

    def _count_gain(self, method: Autotuned, is_off: bool, found: Estimate, wins: bool) -> None:
        if is_off and not wins:
            self.gains[method] = found
        elif is_off and None not in self.gains:
            self.gains.pop(method, None)
        else:
            key = None if None in self.gains else method
            so_far = self.gains.get(key, Estimate(0.0, 0.0))
            error = math.hypot(so_far.error, found.error)
            self.gains[key] = Estimate(so_far.log_ratio - found.log_ratio, error)

    def _note(self, method: Autotuned, choice: Any, note: str) -> None:
        notes = self._notes.setdefault(method, {})
        is_usual = choice == method.choices[0]
        is_named = isinstance(choice, str) and len(method.choices) > 2 and not is_usual
        notes[repr(choice)] = f"{choice}: " * is_named + "usually faster; " * is_usual + note
        method.detail = "; ".join(notes.values())


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.{0 if seconds > 0.1 else 2}f} ms"
