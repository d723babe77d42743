"""Products in float16 that cannot overflow, in the forward pass or the backward pass.

Each element of a product is at most the product of its operands' norms. So the input, the weight
and the incoming gradient are each scaled to a norm of at most 128, by a power of two that is
computed on the device. Unlike one scale for the loss, this never skips a step or waits for a flag.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

# Its square leaves a factor of four to float16's largest number, for rounding.
_NORM = 2.0**7
# Below this, the squares in a norm leave the range of float32.
_LEAST_NORM = 2.0**-60


def _in_units(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """A float16 tensor, and the power of two by which it is to be multiplied."""
    norm = torch.linalg.vector_norm(tensor).nan_to_num(_NORM, _NORM).clamp(min=_LEAST_NORM)
    # With a dimension, so that multiplying a float16 tensor by it gives float32.
    unit = (norm / _NORM).log2().ceil().exp2().reshape(1)
    return (tensor / unit).half(), unit


class _Lower(torch.autograd.Function):
    """The "gradient" of the unit is the factor that the tensor's gradient lacks."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> tuple[Tensor, Tensor]:
        return _in_units(tensor)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor, factor: Tensor) -> Tensor:
        return gradient * factor


class _Raise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, product: Tensor, input_unit: Tensor, weight_unit: Tensor) -> Tensor:
        ctx.save_for_backward(input_unit, weight_unit)
        return product * (input_unit * weight_unit)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        input_unit, weight_unit = ctx.saved_tensors
        lowered, unit = _in_units(gradient)
        return lowered, unit * weight_unit, unit * input_unit


def float16_product(
    product: Callable[[Tensor, Tensor], Tensor], input: Tensor, weight: Tensor
) -> Tensor:
    """`product(input, weight)` from float32 to float32. It must be linear in each: no bias."""
    lower: Callable[[Tensor], tuple[Tensor, Tensor]] = _Lower.apply
    restore: Callable[..., Tensor] = _Raise.apply
    (input, input_unit), (weight, weight_unit) = lower(input), lower(weight)
    return restore(product(input, weight), input_unit, weight_unit)
