"""How long `sooner compare` takes on a script, in plain runs of that script."""

import argparse
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import sooner
from benchmarks.harness import Results, describe_machine, table
from benchmarks.scripts import five_tasks

_EXAMPLE = Path(__file__).parents[2] / "examples" / "train.py"
# Each has its words after `python`, its usual length, its goal and its pattern.
_SCRIPTS = {
    "example": ([_EXAMPLE, "--epochs"], 8, "max", r"val_acc=(\S+)"),
    "gpt": ([five_tasks.__file__, "--task", "gpt", "--steps"], 1500, "min", r"loss=(\S+)"),
}


def _compare(name: str) -> dict[str, Any]:
    words, steps, goal, score = _SCRIPTS[name]
    command = [sys.executable, *words, "{steps}", "--seed", "{seed}"]
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        result = sooner.compare(command, steps=steps, goal=goal, score=score, out=folder)
        seconds = time.perf_counter() - start
    keys = ("recipe", "steps", "seed", "score", "seconds", "wall_seconds")
    runs = [{key: getattr(run, key) for key in keys} for run in result.runs]
    return {"verdict": result.verdict, "gain": result.gain, "seconds": seconds, "runs": runs}


def summary(measurements: dict[str, Any]) -> str:
    def row(name: str, found: dict[str, Any]) -> list[str]:
        runs = found["runs"]
        # From all plain runs, since the first may have been slow.
        pace = median(run["seconds"] / run["steps"] for run in runs if run["recipe"] == "plain")
        training = pace * runs[0]["steps"]
        whole = training + median(run["wall_seconds"] - run["seconds"] for run in runs)
        return [
            name,
            found["verdict"],
            f"{whole:.1f} s, {training:.1f} s",
            f"{found['seconds'] / whole:.1f}",
            f"{sum(run['seconds'] for run in runs) / training:.1f}",
        ]

    headings = ["Script", "Verdict", "A plain run, its training", "In plain runs", "In trainings"]
    return table(headings, [row(*entry) for entry in measurements.items()])


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.scripts.comparisons", None, __doc__)
    parser.add_argument("--out", type=Path, required=True, help="resumed if it exists")
    parser.add_argument("--only", nargs="+", choices=_SCRIPTS, default=list(_SCRIPTS))
    arguments = parser.parse_args()
    results = Results(arguments.out, describe_machine("cpu"))
    for name in arguments.only:
        results.measure(name, _compare, name)
    print(summary(results.measurements))


if __name__ == "__main__":
    main()
