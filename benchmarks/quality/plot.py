"""Draws the headline: python -m benchmarks.quality.plot RESULTS.json PICTURE.png"""

import json
import sys
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.quality.headline_tables import runs_of
from sooner.comparing.recipes import EQUAL_TIME

_PANELS = {
    "resnet": ("ResNet-20 on CIFAR-10", "test accuracy (%)"),
    "gpt": ("Small GPT on Python source", "test loss (lower is better)"),
}
_MARKS = {"fast": ("#d55e00", "*"), "tuned": ("#0072b2", "s"), "plain": ("#222222", "o")}
_MARKS |= {"expert": ("#cc79a7", "^"), "safe": ("#e69f00", "P"), EQUAL_TIME: ("#56b4e9", "v")}


def draw(measurements: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for axes, (name, (title, score)) in zip(figure.subplots(1, 2), _PANELS.items(), strict=True):
        for label, runs in runs_of(name, measurements).items():
            if label not in _MARKS:
                continue
            colour, shape = _MARKS[label]
            text = {EQUAL_TIME: "expert, as short as fast"}.get(label, label)
            times, scores = ([run[key] for run in runs] for key in ("seconds", "test"))
            axes.scatter(
                times, scores, 110 if label == "fast" else 40, colour, marker=shape, label=text
            )
        axes.set(title=title, xlabel="time of the whole run (s)", ylabel=score, xlim=(0, None))
        axes.grid(alpha=0.25)
        axes.legend(loc="center right", facecolor="#eeeeee", framealpha=1)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text())["measurements"], Path(sys.argv[2]))
