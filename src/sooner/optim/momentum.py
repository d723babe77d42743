"""Momentum for a method that steps some weights itself, inside the user's SGD or Adam.

It uses the optimizer's own slots, so that its checkpoints and a plain restart both work.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer

from sooner.optim.optimizers import Group


def advance_momentum(
    optimizer: Optimizer, group: Group, batch: Sequence[Tensor], momentum: float
) -> Sequence[Tensor]:
    """Returns Nesterov's look-ahead."""
    gradients = [p.grad for p in batch if p.grad is not None]
    if isinstance(optimizer, SGD):
        buffers, portion = [_sgd_buffer(optimizer, parameter) for parameter in batch], 1.0
    else:
        states = [adam_state(optimizer, parameter, group) for parameter in batch]
        buffers, portion = [state["exp_avg"] for state in states], 1 - momentum
        squares, decay = [state["exp_avg_sq"] for state in states], float(group["betas"][1])
        torch._foreach_mul_(squares, decay)
        torch._foreach_addcmul_(squares, gradients, gradients, 1 - decay)
        torch._foreach_add_([state["step"] for state in states], 1)
    torch._foreach_mul_(buffers, momentum)
    torch._foreach_add_(buffers, gradients, alpha=portion)
    ahead = torch._foreach_mul(buffers, momentum)
    torch._foreach_add_(ahead, gradients, alpha=portion)
    return ahead


def _sgd_buffer(optimizer: Optimizer, parameter: Tensor) -> Tensor:
    state = optimizer.state[parameter]
    if state.get("momentum_buffer") is None:
        state["momentum_buffer"] = torch.zeros_like(parameter)
    buffer: Tensor = state["momentum_buffer"]
    return buffer


def adam_state(optimizer: Optimizer, parameter: Tensor, group: Group) -> dict[str, Any]:
    state: dict[str, Any] = optimizer.state[parameter]
    if not state:
        on_device = group["fused"] or group["capturable"]
        state["step"] = torch.zeros((), device=parameter.device if on_device else "cpu")
        slots = ["exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * group["amsgrad"]]
        state.update((slot, torch.zeros_like(parameter)) for slot in slots)
    return state


def hide_gradients(scope: ExitStack, parameters: Sequence[Tensor]) -> None:
    """Until `scope` closes. Without a gradient, the user's optimizer passes a tensor by."""
    for parameter in parameters:
        scope.callback(setattr, parameter, "grad", parameter.grad)
        parameter.grad = None
