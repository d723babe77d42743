"""Runs one kind of loop in one arm, and compares arms over seeds."""

import math
import statistics
from typing import Any

import scipy.stats
import torch
from torch import nn

import sooner
from benchmarks.convergence import KINDS
from sooner.methods.fewer_steps.advice import facts_of_muon
from sooner.run import runtime_behind

ARMS = ("plain", "safe", "fast")
WORSE, NOT_SHOWN = "worse", "not shown"
_CONFIDENCE = 0.95
# A method may be chosen at the first update, and hand control back at the second.
_SETTLING = 2


def run(
    name: str, arm: str, seed: int, steps: int | None = None, *, bfloat16: bool = True
) -> dict[str, Any]:
    """The loop's score, and the methods that were at work at any time after its first updates."""
    applied: set[str] = set()
    runs = []

    def boost(model: nn.Module, optimizer: torch.optim.Optimizer, total_steps: int | None) -> None:
        if arm == "plain":
            return
        # "untimed" takes bfloat16 wherever it is safe, also where it is slower.
        config = {"bfloat16": {"use": "untimed" if bfloat16 else False}}
        boosted = sooner.boost(
            model, optimizer, arm, total_steps=total_steps, config=config, skip=["compile"]
        )
        optimizer.register_step_post_hook(
            lambda *_: applied.update(boosted.applied if boosted.updates > _SETTLING else ())
        )
        runs.append(boosted)

    torch.manual_seed(seed)
    try:
        score = KINDS[name].train(boost, *[steps] if steps else [])
        facts = facts_of_muon([m for run in runs for m in runtime_behind(run).methods])
        return {"score": score, "applied": sorted(applied), **facts}
    finally:
        for boosted in runs:
            boosted.remove()


def verdict(scores: list[float], reference: list[float], goal: str, margin: float) -> str:
    """From a one-sided bound on the shortfall, in pairs of one seed. `margin` is absolute."""
    if not all(map(math.isfinite, scores)):
        return WORSE
    sign = 1 if goal == "max" else -1
    shortfalls = [sign * (other - own) for own, other in zip(scores, reference, strict=True)]
    mean, count = statistics.fmean(shortfalls), len(shortfalls)
    doubt = scipy.stats.t.ppf(_CONFIDENCE, count - 1) * statistics.stdev(shortfalls) / count**0.5
    if mean + doubt < margin:
        return "better" if mean + doubt < 0 else "no worse"
    return WORSE if mean - doubt > 0 else NOT_SHOWN
