"""Cycles a `DataLoader` so that any batch can be made again, random augmentation included.

Each batch is fetched under a seed of its own. A loader's saved position would not do: it leaves out
the generators of its workers.
"""

import atexit
import contextlib
import functools
import hashlib
import itertools
import signal
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from sooner.errors import ConfigError, ConfigTypeError
from sooner.graph.randomness import seeded

# The run's seed, the epoch, and the number of batches that have been taken from it.
Position = tuple[int, int, int]

_BATCHES_PER_DRAW = 256


def _mix(*parts: Any) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


def _set_epoch(target: Any, epoch: int) -> None:
    if callable(getattr(target, "set_epoch", None)):
        target.set_epoch(epoch)


class _Fetcher(Dataset[Any]):
    def __init__(self, loader: DataLoader[Any]) -> None:
        self.dataset, self._collate = loader.dataset, loader.collate_fn
        self._is_batched, self._epoch = loader.batch_sampler is not None, -1

    def __getitem__(self, order: tuple[int, int, Any]) -> Any:
        epoch, seed, indices = order
        if epoch != self._epoch:
            self._epoch = epoch
            _set_epoch(self.dataset, epoch)
        with seeded(None, seed):
            if not self._is_batched:
                return self._collate(self.dataset[indices])
            fetch_many = getattr(self.dataset, "__getitems__", None)
            return self._collate(
                fetch_many(indices) if fetch_many else [self.dataset[i] for i in indices]
            )


def _unchanged(batch: Any) -> Any:
    return batch


def _start_worker(users_own: Callable[[int], None] | None, worker: int) -> None:
    # A scheduler's SIGTERM reaches every process, and the trainer needs its workers to finish.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    info: Any = get_worker_info()
    # The user's code looks for its own dataset there.
    with contextlib.suppress(AttributeError):
        object.__setattr__(info, "dataset", info.dataset.dataset)
    if users_own is not None:
        users_own(worker)


class Batches:
    def __init__(self, loader: DataLoader[Any], rank: int, per_step: int) -> None:
        if not isinstance(loader, DataLoader):
            raise ConfigTypeError(
                f"Job takes a DataLoader, got {type(loader).__name__}. Wrap it in one."
            )
        if isinstance(loader.dataset, IterableDataset):
            raise ConfigError(
                "An IterableDataset cannot give a batch again. Use a dataset with __getitem__."
            )
        self._loader, self._rank, self._per_step = loader, rank, per_step
        self._sampler: Any = (
            loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        )
        inner = (self._sampler, getattr(self._sampler, "sampler", None), loader.sampler)
        self._samplers = list({id(sampler): sampler for sampler in inner}.values())
        own = (getattr(sampler, "generator", None) for sampler in self._samplers)
        self._generators = [g for g in own if isinstance(g, torch.Generator)]
        seed = (self._generators[0] if self._generators else torch.default_generator).initial_seed()
        self.position: Position = (_mix(seed), 0, 0)
        self._iterator: Iterator[Any] | None = None
        self._ordered: deque[Position] = deque()

    def seek(self, position: Position) -> None:
        if tuple(position) != self.position:
            self.close()
            self.position = (position[0], position[1], position[2])

    def close(self) -> None:
        """Ends the workers. The next batch starts new ones."""
        self._iterator = None
        atexit.unregister(self.close)

    def take(self) -> list[Any]:
        """One step's."""
        return [self._next() for _ in range(self._per_step)]

    def _next(self) -> Any:
        if self._iterator is None:
            self._iterator = self._open()
            if self._loader.num_workers:
                # Python would otherwise send them SIGTERM at its exit, and wait for ever.
                atexit.register(self.close)
        try:
            batch = next(self._iterator)
        except BaseException:
            self.close()
            raise
        self.position = self._ordered.popleft()
        return batch

    def _open(self) -> Iterator[Any]:
        loader, self._ordered = self._loader, deque()
        orders: Any = self._orders(self.position, self._ordered)
        return iter(
            DataLoader(
                _Fetcher(loader),
                batch_size=None,
                sampler=orders,
                num_workers=loader.num_workers,
                collate_fn=_unchanged,
                pin_memory=loader.pin_memory,
                timeout=loader.timeout,
                worker_init_fn=functools.partial(_start_worker, loader.worker_init_fn),
                multiprocessing_context=loader.multiprocessing_context,
                generator=torch.Generator().manual_seed(_mix(self.position[0], self._rank)),
                prefetch_factor=loader.prefetch_factor,
            )
        )

    def _orders(self, start: Position, ordered: deque[Position]) -> Iterator[tuple[int, int, Any]]:
        seed, first_epoch, taken = start
        for epoch in itertools.count(first_epoch):
            count = 0
            for count, indices in enumerate(self._epoch(seed, epoch), 1):
                if epoch > first_epoch or count > taken:
                    ordered.append((seed, epoch, count))
                    yield epoch, _mix(seed, self._rank, epoch, count), indices
            if not count:
                raise ConfigError(
                    "The loader gives no batch. Lower its batch_size, or unset drop_last."
                )

    def _epoch(self, seed: int, epoch: int) -> Iterator[Any]:
        for sampler in self._samplers:
            _set_epoch(sampler, epoch)
        for generator in self._generators:
            generator.manual_seed(_mix(seed, epoch))
        batches = None
        for draw in itertools.count():
            with seeded(None, _mix(seed, epoch, draw)):
                batches = batches or iter(self._sampler)
                drawn = list(itertools.islice(batches, _BATCHES_PER_DRAW))
            if not drawn:
                return
            yield from drawn
