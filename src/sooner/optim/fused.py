"""Meets the unchecked demands of torch's fused optimizer kernels."""

import itertools
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer

from sooner.optim.optimizers import Group, gradient_decay


class Fusion:
    """Makes groups fit before every update, and looks closely only at one that has changed.

    That covers loads, layout changes and hand-set gradients.
    """

    def __init__(self) -> None:
        # By the group's id. Holding the group and the optimizer's state keeps their ids theirs.
        self._known: dict[int, tuple[Group, Any, Any, bool]] = {}

    def make_fit(self, optimizer: Optimizer, group: Group) -> bool:
        """Returns False for a group that no fused kernel updates rightly."""
        _, state, known, fits = self._known.get(id(group), (None, None, False, False))
        if (layouts := _layouts(optimizer, group)) == known and state is optimizer.state:
            return fits
        if state is not optimizer.state:  # a load has replaced the groups too
            self._known = {k: v for k, v in self._known.items() if v[1] is optimizer.state}
        fits = all(map(_can_fuse, group["params"]))
        is_mended = fits and _mend(optimizer, group)
        self._known[id(group)] = (group, optimizer.state, not is_mended and layouts, fits)
        return fits


def _layouts(optimizer: Optimizer, group: Group) -> Any:
    try:
        strides = list(map(Tensor.stride, group["params"]))
        gradients = [None if (g := p.grad) is None else g.stride() for p in group["params"]]
    except RuntimeError:  # compressed sparse layouts have no strides
        return None
    first = next(((p.device, p.dtype) for p in group["params"]), None)
    others = len(optimizer.state), bool(group.get("momentum")), first
    return gradients, strides, others


def _can_fuse(parameter: Tensor) -> bool:
    gradient = parameter.grad
    if gradient is None:
        return True
    # On a CPU, torch 2.13's fused SGD silently leaves most of a half-precision tensor unchanged.
    is_cpu_half = gradient.is_cpu and gradient.element_size() < 4
    is_plain = gradient.is_floating_point() and gradient.layout == torch.strided
    return is_plain and not is_cpu_half and _fills_its_memory(parameter)


def _fills_its_memory(tensor: Tensor) -> bool:
    """False for a slice with gaps, and for a tensor whose elements overlap."""
    axes = sorted((s, n) for s, n in zip(tensor.stride(), tensor.shape, strict=True) if n > 1)
    expected = itertools.accumulate((length for _, length in axes), operator.mul, initial=1)
    return all(stride == wanted for (stride, _), wanted in zip(axes, expected, strict=False))


def _strides_of(tensor: Tensor) -> list[int]:
    """That of an axis with one element means nothing."""
    return [stride * (n > 1) for stride, n in zip(tensor.stride(), tensor.shape, strict=True)]


def _mend(optimizer: Optimizer, group: Group) -> bool:
    """Fused kernels walk raw memory: state with other strides than its parameter goes wrong.

    Returns whether a gradient had to be copied, as the next one may have to be.
    """
    has_copied = False
    trained = [p for p in group["params"] if p.grad is not None]
    for parameter in trained:
        state = optimizer.state.get(parameter, {})
        step = state.get("step")
        if isinstance(step, Tensor) and step.device != parameter.device:
            state["step"] = step.to(parameter.device, torch.float32)
        strides = _strides_of(parameter)
        if _strides_of(parameter.grad) != strides:
            parameter.grad = torch.empty_like(parameter).copy_(parameter.grad)
            has_copied = True
        for key, value in state.items():
            is_like_parameter = isinstance(value, Tensor) and value.shape == parameter.shape
            if is_like_parameter and _strides_of(value) != strides:
                state[key] = torch.empty_like(parameter).copy_(value)
    if isinstance(optimizer, SGD) and group["momentum"]:
        _create_late_momentum(optimizer, group, trained)
    return has_copied


def move_steps(states: Iterable[dict[str, Any]], device: torch.device) -> None:
    """Fused kernels count steps on the device. There, the others would wait to read each count."""
    by_source: dict[torch.device, list[dict[str, Any]]] = {}
    for state in states:
        if isinstance(step := state.get("step"), Tensor) and step.device != device:
            by_source.setdefault(step.device, []).append(state)
    for alike in by_source.values():
        moved = torch.stack([state["step"] for state in alike]).to(device, torch.float32)
        for state, step in zip(alike, moved.unbind(), strict=True):
            state["step"] = step.clone()


def _create_late_momentum(optimizer: SGD, group: Group, trained: list[Tensor]) -> None:
    """Fused SGD creates all momentum buffers on its first step, or none."""
    late = [p for p in trained if optimizer.state[p].get("momentum_buffer") is None]
    if len(late) == len(trained):
        return
    for parameter in late:
        buffer = torch.zeros_like(parameter)
        if group["dampening"] and parameter.grad is not None:
            # The value that one damped update turns into the undamped first gradient.
            buffer.add_(parameter.grad).add_(parameter, alpha=gradient_decay(optimizer, group))
            buffer.mul_(group["dampening"] / group["momentum"] * (-1 if group["maximize"] else 1))
        optimizer.state[parameter]["momentum_buffer"] = buffer
