"""Trains many architectures at each level, and checks that they learn, resume and can leave."""

from typing import Any

from benchmarks.harness import Options, Results, table
from benchmarks.zoo.checks import LEVELS, check
from benchmarks.zoo.specimens import SPECIMENS
from sooner.methods import REGISTRY
from sooner.transforms.base import Transform

_TIMED = {name for name, kind in REGISTRY.items() if issubclass(kind, Transform)}


def run(results: Results, options: Options) -> str:
    faults = []
    for name in list(SPECIMENS)[:: 12 if options.quick else 1]:
        for level in LEVELS:
            outcome = results.measure(f"zoo/{name}/{level}", check, name, level, options)
            faults += [f"{name}, {level}: {fault}" for fault in outcome["faults"]]
    if faults:
        raise SystemExit("\n".join([summary(results.measurements), *faults]))
    return summary(results.measurements)


def summary(measurements: dict[str, Any]) -> str:
    rows = [
        [name, *(_cell(level, measurements[f"zoo/{name}/{level}"]) for level in LEVELS)]
        for name in SPECIMENS
        if all(f"zoo/{name}/{level}" in measurements for level in LEVELS)
    ]
    return table(["Architecture", *LEVELS], rows)


def _cell(level: str, outcome: dict[str, Any]) -> str:
    """Only level "safe" lists what autotuning chose, since "fast" includes it."""
    names = [name for name in outcome["applied"] if (name in _TIMED) == (level == "safe")]
    return "**fails**" if outcome["faults"] else ", ".join(names) or "none"
