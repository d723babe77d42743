"""Runs the convergence suite and prints its tables. Fails unless each level is shown harmless."""

import argparse
import sys
from functools import partial
from pathlib import Path

import torch

from benchmarks.convergence import KINDS, arms, tables
from benchmarks.harness import Results, describe_machine


def _measure(name: str, results: Results) -> list[str]:
    """Returns its verdicts."""
    seeds = range(KINDS[name].seeds)
    for arm in arms.ARMS:
        for seed in seeds:
            results.measure(f"{name}/{arm}/{seed}", arms.run, name, arm, seed)
    verdicts = list(tables.verdicts(name, results.measurements).values())
    if lengths := tables.usual_and_advised_steps(name, results.measurements):
        steps, run = lengths[1], partial(arms.run, bfloat16=False)
        for seed in seeds:
            results.measure(f"{name}/fast in {steps} steps/{seed}", run, name, "fast", seed, steps)
        verdicts.append(tables.verdict_on_advice(name, steps, results.measurements))
    return verdicts


def main(words: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.convergence", description=__doc__)
    parser.add_argument("kinds", nargs="*", help=f"any of {', '.join(KINDS)} (default: all)")
    default = Path(__file__).parents[1] / "scratch" / "convergence.json"
    parser.add_argument("--out", type=Path, default=default, help="resumed if it exists")
    arguments = parser.parse_args(words)
    if unknown := set(arguments.kinds) - set(KINDS):
        parser.error(f"unknown kind {unknown.pop()!r}; choose from {', '.join(KINDS)}")
    torch.set_num_threads(1)
    results, names = Results(arguments.out, describe_machine("cpu")), arguments.kinds or KINDS
    verdicts = [verdict for name in names for verdict in _measure(name, results)]
    text = "\n\n".join(
        make(names, results.measurements)
        for make in (tables.at_equal_steps, tables.at_advised_steps)
    )
    print(f"\n{text}\n\nSaved in {results.path}")
    return not {arms.WORSE, arms.NOT_SHOWN}.isdisjoint(verdicts)


if __name__ == "__main__":
    sys.exit(main())
