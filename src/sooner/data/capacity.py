"""The cores and the memory that this rank's workers may use."""

import contextlib
import os
import sys
from pathlib import Path

import psutil
import torch

from sooner.data.workers import ITEMS_IN_FLIGHT
from sooner.hardware.devices import free_memory

_CGROUP = Path("/sys/fs/cgroup")
# The pages of the parent that a worker comes to copy, and its samples before they are collated.
_WORKER_BYTES, _COLLATING_BATCHES = 128 << 20, 1


def _ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def cores_of_this_rank() -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):  # no container, or one without a limit
        quota, period = map(int, (_CGROUP / "cpu.max").read_text().split())
        cores = min(cores, -(-quota // period))
    return max(1, cores // _ranks())


def workers_that_fit(batch_bytes: int) -> int:
    """In half of what is free once the loop has rewritten, and so copied, all of its own pages."""
    memory = psutil.Process().memory_info()
    free = free_memory(torch.device("cpu")) // _ranks()
    spare = free - (memory.rss - getattr(memory, "shared", 0))
    each = _WORKER_BYTES + (ITEMS_IN_FLIGHT + _COLLATING_BATCHES) * batch_bytes
    return max(0, int(spare // (2 * each)))
