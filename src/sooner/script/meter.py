"""Counts a script's updates and follows its loss, without ever waiting for a device."""

import contextlib
import math
import threading
from collections import deque
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from sooner.records.record import Point

# The curve gets a point whenever the run has grown by this share, so a million updates make 450.
RESOLUTION = 1 / 40
# A point takes the losses of the last so many updates.
_KEPT_LOSSES = 64
# A lazy device such as XLA's would compile a new graph for each point.
_DEVICES = ("cuda", "xpu", "mps")


class Meter:
    """`at_point` is called after each update that adds a point."""

    def __init__(self, at_point: Callable[[], None]) -> None:
        self._at_point, self._lock = at_point, threading.Lock()
        # When the script began, in seconds since 1970. None in a notebook.
        self.launched: float | None = None
        self.restart()

    def restart(self) -> None:
        self.updates, self._due = 0, 1
        self.curve: list[Point] = []
        self._started: float | None = None
        # What sooner has spent on its own set-up: before the first training pass, and since.
        self.own_before = self.own_since = 0.0
        self._last_step = 0.0
        self._sum, self._count = 0.0, 0
        self._on_device: deque[Tensor] = deque(maxlen=_KEPT_LOSSES)
        # Means that have not reached the host, each with the event that tells when it has.
        self._under_way: deque[tuple[Point, Tensor, Any]] = deque()
        # The ids of the optimizer whose steps are the updates, and of those that stepped since.
        self._leader = 0
        self._others: set[int] = set()

    def start(self) -> None:
        """At the first training pass."""
        if self._started is None:
            self._started = perf_counter()

    @property
    def seconds(self) -> float:
        return 0.0 if self._started is None else perf_counter() - self._started

    @property
    def training_seconds(self) -> float:
        """Until the last update, since what follows, such as plotting, is no training."""
        return 0.0 if self._started is None else max(0.0, self._last_step - self._started)

    @contextlib.contextmanager
    def own_work(self) -> Iterator[None]:
        is_training, start = self._started is not None, perf_counter()
        try:
            yield
        finally:
            self.own_since += (perf_counter() - start) * is_training
            self.own_before += (perf_counter() - start) * (not is_training)

    def note_loss(self, loss: Tensor) -> None:
        if self._due - self.updates > _KEPT_LOSSES:
            return
        if type(loss) is not Tensor:
            # Reading a distributed tensor could wait for the other ranks.
            loss = loss.to_local() if hasattr(loss, "to_local") else loss
            if type(loss).__torch_dispatch__ is not Tensor.__torch_dispatch__:
                return
        if loss.is_cpu:
            self._sum += loss.item()
            self._count += 1
        elif loss.device.type in _DEVICES:
            self._on_device.append(loss.detach())

    def note_step(self, optimizer: Optimizer) -> None:
        """Networks that take turns share an update. A sweep's next optimizer takes the lead."""
        self._last_step = perf_counter()
        if (key := id(optimizer)) == self._leader or not self.updates:
            self.updates += 1
        elif key in self._others:
            self.updates += 2
        else:
            return self._others.add(key)
        self._leader = key
        if self._others:
            self._others.clear()
        if self.updates >= self._due and self._lock.acquire(blocking=False):
            try:
                rate = optimizer.param_groups[0].get("lr") if optimizer.param_groups else None
                self._add_point(rate if isinstance(rate, float) else None)
                self._at_point()
            finally:
                self._lock.release()

    def _add_point(self, rate: float | None) -> None:
        self.start()
        self._due = self.updates + max(1, int(RESOLUTION * self.updates))
        loss = _plain(self._sum / self._count) if self._count else None
        self.curve.append(point := Point(self.updates, round(self.seconds, 4), loss, _plain(rate)))
        self._sum, self._count = 0.0, 0
        if self._on_device:
            self._send_home(point)

    def _send_home(self, point: Point) -> None:
        device = self._on_device[-1].device
        losses = [loss.sum() if loss.dim() else loss for loss in self._on_device]
        self._on_device.clear()
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return
        mean = torch.stack([loss.float() for loss in losses if loss.device == device]).mean()
        event = None
        if device.type == "cuda":
            mean = mean.to("cpu", non_blocking=True)
            event = torch.cuda.current_stream(device).record_event()
        self._under_way.append((point, mean, event))
        while self._under_way and (oldest := self._under_way[0][2]) and oldest.query():
            self._receive()

    def _receive(self) -> None:
        point, mean, event = self._under_way.popleft()
        if event is not None:
            event.synchronize()
        point.loss = _plain(mean.item())

    def finish(self) -> None:
        """Training is over, so waiting costs nothing."""
        if self.curve and self.curve[-1].update < self.updates and (self._count or self._on_device):
            self._add_point(self.curve[-1].rate)
        while self._under_way:
            self._receive()


def _plain(number: Any) -> float | None:
    """Short, and fit for JSON."""
    is_finite = isinstance(number, float) and math.isfinite(number)
    return float(f"{number:.6g}") if is_finite else None
