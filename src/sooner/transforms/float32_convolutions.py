"""Keeps single convolutions in float32 where their low-precision kernel is the slower one."""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any, Literal

import torch

from sooner._torch_private import convolve
from sooner.errors import ConfigError, suggest
from sooner.hardware.timings import time_operators
from sooner.profile.profile import Profile
from sooner.profile.trace import Op
from sooner.profile.weights import CONVOLUTIONS, TRANSPOSED_CONVOLUTIONS
from sooner.runtime.wrappers import TRAINING_MODE
from sooner.settings import Names
from sooner.transforms.base import Choice, Transform

# A kernel is either about as fast or far slower, so this line is seldom near.
_LEAST_SPEED_UP = 2.0
# Smaller layers do not matter, and larger ones are timed on a part of the batch.
_LEAST_ELEMENTS, _TIMED_ELEMENTS = 1 << 15, 1 << 19


class Float32Convolutions(Transform):
    """Some bfloat16 kernels, such as oneDNN's for strided depthwise layers, are far slower.

    `use` is "auto" or a list of layer names.
    """

    name = "float32_convolutions"
    choices = ([],)

    @classmethod
    def use_type(cls) -> Any:
        return Literal["auto", "untimed"] | Names

    def is_choice(self, value: Any) -> bool:
        return isinstance(value, list) and all(isinstance(name, str) for name in value)

    def set_up(self) -> None:
        super().set_up()
        self._layers = {
            name: module
            for name, module in self.context.model.named_modules()
            if isinstance(module, CONVOLUTIONS + TRANSPOSED_CONVOLUTIONS)
        }
        if unknown := [name for name in self.wanted or () if name not in self._layers]:
            raise ConfigError(
                f"float32_convolutions names {unknown[0]!r}, which is no convolution of this "
                f"model. {suggest(unknown[0], self._layers)}"
            )

    def choose(self, profile: Profile) -> Choice:
        if self.wanted:
            is_known = self._layers.keys() >= set(self.wanted)
            unknown = self.off("the checkpoint names layers that this model lacks")
            return Choice(self.wanted) if is_known else unknown
        kinds: dict[Any, list[Op]] = defaultdict(list)
        for op in profile.products if profile.device.type == "cpu" else ():
            is_grouped = isinstance(op.module, CONVOLUTIONS) and op.module.groups > 1
            if is_grouped and op.size >= _LEAST_ELEMENTS and profile.runs_in_16_bits(op):
                kinds[op.module.extra_repr(), op.inputs[0].shape].append(op)
        if not kinds or not profile.is_autocast:
            return self.off("no large, grouped convolution runs under autocast on a CPU")
        if not self.must_pay:
            return self.off("its layers are found by timing them")
        slow = [op.module for ops in kinds.values() if _is_slow(profile, ops[0]) for op in ops]
        names = list(profile.names_of(slow))
        return Choice(names, ", ".join(names) or "no convolution is faster in float32")

    def apply(self, choice: Choice) -> None:
        for name in choice.value:
            self.intercept(name, _in_float32, TRAINING_MODE)


def _in_float32(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> Any:
    device_type = args[0].device.type if args else "cpu"
    if not args or not torch.is_autocast_enabled(device_type):
        return forward(*args, **kwargs)
    with torch.autocast(device_type, enabled=False):
        output = forward(args[0].float(), *args[1:], **kwargs)
    return output.to(torch.get_autocast_dtype(device_type))


def _is_slow(profile: Profile, op: Op) -> bool:
    layer: Any = op.module
    source, is_last = op.inputs[0], bool(profile.chosen.get("channels_last"))
    shape = (
        max(1, source.shape[0] * min(source.size, _TIMED_ELEMENTS) // source.size),
        *source.shape[1:],
    )
    is_pointwise = set(layer.kernel_size) == {1}  # see `unsafe_in_channels_last`

    def run(dtype: torch.dtype) -> None:
        x = torch.ones(shape, dtype=torch.bfloat16, device=profile.device)
        x = x.movedim(1, -1).contiguous().movedim(-1, 1) if is_last and not is_pointwise else x
        weight = torch.ones_like(layer.weight, requires_grad=True)
        with torch.enable_grad(), torch.autocast("cpu", enabled=dtype != torch.float32):
            y = convolve(layer, x.requires_grad_().to(dtype), weight).bfloat16()
            torch.autograd.grad(y, [x, weight], y.detach())

    ways: Any = {str(d): functools.partial(run, d) for d in (torch.bfloat16, torch.float32)}
    seconds = time_operators(profile.device, [layer.extra_repr(), shape, is_last], ways)
    return (
        seconds is not None
        and seconds["torch.bfloat16"] > _LEAST_SPEED_UP * seconds["torch.float32"]
    )
