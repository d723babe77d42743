"""A recorded pass that can be run again, without any of the model's own code."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from sooner.profile.operators import map_arguments, operands_in
from sooner.profile.randomness import PrivateRandomness

Label = TypeVar("Label")


@dataclass(frozen=True, slots=True)
class Slot:
    """Stands for a tensor in a step's arguments."""

    number: int


@dataclass(eq=False, slots=True)
class Step(Generic[Label]):
    op: Label
    function: Callable[..., Any]
    arguments: Any  # the positional and the keyword ones, with slots for tensors
    reads: list[int]
    results: list[int]
    has_gradients: bool
    # The type of device and the dtype of the autocast that it ran under.
    autocast: tuple[str, torch.dtype] | None
    is_random: bool


# Runs one step, given its positional and keyword arguments.
Runner = Callable[[Step[Label], tuple[Any, ...], dict[str, Any]], Any]


def as_recorded(step: Step[Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if step.autocast is None:
        return step.function(*args, **kwargs)
    with torch.autocast(*step.autocast, cache_enabled=False):
        return step.function(*args, **kwargs)


@dataclass(eq=False)
class Tape(Generic[Label]):
    """It holds the pass's batch and the live parameters, so a replay shows the present weights.

    A replay changes nothing that it is given, and draws from no generator of the user's.
    """

    steps: list[Step[Label]] = field(default_factory=list)
    parameters: dict[int, nn.Parameter] = field(default_factory=dict)
    # The slots of the parameters that the pass writes to.
    overwritten: set[int] = field(default_factory=set)
    # Inputs, buffers, and indices that the pass has chosen by its activations.
    constants: dict[int, Tensor] = field(default_factory=dict)
    # By each tensor's place in `tensors_in(output)`.
    outputs: dict[int, int] = field(default_factory=dict)

    def replay(
        self,
        run: Runner[Label] = as_recorded,
        weight: Callable[[nn.Parameter], Tensor] = Tensor.detach,
        *,
        with_gradients: bool = False,
        seed: int = 0,
    ) -> dict[int, Tensor]:
        """Returns the outputs. `weight` gives what stands in for a parameter."""
        values: dict[int, Tensor] = {}
        last_reader = {slot: step for step in self.steps for slot in step.reads}
        randomness, returned = PrivateRandomness(seed), set(self.outputs.values())

        def value_of(slot: Slot) -> Tensor:
            if slot.number not in values:
                values[slot.number] = self._fetch(slot.number, weight, with_gradients)
            return values[slot.number]

        for step in self.steps:
            args, kwargs = map_arguments(value_of, Slot, step.arguments)
            with torch.set_grad_enabled(with_gradients and step.has_gradients):
                if step.is_random:
                    with randomness:
                        result = run(step, args, kwargs)
                else:
                    result = run(step, args, kwargs)
            values.update(zip(step.results, operands_in(result), strict=False))
            _forget(values, (s for s in step.reads if last_reader[s] is step and s not in returned))
        return {place: value_of(Slot(slot)) for place, slot in self.outputs.items()}

    def _fetch(self, slot: int, weight: Callable[[nn.Parameter], Tensor], trains: bool) -> Tensor:
        if slot in self.constants:
            return self.constants[slot].clone()
        value = weight(parameter := self.parameters[slot])
        value = value.clone() if slot in self.overwritten else value
        return value.requires_grad_(trains and parameter.requires_grad)


def _forget(values: dict[int, Tensor], slots: Iterable[int]) -> None:
    for slot in slots:
        values.pop(slot, None)
