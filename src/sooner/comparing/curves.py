"""Estimates, from a few noisy runs, how long a recipe must train to match plain."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

# Runs count less the further their length is from the estimate, on a scale of logarithms.
_BANDWIDTH = 0.5
_LONGEST_LEAP = math.log(2)
# A run that overshoots is credited with no more than this: the curve beyond is unknown.
MOST_CREDIT = math.log(1.5)
_CONFIDENCE = 0.95


@dataclass(frozen=True)
class Point:
    steps: int
    # Its score less that of the plain run with the same seed, with more being better.
    lead: float
    seconds: float


@dataclass(frozen=True)
class Curve:
    """Near the length `steps`, at which the lead is zero."""

    steps: float
    seconds: float
    # How the lead, and the logarithm of the time, grow with the logarithm of the length.
    slope: float
    slope_error: float
    elasticity: float


def _line(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> tuple[float, float, float]:
    """The weighted means of x and y, and the slope."""
    centre, level = np.average(x, weights=weights), np.average(y, weights=weights)
    spread = float(weights @ (x - centre) ** 2)
    slope = float(weights @ ((x - centre) * (y - level))) / spread if spread > 1e-12 else 0.0
    return float(centre), float(level), slope


def fit(points: Sequence[Point]) -> Curve:
    x, leads = np.log([p.steps for p in points]), np.array([p.lead for p in points])
    weights = np.ones(len(x))
    for _ in range(4):
        centre, level, slope = _line(x, leads, weights)
        # If longer runs have shown no gain, the search goes on at one end.
        root = centre - level / slope if slope > 0 else math.copysign(math.inf, -level or -1)
        root = min(max(root, x.min() - _LONGEST_LEAP), x.max() + _LONGEST_LEAP / 2)
        weights = np.exp(-0.5 * ((x - root) / _BANDWIDTH) ** 2) + 1e-3
    centre, level, slope = _line(x, leads, weights)
    residuals, offsets = leads - level - slope * (x - centre), weights * (x - centre)
    noise = math.sqrt(np.average(residuals**2, weights=weights) * len(x) / max(1, len(x) - 2))
    spread = float(offsets @ (x - centre))
    error = noise * float(np.linalg.norm(offsets)) / spread if spread > 1e-12 else math.inf
    centre, log_seconds, elasticity = _line(x, np.log([p.seconds for p in points]), weights)
    elasticity = min(max(elasticity, 0.2), 1.0) if spread > 1e-12 else 1.0
    seconds = math.exp(log_seconds + elasticity * (root - centre))
    return Curve(math.exp(root), seconds, slope, error, elasticity)


@dataclass(frozen=True)
class Gain:
    """How many times sooner, with its 95% interval, and the length that matches plain."""

    ratio: float
    low: float
    high: float
    steps: int


def margin_of(values: Sequence[float]) -> float:
    """Half the width of the interval of their mean, by Student's t."""
    factor = float(stats.t.ppf((1 + _CONFIDENCE) / 2, len(values) - 1))
    return factor * statistics.stdev(values) / math.sqrt(len(values))


def is_clearly_positive(values: Sequence[float]) -> bool:
    return statistics.fmean(values) > margin_of(values)


def gain_of(curve: Curve, points: Sequence[Point], plain_seconds: Sequence[float]) -> Gain | None:
    """From runs of one length on new seeds. None if the score does not grow with the length.

    A lead in score is turned into the steps that it is worth, so that the interval holds the noise
    of the scores as well as that of the times.
    """
    if curve.slope <= 0:
        return None
    credits = [min(point.lead / curve.slope, MOST_CREDIT) for point in points]
    gains = [
        math.log(plain / point.seconds) + curve.elasticity * credit
        for plain, point, credit in zip(plain_seconds, points, credits, strict=True)
    ]
    mean, credit = statistics.fmean(gains), statistics.fmean(credits)
    from_slope = 2 * abs(credit) * min(curve.slope_error / curve.slope, 5) if credit else 0.0
    margin = math.hypot(margin_of(gains), from_slope)
    ratio, low, high = (math.exp(min(max(mean + side * margin, -9), 9)) for side in (0, -1, 1))
    return Gain(ratio, low, high, max(1, round(points[0].steps * math.exp(min(-credit, 2)))))
