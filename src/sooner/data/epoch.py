"""One pass through a loader without workers of its own, in which workers may load ahead.

The loop's process draws each batch's indices when plain PyTorch would. A worker only guesses them,
with the copy of the sampler that it got by forking. Its batch is used if it was made from the very
inputs that hold now, so neither workers nor their timing can change what the loop gets.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from sooner._torch_private import LoaderIterator
from sooner.data.inputs import Inputs, UnknownPartError, check_sampler
from sooner.data.randomness import seeded_batch
from sooner.data.workers import Workers


class Epoch:
    def __init__(self, iterator: LoaderIterator, has_own_generator: bool) -> None:
        self._iterator, self.drawn = iterator, iterator.delivered
        # A loader's own generator may be reset for each epoch, while augmentation goes on.
        self._seed = None if has_own_generator else iterator.seed
        self._loops_seed = torch.default_generator.initial_seed()
        # As at the first batch.
        self._is_random: bool | None = None
        self._indices: Any = None
        self.workers: Workers | None = None
        # Why the loop's process loads as in plain PyTorch, for the rest of the epoch.
        self.reason: str | None = None

    def draw(self) -> None:
        """Moves on to the next batch. Raises `StopIteration` at the sampler's end."""
        try:
            self._indices = next(self._iterator.indices)
        except StopIteration:
            self.stop_workers()
            raise
        self.drawn += 1
        # Without workers or seeds, a batch is loaded as in plain PyTorch, whatever has changed.
        if self.workers is not None or self._is_random is not False:
            self.reason = self.reason or self._look()
        if self.reason:
            self.stop_workers()

    def _look(self) -> str | None:
        iterator = self._iterator
        try:
            is_random = Inputs(iterator.dataset, iterator.collate).is_random
            check_sampler(iterator.sampler)
        except UnknownPartError as error:
            return str(error)
        except Exception:
            return "its dataset is not built as its class builds it"
        if self._is_random is None:
            self._is_random = is_random
        if is_random and not self._is_random:
            return "its transforms became random during an epoch"
        if not iterator.is_batched:
            return "it has no batch_size"
        if self._is_random and torch.default_generator.initial_seed() != self._loops_seed:
            return "the loop sets the seed during an epoch"
        if self._is_random and self._seed is None:
            self._seed = int(torch.randint(2**62, (), device="cpu"))
        return None

    def load(self) -> Any:
        """The batch that was drawn, made in this process."""
        is_seeded = self._is_random and not self.reason
        with seeded_batch(self._seed if is_seeded else None, self.drawn):
            return self._iterator.fetch(self._indices)

    def take(self, patience: float) -> Any:
        """The batch that was drawn, from a worker. If none has it, they end, and this is None."""
        batch = None
        try:
            with contextlib.suppress(Exception):  # `load` raises whatever is the dataset's own
                facts = self._facts()
                theirs, made = self.workers.take(patience) if self.workers else (None, None)
                batch = made if theirs == facts else None
        finally:
            if batch is None:
                self.stop_workers()
        return batch

    def start_workers(self, count: int) -> None:
        """They begin with the batch after the one that was drawn."""
        if (reason := self._look()) is None:
            self.workers = Workers(self._load_ahead, count)
        self.reason = reason

    def stop_workers(self) -> None:
        if self.workers is not None:
            self.workers.close()
        self.workers = None

    def _facts(self) -> Any:
        inputs = Inputs(self._iterator.dataset, self._iterator.collate, self._indices)
        return self._seed, self.drawn, inputs.facts

    def _load_ahead(self, worker: int, count: int) -> Iterator[Any]:
        """Runs in a worker, on its copy of everything."""
        upcoming = enumerate(self._iterator.indices, self.drawn + 1)
        for self.drawn, self._indices in itertools.islice(upcoming, worker, None, count):
            yield self._facts(), self.load()
