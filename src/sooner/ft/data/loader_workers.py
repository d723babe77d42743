"""What a job's loaders have in common: seeds, epochs and worker processes."""

import contextlib
import functools
import hashlib
import signal
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader, get_worker_info

from sooner.ft.signals import STOP_SIGNALS


def mix(*parts: Any) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


def set_epoch(target: Any, epoch: int) -> None:
    if callable(getattr(target, "set_epoch", None)):
        target.set_epoch(epoch)


def worker_options(loader: DataLoader[Any], *, is_wrapped: bool) -> dict[str, Any]:
    """For a loader whose workers are like those of `loader`."""
    return {
        "num_workers": loader.num_workers,
        "pin_memory": loader.pin_memory,
        "timeout": loader.timeout,
        "worker_init_fn": functools.partial(_start_worker, loader.worker_init_fn, is_wrapped),
        "multiprocessing_context": loader.multiprocessing_context,
        "prefetch_factor": loader.prefetch_factor,
    }


def _start_worker(users_own: Callable[[int], None] | None, is_wrapped: bool, worker: int) -> None:
    # A scheduler's signal reaches every process, and the trainer needs its workers to finish.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    if is_wrapped:
        info: Any = get_worker_info()
        # The user's code looks for its own dataset there.
        with contextlib.suppress(AttributeError):
            object.__setattr__(info, "dataset", info.dataset.dataset)
    if users_own is not None:
        users_own(worker)
