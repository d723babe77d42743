"""Runs the convergence suite and prints its tables. It fails if a level makes any loop worse."""

import argparse
import inspect
import math
import statistics
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.convergence import KINDS, arms
from benchmarks.harness import Results, describe_machine, table
from benchmarks.whole_runs import spread
from sooner.methods import REGISTRY
from sooner.methods.fewer_steps.advice import share_of_usual_steps

Runs = list[dict[str, Any]]

_FAST_ONLY = [name for name, method in REGISTRY.items() if method.levels == ("fast",)]
_HEADINGS = ["Loop", "Score", "Plain", '"safe"', '"fast"', "Seeds in bfloat16"]
_HEADINGS += ['"safe" against plain', '"fast" against "safe"', '"fast" applied']
_SHORTER_HEADINGS = ["Loop", "Steps", "Plain", "Advised steps", '"fast"', "Against plain"]


def _scores(runs: Runs) -> list[float]:
    return [run["score"] for run in runs]


def _spread(runs: Runs) -> str:
    size = abs(statistics.fmean(_scores(runs)))
    if not 0 < size < math.inf:
        return str(size)
    return spread(_scores(runs), max(0, 3 - math.floor(math.log10(size))))


def _applied(runs: Runs) -> list[str]:
    return [name for name in _FAST_ONLY if any(name in run["applied"] for run in runs)]


def _row(name: str, runs: dict[str, Runs]) -> list[str]:
    kind = KINDS[name]
    plain, safe, fast = (_scores(runs[arm]) for arm in arms.ARMS)
    return [
        kind.title,
        f"{kind.metric} {'↑' if kind.goal == 'max' else '↓'}",
        *(_spread(runs[arm]) for arm in arms.ARMS),
        f"{sum('bfloat16' in run['applied'] for run in runs['safe'])} of {kind.seeds}",
        arms.verdict(safe, plain, kind.goal),
        arms.verdict(fast, safe, kind.goal),
        ", ".join(_applied(runs["fast"])).replace("_", " ") or "nothing",
    ]


def _shorter_rows(name: str, runs: dict[str, Runs], results: Results) -> list[list[Any]]:
    """Follows the report's advice, for a loop whose length can be set."""
    kind = KINDS[name]
    usual = inspect.signature(kind.train).parameters.get("steps")
    share = share_of_usual_steps(_applied(runs["fast"]), usual.default) if usual else 1
    if share == 1:
        return []
    steps, run = round(share * usual.default), partial(arms.run, bfloat16=False)
    shorter = [
        results.measure(f"{name}/fast in {steps} steps/{seed}", run, name, "fast", seed, steps)
        for seed in range(kind.seeds)
    ]
    verdict = arms.verdict(_scores(shorter), _scores(runs["plain"]), kind.goal)
    return [[kind.title, usual.default, _spread(runs["plain"]), steps, _spread(shorter), verdict]]


def main(words: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.convergence", description=__doc__)
    parser.add_argument("kinds", nargs="*", help=f"any of {', '.join(KINDS)} (default: all)")
    default = Path(__file__).parents[1] / "scratch" / "convergence.json"
    parser.add_argument("--out", type=Path, default=default, help="resumed if it exists")
    arguments = parser.parse_args(words)
    if unknown := set(arguments.kinds) - set(KINDS):
        parser.error(f"unknown kind {unknown.pop()!r}; choose from {', '.join(KINDS)}")
    torch.set_num_threads(1)
    results, rows, shorter = Results(arguments.out, describe_machine("cpu")), [], []
    for name in arguments.kinds or KINDS:
        runs = {
            arm: [
                results.measure(f"{name}/{arm}/{seed}", arms.run, name, arm, seed)
                for seed in range(KINDS[name].seeds)
            ]
            for arm in arms.ARMS
        }
        rows.append(_row(name, runs))
        shorter += _shorter_rows(name, runs, results)
    print(f"\n{table(_HEADINGS, rows)}\n\n{table(_SHORTER_HEADINGS, shorter)}")
    print(f"\nSaved in {results.path}")
    return any("worse" in row for row in rows + shorter)


if __name__ == "__main__":
    sys.exit(main())
