"""Keeps single convolutions in float32 where their low-precision kernel is the slower one."""

import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from sooner.autotune.probe import Probe
from sooner.autotune.tunable import Tunable
from sooner.autotune.tuning import Tuner
from sooner.errors import ConfigError, suggest
from sooner.graph.trace import Op, Trace
from sooner.graph.weights import CONVOLUTIONS, TRANSPOSED_CONVOLUTIONS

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


class Float32Convolutions(Tunable):
    """Some bfloat16 kernels, such as oneDNN's for strided depthwise layers, are far slower.

    `use` is "auto" or a list of layer names.
    """

    name = "float32_convolutions"
    choices = ([],)

    def is_choice(self, value: Any) -> bool:
        return isinstance(value, list) and all(isinstance(name, str) for name in value)

    def set_up(self) -> None:
        super().set_up()
        self._layers = {
            name: module
            for name, module in self.engine.network.named_modules()
            if isinstance(module, CONVOLUTIONS + TRANSPOSED_CONVOLUTIONS)
        }
        if unknown := [name for name in self.choice if name not in self._layers]:
            raise ConfigError(
                f"float32_convolutions names {unknown[0]!r}, which is no convolution of this "
                f"model. {suggest(unknown[0], self._layers)}"
            )

    def obstacle(self, probe: Probe, trace: Trace) -> str | None:
        layers = set(self._layers.values())
        self._ops = [op for op in trace.ops if op.module in layers and op.name.startswith("conv")]
        if any(name not in self._layers for name in self.choice):
            return "the checkpoint names layers that this model lacks"
        return None if self._layers else "the model has no convolution layer"

    def install(self, undo: ExitStack) -> None:
        for name in self.choice:
            undo.callback(self.engine.passes.intercept(self._layers[name], _in_float32))

    def decide(self, tuner: Tuner) -> None:
        probe = tuner.probe
        if not (tuner.choice_of("bfloat16") or torch.is_autocast_enabled(probe.device.type)):
            return self.drop("all convolutions run in float32 anyway")
        channels_last = bool(tuner.choice_of("channels_last"))
        slow = probe.agree(probe.run(tuner.methods, lambda: self._slow(probe, channels_last)))
        if not slow:
            return self.drop("no convolution is faster in float32")
        tuner.race(self, [slow])
        self.detail = f"{len(slow)} of {len(self._layers)} layers: {self.detail}"

    def _slow(self, probe: Probe, channels_last: bool) -> list[str]:
        """Times one layer of each kind and input shape, on its own."""
        kinds: dict[Any, list[Op]] = defaultdict(list)
        for op in self._ops:
            if op.activations:
                source = op.activations[0]
                kinds[op.module.extra_repr(), source.shape, source.needs_gradient].append(op)

        def seconds(ops: list[Op], in_float32: bool) -> float:
            return len(ops) * _time_layer(probe, ops[0], channels_last, in_float32)

        low = {kind: seconds(ops, False) for kind, ops in kinds.items()}
        slow: set[nn.Module] = set()
        for kind, ops in kinds.items():
            matters = low[kind] > _LEAST_SHARE * sum(low.values())
            if matters and low[kind] > _LEAST_GAIN * seconds(ops, True):
                slow.update(op.module for op in ops)
        return [name for name, layer in self._layers.items() if layer in slow]


def _time_layer(probe: Probe, op: Op, channels_last: bool, in_float32: bool) -> float:
    source = op.activations[0]
    dtype = torch.get_autocast_dtype(probe.device.type)
    x = torch.ones(source.shape, dtype=dtype, device=probe.device)
    if channels_last and x.dim() >= 4:
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    x.requires_grad = source.needs_gradient
    best = math.inf
    for _ in range(2):
        start = probe.clock()
        y: Tensor = _in_float32(op.module.forward, (x,), {}) if in_float32 else op.module.forward(x)
        if y.requires_grad:
            y.backward(y.detach())
        best = min(best, probe.clock() - start)
        x.grad = None
    return best
