"""Finds the model that an optimizer trains."""

import functools
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.optim import Optimizer

_WRAPPERS = ("DistributedDataParallel", "OptimizedModule", "_FabricModule")


class _Built:
    """The modules that have a weight or a child, since a module does not know its parents."""

    def __init__(self) -> None:
        self._modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()

    def note(self, module: nn.Module, *_: Any) -> None:
        if not torch.compiler.is_compiling() and not isinstance(module, Networks):
            self._modules[id(module)] = module

    def modules(self) -> list[nn.Module]:
        """Another thread may be adding to them, and `valuerefs` takes them all at once."""
        found = (reference() for reference in self._modules.valuerefs())
        return [module for module in found if module is not None]


_built = _Built()


@functools.cache
def note_new_modules() -> None:
    register_module_module_registration_hook(_built.note)
    register_module_parameter_registration_hook(_built.note)
    restore: Any = nn.Module.__setstate__

    @functools.wraps(restore)
    def noting(module: nn.Module, state: Any) -> None:  # a copy, or a module from a file
        restore(module, state)
        _built.note(module)

    nn.Module.__setstate__ = noting  # type: ignore[method-assign]


def weights_of(optimizer: Optimizer) -> set[nn.Parameter]:
    groups = optimizer.param_groups
    return {p for group in groups for p in group["params"] if isinstance(p, nn.Parameter)}


def model_around(called: nn.Module, weights: set[nn.Parameter]) -> nn.Module:
    """What a user would pass to `boost`, if the loop calls `called`, which has some weights.

    That is `called` if it has them all, else the smallest module that has, such as an agent whose
    methods call its actor and critic. Separate networks under one optimizer get a new container.
    """
    if weights <= set(called.parameters()):
        return called
    modules = [module for module in _built.modules() if _is_built(module)]
    shares: dict[int, set[nn.Parameter]] = {}
    for module in modules:
        _share_of(module, weights, shares)
    holders = [module for module in modules if shares[id(module)]]
    held = set().union(*shares.values())
    whole = [m for m in holders if shares[id(m)] == held and _contains(m, called)]
    if whole:
        return min(whole, key=lambda module: len(list(module.modules())))
    inner = {id(child) for module in holders for child in module.children()}
    outer = [module for module in holders if id(module) not in inner]
    return Networks(outer) if any(_contains(module, called) for module in outer) else called


def _share_of(
    module: nn.Module, weights: set[nn.Parameter], shares: dict[int, set[nn.Parameter]]
) -> set[nn.Parameter]:
    if id(module) not in shares:
        own = shares[id(module)] = weights.intersection(module.parameters(recurse=False))
        for child in module.children():
            own |= _share_of(child, weights, shares)
    return shares[id(module)]


class Networks(nn.ModuleList):
    """Separate networks that one optimizer trains. The script never sees this container."""


def name_of(model: nn.Module) -> str:
    if isinstance(model, Networks):
        return " and ".join(map(name_of, model))
    is_wrapper = type(model).__name__ in _WRAPPERS
    return name_of(next(model.children())) if is_wrapper else type(model).__name__


def outermost(optimizers: Iterable[Optimizer]) -> list[Optimizer]:
    """Without those that another one of them wraps."""
    optimizers = list(optimizers)
    wrapped = {id(value) for optimizer in optimizers for value in vars(optimizer).values()}
    return [optimizer for optimizer in optimizers if id(optimizer) not in wrapped]


def _is_built(module: nn.Module) -> bool:
    return vars(module).keys() >= {"_parameters", "_modules"}


def _contains(outer: nn.Module, inner: nn.Module) -> bool:
    return any(module is inner for module in outer.modules())
