"""Ordinary training loops of many kinds, each run plain, at level "safe" and at level "fast"."""

from benchmarks.convergence import control, generative, held_out, language, regression, vision
from benchmarks.convergence.kinds import KINDS

__all__ = ["KINDS", "control", "generative", "held_out", "language", "regression", "vision"]
