"""One pass through a loader, which can go on in the main process or in workers at any batch."""

import contextlib
from collections import deque
from collections.abc import Iterator
from typing import Any

from sooner._torch_private import LoaderIterator
from sooner.data.randomness import Request


class Epoch:
    def __init__(self, iterator: LoaderIterator, has_torchs_workers: bool, restarts: int) -> None:
        """An iterator that is restarted keeps its seed, so `restarts` tells its epochs apart."""
        self._seed = iterator.seed + (restarts << 128)
        self.iterator, self.has_torchs_workers = iterator, has_torchs_workers
        self.delivered = iterator.delivered
        self._indices = iterator.indices
        # Taken from the sampler, and not yet given to the loop.
        self.ahead: deque[Request] = deque()

    def read_ahead(self) -> Request:
        """Raises `StopIteration` at the sampler's end."""
        seed = self._seed + ((self.delivered + len(self.ahead)) << 64)
        self.ahead.append(Request(next(self._indices), seed))
        return self.ahead[-1]

    def upcoming(self) -> Request:
        return self.ahead[0] if self.ahead else self.read_ahead()

    def requests(self) -> Iterator[Request]:
        yield from list(self.ahead)
        with contextlib.suppress(StopIteration):
            while True:
                yield self.read_ahead()

    def take(self) -> Request:
        request = self.upcoming()
        self.ahead.popleft()
        self.delivered += 1
        return request

    def from_torchs_workers(self, *, winds_down: bool) -> Any:
        """Once they get no more indices, they hand over what they have and end."""
        if winds_down:
            self.iterator.withhold_indices()
        batch = self.iterator.next_of_its_own()
        self.delivered += 1
        return batch
