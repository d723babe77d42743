"""Compares two set-ups from the times of updates on which they take turns."""

import itertools
import math
import statistics
from typing import NamedTuple

_NORMAL = statistics.NormalDist()
# What is assumed of the noise in a pair's log ratio before any is seen, and its weight in pairs.
_USUAL_NOISE, _NOISE_WEIGHT = 0.05, 1
# How firmly time is taken to be proportional to a batch's size until the pairs show otherwise.
_SLOPE_WEIGHT = 0.05
_LEAST_PAIRS, _MOST_PAIRS = 4, 48
_NEGLIGIBLE_ERROR = 0.005
_OUTLIER_DEVIATIONS = 3.5
# More noise than this in a pair comes from other processes, which only ever slow an update down.
# Then this share of each side's updates, the quickest, is compared as well.
_BUSY_MACHINE, _QUICKEST = 0.15, 0.3


class Sample(NamedTuple):
    is_challenger: bool
    log_seconds: float
    log_size: float


class Estimate(NamedTuple):
    """The log of the challenger's time over the incumbent's, and its standard error."""

    log_ratio: float
    error: float


class Trial:
    """The turns go A B B A A B…, so that a machine that drifts hits both alike."""

    def __init__(self) -> None:
        self._samples: list[Sample] = []

    @property
    def is_challengers_turn(self) -> bool:
        return len(self._samples) % 4 in (0, 3)

    @property
    def pairs(self) -> int:
        return len(self._samples) // 2

    def add(self, seconds: float, size: int) -> None:
        sample = Sample(self.is_challengers_turn, math.log(max(seconds, 1e-9)), math.log(size))
        self._samples.append(sample)

    @property
    def incumbent_seconds(self) -> float:
        times = (sample.log_seconds for sample in self._samples if not sample.is_challenger)
        return math.exp(statistics.median(times))

    def estimate(self) -> Estimate:
        neighbours = [
            (
                b.log_seconds - a.log_seconds,
                b.log_size - a.log_size,
                b.is_challenger - a.is_challenger,
            )
            for a, b in itertools.pairwise(self._samples)
        ]
        pairs = [(sign * time, sign * size) for time, size, sign in neighbours if sign]
        # Two updates in a row with one set-up differ by noise and by their batches alone.
        repeats = [(time, size) for time, size, sign in neighbours if not sign]
        slope = _slope(_centred(pairs) + repeats)
        differences = [time - slope * size for time, size in pairs]
        middle = statistics.median(differences)
        residuals = [d - middle for d in differences] + [t - slope * s for t, s in repeats]
        # An update that met a checkpoint or a garbage collection must not decide.
        limit = _OUTLIER_DEVIATIONS * max(1.5 * statistics.median(map(abs, residuals)), 0.01)
        clipped = [max(-limit, min(limit, residual)) for residual in residuals]
        freedom = _NOISE_WEIGHT + len(clipped) - 1
        variance = (_NOISE_WEIGHT * _USUAL_NOISE**2 + sum(r * r for r in clipped)) / freedom
        # Student's wider tails, since the noise itself is known from few samples.
        widening = 1 + 4 / freedom
        mean = middle + statistics.fmean(clipped[: len(pairs)])
        if variance > _BUSY_MACHINE**2:
            mean = (mean + self._quickest(True, slope) - self._quickest(False, slope)) / 2
        return Estimate(mean, widening * math.sqrt(variance / len(pairs)))

    def _quickest(self, is_challenger: bool, slope: float) -> float:
        own = (sample for sample in self._samples if sample.is_challenger == is_challenger)
        times = sorted(sample.log_seconds - slope * sample.log_size for sample in own)
        return statistics.fmean(times[: max(1, round(_QUICKEST * len(times)))])

    def is_over(self, margin: float, remaining_updates: float) -> bool:
        """Whether another pair would cost more than knowing the winner better could still gain.

        The challenger wins if the log ratio is below `margin`.
        """
        if len(self._samples) % 2 or self.pairs < _LEAST_PAIRS:
            return False
        log_ratio, error = self.estimate()
        z = abs(log_ratio - margin) / error
        expected_regret = error * (_NORMAL.pdf(z) - z * _NORMAL.cdf(-z))
        cost_of_a_pair = math.expm1(abs(log_ratio))
        # A quarter, since the decision takes several more pairs to change.
        is_worth_more = expected_regret * remaining_updates > cost_of_a_pair / 4
        return not is_worth_more or error < _NEGLIGIBLE_ERROR or self.pairs >= _MOST_PAIRS


def _centred(points: list[tuple[float, float]]) -> list[tuple[float, float]]:
    time, size = map(statistics.fmean, zip(*points, strict=True))
    return [(t - time, s - size) for t, s in points]


def _slope(points: list[tuple[float, float]]) -> float:
    """Of log time against log size."""
    together = _SLOPE_WEIGHT + sum(time * size for time, size in points)
    return min(2.0, max(0.0, together / (_SLOPE_WEIGHT + sum(size * size for _, size in points))))
