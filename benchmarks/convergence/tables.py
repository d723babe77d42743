"""The suite's tables, made of a record's measurements."""

import inspect
import math
import statistics
from collections.abc import Iterable
from typing import Any

from benchmarks.convergence import KINDS, arms, held_out
from benchmarks.harness import table
from benchmarks.quality.whole_runs import spread
from sooner.methods import REGISTRY
from sooner.methods.fewer_steps.advice import share_of_usual_steps

Runs = list[dict[str, Any]]

HELD_OUT = [name for name, kind in KINDS.items() if kind.train.__module__ == held_out.__name__]
_FAST_ONLY = [name for name, method in REGISTRY.items() if method.levels == ("fast",)]


def _runs(name: str, arm: str, measurements: dict[str, Any]) -> Runs:
    return [measurements[f"{name}/{arm}/{seed}"] for seed in range(KINDS[name].seeds)]


def _scores(runs: Runs) -> list[float]:
    return [run["score"] for run in runs]


def _spread(runs: Runs) -> str:
    size = abs(statistics.fmean(_scores(runs)))
    if not 0 < size < math.inf:
        return str(size)
    return spread(_scores(runs), max(0, 3 - math.floor(math.log10(size))))


def _applied(runs: Runs) -> list[str]:
    return [name for name in _FAST_ONLY if any(name in run["applied"] for run in runs)]


def _verdict(name: str, runs: Runs, reference: Runs) -> str:
    margin = KINDS[name].margin * abs(statistics.fmean(_scores(reference)))
    return arms.verdict(_scores(runs), _scores(reference), KINDS[name].goal, margin)


def verdicts(name: str, measurements: dict[str, Any]) -> dict[str, str]:
    """At equal steps: on "safe", and on "fast" where it differs from that."""
    plain, safe, fast = (_runs(name, arm, measurements) for arm in arms.ARMS)
    on_fast = {"fast": _verdict(name, fast, safe)} if _scores(fast) != _scores(safe) else {}
    return {"safe": _verdict(name, safe, plain), **on_fast}


def _row(name: str, measurements: dict[str, Any]) -> list[str]:
    kind = KINDS[name]
    plain, safe, fast = (_runs(name, arm, measurements) for arm in arms.ARMS)
    found = verdicts(name, measurements)
    return [
        kind.title,
        f"{kind.metric} {'↑' if kind.goal == 'max' else '↓'}",
        str(kind.seeds),
        _spread(plain),
        f"{_spread(safe)}, {found['safe']}",
        f"{_spread(fast)}, {found['fast']}" if "fast" in found else "",
    ]


def at_equal_steps(names: Iterable[str], measurements: dict[str, Any]) -> str:
    headings = [
        "Loop",
        "Score",
        "Seeds",
        "Plain",
        '"safe", against plain',
        '"fast", against "safe"',
    ]
    return table(headings, [_row(name, measurements) for name in names])


def usual_and_advised_steps(name: str, measurements: dict[str, Any]) -> tuple[int, int] | None:
    """For a loop whose length can be set, and which the report advises to shorten."""
    usual = inspect.signature(KINDS[name].train).parameters.get("steps")
    if usual is None:
        return None
    runs = _runs(name, "fast", measurements)
    facts = {key: own for key, own in runs[0].items() if key not in ("score", "applied")}
    share = share_of_usual_steps(_applied(runs), usual.default, **facts)
    return (usual.default, round(share * usual.default)) if share < 1 else None


def verdict_on_advice(name: str, steps: int, measurements: dict[str, Any]) -> str:
    shorter = _runs(name, f"fast in {steps} steps", measurements)
    return _verdict(name, shorter, _runs(name, "plain", measurements))


def at_advised_steps(names: Iterable[str], measurements: dict[str, Any]) -> str:
    rows = []
    for name in names:
        if lengths := usual_and_advised_steps(name, measurements):
            kind, (usual, advised) = KINDS[name], lengths
            plain = _runs(name, "plain", measurements)
            shorter = _runs(name, f"fast in {advised} steps", measurements)
            verdict = verdict_on_advice(name, advised, measurements)
            rows.append([kind.title, usual, _spread(plain), advised, _spread(shorter), verdict])
    return table(["Loop", "Steps", "Plain", "Advised steps", '"fast"', "Against plain"], rows)
