"""Divides the time of each update into its phases."""

import heapq
from collections import defaultdict
from time import perf_counter
from typing import Literal

import torch

from sooner.runtime.events import StepTimes

Phase = Literal["data", "forward", "loss", "backward", "optimizer", "overhead"]
_SLOWEST = 4


class Stopwatch:
    """A device runs behind the host, so its updates are timed only while waiting is allowed."""

    def __init__(self) -> None:
        self._device, self._waits = torch.device("cpu"), False
        # Of the whole run: sooner's own seconds, and the passes of the slowest timed updates.
        self.overhead = 0.0
        self.slowest: list[StepTimes] = []
        self.restart()

    def restart(self) -> None:
        self._last = perf_counter()
        self._seconds: dict[Phase, float] = defaultdict(float)
        self._size = self._count = 0

    def begin_update(self, device: torch.device, *, may_wait: bool) -> None:
        self._device, self._waits = device, may_wait and device.type != "cpu"

    def count_batch(self, size: int) -> None:
        self._size, self._count = self._size + size, self._count + 1

    def end(self, phase: Phase) -> None:
        """The time since the last call belongs to `phase`."""
        if self._waits:
            torch.accelerator.synchronize(self._device)
        now = perf_counter()
        self._seconds[phase] += now - self._last
        self.overhead += (now - self._last) * (phase == "overhead")
        self._last = now

    def end_update(self) -> StepTimes | None:
        """None if the update had no training pass, or was not waited for."""
        seconds, times = self._seconds, None
        if self._size and (self._waits or self._device.type == "cpu"):
            phases = (
                seconds["data"],
                seconds["forward"],
                seconds["loss"] + seconds["backward"],
                seconds["optimizer"],
            )
            times = StepTimes(*phases, self._size, self._count, seconds["loss"])
            self.slowest = heapq.nlargest(_SLOWEST, [*self.slowest, times], lambda t: t.passes)
        self._waits = False
        self.restart()
        return times
