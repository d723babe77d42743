"""Runs convolutions whose weights are larger than their feature maps as matrix products."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sooner.functional.im2col import im2col_conv2d
from sooner.hardware.switches import user_has_set_precision
from sooner.hardware.timings import time_operators
from sooner.profile.profile import Profile
from sooner.profile.trace import Op
from sooner.runtime.wrappers import TRAINING_MODE
from sooner.transforms.base import Choice, Transform

# With a smaller weight, the further operators cost more than they save.
_LEAST_WEIGHTS = 1 << 19
# It is about twice as fast where it pays at all.
_LEAST_SPEED_UP = 1.15


class Im2col(Transform):
    """oneDNN rearranges a convolution's weight for each pass, which can take most of its time."""

    name = "im2col"

    def choose(self, profile: Profile) -> Choice:
        if profile.device.type != "cpu":
            return self.off("it is for a CPU")
        ops = [op for op in profile.products if op.name == "conv2d" and _is_simple(op.module)]
        if self.use == "auto":
            ops = [op for op in ops if _is_heavy(profile, op) and _rounds_alike(profile, op)]
        if not ops:
            return self.off("no convolution has far more weights than pixels")
        if self.must_pay and not _is_quicker(profile, max(ops, key=lambda op: op.inputs[1].size)):
            return self.off("no gain: oneDNN's convolution is as fast here")
        names = profile.names_of(op.module for op in ops)
        return Choice(True, f"{len(names)} convolution{'s' * (len(names) > 1)}", names)

    def apply(self, choice: Choice) -> None:
        for layer in map(self.context.model.get_submodule, choice.places):
            self.intercept(layer, functools.partial(_run, layer), TRAINING_MODE)


def _is_simple(layer: Any) -> bool:
    if type(layer).forward is not nn.Conv2d.forward or hasattr(layer, "_hf_hook"):
        return False
    is_own = type(layer).__module__.startswith("torch.nn")
    has_zeros = layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
    is_dense = layer.groups == 1 and layer.dilation == (1, 1)
    return is_own and has_zeros and is_dense and layer.kernel_size != (1, 1)


def _is_heavy(profile: Profile, op: Op) -> bool:
    product = profile.products[op]
    return product.rows <= product.outputs and product.inner * product.outputs >= _LEAST_WEIGHTS


def _rounds_alike(profile: Profile, op: Op) -> bool:
    """A user may permit rounding in float32 matrix products, and not in convolutions."""
    is_exact = op.dtype == torch.float32 and not user_has_set_precision()
    return is_exact or profile.runs_in_16_bits(op)


def _may_round(maps: Tensor) -> bool:
    """Asked at each call, since the permission may come at any time. Compiled code cannot ask."""
    is_float32 = maps.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return is_float32 and (torch.compiler.is_compiling() or user_has_set_precision())


def _run(layer: Any, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if kwargs or type(args[0]) is not Tensor or args[0].dim() != 4 or _may_round(args[0]):
        return forward(*args, **kwargs)
    output = im2col_conv2d(args[0], layer.weight, layer.bias, layer.stride, layer.padding)
    is_last = (
        args[0].is_contiguous(memory_format=torch.channels_last) and not args[0].is_contiguous()
    )
    return output if is_last else output.contiguous()


def _is_quicker(profile: Profile, op: Op) -> bool:
    layer: Any = op.module
    is_lowered = profile.runs_in_16_bits(op)
    dtype = torch.bfloat16 if is_lowered else torch.float32
    scratch = functools.cache(lambda: [torch.ones(s.shape, device="cpu") for s in op.inputs[:2]])

    def run(convolve: Callable[..., Tensor]) -> None:
        x, weight = (tensor.detach().requires_grad_() for tensor in scratch())
        with torch.enable_grad(), torch.autocast("cpu", enabled=is_lowered, cache_enabled=False):
            maps = x.to(dtype, memory_format=torch.channels_last)
            y = convolve(maps, weight, None, layer.stride, layer.padding)
            torch.autograd.grad(y, [x, weight], y.detach())

    ways: Any = {"conv2d": F.conv2d, "im2col": im2col_conv2d}
    ways = {name: functools.partial(run, convolve) for name, convolve in ways.items()}
    key = ["im2col", layer.extra_repr(), op.shape, is_lowered]
    seconds = time_operators(profile.device, key, ways, 2)
    return seconds is not None and seconds["conv2d"] > _LEAST_SPEED_UP * seconds["im2col"]
