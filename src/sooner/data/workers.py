"""Worker processes that outlive an epoch. They are those of a second, hidden `DataLoader`."""

import functools
import os
import shutil
import signal
import sys
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from sooner._torch_private import stop_workers, unwatched_iterator
from sooner.data.randomness import Request

_LOWEST_PRIORITY = 19


class Setting(NamedTuple):
    workers: int
    # The batches that each worker loads ahead.
    prefetch: int = 2


class _Relay:
    """A sampler that goes on with whichever epoch is being served."""

    requests: Iterator[Request]

    def __iter__(self) -> Iterator[Request]:
        return self.requests


class Pool:
    def __init__(
        self,
        loader: DataLoader[Any],
        setting: Setting,
        patience: float,
        *,
        pins: bool,
        yields: bool,
    ) -> None:
        """If it `yields`, the workers only get the CPU time that nothing else wants."""
        self.setting, self.yields, self._relay = setting, yields, _Relay()
        is_batched = loader.batch_sampler is not None
        sampling: dict[str, Any] = {"batch_sampler": self._relay}
        if not is_batched:
            sampling = {"sampler": self._relay, "batch_size": None}
        if loader.num_workers:
            start, context = loader.worker_init_fn, loader.multiprocessing_context
        else:  # any other way to start them would run a script without a main guard again
            start, context = functools.partial(_set_up_worker, yields), "fork"
        self._build = functools.partial(
            DataLoader,
            loader.dataset,
            num_workers=setting.workers,
            prefetch_factor=setting.prefetch,
            persistent_workers=True,
            collate_fn=loader.collate_fn,
            pin_memory=pins,
            timeout=loader.timeout if loader.num_workers else patience,
            worker_init_fn=start,
            multiprocessing_context=context,
            **sampling,
        )
        self._loader: DataLoader[Any] | None = None

    def serve(self, requests: Iterator[Request], seed: int) -> Iterator[Any]:
        """Whatever was loaded ahead for earlier requests is dropped."""
        self._relay.requests = requests
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of more workers than cores, which is being measured
            if self._loader is None:
                self._loader = self._build(generator=torch.Generator().manual_seed(seed))
            return unwatched_iterator(self._loader)

    def close(self) -> None:
        if self._loader is not None:
            stop_workers(self._loader)


def _set_up_worker(yields: bool, worker: int) -> None:
    if yields:
        os.nice(_LOWEST_PRIORITY)
    # The script's handlers, which may save a checkpoint, were written for one process.
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))


def cores_of_this_rank() -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def batches_that_fit(batch_bytes: int) -> int:
    """In shared memory, which containers keep small. A worker that finds it full is killed."""
    if not os.path.isdir("/dev/shm"):
        return sys.maxsize
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return shutil.disk_usage("/dev/shm").free // (3 * ranks * max(1, batch_bytes))
