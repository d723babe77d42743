"""Decides when a trainer saves at the last moment: after a signal, or when a peer has died.

The ranks do not agree on that, which would cost a collective in every step. One that has a signal
saves and ends. The others then find it dead, and cannot have finished a further step without it.
"""

import contextlib
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock
import torch
import torch.distributed as dist

from sooner.errors import summarize, warn
from sooner.ft.cluster import is_communication_error
from sooner.ft.signals import STOP_SIGNALS, StopRequest, has_usual_handler

logger = logging.getLogger("sooner.ft")


class Watch:
    def __init__(self, *, is_sharded: bool) -> None:
        """Call it before the trainer sets handlers of its own. Those of the user stay."""
        self.is_sharded = is_sharded
        # Whether the weights may be ahead of the trainer's count of steps.
        self.is_updating = False
        self._numbers = list(filter(has_usual_handler, STOP_SIGNALS))
        self._stop = StopRequest()

    def listening(self) -> contextlib.AbstractContextManager[None]:
        return self._stop.listening(
            self._numbers, lambda: not (self.is_updating or self.is_sharded)
        )

    def stop_if_told(self) -> None:
        if self._stop.number and not self.is_sharded:
            raise self._stop.honour()

    def stop_together_if_told(self, device: torch.device, save: Callable[[], Any]) -> None:
        """Shards can only be saved by all ranks at once."""
        if self.is_sharded:
            number = torch.tensor([self._stop.number], device=device)
            dist.all_reduce(number, dist.ReduceOp.MAX)
            if number.item():
                save()
                raise self._stop.honour(int(number))

    def save_after(
        self, error: BaseException, step: int, folder: str, save: Callable[[], Any]
    ) -> None:
        """The ranks that share `folder` take turns. It only warns, since `error` matters more."""
        is_signal = self._stop.number or isinstance(error, KeyboardInterrupt)
        if self.is_sharded or not step or not (is_signal or is_communication_error(error)):
            return
        if self.is_updating:
            return warn(f"step {step} was not saved, since the failure came during an update.")
        # From here on, no signal cuts the save short.
        self.is_updating = True
        try:
            # A bucket has no lock, so there every rank writes.
            lock = None if "://" in folder else filelock.FileLock(Path(folder, ".lock-last-moment"))
            with lock or contextlib.nullcontext():
                if path := save():
                    logger.warning("sooner: step %d is saved in %r.", step, str(path))
        except Exception as problem:
            warn(f"step {step} could not be saved in {folder!r} ({summarize(problem)}).")
