"""Gives bfloat16's results at float32's speed on a CPU that has no native bfloat16.

There torch's own kernels make a loop about four times as slow. Native ones read bfloat16, sum in
float32 and round once, and so do these, in the backward pass too.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from sooner.hardware.devices import has_native_bfloat16
from sooner.methods import Bfloat16
from sooner.profile.pytree import map_tensors


def summed_in_float32(product: Callable[..., Tensor]) -> Callable[..., Tensor]:
    if product is F.scaled_dot_product_attention:  # it also rounds between its two products
        return product

    def run(*args: Any, **kwargs: Any) -> Tensor:
        args, kwargs = map_tensors(Tensor.float, (args, kwargs))
        return product(*args, **kwargs).bfloat16()

    return run


def quick_bfloat16() -> AbstractContextManager:
    """Only the kernels change: sooner still chooses what to lower, and when to step back."""
    if has_native_bfloat16(torch.device("cpu")):
        return nullcontext()
    lower = Bfloat16.lower
    return mock.patch.object(
        Bfloat16, "lower", lambda self, f, *rest: lower(self, summed_in_float32(f), *rest)
    )
