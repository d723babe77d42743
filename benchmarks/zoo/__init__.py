"""Trains many architectures at each level, and checks that they learn, resume and can leave."""

from typing import Any

from benchmarks.harness import Options, Results, table
from benchmarks.zoo.checks import LEVELS, check
from benchmarks.zoo.specimens import SPECIMENS
from sooner.autotune.method import Autotuned
from sooner.methods import REGISTRY

_TIMED = {name for name, kind in REGISTRY.items() if issubclass(kind, Autotuned)}


def run(results: Results, options: Options) -> str:
    rows, faults = [], []
    for name in list(SPECIMENS)[:: 12 if options.quick else 1]:
        outcomes = {
            level: results.measure(f"zoo/{name}/{level}", check, name, level, options)
            for level in LEVELS
        }
        rows.append([name, *map(_cell, outcomes.items())])
        faults += [f"{name}, {level}: {f}" for level, o in outcomes.items() for f in o["faults"]]
    summary = table(["Architecture", *LEVELS], rows)
    if faults:
        raise SystemExit("\n".join([summary, *faults]))
    return summary


def _cell(entry: tuple[str, dict[str, Any]]) -> str:
    """Only level "safe" lists what autotuning chose, since "fast" includes it."""
    level, outcome = entry
    names = [name for name in outcome["applied"] if (name in _TIMED) == (level == "safe")]
    return "**fails**" if outcome["faults"] else ", ".join(names) or "none"
