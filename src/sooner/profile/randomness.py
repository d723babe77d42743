"""Reads and sets the state of random generators, whichever library they are from."""

import contextlib
import random
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from sooner._torch_private import TorchDispatchMode, mps_generator, overload_with_generator
from sooner.profile.code import names_in

_KINDS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
_RANDOM = {"rand", "randn", "randint", "randperm", "random", "normal", "uniform", "bernoulli"}
_RANDOM |= {"multinomial", "poisson", "binomial", "exponential", "geometric", "cauchy"}
_RANDOM |= {"log_normal", "gumbel_softmax", "rrelu", "standard_gamma", "sample_dirichlet"}
_RANDOM |= {"fractional_max_pool2d", "fractional_max_pool3d", "trunc_normal", "kaiming_uniform"}
_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}


def is_generator(value: Any) -> bool:
    return type(value) in _KINDS


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _plain(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def default_generators(tensors: Iterable[torch.Tensor]) -> list[torch.Generator]:
    """The CPU's, and those of the tensors' devices."""
    found = [torch.default_generator]
    for device in sorted({t.device for t in tensors}, key=lambda d: (d.type, d.index or 0)):
        if device.type == "mps":
            found.append(mps_generator())
        elif own := getattr(getattr(torch, device.type, None), "default_generators", ()):
            found.append(own[device.index or 0])
    return found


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


def draws_random_numbers(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether this call of one of torch's functions does."""
    if "dropout" in name:
        rate = args[1] if len(args) > 1 else kwargs.get("p", 0.5)
        trains = args[2] if len(args) > 2 else kwargs.get("training", kwargs.get("train", True))
        return bool(rate) and trains is not False
    if name == "scaled_dot_product_attention":
        return bool(args[4] if len(args) > 4 else kwargs.get("dropout_p"))
    if name in _RECURRENT:
        return any(type(value) is float and value > 0 for value in args)
    return name.strip("_").removesuffix("_like").removesuffix("_with_indices") in _RANDOM


class PrivateRandomness(TorchDispatchMode):
    """In this thread, torch's random operators draw from generators of its own.

    They start from `seed`, or as copies of the generators in `like`.
    """

    def __init__(self, seed: int, like: Iterable[torch.Generator] = ()) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._seed = seed
        self._generators = {own.device: own.clone_state() for own in like}

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        operand = next((value for value in args if isinstance(value, torch.Tensor)), None)
        device = kwargs.get("device") or (operand.device if operand is not None else "cpu")
        generator = self._generator(torch.device(device))
        if (overload := overload_with_generator(func)) is not None:
            function, place = overload
            if place < len(args):
                return function(*args[:place], generator, *args[place + 1 :], **kwargs)
            return function(*args, **{**kwargs, "generator": generator})
        if generator.device.type == "cpu" and "attention" in func.__name__:
            return func(*args, **kwargs)  # that kernel has no dropout
        # The operator takes no generator, so the device's own borrows our state for one call.
        shared = default_generators([torch.empty(0, device=device)])[-1]
        state = shared.get_state()
        shared.set_state(generator.get_state())
        try:
            return func(*args, **kwargs)
        finally:
            generator.set_state(shared.get_state())
            shared.set_state(state)

    def _generator(self, device: torch.device) -> torch.Generator:
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(self._seed)
        return self._generators[device]


@contextlib.contextmanager
def sparing_python_generators(model: nn.Module) -> Iterator[None]:
    """Keeps a copy of the model from using up the numbers of `random` and NumPy.

    Other threads may draw from them too, so beside those it acts only if the model's code does.
    """
    is_alone = threading.active_count() == 1
    if not (is_alone or any("random" in names_in(module) for module in model.modules())):
        yield
        return
    states = random.getstate(), np.random.get_state()
    try:
        random.seed(0)
        np.random.seed(0)
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
