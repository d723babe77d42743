"""Decides which run comes next: a search for each recipe's length, then a test of the leader."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Protocol

from sooner.comparing.curves import Curve, Gain, Point, fit, gain_of, is_clearly_positive
from sooner.comparing.recipes import PLAIN, PLAIN_RECIPE, Recipe, without
from sooner.comparing.shortcut import LeaderFailed, Shortcut, Win, first_length
from sooner.comparing.trials import Trial
from sooner.errors import TaskError

_LEAST_TRIALS, _LEAST_NEW_SEEDS = 5, 3
# Runs near the estimate alternate around it, so that they also show the slope there.
_DITHER = 1.15
_LONGEST, _SHORTEST = 2, 1 / 32
_LEAST_GAIN = 1.03
# A recipe that is estimated to take this much longer than the best is not searched further.
_CLEARLY_SLOWER = 1.3
# A winner whose confirmed length is further off than this is confirmed again at the right one.
_LENGTH_TOLERANCE = 0.05
# On the time that the search leaves for the leader's test.
_MARGIN = 1.15
# After a clear win, the search goes on only if the budget has room for so many plain runs.
_RUNS_TO_SPARE = 25


class OutOfTime(Exception):
    """The budget does not cover the next run."""


class Runner(Protocol):
    @property
    def seconds_left(self) -> float: ...

    def remembers(self, recipe: Recipe, steps: int) -> bool:
        """Whether the run of seed 0 would come from the history, at no cost."""

    def run(self, name: str, recipe: Recipe, steps: int, seed: int, reserve: float) -> Trial:
        """Raises `OutOfTime` unless `reserve` seconds would be left afterwards."""


@dataclass
class Candidate:
    name: str
    recipe: Recipe
    first_steps: int
    trials: list[Trial] = field(default_factory=list)
    points: list[Point] = field(default_factory=list)
    # "searching", then "settled", "dropped" or "failed".
    state: str = "searching"
    curve: Curve | None = None
    gain: Gain | None = None
    # Its runs on new seeds, each with plain's at full length and at equal time.
    confirmations: list[tuple[Trial, Trial, Trial]] = field(default_factory=list)


class Study:
    def __init__(
        self, runner: Runner, recipes: dict[str, Recipe], steps: int, goal: str, seeds: int
    ) -> None:
        self._runner, self.steps, self.sign, self._seeds = (
            runner,
            steps,
            1 if goal == "max" else -1,
            seeds,
        )
        self.candidates = [Candidate(name, recipe, steps) for name, recipe in recipes.items()]
        self.plain: dict[int, Trial] = {}
        self.leader: Candidate | None = None
        # The shortcut's winner.
        self.early: tuple[Candidate, Win] | None = None
        self.unsettled: list[str] = []
        self._spent, self._is_on_shortcut = 0.0, True
        self._trials_each, self._new_seeds = (
            max(_LEAST_TRIALS, seeds + 2),
            max(_LEAST_NEW_SEEDS, seeds),
        )

    def conduct(self, *, leaves_methods_out: bool) -> None:
        self._within_budget(self._take_shortcut)
        self._is_on_shortcut = False
        if self.early is not None:
            has_time = self._runner.seconds_left >= _RUNS_TO_SPARE * self.plain_seconds
            if not (leaves_methods_out and has_time and self.early[0].trials[0].changing[1:]):
                return
        self._within_budget(self.search)
        if leaves_methods_out and not self.unsettled:
            self._leave_methods_out()
            self._within_budget(self.search)
        if open_ones := [repr(c.name) for c in self.candidates if c.state == "searching"]:
            self.unsettled = [
                f"The budget ended before the search did, for {', '.join(open_ones)}."
            ]
        # Only one is put to the test, so many recipes give chance no more tries than one does.
        while (leader := self._best()) is not None:
            self.leader = leader
            self._within_budget(self._confirm)
            if leader.state != "failed":
                return
        self.leader = None

    def _take_shortcut(self) -> None:
        def counted(trial: Trial) -> Trial:
            self._spent += trial.seconds
            return trial

        def run_plain(steps: int, seed: int) -> Trial:
            return counted(self._run_plain(steps, seed))

        self.plain[0] = run_plain(self.steps, 0)
        for candidate in self.candidates:
            if not (is_free := self._runner.remembers(candidate.recipe, self.steps)):
                candidate.first_steps = first_length(self.steps)
            self._try(candidate, 0, reserve=0.0)
            self._spent += 0 if is_free else candidate.trials[0].seconds
        if not (working := [c for c in self.candidates if c.state != "failed"]):
            return
        shortcut = Shortcut(run_plain, self.plain[0], self.sign, lambda: self._spent)
        leader = max(working, key=lambda candidate: shortcut.expected_gain(candidate.trials[0]))
        # Where "fast" changes nothing it is "safe", and which of the two leads is chance.
        applied = leader.trials[0].applied
        if applied and not leader.trials[0].changing:
            alike = (c for c in working if c.trials[0].applied == applied)
            leader = next((c for c in alike if c.recipe == {"level": "safe"}), leader)

        def run_leader(steps: int, seed: int) -> Trial:
            return counted(self._runner.run(leader.name, leader.recipe, steps, seed, 0.0))

        try:
            first = leader.trials[0]
            if shortcut.expected_gain(first) and (win := shortcut.test(run_leader, first)):
                self.early = leader, win
        except LeaderFailed as failure:
            leader.trials.append(failure.trial)
            leader.state = "failed"

    def _within_budget(self, phase: Callable[[], None]) -> None:
        try:
            phase()
        except OutOfTime:
            if phase == self._confirm:
                self.unsettled.append(
                    "The budget ended before the leader had run on all new seeds."
                )
            else:
                self.unsettled.append("The budget ended before the search did.")

    @property
    def plain_seconds(self) -> float:
        return statistics.median(trial.seconds for trial in self.plain.values())

    def _best(self) -> Candidate | None:
        rivals = [
            (c.curve.seconds, i)
            for i, c in enumerate(self.candidates)
            if c.curve and c.state != "failed" and self._has_matched(c)
        ]
        if not rivals or min(rivals)[0] * _LEAST_GAIN > self.plain_seconds:
            return None
        return self.candidates[min(rivals)[1]]

    def _has_matched(self, candidate: Candidate) -> bool:
        """Whether its estimate rests on a run that came near plain's score."""
        assert candidate.curve is not None
        return candidate.curve.steps <= _DITHER * max(point.steps for point in candidate.points)

    def _run_plain(self, steps: int, seed: int, reserve: float = 0.0) -> Trial:
        trial = self._runner.run(PLAIN, PLAIN_RECIPE, steps, seed, reserve)
        if trial.error is not None:
            raise TaskError(
                f"The plain run of {steps} steps failed: {trial.error}.\n{trial.traceback}".strip()
            )
        return trial

    def search(self) -> None:
        """In rounds of one run for each recipe, so that the machine's drift hits all alike."""
        while open_ones := [c for c in self.candidates if c.state == "searching"]:
            for candidate in open_ones:
                seed = len(candidate.trials) % self._seeds
                if seed not in self.plain:
                    self.plain[seed] = self._run_plain(
                        self.steps, seed, self.confirmation_seconds()
                    )
                self._try(candidate, seed, _MARGIN * self.confirmation_seconds())

    def _next_length(self, candidate: Candidate) -> int:
        if candidate.curve is None:
            return candidate.first_steps
        count = len(candidate.trials)
        steps = candidate.curve.steps * (_DITHER ** (-1) ** count if count > 2 else 1)
        length, tried = self._bounded(steps), {(t.steps, t.seed) for t in candidate.trials}
        while (length, count % self._seeds) in tried:
            length += 1
        return length

    def _bounded(self, steps: float) -> int:
        return max(1, round(min(max(steps, _SHORTEST * self.steps), _LONGEST * self.steps)))

    def length_for(self, candidate: Candidate) -> int:
        """At which it matches plain. Scores fall off steeply, so it stays near a tried length."""
        assert candidate.curve is not None
        shortest = min(point.steps for point in candidate.points) / _DITHER
        return self._bounded(max(candidate.curve.steps, shortest))

    def _seconds_for(self, candidate: Candidate) -> float:
        curve = candidate.curve
        assert curve is not None
        stretch: float = (self.length_for(candidate) / curve.steps) ** curve.elasticity
        return curve.seconds * stretch

    def _point(self, trial: Trial, plain: Trial) -> Point:
        return Point(trial.steps, self.sign * (trial.score - plain.score), trial.seconds)

    def _try(self, candidate: Candidate, seed: int, reserve: float) -> None:
        steps = self._next_length(candidate)
        trial = self._runner.run(candidate.name, candidate.recipe, steps, seed, reserve)
        candidate.trials.append(trial)
        if trial.error is not None:
            candidate.state = "failed"
            return
        candidate.points.append(self._point(trial, self.plain[seed]))
        candidate.curve = fit(candidate.points)
        if self._is_clear_loser(candidate, candidate.curve):
            candidate.state = "dropped"
        elif len(candidate.trials) >= self._trials_each:
            candidate.state = "settled"

    def _is_clear_loser(self, candidate: Candidate, curve: Curve) -> bool:
        """It took longer than the best for a worse score, or is far behind after three runs."""
        others = (c for c in self.candidates if c is not candidate and c.state != "failed")
        reached = (p.seconds for c in others for p in c.points if p.lead >= 0)
        best = min([self.plain_seconds, *reached])
        if len(candidate.points) >= 3 and curve.seconds > _CLEARLY_SLOWER * best:
            return True
        scores = [trial.score for trial in self.plain.values()]
        noise = 2 * statistics.stdev(scores) if len(scores) > 1 else math.inf
        return any(p.lead < -noise and p.seconds > _CLEARLY_SLOWER * best for p in candidate.points)

    def _leave_methods_out(self) -> None:
        leader = self._best()
        if leader is None or len(methods := leader.trials[0].changing) < 2:
            return
        taken = {candidate.name for candidate in self.candidates}
        self.candidates += [
            Candidate(name, without(leader.recipe, method), self.length_for(leader))
            for method in methods
            if (name := f"{leader.name} without {method}") not in taken
        ]

    def _set_up_seconds(self) -> float:
        """Of one run. The least seen, since the very first also waits for torch's import."""
        trials = [*self.plain.values(), *(t for c in self.candidates for t in c.trials)]
        return min(trial.wall_seconds - trial.seconds for trial in trials if trial.error is None)

    def confirmation_seconds(self) -> float:
        """What the leader's test would still take."""
        if (leader := self._best()) is None or leader.curve is None:
            return 0.0
        each = self.plain_seconds + 2 * leader.curve.seconds + 3 * self._set_up_seconds()
        return each * (self._new_seeds - len(leader.confirmations))

    def seconds_left(self) -> float | None:
        if not self.plain:
            return None
        if self._is_on_shortcut:  # if the case is clear
            return max(1.0, 5 - self._spent / self.plain_seconds) * self.plain_seconds
        runs = [self.plain_seconds] * (self._seeds - len(self.plain))
        for candidate in self.candidates:
            if candidate.state == "searching":
                seconds = self._seconds_for(candidate) if candidate.curve else self.plain_seconds
                runs += [seconds] * (self._trials_each - len(candidate.trials))
        searching = sum(runs) + len(runs) * self._set_up_seconds() if self.leader is None else 0
        return searching + self.confirmation_seconds()

    def _confirm(self) -> None:
        leader = self.leader
        assert leader is not None
        steps, share = self.length_for(leader), self._seconds_for(leader) / self.plain_seconds
        self._run_on_new_seeds(leader, steps, share)
        if self.winner is None or leader.gain is None:
            return
        # The verdict advises only a length that has been run.
        if abs((matching := self._bounded(leader.gain.steps)) / steps - 1) > _LENGTH_TOLERANCE:
            again = replace(leader, confirmations=[])
            self._run_on_new_seeds(again, matching, 1 / leader.gain.ratio)
            leader.confirmations, leader.gain = again.confirmations, again.gain
            leader.state = again.state

    def _run_on_new_seeds(self, leader: Candidate, steps: int, share_of_time: float) -> None:
        assert leader.curve is not None
        equal_steps = max(1, round(self.steps * share_of_time))
        for seed in range(self._seeds, self._seeds + self._new_seeds):
            plain = self._run_plain(self.steps, seed)
            trial = self._runner.run(leader.name, leader.recipe, steps, seed, 0.0)
            if trial.error is not None:
                leader.trials.append(trial)
                leader.state, leader.gain = "failed", None
                return
            leader.confirmations.append((trial, plain, self._run_plain(equal_steps, seed)))
            if len(leader.confirmations) > 1:
                points = [self._point(own, plain) for own, plain, _ in leader.confirmations]
                plain_seconds = [plain.seconds for _, plain, _ in leader.confirmations]
                leader.gain = gain_of(leader.curve, points, plain_seconds)

    def beats_equal_time(self, candidate: Candidate) -> bool:
        pairs = candidate.confirmations
        return is_clearly_positive(
            [self.sign * (own.score - short.score) for own, _, short in pairs]
        )

    def plain_could_be_shorter(self, candidate: Candidate) -> bool:
        """Whether plain, at equal time, ends within its own spread of the full run."""
        full = [plain.score for _, plain, _ in candidate.confirmations]
        short = statistics.fmean(run.score for _, _, run in candidate.confirmations)
        return self.sign * (statistics.fmean(full) - short) <= statistics.stdev(full)

    @property
    def winner(self) -> Candidate | None:
        leader = self.leader
        if leader is None or leader.gain is None or not self.beats_equal_time(leader):
            return None
        return leader if leader.gain.low > 1 and leader.gain.ratio > _LEAST_GAIN else None
