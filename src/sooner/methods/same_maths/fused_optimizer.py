"""Switches a torch optimizer to its fused or foreach implementation."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from sooner.autotune.probe import Probe
from sooner.autotune.tunable import Tunable
from sooner.autotune.tuning import Tuner
from sooner.errors import summarize
from sooner.graph.trace import Trace
from sooner.optim.optimizers import Group, innermost, is_torchs_own, override
from sooner.runtime.method import Stage, Update
from sooner.shards import local

_FLAGS: dict[str, dict[str, bool]] = {
    "default": {},
    "fused": {"fused": True, "foreach": False},
    "foreach": {"foreach": True},
}
# The trial optimizers get copies of an even sample of the weights, about this many elements.
_SAMPLE_ELEMENTS = 1 << 21
_LEAST_GAIN = 1.05


class FusedOptimizer(Tunable):
    """The flag is set only while `step` runs, so groups and checkpoints do not change."""

    name = "fused_optimizer"
    stage = Stage.RUNTIME
    choices = tuple(_FLAGS)
    rehearses = False

    def obstacle(self, probe: Probe, trace: Trace) -> str | None:
        optimizer = innermost(self.engine.optimizer)
        kind = type(optimizer).__name__
        if not is_torchs_own(optimizer):
            return f"{kind} is not one of torch's optimizers"
        if not self._offered() or self.choice not in ("default", *self._offered()):
            return f"{kind} has no {self.choice if self.is_on else 'faster'} implementation"
        if not any(map(_is_open, optimizer.param_groups)):
            return "you have chosen the optimizer's implementation yourself"
        return None

    def _offered(self) -> list[str]:
        defaults = self.engine.optimizer.defaults
        # Adafactor has a `fused` entry but no such kernel; its trial fails, and says so.
        offered = [name for name in self.choices[1:] if name in defaults]
        is_sgd = isinstance(innermost(self.engine.optimizer), torch.optim.SGD)
        # Sharded tensors have no fused SGD.
        return [
            name for name in offered if not (name == "fused" and is_sgd and self.engine.is_sharded)
        ]

    def decide(self, tuner: Tuner) -> None:
        probe = tuner.probe
        usual_seconds, expected = self._trial(probe, "default")
        results: dict[str, float | str] = {}
        for name in self._offered():
            try:
                seconds, weights = self._trial(probe, name)
                torch.testing.assert_close(weights, expected, rtol=1e-3, atol=1e-5)
                results[name] = usual_seconds / seconds
            except Exception as error:
                results[name] = f"failed ({summarize(error)})"
        results = probe.agree(results)
        gains = {name: gain for name, gain in results.items() if not isinstance(gain, str)}
        best = max(gains, key=gains.__getitem__, default="default")
        notes = (
            f"{name}: {result}" if isinstance(result, str) else f"{name}: {result:.1f}× the speed"
            for name, result in results.items()
        )
        self.settle(best if gains.get(best, 0) > _LEAST_GAIN else "default", "; ".join(notes))

    def _trial(self, probe: Probe, name: str) -> tuple[float, list[Tensor]]:
        optimizer = innermost(self.engine.optimizer)
        group = max(filter(_is_open, optimizer.param_groups), key=lambda g: len(g["params"]))
        parameters = [p for p in group["params"] if p.requires_grad] or group["params"]
        stride = math.ceil(sum(p.numel() for p in parameters) / _SAMPLE_ELEMENTS)
        weights = [_sample_of(p) for p in parameters[:: max(1, stride)]]
        for weight in weights:
            weight.grad = weight.sin() + 0.1
        options: dict[str, Any] = {key: group[key] for key in optimizer.defaults if key in group}
        kind: Any = type(optimizer)
        trial = kind([{**options, **_flags(group, name), "params": weights, "lr": 0.1}])
        best = math.inf
        for _ in range(4):
            start = probe.clock()
            trial.step()
            best = min(best, probe.clock() - start)
        return best, weights

    def before_update(self, update: Update, optimizer: Optimizer) -> None:
        for group in optimizer.param_groups if self.is_on else ():
            fits = self.choice != "fused" or all(map(_can_fuse, group["params"]))
            if fits and _is_open(group):
                override(update.scope, group, **_flags(group, self.choice))


def _flags(group: Group, name: str) -> dict[str, bool]:
    return {flag: value for flag, value in _FLAGS[name].items() if flag in group}


def _is_open(group: Group) -> bool:
    """Whether the user left the implementation to torch."""
    chosen = group.get("fused") is not None or group.get("foreach") is not None
    return not (chosen or group.get("differentiable") or group.get("capturable"))


def _can_fuse(parameter: Tensor) -> bool:
    gradient = parameter.grad
    if gradient is None:
        return True
    # On a CPU, torch 2.13's fused SGD silently leaves most of a half-precision tensor unchanged.
    is_cpu_half = gradient.is_cpu and gradient.element_size() < 4
    return gradient.is_floating_point() and not (gradient.is_sparse or is_cpu_half)


def _sample_of(parameter: Tensor) -> Tensor:
    weight = local(parameter.detach())
    if weight.numel() > _SAMPLE_ELEMENTS:
        weight = weight[: max(1, len(weight) * _SAMPLE_ELEMENTS // weight.numel())]
    return weight.clone()
