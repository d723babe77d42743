"""Scales the gradient inside one region of a model, so that it stays in float16's range.

The scale is a power of two that is computed on the device. It is taken off again wherever a
gradient leaves the region, so no other code sees it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

# The norm of the gradient that enters. That leaves room to grow 2,000-fold.
_NORM = 2.0**5
# Below this, the squares in a norm leave the range of float32.
_LEAST_NORM = 2.0**-60


class _Enter(torch.autograd.Function):
    """The "gradient" of its first result is the factor that the others' gradients lack."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tensors[0].new_empty((), dtype=torch.float32), *(t.detach() for t in tensors)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, factor: Tensor, *gradients: Tensor | None) -> tuple[Any, ...]:
        return _times(gradients, factor)


class _Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, token: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple(tensor.detach() for tensor in tensors)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Any, ...]:
        norm = torch.nn.utils.get_total_norm([g for g in gradients if g is not None]).float()
        factor = (norm.nan_to_num(_NORM, _NORM).clamp(min=_LEAST_NORM) / _NORM).log2().ceil().exp2()
        return factor, *_times(gradients, factor.reciprocal())


def _times(gradients: Sequence[Tensor | None], factor: Tensor) -> tuple[Tensor | None, ...]:
    present = [gradient for gradient in gradients if gradient is not None]
    scaled = iter(torch._foreach_mul(present, factor) if present else ())
    return tuple(None if gradient is None else next(scaled) for gradient in gradients)


def enter_region(tensors: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """Takes all that the region reads and that needs a gradient. Returns a token, and stand-ins."""
    apply: Any = _Enter.apply
    token, *entered = apply(*tensors)
    return token, entered


def leave_region(token: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Takes all the float32 results of the region that need a gradient."""
    apply: Any = _Leave.apply
    return list(apply(token, *tensors))
