"""Stops glibc from returning large buffers to the system after every step."""

import ctypes
import os
import platform
from contextlib import ExitStack
from typing import ClassVar

from sooner.autotune.probe import Probe
from sooner.autotune.tunable import Tunable
from sooner.autotune.tuning import Tuner
from sooner.graph.trace import Trace
from sooner.runtime.method import Stage

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# The most that glibc's own adaptive rule reaches. That rule cannot be turned back on.
_USUAL_MMAP_THRESHOLD = 32 << 20
# A page fault costs about a microsecond, so at this rate they take about 1% of the time.
_FAULTS_PER_SECOND_THAT_MATTER = 10_000
_LEAST_FAULTS = 512


class Allocator(Tunable):
    """Memory that is handed back must be faulted in and zeroed again on the next step.

    It acts on the whole process, until the last run that uses it is removed.
    """

    name = "allocator"
    stage = Stage.RUNTIME

    _users: ClassVar[int] = 0

    def obstacle(self, probe: Probe, trace: Trace) -> str | None:
        if probe.device.type != "cpu":
            return f"the model's memory is on a {probe.device.type} device"
        if platform.libc_ver()[0] != "glibc":
            return "the system's allocator is not glibc's"
        own_settings = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_MMAP_MAX_")
        if any(map(os.getenv, own_settings)) or "malloc" in os.getenv("GLIBC_TUNABLES", ""):
            return "the environment already tunes glibc's allocator"
        return None

    def decide(self, tuner: Tuner) -> None:
        """Goes by page faults, which are exact where a few timings are not.

        All of the probe's passes count: whether glibc hands memory back depends on what happens
        to lie at the top of its heap, so a few passes without faults prove nothing.
        """
        probe = tuner.probe
        if probe.agree(bool(self._users)):
            return self.settle(True, "another run in this process uses it already")
        while len(probe.timings) < 2:
            tuner.time()
        seconds, before = probe.agree(max(probe.timings, key=lambda timing: timing[1]))
        if before < max(_FAULTS_PER_SECOND_THAT_MATTER * seconds, _LEAST_FAULTS):
            return self.drop(f"no gain to be had: at most {before} page faults a pass")
        self.choose(True)
        for _ in range(3):  # the heap takes a pass or two to reach its size
            tuner.time()
            after = probe.agree(probe.timings[-1][1])
            if after < before / 2:
                faults = f"{after:,} page faults a pass, against up to {before:,}"
                return self.settle(True, f"{faults}; it acts on the whole process")
        self.drop(f"no gain: {after:,} page faults a pass, against up to {before:,}")

    def install(self, undo: ExitStack) -> None:
        libc = ctypes.CDLL(None)
        if not libc.mallopt(_M_MMAP_THRESHOLD, 1 << 30):  # glibc before 2.35 caps it
            libc.mallopt(_M_MMAP_THRESHOLD, _USUAL_MMAP_THRESHOLD)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        libc.malloc_trim(0)  # or the heap would keep the size of the probe's float32 pass
        Allocator._users += 1
        undo.callback(self._leave, libc)

    def _leave(self, libc: ctypes.CDLL) -> None:
        Allocator._users -= 1
        if not self._users:
            libc.mallopt(_M_MMAP_THRESHOLD, _USUAL_MMAP_THRESHOLD)
            libc.mallopt(_M_TRIM_THRESHOLD, 2 * _USUAL_MMAP_THRESHOLD)
            libc.malloc_trim(0)
