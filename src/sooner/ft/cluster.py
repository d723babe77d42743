"""The workers of a job, where nobody replaces one: a single process, or the user's own group."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from sooner.distributed.collectives import Collectives, is_distributed
from sooner.ft.vitals import Vitals

CPU = torch.device("cpu")


class Interrupted(BaseException):
    """The group has broken. No `except Exception` in a step may swallow this."""


class Unrecoverable(RuntimeError):
    """The job cannot go on in these processes. A restart resumes from a checkpoint."""


def is_communication_error(error: BaseException) -> bool:
    if isinstance(error, Interrupted | dist.DistError):
        return True
    text = str(error).lower()
    return isinstance(error, RuntimeError) and any(
        sign in text for sign in ("gloo", "nccl", "connection closed", "connection reset")
    )


class Cluster:
    def __init__(self) -> None:
        self.rank, self.size = (
            (dist.get_rank(), dist.get_world_size()) if is_distributed() else (0, 1)
        )
        self.vitals = Vitals()
        self.stop_requested_at: float | None = None
        self.can_regroup = self.size == 1

    def collectives(self) -> Collectives | None:
        if self.size == 1:
            return None
        is_nccl_only = dist.get_backend() == "nccl"
        device = torch.device("cuda", torch.cuda.current_device()) if is_nccl_only else CPU
        return Collectives(dist.group.WORLD, device)

    def regroup(self) -> None:
        """Returns once every rank has a live worker, in a new process group."""
        if not self.can_regroup:
            raise Unrecoverable("A worker failed. Only under ft.launch can it be replaced.")

    def give_up(self) -> None:
        """Tells the others not to wait for this rank."""

    @contextmanager
    def noting_sigterm(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        earlier = signal.signal(signal.SIGTERM, self._note_stop)
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, earlier)

    def _note_stop(self, number: int, frame: Any) -> None:
        self.stop_requested_at = self.stop_requested_at or time.monotonic()


# Both are set under `launch`, which prints the summaries at the end.
current: Cluster | None = None
summaries: list[Callable[[], str]] | None = None
