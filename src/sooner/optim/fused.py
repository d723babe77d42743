"""Meets the unchecked demands of torch's fused optimizer kernels."""

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer

from sooner.optim.optimizers import Group, gradient_decay


def make_fit_for_fusion(optimizer: Optimizer, group: Group) -> None:
    """Fused kernels walk raw memory: state with other strides than its parameter goes wrong.

    This runs before every update, so it covers loads, layout changes and hand-set gradients.
    """
    trained = [p for p in group["params"] if p.grad is not None]
    for parameter in trained:
        state = optimizer.state.get(parameter, {})
        step = state.get("step")
        if isinstance(step, Tensor) and step.device != parameter.device:
            state["step"] = step.to(parameter.device, torch.float32)
        strides = parameter.stride()
        if parameter.grad.stride() != strides:
            parameter.grad = torch.empty_like(parameter).copy_(parameter.grad)
        for key, value in state.items():
            is_like_parameter = isinstance(value, Tensor) and value.shape == parameter.shape
            if is_like_parameter and value.stride() != strides:
                state[key] = torch.empty_like(parameter).copy_(value)
    if isinstance(optimizer, SGD) and group["momentum"]:
        _create_late_momentum(optimizer, group, trained)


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
