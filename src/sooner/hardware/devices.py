"""What a device can do, and how much room it has."""

import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from sooner._torch_private import onednn_runs_bfloat16
from sooner._versions import cpu_has_bfloat16, cpu_name

# For versions 2 and 1 of Linux's control groups: the limit, and what cannot be reclaimed of it.
_CGROUP = Path("/sys/fs/cgroup")
_MEMORY_LIMITS = {
    "memory.max": ("anon", "shmem"),
    "memory/memory.limit_in_bytes": ("total_rss", "total_shmem"),
}


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return cpu_name() if device.type == "cpu" else f"{device.type} beside {cpu_name()}"


def has_native_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    if device.type == "xpu":
        return bool(torch.xpu.is_bf16_supported(including_emulation=False))
    if device.type == "mps":  # the M1 only emulates it
        return bool(torch.backends.mps.is_macos_or_newer(14, 0)) and "M1" not in cpu_name()
    if device.type != "cpu":
        return False
    return cpu_has_bfloat16() and onednn_runs_bfloat16()


def is_capturing() -> bool:
    """Whether this thread's CUDA kernels go into a graph. Any wait would then be an error."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def _event_on(device: torch.device) -> torch.Event | None:
    """It follows the work so far. A device without events, like the CPU, has done that work."""
    if device.type == "cpu":
        return None
    try:
        event = torch.Event(device, enable_timing=True)
        event.record(torch.accelerator.current_stream(device))
    except RuntimeError as error:
        if "support events" not in str(error):
            raise
        return None
    return event


class Reading:
    """Numbers on their way to the host. Taking them waits only if they have not arrived yet."""

    def __init__(self, numbers: torch.Tensor) -> None:
        self._numbers = numbers.to("cpu", non_blocking=True)
        self._arrival = _event_on(numbers.device)

    def take(self) -> Any:
        if self._arrival is not None and not self._arrival.query():
            self._arrival.synchronize()
        return self._numbers.tolist()


def clock(device: torch.device) -> float:
    """Seconds, once the device has caught up."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


class Timer:
    """Times what a device does between its creation and `stop`. Only reading waits for it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._start = self._end = self._mark()

    def _mark(self) -> "float | torch.Event":
        event = _event_on(self._device)
        return time.perf_counter() if event is None else event

    def stop(self) -> None:
        self._end = self._mark()

    @property
    def seconds(self) -> float:
        start: Any = self._start
        if isinstance(self._end, float):
            return float(self._end - start)
        self._end.synchronize()
        return float(start.elapsed_time(self._end)) / 1000


def free_memory(device: torch.device) -> int:
    """In bytes. What torch's own cache holds counts as free."""
    if device.type not in ("cuda", "xpu"):  # Apple's GPUs share the host's
        import psutil  # here, since every script pays for what the core imports

        return min([int(psutil.virtual_memory().available), *_room_in_container()])
    gpus = torch.get_device_module(device)
    cached = gpus.memory_reserved(device) - gpus.memory_allocated(device)
    return int(gpus.mem_get_info(device)[0] + cached)


def _room_in_container() -> Iterator[int]:
    """psutil reports the host's memory."""
    for name, used in _MEMORY_LIMITS.items():
        path = _CGROUP / name
        if os.access(path, os.R_OK) and (limit := path.read_text().strip()).isdigit():
            words = path.with_name("memory.stat").read_text().split()
            statistics = dict(zip(words[::2], words[1::2], strict=True))
            yield int(limit) - sum(int(statistics.get(kind, 0)) for kind in used)
