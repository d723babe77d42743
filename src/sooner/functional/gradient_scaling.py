"""Scales the gradient inside one region of a model, so that it stays in float16's range.

The scale is computed on the device. It is taken off again wherever a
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
        return _each(torch._foreach_mul, gradients, factor)


class _Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, token: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple(tensor.detach() for tensor in tensors)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Any, ...]:
        present = [gradient for gradient in gradients if gradient is not None]
        norm_of: Any = torch.nn.utils.get_total_norm
        norm = norm_of(present) if len(present) > 1 else torch.linalg.vector_norm(present[0])
        factor = torch.rsub(norm.float(), _LEAST_NORM / _NORM, alpha=-1 / _NORM)
        return factor, *_each(torch._foreach_div, gradients, factor)


def _each(operator: Any, gradients: Sequence[Tensor | None], factor: Tensor) -> tuple[Any, ...]:
    present = [gradient for gradient in gradients if gradient is not None]
    scaled = iter(operator(present, factor) if present else ())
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


def zero_unless_finite(gradients: Sequence[Tensor]) -> Tensor:
    """For dense float32 gradients on one device. Returns whether they were finite, and no wait."""
    is_finite = torch.stack(torch._foreach_norm(list(gradients))).sum() < torch.inf
    # Zero times NaN is NaN, so their bits are multiplied.
    torch._foreach_mul_([g.view(torch.int32) for g in gradients], is_finite.int())
    return is_finite
