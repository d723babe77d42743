"""Replaces modules of a model, and keeps its optimizer in step."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from torch import nn
from torch.optim import Optimizer

from sooner._versions import give_state
from sooner.optim.optimizers import Group


def replace_modules(
    model: nn.Module,
    optimizer: Optimizer | None,
    replacements: Mapping[nn.Module, nn.Module],
    rollback: ExitStack,
) -> None:
    """Parameters that leave the model leave the optimizer; new ones join it."""
    if not replacements:
        return
    before = set(model.parameters())
    for path, module in list(model.named_modules(remove_duplicate=False)):
        if module in replacements:
            parent_path, _, name = path.rpartition(".")
            parent = model.get_submodule(parent_path)
            rollback.callback(setattr, parent, name, module)
            setattr(parent, name, replacements[module])
    if optimizer is None:
        return
    after = {parameter: name for name, parameter in model.named_parameters()}
    removed, added = before - after.keys(), [p for p in after if p not in before]
    host = max(optimizer.param_groups, key=lambda group: _options_set(optimizer, group))
    for group in optimizer.param_groups:
        names = group.get("param_names", [None] * len(group["params"]))
        members = [(p, n) for p, n in zip(group["params"], names, strict=True) if p not in removed]
        if group is host:
            members += [(p, after[p]) for p in added]
        _refill(group["params"], [parameter for parameter, _ in members], rollback)
        if "param_names" in group:
            _refill(group["param_names"], [name for _, name in members], rollback)
    for parameter in removed & optimizer.state.keys():
        rollback.callback(optimizer.state.__setitem__, parameter, optimizer.state.pop(parameter))
    give_state(optimizer, added)
    for parameter in added:
        rollback.callback(optimizer.state.pop, parameter, None)


def _refill(live: list[Any], items: list[Any], rollback: ExitStack) -> None:
    """In place, because some optimizers keep their own reference to a group's list."""
    rollback.callback(live.__setitem__, slice(None), list(live))
    live[:] = items


def _options_set(optimizer: Optimizer, group: Group) -> int:
    """How many options differ from the optimizer's defaults, before any scheduler acted."""
    options = {**group, "lr": group.get("initial_lr", group.get("lr"))}
    return sum(bool(options.get(name) != value) for name, value in optimizer.defaults.items())
