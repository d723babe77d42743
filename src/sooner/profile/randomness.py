"""Reads and sets the state of random generators, whichever library they are from."""

import contextlib
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from sooner._torch_private import mps_generator

_KINDS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)


def is_generator(value: Any) -> bool:
    return type(value) in _KINDS


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _plain(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def default_generators(tensors: Iterable[torch.Tensor]) -> list[torch.Generator]:
    """The CPU's, and those of the tensors' devices."""
    devices = {tensor.device for tensor in tensors}
    gpus = sorted(device.index for device in devices if device.type == "cuda")
    found = [torch.default_generator, *(torch.cuda.default_generators[i] for i in gpus)]
    return found + [mps_generator() for device in devices if device.type == "mps"]


class Generators:
    """The global generators, those of the model's devices and modules, and any `others`."""

    def __init__(self, model: nn.Module | None, others: Iterable[Any] = ()) -> None:
        parameters, modules = (
            (model.parameters(), model.modules()) if model is not None else ((), ())
        )
        self._global = default_generators(parameters)
        own = (value for module in modules for value in vars(module).values())
        self._all: list[Any] = [
            random,
            np.random,
            *self._global,
            *filter(is_generator, own),
            *others,
        ]

    def states(self) -> list[Any]:
        """Tensors and plain Python values."""
        states = []
        for generator in self._all:
            if isinstance(generator, torch.Generator):
                states.append(generator.get_state())
            elif isinstance(generator, np.random.Generator):
                states.append(_plain(generator.bit_generator.state))
            elif hasattr(generator, "getstate"):
                states.append(generator.getstate())
            else:
                states.append(_plain(generator.get_state(legacy=False)))
        return states

    def torch_states(self) -> list[torch.Tensor]:
        """Those of torch's global generators alone."""
        return [generator.get_state() for generator in self._global]

    def restore(self, states: Sequence[Any]) -> None:
        for generator, state in zip(self._all, states, strict=True):
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = state
            elif hasattr(generator, "setstate"):
                generator.setstate(state)
            else:
                generator.set_state(state)

    def seed_global_ones(self, seed: int) -> None:
        random.seed(seed)
        np.random.seed(seed % 2**32)
        for generator in self._global:
            generator.manual_seed(seed)


@contextlib.contextmanager
def seeded(model: nn.Module | None, seed: int) -> Iterator[None]:
    """Start every global generator from `seed`, and put each back afterwards."""
    generators = Generators(model)
    states = generators.states()
    try:
        generators.seed_global_ones(seed)
        yield
    finally:
        generators.restore(states)
