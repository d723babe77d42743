"""Stands behind a loader's iterators: times them, and decides who makes each batch."""

import contextlib
import dataclasses
import functools
import math
import sys
import weakref
from collections.abc import Callable, Iterator
from time import perf_counter, process_time
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, MapDataPipe

from sooner._torch_private import LoaderIterator, kept_iterator, watch_iterators
from sooner.data.asked import torchs_workers
from sooner.data.capacity import cores_of_this_rank, workers_that_fit
from sooner.data.epoch import Epoch
from sooner.data.pace import Pace, Times, workers_that_pay
from sooner.data.transfer import CopyAhead
from sooner.errors import summarize
from sooner.profile.pytree import tensors_in

# A worker counts as hung after these seconds, and so many times the usual wait.
_PATIENCE_SECONDS, _PATIENCE_WAITS = 10, 20
# Workers that fail within so many batches were not worth their start.
_SHORT_SERVICE = 8
_SLOWER = 1.05


@dataclasses.dataclass(frozen=True)
class Options:
    # As if the loader had been built with so many.
    workers: int | None = None
    is_timed: bool = True
    copies_ahead: bool = False


class Feed:
    """Models that train from one loader share its feed."""

    def __init__(self, loader: DataLoader[Any], options: Options) -> None:
        self._loader, self.options = weakref.ref(loader), options
        self.device, self.cores = torch.device("cpu"), cores_of_this_rank()
        # As the user built the loader, and with the workers that were added.
        self.own, self.helped = Pace(), Pace()
        self.batches = self.workers = 0
        # Why the loader gets no workers: whatever the options, and at present.
        self.refusal = _refusal(loader)
        self.reason = self.refusal
        self._verdict: str | None = None
        self._is_judged = False
        self._epochs: weakref.WeakSet[Epoch] = weakref.WeakSet()
        self._left: tuple[float, float] | None = None
        self._drawn = self._last_length = self._batch_bytes = 0
        self._served = self._pause = self._paused_until = 0
        self._users, self._unwatch = 0, watch_iterators(loader, self.adopt)
        if (kept := kept_iterator(loader)) is not None:
            self.adopt(kept)

    @classmethod
    @contextlib.contextmanager
    def of(cls, loader: DataLoader[Any], options: Options) -> Iterator["Feed"]:
        feed = _feeds[loader] = _feeds.get(loader) or cls(loader, options)
        feed.options, feed._users = options, feed._users + 1
        del loader  # this frame lasts as long as the run
        try:
            yield feed
        finally:
            feed._users -= 1
            if not feed._users:
                feed._close()

    def _close(self) -> None:
        self._unwatch()
        self._verdict = "the run was removed"
        for epoch in self._epochs:
            epoch.stop_workers()
        if (loader := self._loader()) is not None:
            _feeds.pop(loader, None)
            if (kept := kept_iterator(loader)) is not None:
                LoaderIterator(kept).route(None)

    def adopt(self, running: Any) -> None:
        loader, iterator = self._loader(), LoaderIterator(running)
        if loader is None or iterator.is_routed:
            return
        source: Callable[[], Any] = iterator.next_of_its_own
        epoch = None
        if not self.refusal and self.options.workers:
            self.workers = self.options.workers
            source = torchs_workers(loader, iterator, self.workers)
        elif not self.refusal:
            self._epochs.add(epoch := Epoch(iterator, loader.generator is not None))
            source = functools.partial(self._next, epoch, iterator)
        if self.options.copies_ahead and self.device.type != "cpu":
            source = CopyAhead(source, iterator, self.device)
        self._last_length, self._drawn = self._drawn, 0
        iterator.route(functools.partial(self._timed, source, epoch))

    def _timed(self, source: Callable[[], Any], epoch: Epoch | None) -> Any:
        had_workers = epoch is not None and epoch.workers is not None
        left, self._left = self._left, None
        start, cpu = perf_counter(), process_time()
        batch = source()
        self._left = end, end_cpu = perf_counter(), process_time()
        self.batches, self._drawn = self.batches + 1, self._drawn + 1
        has_workers = epoch is not None and epoch.workers is not None
        if left is not None and had_workers == has_workers:
            times = Times(end - start, start - left[0], end_cpu - cpu, cpu - left[1])
            (self.helped if has_workers else self.own).add(times)
        if self.helped.is_full and not self._is_judged:
            self._judge()
        return batch

    def _judge(self) -> None:
        self._is_judged, own, helped = True, self.own.usual, self.helped.usual
        if self.options.is_timed and own and helped and helped.total > _SLOWER * own.total:
            self._verdict, self.workers = "workers made the loop slower", 0
            for epoch in self._epochs:
                epoch.stop_workers()

    def _next(self, epoch: Epoch, iterator: LoaderIterator) -> Any:
        epoch.draw()
        if reason := epoch.reason or self._verdict:
            self.reason, self.workers = reason, 0
            return iterator.pinned(epoch.load())
        if epoch.workers is not None:
            wait = own.wait if (own := self.own.usual) else 0.0
            if (batch := epoch.take(_PATIENCE_SECONDS + _PATIENCE_WAITS * wait)) is not None:
                self._served += 1
                return iterator.pinned(batch)
            self._pause = 2 * self._pause + 1 if self._served < _SHORT_SERVICE else 0
            self._paused_until = self.batches + self._pause * _SHORT_SERVICE
        if self.batches < self._paused_until:
            return iterator.pinned(epoch.load())
        if self._batch_bytes:
            self._start_workers(epoch, iterator)
        batch = epoch.load()
        self._batch_bytes = max(self._batch_bytes, 1, sum(t.nbytes for t in tensors_in(batch)))
        return iterator.pinned(batch)

    def _start_workers(self, epoch: Epoch, iterator: LoaderIterator) -> None:
        count, left = max(1, self.cores - 1), math.inf
        with contextlib.suppress(TypeError):
            left = len(iterator.sampler) - epoch.drawn
        if self.options.is_timed:
            # A loop may drop its iterator early, so it is trusted to go as far as it has before.
            batches = min(left, max(self._last_length, epoch.drawn))
            count = workers_that_pay(own, self.cores, batches) if (own := self.own.usual) else 0
            if own and self.own.is_full and not workers_that_pay(own, self.cores):
                self._paused_until = self.batches + _SHORT_SERVICE  # asking costs time too
        if not count or left <= 0:
            self.reason = None
            return
        self._served, self.reason = 0, None
        self.workers = min(count, workers_that_fit(self._batch_bytes))
        if not self.workers:
            self.reason = "too little memory is free"
            self._paused_until = self.batches + _SHORT_SERVICE**2
            return
        try:
            epoch.start_workers(self.workers)
        except Exception as error:
            self._verdict = f"a worker could not be started ({summarize(error)})"


_feeds: "weakref.WeakKeyDictionary[DataLoader[Any], Feed]" = weakref.WeakKeyDictionary()


def _refusal(loader: DataLoader[Any]) -> str | None:
    if loader.num_workers:
        return "it has workers of its own"
    if isinstance(loader.dataset, IterableDataset | MapDataPipe):
        return "workers would repeat or reorder the samples of an iterable dataset"
    if sys.platform != "linux":
        return "a worker would import the script again on this system"
    return None
