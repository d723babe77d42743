"""Stops glibc from returning large buffers to the system after every step."""

import contextlib
import ctypes
import functools
import os
import platform
from collections.abc import Iterator

from sooner.hardware.devices import free_memory
from sooner.hardware.switches import Switch
from sooner.profile.profile import Profile
from sooner.runtime.events import Update
from sooner.runtime.technique import Stage
from sooner.transforms.base import Choice, Transform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# The most that glibc's own adaptive rule reaches. That rule cannot be turned back on.
_USUAL_MMAP_THRESHOLD = 32 << 20
_OWN_SETTINGS = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_MMAP_MAX_")
# An update that allocates less has too few page faults to matter.
_LEAST_BYTES = 2 << 20
# After so many updates the heap has its size. It may grow by one update's bytes, and these.
_WARM_UPDATES, _SPARE_BYTES = 3, 128 << 20


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None)
    libc.sbrk.restype, libc.sbrk.argtypes = ctypes.c_size_t, [ctypes.c_ssize_t]
    return libc


@contextlib.contextmanager
def _keeping_the_heap() -> Iterator[None]:
    _libc().mallopt(_M_MMAP_THRESHOLD, _USUAL_MMAP_THRESHOLD)
    _libc().mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    finally:
        _libc().mallopt(_M_TRIM_THRESHOLD, 2 * _USUAL_MMAP_THRESHOLD)
        _libc().malloc_trim(0)


@contextlib.contextmanager
def _large_buffers_on_the_heap() -> Iterator[None]:
    """Only in updates: in a validation, each small result that is kept would pin a large buffer."""
    _libc().mallopt(_M_MMAP_THRESHOLD, 1 << 30)
    try:
        yield
    finally:
        _libc().mallopt(_M_MMAP_THRESHOLD, _USUAL_MMAP_THRESHOLD)


_HEAP, _LARGE_BUFFERS = Switch(_keeping_the_heap), Switch(_large_buffers_on_the_heap)


class Allocator(Transform):
    """Memory that is handed back must be faulted in and zeroed again on the next step."""

    name = "allocator"
    stage = Stage.RUNTIME

    def choose(self, profile: Profile) -> Choice:
        if profile.device.type != "cpu":
            return self.off(f"the model's memory is on a {profile.device.type} device")
        if platform.libc_ver()[0] != "glibc":
            return self.off("the system's allocator is not glibc's")
        if any(map(os.getenv, _OWN_SETTINGS)) or "malloc" in os.getenv("GLIBC_TUNABLES", ""):
            return self.off("the environment already tunes glibc's allocator")
        gradients = sum(p.nbytes for p in self.context.trained_parameters())
        self._bytes = profile.activation_bytes + gradients
        # With room for batches that grow. No buffer is larger than all together.
        self._has_large_buffers = 2 * self._bytes > _USUAL_MMAP_THRESHOLD
        if self.must_pay and self._bytes < _LEAST_BYTES:
            return self.off("an update allocates too little to gain from it")
        # Memory that is kept may be too fragmented to use again.
        if self.is_automatic and free_memory(profile.device) < self._bytes:
            return self.off("there is no memory to spare")
        return Choice(True, "freed memory is kept for the next update, in the whole process")

    def apply(self, choice: Choice) -> None:
        self._updates = self._most = 0
        self.undo.enter_context(_HEAP)
        if self._has_large_buffers:
            self.hold_in_updates(_LARGE_BUFFERS)
        if self.is_automatic:
            self.listen(self.context.wrappers.on_gradients, self._watch_heap)

    def _watch_heap(self, update: Update) -> None:
        self._updates, end = self._updates + 1, _libc().sbrk(0)
        if self._updates <= _WARM_UPDATES:
            self._most = end + self._bytes + _SPARE_BYTES
        elif end > self._most:
            self.stand_aside("the heap kept growing", for_good=True)
