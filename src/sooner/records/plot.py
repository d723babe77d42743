"""Runs' curves against time, as text and as a picture. Each run goes by its number in the table."""

import bisect
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from sooner.errors import printable
from sooner.records.record import Record
from sooner.records.words import duration

_ROWS, _LABEL_WIDTH = 12, 10


@dataclass(frozen=True)
class Curves:
    name: str
    # By the run's number: pairs of seconds and value.
    lines: dict[int, list[tuple[float, float]]]


def curves_of(records: Mapping[int, Record]) -> list[Curves]:
    """The training loss and the score, for the runs that have them."""
    losses = {
        number: [(p.seconds, p.loss) for p in record.curve if p.loss is not None]
        for number, record in records.items()
    }
    scores = {n: [(s.seconds, s.value) for s in record.scores] for n, record in records.items()}
    found = [
        Curves(name, {number: line for number, line in lines.items() if line})
        for name, lines in (("training loss", losses), ("score", scores))
    ]
    return [curves for curves in found if curves.lines]


def as_text(curves: Curves, width: int) -> str:
    """A run is drawn with its number's last digit. Later runs cover earlier ones."""
    columns = max(20, width - _LABEL_WIDTH - 2)
    end = max(seconds for line in curves.lines.values() for seconds, _ in line) or 1.0
    heights = {number: _resampled(line, end, columns) for number, line in curves.lines.items()}
    values = [value for line in heights.values() for value in line.values()]
    low, high = min(values), max(values)
    grid = [[" "] * columns for _ in range(_ROWS)]
    for number, line in heights.items():
        for column, value in line.items():
            # In halves, since the difference of two huge losses may overflow.
            share = (high / 2 - value / 2) / (high / 2 - low / 2 or 1)
            grid[round(share * (_ROWS - 1))][column] = str(number % 10)
    labels = [f"{high:.4g}", *[""] * (_ROWS - 2), f"{low:.4g}"]
    rows = [
        f"{label:>{_LABEL_WIDTH}} |{''.join(row)}".rstrip()
        for label, row in zip(labels, grid, strict=True)
    ]
    margin = " " * (_LABEL_WIDTH + 1)
    axis = [f"{margin}+{'-' * columns}", f"{margin}0{duration(end):>{columns}}"]
    return "\n".join([f"{curves.name.capitalize()} against time:", *rows, *axis])


def _resampled(line: list[tuple[float, float]], end: float, columns: int) -> dict[int, float]:
    known = {round(seconds / end * (columns - 1)): value for seconds, value in sorted(line)}
    places = list(known)
    for column in set(range(places[0], places[-1])) - set(places):
        after = bisect.bisect(places, column)
        left, right = places[after - 1 : after + 1]
        share = (column - left) / (right - left)
        known[column] = (1 - share) * known[left] + share * known[right]
    return known


def save(all_curves: list[Curves], records: Mapping[int, Record], path: Path) -> None:
    from matplotlib.figure import Figure  # on use, since it takes half a second

    figure = Figure(figsize=(5.2 * len(all_curves), 3.6), layout="constrained")
    for place, curves in enumerate(all_curves, 1):
        axes = figure.add_subplot(1, len(all_curves), place, xlabel="time (s)", ylabel=curves.name)
        for number, line in curves.lines.items():
            seconds, values = zip(*line, strict=True)
            label, marker = (
                f"{number}: {printable(records[number].level)}",
                "o" if len(line) < 30 else "",
            )
            axes.plot(seconds, values, label=label, marker=marker, color=f"C{number % 10}")
        for text in axes.legend().get_texts():
            text.set_parse_math(False)
        axes.grid(alpha=0.25)
    figure.savefig(path, dpi=150)
