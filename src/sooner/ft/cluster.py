"""The workers of a job, where nobody replaces one: a single process, or the user's own group."""

import re
from typing import Any

import torch
import torch.distributed as dist

from sooner.distributed.collectives import Collectives, is_distributed
from sooner.ft.health import Health
from sooner.ft.signals import StopRequest

CPU = torch.device("cpu")
# Whichever library next uses a poisoned device reports the fault, each in its own words.
_DEVICE_FAULT = re.compile(
    r"(CUDA|HIP)( driver)? error|Triton Error \[|cuFFT error: CUFFT_(EXEC|INTERNAL)"
    r"|(CUDNN|CUSOLVER)_STATUS_(EXECUTION_FAILED|INTERNAL_ERROR|MAPPING_ERROR)|DEVICE_LOST"
)


class Interrupted(BaseException):
    """The group has broken. No `except Exception` in a step may swallow this."""


class Unrecoverable(RuntimeError):
    """The job cannot go on in these processes. A restart resumes from a checkpoint."""


def is_device_error(error: BaseException) -> bool:
    """After one, every CUDA call of the process fails. Lack of memory is not among them."""
    text = str(error)
    is_fault = isinstance(error, RuntimeError) and _DEVICE_FAULT.search(text) is not None
    return is_fault and "out of memory" not in text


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
        # A lasting name for each rank's worker.
        self.members = [str(rank) for rank in range(self.size)]
        self.health, self.stop = Health(), StopRequest()
        self.can_regroup = self.size == 1
        # Whether the job goes on with the workers that are there.
        self.can_resize = False
        # What the `Job` of an earlier call of `main` has left for the next.
        self.inheritance: Any = None

    @property
    def is_outdated(self) -> bool:
        """Whether a worker is known to wait for a new group."""
        return False

    def collectives(self) -> Collectives | None:
        if self.size == 1:
            return None
        # `get_backend` says "undefined" for a group that was made without naming one.
        config = dist.get_backend_config()
        if "cpu:" in config:
            return Collectives(dist.group.WORLD, CPU)
        kind = config.partition(":")[0]
        index = torch.get_device_module(kind).current_device()
        return Collectives(dist.group.WORLD, torch.device(kind, index))

    def regroup(self) -> None:
        """Returns once every rank has a live worker, in a new process group."""
        if not self.can_regroup:
            raise Unrecoverable("A worker failed. Only under ft.launch can it be replaced.")

    def give_up(self) -> None:
        """Tells the others not to wait for this rank."""

    def allow_resizing(self, is_allowed: bool) -> None:
        """Says whether the job could go on with another number of workers."""

    def require_intact(self) -> None:
        """Raises if a collective may have returned without its result."""

    def retire(self, error: BaseException) -> None:
        """Ends this process, if another would take its place."""


# Both are set under `launch`: the workers, and the supervisor of each `Job` that `main` has built.
current: Cluster | None = None
supervisors: list[Any] | None = None
