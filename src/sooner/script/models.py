"""Finds the model that an optimizer trains."""

import gc
from collections.abc import Iterable

from torch import nn
from torch.optim import Optimizer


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
    # A module does not know its parents. `isinstance` would wake lazy proxies.
    modules: list[nn.Module] = [x for x in gc.get_objects() if issubclass(type(x), nn.Module)]
    shares = {id(m): weights.intersection(m.parameters()) for m in modules if _is_built(m)}
    holders = [module for module in modules if shares.get(id(module))]
    held = set().union(*shares.values())
    whole = [m for m in holders if shares[id(m)] == held and _contains(m, called)]
    if whole:
        return min(whole, key=lambda module: len(list(module.modules())))
    inner = {id(child) for module in holders for child in module.children()}
    return Networks(module for module in holders if id(module) not in inner)


class Networks(nn.ModuleList):
    """Separate networks that one optimizer trains. The script never sees this container."""


def name_of(model: nn.Module) -> str:
    if isinstance(model, Networks):
        return " and ".join(map(name_of, model))
    is_wrapper = type(model).__name__ in ("DistributedDataParallel", "OptimizedModule")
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
