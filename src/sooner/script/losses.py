"""Sees the loss of each backward pass, whatever model, optimizer or trainer the loop has."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

# What a `GradScaler` returned last, with what it was given.
_Scaled = list[tuple[weakref.ref[Tensor], Tensor]]


def watch_losses(take: Callable[[Tensor], None]) -> None:
    """`take` gets each loss after its backward pass, as it was before any scaling."""
    backward, scaled = torch.autograd.backward, _watch_scaling()

    @functools.wraps(backward)
    def relay(tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> None:
        backward(tensors, grad_tensors, *args, **kwargs)
        # Activation checkpointing passes gradients, for a part of the real backward pass.
        if grad_tensors is None and isinstance(tensors, Tensor) and not is_compiling():
            last = scaled[-1] if scaled else None
            take(last[1] if last and last[0]() is tensors else tensors)

    vars(torch.autograd)["backward"] = relay


def _watch_scaling() -> _Scaled:
    scale = torch.amp.GradScaler.scale
    scaled: _Scaled = []

    @functools.wraps(scale)
    def relay(scaler: torch.amp.GradScaler, outputs: Any) -> Any:
        result = scale(scaler, outputs)
        if result is not outputs and isinstance(result, Tensor) and not is_compiling():
            scaled[:] = [(weakref.ref(result), outputs.detach())]
        return result

    torch.amp.GradScaler.scale = relay  # type: ignore[method-assign,assignment]
    return scaled
