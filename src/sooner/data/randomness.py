"""Gives a batch random numbers of its own, so that it is the same in whichever process."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch


@contextlib.contextmanager
def seeded_batch(seed: int | None, number: int) -> Iterator[None]:
    """Seeds the global generators for one batch of an epoch, and then puts them back."""
    if seed is None:
        yield
        return
    states = torch.get_rng_state(), np.random.get_state(), random.getstate()
    # The three use one algorithm, so equal seeds would give them related numbers.
    words = np.random.SeedSequence([seed, number]).generate_state(5)
    try:
        torch.default_generator.manual_seed(int(words[0]))
        np.random.seed(words[1:3])
        random.seed(words[3:].tobytes())
        yield
    finally:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])
