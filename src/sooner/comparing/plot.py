"""Draws each run's score against its time."""

import itertools
from typing import NamedTuple

from matplotlib.figure import Figure

from sooner.comparing.comparison import Comparison
from sooner.comparing.recipes import PLAIN

# Okabe and Ito's colours, each with a shape, so that no reader depends on colour alone.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_SHAPES = (("s", "■"), ("^", "▲"), ("D", "◆"), ("v", "▼"), ("*", "★"))


class Mark(NamedTuple):
    colour: str
    # For matplotlib, and as a character.
    shape: str
    sign: str


_PLAIN_MARK = Mark("#222222", "o", "●")


def marks(comparison: Comparison) -> dict[str, Mark]:
    colours, shapes = itertools.cycle(_COLOURS), itertools.cycle(_SHAPES)
    return {
        name: _PLAIN_MARK if name == PLAIN else Mark(next(colours), *next(shapes))
        for name in dict.fromkeys(run.recipe for run in comparison.runs if run.error is None)
    }


def score_against_time(comparison: Comparison) -> Figure:
    """Without a legend, since matplotlib would read a user's names as formulas."""
    figure = Figure(figsize=(4.8, 3.4), layout="constrained")
    better = "higher" if comparison.goal == "max" else "lower"
    axes = figure.add_subplot(xlabel="time (s)", ylabel=f"score ({better} is better)")
    for name, (colour, shape, _) in marks(comparison).items():
        runs = [run for run in comparison.runs if run.recipe == name and run.error is None]
        seconds, scores = [run.seconds for run in runs], [run.score for run in runs]
        axes.scatter(seconds, scores, c=colour, marker=shape, alpha=0.8, label=name)
        for run in runs:
            if run.history:
                axes.plot(*zip(*run.history, strict=True), color=colour, linewidth=1)
    for arm in comparison.arms[:1]:
        if arm.name == PLAIN and arm.score is not None:
            axes.axhline(arm.score, color=_PLAIN_MARK.colour, linestyle="--", linewidth=1)
    axes.set_xlim(left=0)
    axes.grid(alpha=0.25)
    return figure
