"""Switches a torch optimizer to its fused or foreach implementation."""

import functools
import itertools
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from sooner.errors import summarize
from sooner.hardware.timings import measure
from sooner.optim.fused import Fusion, move_steps
from sooner.optim.optimizers import (
    Group,
    innermost,
    is_torchs_own,
    only_adds,
    override,
    parameters_of,
)
from sooner.profile.profile import Profile
from sooner.runtime.events import Update
from sooner.runtime.technique import Stage
from sooner.shards import local
from sooner.transforms.base import Choice, Transform

_FLAGS: dict[str, dict[str, bool]] = {
    "default": {},
    "fused": {"fused": True, "foreach": False},
    "foreach": {"foreach": True},
}
# The check's optimizers get copies of so many tensors, each cut to about so many elements.
_SAMPLE_TENSORS, _SAMPLE_ELEMENTS = 8, 1 << 13
# Its gain is timed on copies of the first tensors, with about so many elements.
_TIMED_ELEMENTS = 1 << 22
# On a CPU, the default implementation's first step of so many weights takes many fused ones' time.
_LARGE_MODEL = 1 << 24
_CPU = torch.device("cpu")


class FusedOptimizer(Transform):
    """The flag is set only while `step` runs, so groups and checkpoints do not change."""

    name = "fused_optimizer"
    stage = Stage.RUNTIME
    choices = tuple(_FLAGS)
    speeds_up_passes = False
    gives_way_to = ("dim_reduce",)

    def set_up(self) -> None:
        super().set_up()
        self._faults: dict[tuple[Any, ...], str | None] = {}
        self._fusion = Fusion()

    def reopen(self) -> None:
        super().reopen()
        trained = (p for p in self.context.trained_parameters() if not is_lazy(p))
        size = sum(p.numel() for p in trained if p.is_cpu)
        if self.must_pay and size >= _LARGE_MODEL and not self.context.is_sharded:
            self.listen(self.context.wrappers.on_step, self._before_first_step)

    def _before_first_step(self, update: Update, optimizer: Optimizer) -> None:
        is_on_cpu = all(p.is_cpu for p in parameters_of(optimizer))
        if self.applied is None and is_on_cpu and not only_adds(optimizer):
            self._switch("fused", update, optimizer, is_checked=False)

    def choose(self, profile: Profile) -> Choice:
        optimizer, wanted = innermost(self.context.optimizer), self.wanted
        kind, offered = type(optimizer).__name__, self._offered(optimizer)
        if not is_torchs_own(optimizer):
            return self.off(f"{kind} is not one of torch's optimizers")
        if not offered or wanted not in (None, *offered):
            return self.off(f"{kind} has no {wanted or 'faster'} implementation")
        if not (groups := list(filter(_is_open, optimizer.param_groups))):
            return self.off("you have chosen the optimizer's implementation yourself")
        if self.must_pay and profile.device.type == "cpu" and only_adds(optimizer):
            return self.off("SGD without momentum or decay is one operator for each weight already")
        group, refusals = max(groups, key=lambda group: len(group["params"])), []
        for name in [wanted] if wanted else offered:
            if wanted or (fault := self._fault(optimizer, group, name)) is None:
                return Choice(name, f"torch's {name} implementation")
            refusals.append(f"{name}: {fault}")
        return self.off("; ".join(refusals))

    def _offered(self, optimizer: Optimizer) -> list[str]:
        # Adafactor has a `fused` entry but no such kernel; its check fails, and says so.
        offered = [name for name in self.choices[1:] if name in optimizer.defaults]
        # Sharded tensors have no fused SGD.
        lacks_fused = isinstance(optimizer, torch.optim.SGD) and self.context.is_sharded
        return [name for name in offered if not (name == "fused" and lacks_fused)]

    def _fault(self, optimizer: Optimizer, group: Group, name: str) -> str | None:
        """An update cannot be taken back, so an implementation is checked on copies first."""
        first = group["params"][0]
        key = (type(optimizer), name, first.device, first.dtype)
        if key not in self._faults:
            try:
                weights, expected = (_stepped(optimizer, group, n) for n in (name, "default"))
                is_close = all(
                    map(functools.partial(torch.allclose, rtol=1e-3, atol=1e-5), weights, expected)
                )
                self._faults[key] = None if is_close else "it gives other weights"
            except Exception as error:
                self._faults[key] = f"it failed ({summarize(error)})"
        return self._faults[key]

    def apply(self, choice: Choice) -> None:
        self.listen(self.context.wrappers.on_step, self._before_step)
        if choice.value != "fused":
            return
        self.undo.callback(self._move_steps, to_host=True)
        self._move_steps(to_host=False)
        for optimizer in self._own_optimizers():
            hook = optimizer.register_state_dict_post_hook(_save_steps_on_host, prepend=True)
            self.undo.enter_context(hook)

    def _own_optimizers(self) -> list[Optimizer]:
        optimizers = filter(is_torchs_own, map(innermost, self.context.optimizers))
        return [optimizer for optimizer in optimizers if "fused" in self._offered(optimizer)]

    def _move_steps(self, *, to_host: bool) -> None:
        for optimizer in self._own_optimizers():
            for group in filter(_is_open, optimizer.param_groups):
                held = [p for p in group["params"] if p in optimizer.state]
                for device in {parameter.device for parameter in held}:
                    states = (optimizer.state[p] for p in held if p.device == device)
                    move_steps(states, _CPU if to_host else device)

    def _before_step(self, update: Update, optimizer: Optimizer) -> None:
        is_first = optimizer is innermost(self.context.optimizer)
        self._switch(self.choice.value, update, optimizer, is_checked=is_first)

    def _switch(self, name: str, update: Update, optimizer: Optimizer, *, is_checked: bool) -> None:
        if not (is_torchs_own(optimizer) and name in self._offered(optimizer)):
            return
        for group in optimizer.param_groups:
            if not (group["params"] and _is_open(group)):
                continue
            if not is_checked and self._fault(optimizer, group, name):
                continue
            if name == "fused":
                if not self._fusion.make_fit(optimizer, group):
                    continue
                # Unlike any other write, the fused kernel leaves version counters as they are.
                trained = [p for p in group["params"] if p.grad is not None]
                update.scope.callback(torch.autograd.graph.increment_version, trained)
            override(update.scope, group, **_flags(group, name))

    def saved_seconds(self) -> float:
        optimizer = innermost(self.context.optimizer)
        groups = list(filter(_is_open, optimizer.param_groups))
        trained = [local(p.detach()) for g in groups for p in g["params"] if p.requires_grad]
        sizes = list(itertools.accumulate(weight.numel() for weight in trained))
        count = max(1, sum(size <= _TIMED_ELEMENTS for size in sizes))
        if not trained or not sizes[count - 1]:
            return 0.0
        ways: dict[str, Any] = {
            name: _copy_of(optimizer, groups[0], name, [w.clone() for w in trained[:count]]).step
            for name in ("default", self.choice.value)
        }
        seconds = measure(trained[0].device, ways)
        return (seconds["default"] - seconds[self.choice.value]) * sizes[-1] / sizes[count - 1]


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
    copy = _copy_of(optimizer, group, name, weights)
    for _ in range(3):
        copy.step()
    return weights


def _copy_of(optimizer: Optimizer, group: Group, name: str, weights: list[Tensor]) -> Any:
    """An optimizer like the user's, for `weights`, which get made-up gradients."""
    for weight in weights:
        weight.grad = weight.sin() + 0.1
    options: dict[str, Any] = {key: group[key] for key in optimizer.defaults if key in group}
    kind: Any = type(optimizer)
    return kind([{**options, **_flags(group, name), "params": weights, "lr": 0.1}])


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
