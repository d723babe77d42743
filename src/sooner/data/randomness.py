"""Keeps augmentation random in workers, and the main process's random numbers where they were."""

import contextlib
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

_MOST_COUNTED = 2**18


@dataclass(frozen=True)
class Request:
    """One batch. Its seed makes the batch the same whichever process loads it."""

    indices: Any
    seed: int

    def __reduce__(self) -> Any:
        # A worker unpickles a request just before it loads the batch, and sees only the indices.
        return _seeded, (self.indices, self.seed)

    @contextlib.contextmanager
    def seeding(self) -> Iterator[None]:
        """In the main process."""
        states = torch.get_rng_state(), np.random.get_state(), random.getstate()
        try:
            _seeded(None, self.seed)
            yield
        finally:
            torch.set_rng_state(states[0])
            np.random.set_state(states[1])
            random.setstate(states[2])


def _seeded(indices: Any, seed: int) -> Any:
    # The three use one algorithm, so equal seeds would give them related numbers.
    words = np.random.SeedSequence(seed).generate_state(5)
    torch.default_generator.manual_seed(int(words[0]))
    np.random.seed(words[1:3])
    random.seed(words[3:].tobytes())
    return indices


def other_generators() -> int:
    """Changes with the global generators of NumPy and Python."""
    return hash((random.getstate(), *(np.asarray(x).tobytes() for x in np.random.get_state())))


def draws_between(before: torch.Tensor, after: torch.Tensor) -> int | None:
    """The 32-bit draws that lead from one state of torch's generator to another, if few do."""
    if torch.equal(before, after):
        return 0
    stream, mark = (
        _draw(count, torch.Generator().set_state(state)).numpy().tobytes()
        for state, count in ((before, _MOST_COUNTED), (after, 4))
    )
    return None if (at := stream.find(mark)) < 0 else at // 4


def skip_draws(count: int) -> None:
    """Moves the global generator on, so that later shuffles and dropout are the plain run's."""
    if count:
        _draw(count, None)


def _draw(count: int, generator: torch.Generator | None) -> torch.Tensor:
    return torch.empty(count, dtype=torch.int32, device="cpu").random_(generator=generator)
