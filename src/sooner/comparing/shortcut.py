"""Settles a clear case in the time of about five plain runs. The full search takes the rest.

Each recipe runs once. Only one that then looks clearly sooner runs again, on new seeds, and it
wins on stricter terms than in the search, so that the two together seldom name a false winner.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from scipy import stats

from sooner.comparing.curves import MOST_CREDIT, Gain, is_clearly_positive, margin_of
from sooner.comparing.trials import Trial

_LEAST_GAIN, _MOST_PLAIN_RUNS = 1.2, 5.8
_LEAST_RUNS, _MOST_RUNS = 2, 4
# The chance that a recipe which is no better than plain seems so, and the interval's.
_FALSE_WIN, _CONFIDENCE = 0.01, 0.95
_LENGTH_TOLERANCE, _NEARLY, _LONGEST_LEAP = 0.04, 0.99, math.log(2)

# Makes a run of a length and a seed.
Run = Callable[[int, int], Trial]


class LeaderFailed(Exception):
    def __init__(self, trial: Trial) -> None:
        self.trial = trial


@dataclass(frozen=True)
class Win:
    gain: Gain
    # The winner's runs at the length to use, and plain's at full length and at equal time.
    own: list[Trial]
    plain: list[Trial]
    equal_time: list[Trial]


def first_length(steps: int) -> int:
    """A recipe that saves a third of the steps matches plain here."""
    return max(1, min(steps - 1, round(steps * 2 / 3)))


@dataclass(frozen=True)
class _Fit:
    """Two parallel lines, plain's and the leader's."""

    slope: float
    gap: float
    gap_error: float
    noise: float
    freedom: int

    @classmethod
    def of(cls, x: Sequence[float], y: Sequence[float], is_leader: Sequence[bool]) -> "_Fit":
        design = np.column_stack([np.ones(len(x)), np.log(x), is_leader])
        inverse, freedom = np.linalg.pinv(design), len(x) - 3
        _, slope, gap = coefficients = inverse @ np.array(y)
        noise = float(np.linalg.norm(y - design @ coefficients)) / math.sqrt(freedom)
        return cls(slope, gap, noise * float(np.linalg.norm(inverse[2])), noise, freedom)

    def margin(self, runs: int) -> float:
        """Of the difference between the mean of so many runs and a single one."""
        factor = float(stats.t.ppf((1 + _CONFIDENCE) / 2, self.freedom))
        return factor * self.noise * math.sqrt(1 + 1 / runs)


class Shortcut:
    """`spent` gives the seconds of all runs so far."""

    def __init__(self, plain: Run, full: Trial, sign: int, spent: Callable[[], float]) -> None:
        self._plain, self._full, self._sign, self._spent = plain, full, sign, spent
        self._short = short = plain(first_length(full.steps), 0)
        # What a length's logarithm is worth in score, near the score to reach.
        self._slope = -self._lead(short) / math.log(full.steps / short.steps)

    def _lead(self, trial: Trial) -> float:
        return self._sign * (trial.score - self._full.score)

    def _plain_beside(self, first: Trial) -> Trial:
        return self._full if first.steps == self._full.steps else self._short

    def _is_only_faster(self, first: Trial) -> bool:
        speed = self._plain_beside(first).seconds / first.seconds
        return not first.changing and speed >= _LEAST_GAIN

    def expected_gain(self, first: Trial) -> float:
        """From a recipe's first run. Anything below `_LEAST_GAIN` counts as none."""
        if self._is_only_faster(first):
            return self._plain_beside(first).seconds / first.seconds
        gain = self._full.seconds / first.seconds * first.steps / self._matching([first])
        return gain if gain >= _LEAST_GAIN else 0.0

    def _matching(self, runs: Sequence[Trial]) -> float:
        """The length that reaches plain's score. Runs that came near it count most."""
        logarithms, weights = [], []
        for run in runs:
            lead = self._lead(run)
            spare = lead / self._slope if self._slope > 0 else math.copysign(math.inf, lead)
            spare = min(max(spare, -_LONGEST_LEAP), _LONGEST_LEAP)
            logarithms.append(math.log(run.steps) + min(-spare, self._log_share_needed(run)))
            weights.append(1 / (0.1 + abs(spare)) ** 2)
        return math.exp(np.average(logarithms, weights=weights))

    def _log_share_needed(self, run: Trial) -> float:
        """A run whose printed scores stayed past plain's from some time on needs no longer."""
        marks = reversed(run.history)
        good = list(
            itertools.takewhile(lambda m: self._sign * (m[1] - self._full.score) >= 0, marks)
        )
        return math.log(good[-1][0] / run.seconds) if good[1:] and good[-1][0] > 0 else math.inf

    def test(self, leader: Run, first: Trial) -> Win | None:
        def run(steps: int, seed: int) -> Trial:
            if (trial := leader(steps, seed)).error is not None:
                raise LeaderFailed(trial)
            return trial

        test = self._test_speed if self._is_only_faster(first) else self._test_length
        win = test(run, first)
        return win if win and win.gain.low > 1 and win.gain.ratio >= _LEAST_GAIN else None

    def _test_speed(self, leader: Run, first: Trial) -> Win | None:
        """The algorithm is plain's, so it only has to be faster and to score no clearly worse."""
        steps, pairs = self._full.steps, [(first, self._plain_beside(first))]
        for seed in (0, 1) if first.steps < steps else (1, 2):
            pairs.append((leader(steps, seed), self._plain(steps, seed) if seed else self._full))
        if is_clearly_positive([self._sign * (plain.score - own.score) for own, plain in pairs]):
            return None
        speeds = [math.log(plain.seconds / own.seconds) for own, plain in pairs]
        mean, margin = fmean(speeds[1:]), margin_of(speeds) * math.sqrt(3 / 2)
        gain = Gain(math.exp(mean), math.exp(mean - margin), math.exp(mean + margin), steps)
        return Win(gain, [own for own, _ in pairs[1:]], [plain for _, plain in pairs[1:]], [])

    def _test_length(self, leader: Run, first: Trial) -> Win | None:
        runs, full = [first], self._full
        equal_steps = round(full.steps / self.expected_gain(first))
        equal = self._plain(max(1, min(equal_steps, full.steps - 1)), 1)
        for seed in range(1, _MOST_RUNS + 1):
            length, matching = self._length_to_use(runs), self._matching(runs)
            wanted, pace = math.ceil(_NEARLY * matching), runs[-1].seconds / runs[-1].steps
            # A coarse unit is rounded down if a longer run has done, or would gain nothing.
            if length or _LEAST_GAIN * wanted * pace > full.seconds:
                wanted = max(1, round(matching))
            if seed > _LEAST_RUNS and length is not None:
                is_late = self._spent() + wanted * pace > _MOST_PLAIN_RUNS * full.seconds
                if is_late or length <= wanted * (1 + _LENGTH_TOLERANCE):
                    break
            if wanted * pace > full.seconds:
                return None
            runs.append(leader(wanted, seed))
        if (length := self._length_to_use(runs)) is None:
            return None
        everyone = [full, self._short, equal, *runs]
        leads, is_leader = list(map(self._lead, everyone)), [False] * 3 + [True] * len(runs)
        in_time = _Fit.of([run.seconds for run in everyone], leads, is_leader)
        if in_time.gap <= stats.t.ppf(1 - _FALSE_WIN, in_time.freedom) * in_time.gap_error:
            return None
        own, lengths = [r for r in runs if r.steps == length], [run.steps for run in everyone]
        scores = _Fit.of(lengths, leads, is_leader)
        times = _Fit.of(lengths, [math.log(run.seconds) for run in everyone], is_leader)
        return Win(self._gain(own, scores, times), own, [full], [equal])

    def _length_to_use(self, runs: Sequence[Trial]) -> int | None:
        """The verdict advises only a length that has been run on a new seed."""
        least = self._matching(runs) * (1 - _LENGTH_TOLERANCE)
        return min((run.steps for run in runs[1:] if run.steps >= least), default=None)

    def _gain(self, own: Sequence[Trial], scores: _Fit, times: _Fit) -> Gain:
        """A score below plain's counts as the steps that it would cost to make up."""

        def worth(lead: float) -> float:
            steps = lead / scores.slope if scores.slope > 0 else math.copysign(math.inf, lead)
            return min(max(steps, -9), MOST_CREDIT)

        lead, doubt = fmean(map(self._lead, own)), scores.margin(len(own))
        credit, slack = min(0, worth(lead)), times.margin(len(own))
        mean = math.log(self._full.seconds / fmean(run.seconds for run in own)) + credit
        low = mean - math.hypot(credit - min(0, worth(lead - doubt)), slack)
        high = mean + math.hypot(worth(lead + doubt) - credit, slack)
        return Gain(math.exp(mean), math.exp(low), math.exp(high), own[0].steps)
