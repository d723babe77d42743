"""Divides the time of each update into its phases."""

import sys
from collections import defaultdict
from time import perf_counter
from typing import Literal

import torch

from sooner.runtime.events import StepTimes

Phase = Literal["data", "forward", "backward", "optimizer", "overhead"]


def _page_faults() -> int:
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


class Stopwatch:
    """A device runs behind the host, so its updates are timed only while waiting is allowed."""

    def __init__(self) -> None:
        self._device, self._waits = torch.device("cpu"), False
        self.restart()

    def restart(self) -> None:
        self._last = perf_counter()
        self._seconds: dict[Phase, float] = defaultdict(float)
        self._faults, self._size = _page_faults(), 0

    def begin_update(self, device: torch.device, *, may_wait: bool) -> None:
        self._device, self._waits = device, may_wait and device.type != "cpu"
        self._faults = _page_faults()

    def count_batch(self, size: int) -> None:
        self._size += size

    def end(self, phase: Phase) -> None:
        """The time since the last call belongs to `phase`."""
        if self._waits:
            torch.accelerator.synchronize(self._device)
        now = perf_counter()
        self._seconds[phase] += now - self._last
        self._last = now

    def end_update(self) -> StepTimes | None:
        """None if the update had no training pass, or was not waited for."""
        seconds, times = self._seconds, None
        if self._size and (self._waits or self._device.type == "cpu"):
            phases = (
                seconds["data"],
                seconds["forward"],
                seconds["backward"],
                seconds["optimizer"],
            )
            times = StepTimes(*phases, self._size, _page_faults() - self._faults)
        self._waits = False
        self.restart()
        return times
