"""Where a device's kernels are known to fail, or to crawl."""

from typing import Any

import torch
from torch import nn

from sooner.profile.trace import Op, Trace
from sooner.profile.weights import CONVOLUTIONS, TRANSPOSED_CONVOLUTIONS

# The widest block of channels in oneDNN's float32 kernels.
_ONEDNN_BLOCK = 16
# The channels that torch's channels-last group norm loads at once.
_NORM_VECTOR = 16


def unsafe_in_channels_last(
    model: nn.Module, trace: Trace, device: torch.device
) -> list[nn.Module]:
    """Modules that run a narrow, strided 1x1 convolution on a CPU.

    In channels-last its weight gradient corrupts memory: see uxlfoundation/oneDNN, issue 6035.
    """

    def is_unsafe(op: Op) -> bool:
        is_convolution = op.name.startswith("conv") and len(op.inputs) > 1
        return (
            is_convolution
            and _is_narrow(op.inputs[1].shape)
            and op.inputs[0].shape[2:] != op.shape[2:]
        )

    if device.type != "cpu":
        return []
    # The trace misses branches that the first batch did not take.
    layers = [
        layer
        for layer in model.modules()
        if isinstance(layer, CONVOLUTIONS + TRANSPOSED_CONVOLUTIONS) and max(layer.stride) > 1
        if _is_narrow((0, _inputs_per_group(layer), *layer.kernel_size))
    ]
    return list(dict.fromkeys([*trace.callers(is_unsafe), *layers]))


def slow_in_channels_last(model: nn.Module) -> list[nn.Module]:
    """Group norms whose narrow groups a CPU loads some six times as slowly in 16 bits as in 32."""
    norms = (module for module in model.modules() if isinstance(module, nn.GroupNorm))
    return [norm for norm in norms if norm.num_channels < _NORM_VECTOR * norm.num_groups]


def _inputs_per_group(layer: Any) -> int:
    """oneDNN computes a transposed convolution's gradient with inputs and outputs swapped."""
    return int((layer.out_channels if layer.transposed else layer.in_channels) // layer.groups)


def _is_narrow(weight_shape: tuple[int, ...]) -> bool:
    return (
        len(weight_shape) > 3 and set(weight_shape[2:]) == {1} and weight_shape[1] < _ONEDNN_BLOCK
    )
