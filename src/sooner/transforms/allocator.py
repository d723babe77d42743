"""Stops glibc from returning large buffers to the system after every step."""

import ctypes
import mmap
import os
import platform
import statistics
from contextlib import ExitStack
from typing import ClassVar

import torch

from sooner.autotune.hardware import free_memory
from sooner.autotune.method import Autotuned
from sooner.profile.trace import Trace
from sooner.runtime.dry_run import DryRun
from sooner.runtime.events import StepTimes
from sooner.runtime.method import Stage

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# The most that glibc's own adaptive rule reaches. That rule cannot be turned back on.
_USUAL_MMAP_THRESHOLD = 32 << 20
# A page fault costs about a microsecond, so at this rate they take about 1% of the time.
_FAULTS_PER_SECOND_THAT_MATTER = 10_000
_LEAST_FAULTS = 512
# Bounds the saving, since early updates get quicker for other reasons too.
_SLOWEST_FAULT_SECONDS = 3e-6
# Whether glibc hands memory back depends on what lies at the top of its heap, so one update
# without faults proves nothing. With the setting on, the heap takes as long to reach its size.
_UPDATES_WATCHED = 3


class Allocator(Autotuned):
    """Memory that is handed back must be faulted in and zeroed again on the next step.

    It acts on the whole process, until the last run that uses it is removed.
    """

    name = "allocator"
    stage = Stage.RUNTIME
    phase, changes_rounding = None, False

    _users: ClassVar[int] = 0

    def obstacle(self, dry_run: DryRun, trace: Trace) -> str | None:
        if dry_run.device.type != "cpu":
            return f"the model's memory is on a {dry_run.device.type} device"
        if platform.libc_ver()[0] != "glibc":
            return "the system's allocator is not glibc's"
        own_settings = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_MMAP_MAX_")
        if any(map(os.getenv, own_settings)) or "malloc" in os.getenv("GLIBC_TUNABLES", ""):
            return "the environment already tunes glibc's allocator"
        self._seen: list[StepTimes] = []
        return None

    def judge(self, times: StepTimes) -> bool:
        """Goes by page faults, which are exact where a few timings are not."""
        self._seen.append(times)
        before, after = self._seen[:_UPDATES_WATCHED], self._seen[_UPDATES_WATCHED:]
        if len(before) < _UPDATES_WATCHED:
            return False
        worst = max(before, key=lambda step: step.page_faults)
        faults = worst.page_faults
        if not after:
            return self._try(worst)
        if times.page_faults < faults / 2:
            usual = statistics.median(step.passes / step.size for step in before) * times.size
            most = (faults - times.page_faults) * _SLOWEST_FAULT_SECONDS
            self.saved_seconds = min(most, max(0.0, usual - times.passes))
            counts = f"{times.page_faults:,} page faults an update, against up to {faults:,}"
            self.settle(True, f"{counts}; it acts on the whole process")
        elif len(after) >= _UPDATES_WATCHED:
            self.drop(f"no gain: {times.page_faults:,} page faults an update, against {faults:,}")
        else:
            return False
        return True

    def _try(self, worst: StepTimes) -> bool:
        """Returns whether there is nothing to try."""
        faults = worst.page_faults
        # Memory that is kept may be too fragmented to use again.
        is_tight = free_memory(torch.device("cpu")) < faults * mmap.PAGESIZE
        if self.context.broadcast(bool(self._users)):
            self.settle(True, "another run in this process uses it already")
        elif faults < max(_FAULTS_PER_SECOND_THAT_MATTER * worst.total, _LEAST_FAULTS):
            self.drop(f"no gain to be had: at most {faults} page faults an update")
        elif reason := self.context.any_reason("there is no memory to spare" if is_tight else None):
            self.drop(reason)
        else:
            self.choose(True)
            return False
        return True

    def install(self, undo: ExitStack) -> None:
        libc = ctypes.CDLL(None)
        if not libc.mallopt(_M_MMAP_THRESHOLD, 1 << 30):  # glibc before 2.35 caps it
            libc.mallopt(_M_MMAP_THRESHOLD, _USUAL_MMAP_THRESHOLD)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        Allocator._users += 1
        undo.callback(self._leave, libc)

    def _leave(self, libc: ctypes.CDLL) -> None:
        Allocator._users -= 1
        if not self._users:
            libc.mallopt(_M_MMAP_THRESHOLD, _USUAL_MMAP_THRESHOLD)
            libc.mallopt(_M_TRIM_THRESHOLD, 2 * _USUAL_MMAP_THRESHOLD)
            libc.malloc_trim(0)
