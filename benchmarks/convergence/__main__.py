"""Runs the convergence suite and prints its table. It fails if a level makes any loop worse."""

import argparse
import math
import statistics
import sys
from pathlib import Path
from typing import Any

import torch

from benchmarks.convergence import KINDS, arms
from benchmarks.harness import Results, describe_machine, table
from benchmarks.whole_runs import spread
from sooner.methods import REGISTRY

_FAST_ONLY = [name for name, method in REGISTRY.items() if method.levels == ("fast",)]
_HEADINGS = ["Loop", "Score", "Plain", '"safe"', '"fast"', "In bfloat16"]
_HEADINGS += ['"safe" against plain', '"fast" against "safe"', '"fast" applied']


def _row(name: str, runs: dict[str, list[dict[str, Any]]]) -> list[str]:
    kind = KINDS[name]
    scores = {arm: [run["score"] for run in runs[arm]] for arm in arms.ARMS}
    digits = max(0, 3 - math.floor(math.log10(abs(statistics.fmean(scores["plain"])))))
    applied = [m for m in _FAST_ONLY if any(m in run["applied"] for run in runs["fast"])]
    return [
        kind.title,
        f"{kind.metric} {'↑' if kind.goal == 'max' else '↓'}",
        *(spread(scores[arm], digits) for arm in arms.ARMS),
        f"{sum('bfloat16' in run['applied'] for run in runs['safe'])} of {kind.seeds}",
        arms.verdict(scores["safe"], scores["plain"], kind.goal),
        arms.verdict(scores["fast"], scores["safe"], kind.goal),
        ", ".join(applied) or "nothing",
    ]


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.convergence", description=__doc__)
    parser.add_argument("kinds", nargs="*", help=f"any of {', '.join(KINDS)} (default: all)")
    default = Path(__file__).parents[1] / "scratch" / "convergence.json"
    parser.add_argument("--out", type=Path, default=default, help="resumed if it exists")
    arguments = parser.parse_args()
    if unknown := set(arguments.kinds) - set(KINDS):
        parser.error(f"unknown kind {unknown.pop()!r}; choose from {', '.join(KINDS)}")
    torch.set_num_threads(1)
    results, rows = Results(arguments.out, describe_machine("cpu")), []
    for name in arguments.kinds or KINDS:
        runs = {
            arm: [
                results.measure(f"{name}/{arm}/{seed}", arms.run, name, arm, seed)
                for seed in range(KINDS[name].seeds)
            ]
            for arm in arms.ARMS
        }
        rows.append(_row(name, runs))
    print(f"\n{table(_HEADINGS, rows)}\n\nSaved in {results.path}")
    return any("worse" in row for row in rows)


if __name__ == "__main__":
    sys.exit(main())
