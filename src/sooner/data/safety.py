"""Decides whether a loader's batches can be made in other processes, and says why not."""

import contextlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from time import perf_counter, thread_time
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, MapDataPipe

from sooner._torch_private import has_own_iterator
from sooner.data.inspection import Inspection
from sooner.data.randomness import draws_between, other_generators

_WATCHED_BATCHES, _BUSY_SHARE = 3, 0.8


def obstacle(loader: Any) -> str | None:
    """What rules tuning out before any batch is seen."""
    if not isinstance(loader, DataLoader):
        return f"a {type(loader).__name__} is no DataLoader"
    if has_own_iterator(loader):
        return f"{type(loader).__name__} has its own way to iterate"
    if isinstance(loader.dataset, IterableDataset | MapDataPipe):
        return "its dataset is iterable, so other workers would repeat or reorder the samples"
    if not loader.num_workers and sys.platform != "linux":
        return "workers would import the script again here; try num_workers yourself"
    return None


def inspect_dataset(loader: DataLoader[Any]) -> Inspection:
    return Inspection(dataset=loader.dataset, collate_fn=loader.collate_fn)


class Watch:
    """Watches a few batches being made in the main process."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader
        self.objection: str | None = None
        self._draws: list[float | None] = []
        self._last: tuple[Inspection, Inspection] | None = None
        self.is_random = self.is_cpu_bound = False

    @property
    def is_done(self) -> bool:
        return self.objection is not None or len(self._draws) >= _WATCHED_BATCHES

    @property
    def draws_per_sample(self) -> int:
        """From torch's global generator. Zero if that varies."""
        first = self._draws[0]
        return int(first) if first and first.is_integer() and len(set(self._draws)) == 1 else 0

    def begin_epoch(self) -> None:
        self._last = None

    def batch(self, sample: Callable[[], int], fetch: Callable[[], Any]) -> Any:
        """`sample` draws the next indices, and returns how many they are."""
        before, first = self._look(), (torch.get_rng_state(), other_generators())
        count = sample()
        state, others, positions = torch.get_rng_state(), other_generators(), _file_positions()
        start = perf_counter(), thread_time()
        batch = fetch()
        # A busy machine lengthens the wall time, so the highest share is the true one.
        self.is_cpu_bound |= thread_time() - start[1] > _BUSY_SHARE * (perf_counter() - start[0])
        moved = [path for path, at in _file_positions().items() if positions.get(path, at) != at]
        after, draws = self._look(), draws_between(state, torch.get_rng_state())
        self._draws.append(None if draws is None else draws / max(1, count))
        self.is_random |= draws != 0 or others != other_generators()
        if self._last is not None:
            if place := before[0].change_since(self._last[0]):
                self.objection = f"the loop changes {place} during an epoch"
            elif place := after[1].change_since(self._last[1]):
                self.objection = f"{place} changes during an epoch, so it cannot be read ahead"
            elif not torch.equal(first[0], state) or first[1] != others:
                self.objection = "its sampler draws random numbers as it goes"
        if place := after[0].change_since(before[0]):
            self.objection = f"loading changes {place}, which workers would not share"
        if hazard := after[0].hazard or (moved and f"it reads the open file {moved[0][1]}"):
            self.objection = f"{hazard}, which workers cannot share"
        self._last = after
        return batch

    def _look(self) -> tuple[Inspection, Inspection]:
        sampler = self._loader.batch_sampler
        sampler = self._loader.sampler if sampler is None else sampler
        return inspect_dataset(self._loader), Inspection(sampler=sampler)


def _file_positions() -> dict[tuple[str, str], str]:
    """Of the files open for reading, also inside compiled code. Forked processes share them."""
    positions = {}
    for entry in Path("/proc/self/fdinfo").iterdir():
        with contextlib.suppress(OSError):
            _, position, _, flags, *_ = entry.read_text().split()
            if int(flags, 8) & os.O_ACCMODE != os.O_WRONLY:
                positions[entry.name, os.readlink(f"/proc/self/fd/{entry.name}")] = position
    return positions
