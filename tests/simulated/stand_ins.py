"""The functions of `torch.cuda`, `torch.mps` and `torch.xpu` that a CPU build cannot serve."""

import contextlib
import ctypes
import sys
import weakref
from collections import defaultdict
from types import SimpleNamespace

import torch

from simulated import runtime
from simulated.runtime import library, shared, watching

_sync_debugging = contextlib.ExitStack()
_kernels = torch.library.Library("aten", "IMPL")


def _nothing(*_, **__):
    return None


def _index(device):
    return torch.cuda._utils._get_device_index(device, optional=True)


def _exchange_device(index):
    return torch._C._accelerator_exchangeDevice(index) if index >= 0 else -1


def _set_sync_debug_mode(mode):
    _sync_debugging.close()
    if mode == "error":
        _sync_debugging.enter_context(watching(forbids_waits=True))


def _memory_stats(*_, **__):
    amounts = {"current": shared.allocated, "peak": shared.peak}
    kinds = ("allocated", "reserved", "active")
    return defaultdict(int, {f"{k}_bytes.all.{n}": v for k in kinds for n, v in amounts.items()})


def _properties(*_):
    major, minor = runtime.settings.capability
    sizes = {"total_memory": shared.capacity, "multi_processor_count": 1}
    return SimpleNamespace(name="simulated", major=major, minor=minor, **sizes)


class _Stream(torch.Stream):
    pass


class _Event(torch.Event):
    def __new__(cls, enable_timing=False, **_):
        return torch.Event(enable_timing=enable_timing)


class _Graph:
    def capture_begin(self, *_, **__):
        self._graph = ctypes.c_void_p(library.begin_capture())
        weakref.finalize(self, library.delete_graph, self._graph)

    def capture_end(self):
        library.end_capture()

    def replay(self):
        library.replay(self._graph)


def _new_storage(kind, *sizes, device=None, **options):
    if device is None or torch.device(device).type in ("cpu", "meta"):
        return torch._C.StorageBase.__new__(kind, *sizes, device=device, **options)
    return torch.empty(sizes or 0, dtype=torch.uint8, device=device).untyped_storage()


def _attention(query, key, value, mask=None, *args, **kwargs):
    """Torch's choice among its kernels knows only the devices that it was built for."""
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0, -torch.inf).to(query.dtype)
    return torch._scaled_dot_product_attention_math(query, key, value, mask, *args, **kwargs)[0]


def _broadcast(tensors, devices, _):
    return [[tensor.to(f"cuda:{index}") for tensor in tensors] for index in devices]


def _scatter(tensor, devices, _, axis, __):
    parts = tensor.chunk(len(devices), axis)
    return [part.to(f"cuda:{index}") for part, index in zip(parts, devices, strict=False)]


def _functions(kind):
    generators = tuple(torch.Generator(f"{kind}:{index}") for index in range(2))
    for generator in generators:
        library.set_default_generator(ctypes.c_void_p(generator._cdata))
    return {
        "default_generators": generators,
        "_get_default_mps_generator": lambda: generators[0],
        "device_count": lambda: runtime.settings.devices,
        "current_device": torch._C._accelerator_getDeviceIndex,
        "set_device": lambda device: _exchange_device(_index(device)),
        "_exchange_device": _exchange_device,
        "_maybe_exchange_device": lambda index: _exchange_device(index),
        "get_device_properties": _properties,
        "get_device_capability": lambda *_: runtime.settings.capability,
        "is_bf16_supported": lambda *_, **__: runtime.settings.capability >= (8, 0),
        "synchronize": lambda *_: torch.accelerator.synchronize(),
        "set_sync_debug_mode": _set_sync_debug_mode,
        "memory_stats": _memory_stats,
        "mem_get_info": lambda *_: (shared.capacity - shared.allocated, shared.capacity),
        "reset_peak_memory_stats": lambda *_: setattr(shared, "peak", shared.allocated),
        "current_allocated_memory": lambda: shared.allocated,
        "recommended_max_memory": lambda: shared.capacity,
        "Stream": _Stream,
        "Event": _Event,
        "current_stream": lambda *device: torch.accelerator.current_stream(*device),
        "set_stream": _nothing,
        "stream": contextlib.nullcontext,
        "CUDAGraph": _Graph,
        "graph_pool_handle": tuple,
        "is_current_stream_capturing": lambda: bool(shared.is_capturing),
        **dict.fromkeys(["empty_cache", "_lazy_init"], _nothing),
        **dict.fromkeys(["is_available", "is_initialized"], lambda: True),
        "_is_in_bad_fork": lambda: False,
    }


def install(kind):
    # oneDNN has faults of its own, which no GPU has.
    torch.backends.mkldnn.enabled = False
    torch.Tensor.record_stream = torch._C._host_emptyCache = _nothing
    torch._C._broadcast_coalesced, torch._C._scatter = _broadcast, _scatter
    torch.UntypedStorage.__new__ = _new_storage
    for key in (kind.upper(), f"Autograd{kind.upper()}") if kind != "cuda" else ():
        _kernels.impl("scaled_dot_product_attention", _attention, key)
    if kind == "mps":
        torch._C._has_mps, torch.backends.mps.is_available = True, lambda: True
        torch.backends.mps.is_macos_or_newer = lambda *_: True
    homes = [home for name, home in sys.modules.items() if f"{name}.".startswith(f"torch.{kind}.")]
    for name, function in _functions(kind).items():
        for home in homes:
            if name in vars(home):
                setattr(home, name, function)
    getattr(torch, kind)._initialized = True
