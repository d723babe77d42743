"""What must hold for one architecture at one level."""

import io
import statistics
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

import sooner
from benchmarks.harness import Options
from benchmarks.zoo.specimens import SPECIMENS
from sooner.compat import AutoBoost
from sooner.errors import SoonerWarning

# With their steps. O1's head starts with logits between -1 and 1, and most layers rest.
# Level "fast" leaves a convolutional network alone in a shorter run.
LEVELS = {"safe": 32, "O1": 96, "fast": 50}
_RESUMED_STEPS = 18
# The last losses, as a share of the first.
_LEARNT = 0.8


class _Training:
    def __init__(self, name: str, level: str, options: Options, seed: int = 0) -> None:
        torch.manual_seed(seed)
        self.specimen = specimen = SPECIMENS[name](options)
        self.runs = [
            sooner.boost(model, optimizer, level, total_steps=LEVELS[level], example=example)
            for model, optimizer, example in specimen.parts(with_examples=level == "O1")
        ]
        self.objects = [item for part in specimen.parts() for item in part[:2]]

    def train(self, steps: range) -> list[float]:
        losses = []
        for step in steps:
            torch.manual_seed(step)
            losses.append(self.specimen.step(step))
        return losses

    def saved(self) -> bytes:
        torch.save([item.state_dict() for item in self.objects], file := io.BytesIO())
        return file.getvalue()

    def load(self, checkpoint: bytes) -> None:
        states = torch.load(io.BytesIO(checkpoint), weights_only=True)
        for item, state in zip(self.objects, states, strict=True):
            item.load_state_dict(state)

    def weights(self) -> list[dict[str, Any]]:
        return [item.state_dict() for item in self.objects if isinstance(item, nn.Module)]

    def remove(self) -> None:
        for run in self.runs:
            run.remove()


@contextmanager
def _deterministic_kernels() -> Iterator[None]:
    """Otherwise threads add up the gradient of `weight[positions]` in any order, as in Whisper."""
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=only_warned)


def check(name: str, level: str, options: Options) -> dict[str, Any]:
    outcome: dict[str, Any] = {"applied": [], "skipped": {}, "faults": []}
    with warnings.catch_warnings(), _deterministic_kernels():
        warnings.simplefilter("ignore", SoonerWarning)  # the report has the same reasons
        try:
            _examine(name, level, options, outcome)
        except Exception:
            outcome["faults"].append(traceback.format_exc())
    return outcome


def _examine(name: str, level: str, options: Options, outcome: dict[str, Any]) -> None:
    whole, faults = _Training(name, level, options), outcome["faults"]
    last_steps = range(LEVELS[level] - _RESUMED_STEPS, LEVELS[level])
    losses = whole.train(range(last_steps.start))
    checkpoint = whole.saved()
    losses += whole.train(last_steps)
    outcome["losses"] = first, last = losses[0], statistics.fmean(losses[-4:])
    if not last < _LEARNT * first:
        faults.append(f"the loss went from {first:.3g} to {last:.3g}")

    for run in whole.runs:
        outcome["applied"] += [method for method in run.applied if method not in outcome["applied"]]
        for method, entry in run.as_dict()["methods"].items():
            if entry["status"] == "pending" or not entry["detail"]:
                faults.append(f"{method} gives no verdict")
            elif entry["status"] == "skipped":
                outcome["skipped"][method] = entry["detail"]
    whole.remove()

    resumed = _Training(name, level, options, seed=1)
    resumed.load(checkpoint)
    resumed.train(last_steps)
    torch.testing.assert_close(resumed.weights(), whole.weights(), rtol=0, atol=0)
    resumed.remove()

    fresh = SPECIMENS[name](options).parts(with_examples=True)
    for (model, _, example), weights in zip(fresh, whole.weights(), strict=True):
        if level == "O1":
            AutoBoost("O1").network_auto_process_eval(model, example=example)
        model.load_state_dict(weights)
