"""What a device can do, and where its kernels fail."""

import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from sooner._torch_private import onednn_runs_bfloat16
from sooner._versions import cpu_has_bfloat16
from sooner.profile.trace import Op, Trace
from sooner.profile.weights import CONVOLUTIONS, TRANSPOSED_CONVOLUTIONS

# The widest block of channels in oneDNN's float32 kernels.
_ONEDNN_BLOCK = 16
# For versions 2 and 1 of Linux's control groups: the limit, and the statistic that counts for it.
_CGROUP = Path("/sys/fs/cgroup")
_MEMORY_LIMITS = {"memory.max": "anon", "memory/memory.limit_in_bytes": "total_rss"}


def has_native_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    if device.type != "cpu":
        return False
    return cpu_has_bfloat16() and onednn_runs_bfloat16()


def clock(device: torch.device) -> float:
    """Seconds, once the device has caught up."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def free_memory(device: torch.device) -> int:
    """In bytes. What torch's own cache holds counts as free."""
    if device.type != "cuda":
        import psutil  # here, since every script pays for what the core imports

        return min([int(psutil.virtual_memory().available), *_room_in_container()])
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def _room_in_container() -> Iterator[int]:
    """psutil reports the host's memory."""
    for name, used in _MEMORY_LIMITS.items():
        path = _CGROUP / name
        if os.access(path, os.R_OK) and (limit := path.read_text().strip()).isdigit():
            words = path.with_name("memory.stat").read_text().split()
            yield int(limit) - int(dict(zip(words[::2], words[1::2], strict=True)).get(used, 0))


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


def _inputs_per_group(layer: Any) -> int:
    """oneDNN computes a transposed convolution's gradient with inputs and outputs swapped."""
    return int((layer.out_channels if layer.transposed else layer.in_channels) // layer.groups)


def _is_narrow(weight_shape: tuple[int, ...]) -> bool:
    return (
        len(weight_shape) > 3 and set(weight_shape[2:]) == {1} and weight_shape[1] < _ONEDNN_BLOCK
    )
