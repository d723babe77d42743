"""Turns a number of epochs into a number of updates."""

import weakref
from typing import Any

from sooner._torch_private import batches_drawn
from sooner.data.live import Follower
from sooner.errors import ConfigError


class Epochs:
    """A loop may accumulate several batches for an update, which its first two updates show."""

    def __init__(self, count: float, loader: Any) -> None:
        if loader is None:
            raise ConfigError("epochs needs loader=, whose length says how long an epoch is.")
        try:
            self._batches = count * len(loader)
        except TypeError:
            raise ConfigError(
                f"epochs needs a loader with a length, and this {type(loader).__name__} has none. "
                "Pass total_steps instead."
            ) from None
        if not self._batches:
            raise ConfigError("The loader is empty. Check its dataset, batch_size and drop_last.")
        self._follower: Follower | None = Follower(loader)
        self.batches_per_update, self.is_counted = 1, False
        self._first: tuple[weakref.ref[Any], int] | None = None

    @property
    def updates(self) -> int:
        return max(1, int(self._batches / self.batches_per_update))

    def note_update(self) -> None:
        if self._follower is None:
            return
        if self._first is None and (iterator := self._follower.iterator()) is not None:
            self._first = weakref.ref(iterator), batches_drawn(iterator)
            return
        self.is_counted, self._follower = True, None
        if self._first is not None and (iterator := self._first[0]()) is not None:
            drawn = batches_drawn(iterator) - self._first[1]
            self.batches_per_update = max(self.batches_per_update, drawn)
