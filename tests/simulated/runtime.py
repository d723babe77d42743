"""Loads the simulated device, and tells what happens on it."""

import contextlib
import ctypes
import os
import sys
from collections import Counter
from dataclasses import dataclass, field

from simulated import KIND

_Observer = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_char_p)


class _Shared(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_int64) for name in ("allocated", "peak", "capacity")),
        *((name, ctypes.c_int64) for name in ("is_observed", "is_capturing")),
        ("observe", _Observer),
    ]


@dataclass
class Activity:
    # By operator, and by what waited where.
    launches: Counter = field(default_factory=Counter)
    waits: Counter = field(default_factory=Counter)
    forbids_waits: bool = False


@dataclass
class Settings:
    # The second device works even while it is not counted.
    devices: int = 1
    capability: tuple[int, int] = (9, 0)


settings, _activities = Settings(), []


def _caller():
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals["__name__"].partition(".")[0] in ("torch", "simulated"):
        frame = frame.f_back
    return f"{frame.f_globals['__name__']}:{frame.f_lineno}"


@_Observer
def _observe(is_wait, name):
    # On autograd's thread, no Python code may be running.
    place = f" in {_caller() if sys._getframe().f_back else 'backward'}" if is_wait else ""
    for activity in _activities:
        (activity.waits if is_wait else activity.launches)[name.decode() + place] += 1
    return name not in (b"synchronize", b"event") and any(a.forbids_waits for a in _activities)


@contextlib.contextmanager
def watching(*, forbids_waits=False):
    """Yields the `Activity` of the block."""
    _activities.append(activity := Activity(forbids_waits=forbids_waits))
    shared.is_observed = True
    try:
        yield activity
    finally:
        _activities[:] = [other for other in _activities if other is not activity]
        shared.is_observed = bool(_activities)


library = ctypes.CDLL(os.environ["SOONER_SIMULATED_LIBRARY"])
library.begin_capture.restype = ctypes.c_void_p
shared = _Shared.in_dll(library, "shared")
shared.capacity, shared.observe = 80 << 30, _observe
library.install(KIND.encode())
