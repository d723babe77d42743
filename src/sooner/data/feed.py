"""Stands behind a loader's own iterators, and decides who makes each batch."""

import contextlib
import functools
from collections.abc import Iterator, Sized
from time import perf_counter
from typing import Any

import torch
from torch.utils.data import DataLoader

from sooner._torch_private import (
    LoaderIterator,
    forget_iterator,
    intercept_iterators,
    kept_iterator,
    restart_iterator,
    stop_workers,
    workerless_iterator,
)
from sooner.data.epoch import Epoch
from sooner.data.inspection import Inspection
from sooner.data.randomness import Request, skip_draws
from sooner.data.safety import Watch, inspect_dataset
from sooner.data.search import Search
from sooner.data.transfer import OneAhead
from sooner.data.workers import Pool, Setting, batches_that_fit, cores_of_this_rank
from sooner.errors import summarize
from sooner.profile.pytree import tensors_in

# Looking for changes of the dataset takes at most one part in so many of the time.
_INSPECTION_SPACING = 200
# A worker counts as hung after these seconds, and so many times the longest wait before.
_PATIENCE_SECONDS, _PATIENCE_WAITS = 20, 20
# Likewise for one that yields the CPU, and gets none since other programs keep it busy.
_STARVED_SECONDS, _STARVED_WAITS = 0.5, 4


class Feed:
    def __init__(self, loader: DataLoader[Any], pinned: Setting | None) -> None:
        self.loader, self.pinned = loader, pinned
        own = Setting(loader.num_workers, loader.prefetch_factor or 2)
        self.search, self.watch = Search(own, cores_of_this_rank()), Watch(loader)
        self.device = torch.device("cpu")
        # Why the loader is left as it was.
        self.objection: str | None = None
        # Once set, every batch has a seed of its own, and stands for so many draws a sample.
        self.draws: int | None = None
        # Set by a checkpoint, after which `draws` must not change.
        self.is_fixed = False
        self.batches = 0
        self._pool: Pool | None = None
        self._served: tuple[Epoch, Iterator[Any]] | None = None
        self._forked: Inspection | None = None
        self._next_inspection = self._longest_wait = self._opening = self._left_at = 0.0
        # For persistent workers of the loader's own: the dataset as they hold it.
        self._persisted: Inspection | None = None
        self._may_yield = not loader.num_workers and pinned is None
        self._restarts, self._has_replaced = 0, False
        self._restore = intercept_iterators(loader, self._begin_epoch)
        if (kept := kept_iterator(loader)) is not None:
            self.adopt(kept, has_workers=True)

    @property
    def setting(self) -> Setting | None:
        """What is wanted for the next batch."""
        return None if self.objection else self.pinned or self.search.setting

    @property
    def is_pinning(self) -> bool:
        return self.device.type == "cuda"

    @property
    def is_settled(self) -> bool:
        return bool(self.objection or self.pinned or not self.batches) or self.search.is_settled

    def fix_random_numbers(self, draws: int | None) -> None:
        """A resumed run must augment as the one that goes on does."""
        self.is_fixed, self.draws = True, draws
        if self.loader.num_workers and draws is not None:
            self.search.leave_own_workers()
        self._keep_fixed()

    def _keep_fixed(self) -> None:
        may_be_random = self.watch.is_random or self.loader.num_workers
        if self.is_fixed and self.draws is None and may_be_random and not self.pinned:
            self.objection = self.objection or "a checkpoint has fixed its random numbers"

    def close(self, reason: str = "the run was removed") -> None:
        """An epoch that has begun goes on."""
        self._restore()
        self._stop_workers()
        if self._has_replaced:
            forget_iterator(self.loader)
        self.objection = self.objection or reason

    def adopt(self, iterator: Any, *, has_workers: bool) -> Epoch:
        epoch = Epoch(LoaderIterator(iterator), has_workers, self._restarts)
        epoch.iterator.route(functools.partial(self._next, epoch))
        if self.loader.persistent_workers:
            epoch.iterator.route_restarts(self._restart_epoch)
            self._persisted = self._persisted or self._inspect()
            self._has_replaced = not has_workers
        return epoch

    def _begin_epoch(self, begin: Any) -> Any:
        start, replaces = perf_counter(), bool(self.loader.num_workers and self.setting)
        iterator = workerless_iterator(self.loader) if replaces else begin()
        self._open(iterator, replaces, start)
        return iterator

    def _restart_epoch(self, iterator: Any) -> None:
        start, replaces = perf_counter(), self._has_replaced or bool(self._checked_setting())
        self._restarts += 1
        restart_iterator(self.loader, keeps_workers=not replaces)
        self._open(iterator, replaces, start)

    def _open(self, iterator: Any, replaces_workers: bool, start: float) -> None:
        epoch = self.adopt(
            iterator, has_workers=self.loader.num_workers > 0 and not replaces_workers
        )
        if replaces_workers:  # torch's would have started the sampler now, which draws its seed
            with contextlib.suppress(StopIteration):
                epoch.read_ahead()
        self.watch.begin_epoch()
        self._opening = perf_counter() - start

    def _checked_setting(self) -> Setting | None:
        """Persistent workers never see a change of the dataset, and new ones would."""
        present = self._pool.setting if self._pool else None
        is_changing = not self.objection and self.setting != present
        if (
            self._persisted
            and is_changing
            and (at := self._inspect().change_since(self._persisted))
        ):
            self.objection = f"the loop changes {at}, which persistent workers do not see"
        return self.setting

    def _next(self, epoch: Epoch) -> Any:
        start, is_first, setting = perf_counter(), not epoch.delivered, self._checked_setting()
        must_watch = setting and not self.loader.num_workers and not self.watch.is_done
        had_pool = self._pool is not None and self._pool.setting == setting
        is_usual = not setting or (had_pool and not epoch.has_torchs_workers)
        batch = self._watched(epoch) if must_watch else self._batch(epoch, setting)
        end = perf_counter()
        self.batches += 1
        self._longest_wait = max(self._longest_wait, end - start)
        if self.batches & (self.batches - 1) == 0:
            size = sum(t.numel() * t.element_size() for t in tensors_in(batch))
            self.search.most_batches = batches_that_fit(size)
        if not is_usual:
            self._opening = 0.0
            self.search.discard_stretch()
        elif is_first:
            self._opening += end - start
        elif self._left_at and not (self.pinned or self.objection):
            # An epoch's first batch is late, which is spread over all of them.
            share = 1 / self._length(epoch)
            wait = (end - start) * (1 - share) + self._opening * share
            self.search.observe(wait, start - self._left_at)
        self._left_at = perf_counter()
        return batch

    def _length(self, epoch: Epoch) -> int:
        with contextlib.suppress(TypeError):
            return max(1, len(self.loader))
        return epoch.delivered

    def _batch(self, epoch: Epoch, setting: Setting | None) -> Any:
        if epoch.has_torchs_workers:
            try:
                return epoch.from_torchs_workers(winds_down=setting is not None)
            except StopIteration:
                if not epoch.iterator.is_wound_down:
                    raise
                epoch.has_torchs_workers, self._has_replaced = False, self.loader.persistent_workers
                stop_workers(self.loader)
        epoch.upcoming()
        if self.loader.num_workers:
            return self._from_own_workers(epoch, setting)
        failure = None
        if setting is not None:
            try:
                if (batches := self._serve(epoch, setting)) is not None:
                    batch = next(batches)
                    self._take(epoch)
                    return batch
            except Exception as error:
                if self._pool is not None and self._pool.yields:
                    self._may_yield = False
                    self.search.discard_stretch()
                else:
                    failure = summarize(error)
        self._stop_workers()
        # An error of the dataset's own is raised here, as it is without workers.
        batch = self._fetch(epoch)
        if failure is not None:
            self.objection = f"its workers failed ({failure})"
        return batch

    def _from_own_workers(self, epoch: Epoch, setting: Setting | None) -> Any:
        """A loader that was built with workers may need them, so it never goes without."""
        present = self._pool.setting if self._pool else Setting(self.loader.num_workers)
        batches = self._serve(epoch, setting or present)
        assert batches is not None
        try:
            return next(batches)
        finally:
            epoch.take()

    def _watched(self, epoch: Epoch) -> Any:
        batch = self.watch.batch(lambda: self._count(epoch.upcoming()), lambda: self._fetch(epoch))
        self.objection, self.search.is_cpu_bound = self.watch.objection, self.watch.is_cpu_bound
        if self.watch.is_cpu_bound and cores_of_this_rank() == 1 and not self.pinned:
            self.objection = self.objection or "no core is free for a worker"
        self._keep_fixed()
        return batch

    def _count(self, request: Request) -> int:
        is_batched = self.loader.batch_sampler is not None and isinstance(request.indices, Sized)
        return len(request.indices) if is_batched else 1

    def _take(self, epoch: Epoch) -> Request:
        request = epoch.take()
        skip_draws((self.draws or 0) * self._count(request))
        return request

    def _fetch(self, epoch: Epoch) -> Any:
        request = self._take(epoch)
        with contextlib.nullcontext() if self.draws is None else request.seeding():
            return epoch.iterator.fetch(request.indices)

    def _serve(self, epoch: Epoch, setting: Setting) -> Iterator[Any] | None:
        is_new_epoch = self._served is None or self._served[0] is not epoch
        is_due = not self.loader.num_workers and perf_counter() > self._next_inspection
        if self._forked and not self._persisted and (is_new_epoch or is_due):
            now = self._inspect()
            if place := now.change_since(self._forked):
                self._stop_workers()  # they hold the dataset as it was
                if not is_new_epoch:
                    self.objection = f"the loop changes {place} during an epoch"
                    return None
        if self._pool is None or self._pool.setting != setting:
            self._stop_workers()
            self._forked = self._inspect()
            self._pool = self._new_pool(setting)
            if self.draws is None and (self.loader.num_workers or self.watch.is_random):
                self.draws = 0 if self.loader.num_workers else self.watch.draws_per_sample
        if self._served is None or is_new_epoch:
            batches = self._pool.serve(epoch.requests(), epoch.iterator.seed)
            self._served = epoch, OneAhead(batches, self.device) if self.is_pinning else batches
        return self._served[1]

    def _new_pool(self, setting: Setting) -> Pool:
        # A worker that interrupts one of torch's threads keeps all the others waiting for it.
        is_crowded = torch.get_num_threads() + setting.workers > cores_of_this_rank()
        yields = self._may_yield and is_crowded and self.device.type == "cpu"
        patience = _PATIENCE_SECONDS + _PATIENCE_WAITS * self._longest_wait
        if yields:
            patience = _STARVED_SECONDS + _STARVED_WAITS * self._longest_wait
        pins = self.is_pinning or (self.loader.pin_memory and torch.accelerator.is_available())
        return Pool(self.loader, setting, patience, pins=pins, yields=yields)

    def _inspect(self) -> Inspection:
        start, inspection = perf_counter(), inspect_dataset(self.loader)
        self._next_inspection = start + _INSPECTION_SPACING * (perf_counter() - start)
        return inspection

    def _stop_workers(self) -> None:
        if self._pool is not None:
            self._pool.close()
        self._pool = self._served = self._forked = None
