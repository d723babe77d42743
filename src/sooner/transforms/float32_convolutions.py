"""Keeps single convolutions in float32 where their low-precision kernel is the slower one."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, Literal

import torch
from torch import Tensor, nn

from sooner.autotune.hardware import clock
from sooner.autotune.method import Autotuned, Conditions
from sooner.errors import ConfigError, suggest
from sooner.profile.trace import Op, Trace
from sooner.profile.weights import CONVOLUTIONS, TRANSPOSED_CONVOLUTIONS
from sooner.runtime.dry_run import DryRun
from sooner.settings import (
    Names,
)

# Kinds of layer below this share of all convolution time are not worth a second measurement.
_LEAST_SHARE = 0.02
_LEAST_GAIN = 1.5


def _in_float32(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> Any:
    device_type = args[0].device.type if args else "cpu"
    if not args or not torch.is_autocast_enabled(device_type):
        return forward(*args, **kwargs)
    with torch.autocast(device_type, enabled=False):
        output = forward(args[0].float(), *args[1:], **kwargs)
    return output.to(torch.get_autocast_dtype(device_type))


class Float32Convolutions(Autotuned):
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
        if unknown := [name for name in self.choice if name not in self._layers]:
            raise ConfigError(
                f"float32_convolutions names {unknown[0]!r}, which is no convolution of this "
                f"model. {suggest(unknown[0], self._layers)}"
            )

    def obstacle(self, dry_run: DryRun, trace: Trace) -> str | None:
        layers = set(self._layers.values())
        self._ops = [op for op in trace.ops if op.module in layers and op.name.startswith("conv")]
        if any(name not in self._layers for name in self.choice):
            return "the checkpoint names layers that this model lacks"
        return None if self._layers else "the model has no convolution layer"

    def install(self, undo: ExitStack) -> None:
        for name in self.choice:
            undo.callback(self.context.intercept(self._layers[name], _in_float32))

    def candidates(self, dry_run: DryRun, conditions: Conditions) -> Sequence[list[str]] | str:
        if not conditions.is_autocast:
            return "it is for autocast, which lowers even the convolutions that are slower for it"
        if not conditions.is_timed:
            return "its layers are found by timing them"

        def timed() -> list[str]:
            low = torch.get_autocast_dtype(dry_run.device.type)
            with torch.autocast(dry_run.device.type, low, cache_enabled=False):
                return self._slow(dry_run)

        slow = dry_run.sandboxed(timed)
        return [slow] if slow else "no convolution is faster in float32"

    def _slow(self, dry_run: DryRun) -> list[str]:
        """Times one layer of each kind and input shape, on its own."""
        kinds: dict[Any, list[Op]] = defaultdict(list)
        for op in self._ops:
            if op.activations:
                source = op.activations[0]
                kinds[op.module.extra_repr(), source.shape, source.needs_gradient].append(op)

        def seconds(ops: list[Op], in_float32: bool) -> float:
            return len(ops) * _time_layer(dry_run, ops[0], in_float32)

        low = {kind: seconds(ops, False) for kind, ops in kinds.items()}
        slow: set[nn.Module] = set()
        for kind, ops in kinds.items():
            matters = low[kind] > _LEAST_SHARE * sum(low.values())
            if matters and low[kind] > _LEAST_GAIN * seconds(ops, True):
                slow.update(op.module for op in ops)
        return [name for name, layer in self._layers.items() if layer in slow]


def _time_layer(dry_run: DryRun, op: Op, in_float32: bool) -> float:
    source = op.activations[0]
    dtype = torch.get_autocast_dtype(dry_run.device.type)
    x = torch.ones(source.shape, dtype=dtype, device=dry_run.device)
    is_pointwise = op.inputs[1].shape[2:] == (1,) * (x.dim() - 2)  # see `unsafe_in_channels_last`
    if x.dim() >= 4 and not is_pointwise:
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    x.requires_grad = source.needs_gradient
    best = math.inf
    for _ in range(2):
        start = clock(dry_run.device)
        y: Tensor = _in_float32(op.module.forward, (x,), {}) if in_float32 else op.module.forward(x)
        if y.requires_grad:
            y.backward(y.detach())
        best = min(best, clock(dry_run.device) - start)
        x.grad = None
    return best
