"""Switches a torch optimizer to its fused or foreach implementation."""

import functools
import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from sooner.autotune.method import Autotuned, Conditions
from sooner.errors import summarize
from sooner.optim.fused import Fusion, move_steps
from sooner.optim.optimizers import Group, innermost, is_torchs_own, override
from sooner.profile.trace import Trace
from sooner.runtime.dry_run import DryRun
from sooner.runtime.events import Update
from sooner.runtime.method import Stage
from sooner.shards import local

_FLAGS: dict[str, dict[str, bool]] = {
    "default": {},
    "fused": {"fused": True, "foreach": False},
    "foreach": {"foreach": True},
}
# The check's optimizers get copies of so many tensors, each cut to about so many elements.
_SAMPLE_TENSORS, _SAMPLE_ELEMENTS = 8, 1 << 13
_CPU = torch.device("cpu")


class FusedOptimizer(Autotuned):
    """The flag is set only while `step` runs, so groups and checkpoints do not change."""

    name = "fused_optimizer"
    stage = Stage.RUNTIME
    choices = tuple(_FLAGS)
    phase, least_gain = "optimizer", 0.05
    gives_way_to = ("dim_reduce",)

    def set_up(self) -> None:
        super().set_up()
        self._objections: dict[tuple[Any, ...], str | None] = {}
        self._fusion = Fusion()

    def obstacle(self, dry_run: DryRun, trace: Trace) -> str | None:
        optimizer = innermost(self.context.optimizer)
        kind, offered = type(optimizer).__name__, self._offered(optimizer)
        if not is_torchs_own(optimizer):
            return f"{kind} is not one of torch's optimizers"
        if not offered or self.choice not in ("default", *offered):
            return f"{kind} has no {self.choice if self.is_on else 'faster'} implementation"
        if not any(map(_is_open, optimizer.param_groups)):
            return "you have chosen the optimizer's implementation yourself"
        return None

    def _offered(self, optimizer: Optimizer) -> list[str]:
        # Adafactor has a `fused` entry but no such kernel; its check fails, and says so.
        offered = [name for name in self.choices[1:] if name in optimizer.defaults]
        # Sharded tensors have no fused SGD.
        lacks_fused = isinstance(optimizer, torch.optim.SGD) and self.context.is_sharded
        return [name for name in offered if not (name == "fused" and lacks_fused)]

    def candidates(self, dry_run: DryRun, conditions: Conditions) -> Sequence[str] | str:
        optimizer = innermost(self.context.optimizer)
        group = max(filter(_is_open, optimizer.param_groups), key=lambda g: len(g["params"]))
        objections = {
            name: self._objection(optimizer, group, name) for name in self._offered(optimizer)
        }
        passed = [name for name, objection in objections.items() if objection is None]
        return passed[:1] or "; ".join(f"{name}: {why}" for name, why in objections.items())

    def usually_wins(self, conditions: Conditions) -> bool:
        return True

    def _objection(self, optimizer: Optimizer, group: Group, name: str) -> str | None:
        """An update cannot be taken back, so an implementation is checked on copies first."""
        first = group["params"][0]
        key = (type(optimizer), name, first.device, first.dtype)
        if key not in self._objections:
            try:
                weights, expected = (_stepped(optimizer, group, n) for n in (name, "default"))
                is_close = all(
                    map(functools.partial(torch.allclose, rtol=1e-3, atol=1e-5), weights, expected)
                )
                self._objections[key] = None if is_close else "it gives other weights"
            except Exception as error:
                self._objections[key] = f"it failed ({summarize(error)})"
        return self._objections[key]

    def install(self, undo: ExitStack) -> None:
        """Step counts move here and not in the first step, whose time a trial would count."""
        if self.choice != "fused":
            return
        undo.callback(self._move_steps, to_host=True)
        self._move_steps(to_host=False)
        for optimizer in self._own_optimizers():
            hook = optimizer.register_state_dict_post_hook(_save_steps_on_host, prepend=True)
            undo.enter_context(hook)

    def _own_optimizers(self) -> list[Optimizer]:
        optimizers = filter(is_torchs_own, map(innermost, self.context.optimizers))
        return [optimizer for optimizer in optimizers if "fused" in self._offered(optimizer)]

    def _move_steps(self, *, to_host: bool) -> None:
        for optimizer in self._own_optimizers():
            for group in filter(_is_open, optimizer.param_groups):
                if held := [p for p in group["params"] if p in optimizer.state]:
                    states = (optimizer.state[parameter] for parameter in held)
                    move_steps(states, _CPU if to_host else held[0].device)

    def before_update(self, update: Update, optimizer: Optimizer) -> None:
        if not (
            self.is_on and is_torchs_own(optimizer) and self.choice in self._offered(optimizer)
        ):
            return
        is_first = optimizer is innermost(self.context.optimizer)
        for group in optimizer.param_groups:
            if not (group["params"] and _is_open(group)):
                continue
            if not is_first and self._objection(optimizer, group, self.choice):
                continue
            if self.choice != "fused" or self._fusion.make_fit(optimizer, group):
                override(update.scope, group, **_flags(group, self.choice))


def _save_steps_on_host(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """Loading leaves them where they are. The saved entries are the live ones, so copies change."""
    groups = filter(_is_open, saved["param_groups"])
    keys = [key for group in groups for key in group["params"] if key in saved["state"]]
    copies = {key: dict(saved["state"][key]) for key in keys}
    move_steps(copies.values(), _CPU)
    saved["state"].update(copies)


def _stepped(optimizer: Optimizer, group: Group, name: str) -> list[Tensor]:
    """A sample of the group's weights after a few steps with the implementation `name`."""
    parameters = [p for p in group["params"] if p.requires_grad] or group["params"]
    chosen = parameters[:: math.ceil(len(parameters) / _SAMPLE_TENSORS)]
    weights = [_sample_of(parameter) for parameter in chosen]
    for weight in weights:
        weight.grad = weight.sin() + 0.1
    options: dict[str, Any] = {key: group[key] for key in optimizer.defaults if key in group}
    kind: Any = type(optimizer)
    copy = kind([{**options, **_flags(group, name), "params": weights, "lr": 0.1}])
    for _ in range(3):
        copy.step()
    return weights


def _flags(group: Group, name: str) -> dict[str, bool]:
    return {flag: value for flag, value in _FLAGS[name].items() if flag in group}


def _is_open(group: Group) -> bool:
    """Whether the user left the implementation to torch."""
    chosen = group.get("fused") is not None or group.get("foreach") is not None
    return not (chosen or group.get("differentiable") or group.get("capturable"))


def _sample_of(parameter: Tensor) -> Tensor:
    weight = local(parameter.detach())
    if weight.numel() > _SAMPLE_ELEMENTS:
        weight = weight[: max(1, len(weight) * _SAMPLE_ELEMENTS // weight.numel())]
    return weight.clone()
