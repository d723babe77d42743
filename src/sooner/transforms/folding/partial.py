"""Tensors in which some rows were left out, and hold other rows' values in their place."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sooner._torch_private import base_of
from sooner.profile.pytree import tensors_in
from sooner.profile.randomness import default_generators
from sooner.transforms.folding import reads
from sooner.transforms.folding.outline import flatten, unflatten
from sooner.transforms.folding.tape import Entry, Junction, Snapshot, Step, Tape
from sooner.transforms.stand_in import (
    Modes,
    Promise,
    StandIn,
    attached,
    is_passed_on,
    promise_of,
    stand_in,
    whole,
)


class Uses:
    """The positions at which a block's output was read, or None after any other kind of use."""

    def __init__(self) -> None:
        self.positions: set[int] | None = set()


class Partial(Promise):
    def __init__(self, tape: Tape, entry: Entry, uses: Uses | None) -> None:
        self.tape, self.entry, self.values, self.uses = tape, entry, entry.values, uses
        # Whether it is known that no gradient reaches the missing rows unless they are read.
        self.has_exact_gradient = False

    @property
    def origin(self) -> Tensor:
        return self.values

    @property
    def is_kept(self) -> bool:
        return self.tape.is_read

    def whole(self) -> Tensor:
        self.tape.complete()
        assert self.entry.exact is not None
        return self.entry.exact

    def watched(self) -> Tensor:
        self.used_otherwise()
        return self.whole() if self.is_kept and not self.values.requires_grad else self.values

    def pass_on(self, gradient: Tensor) -> list[Tensor]:
        """For a gradient from code that was given the stand-in itself."""
        missing = self.entry.missing.to(gradient.device)
        if (
            not (self.is_kept or self.has_exact_gradient)
            and gradient.masked_fill(~missing, 0).any()
        ):
            self.tape.complete()
        return [gradient]

    def used_otherwise(self) -> None:
        if self.uses is not None:
            self.uses.positions = None

    def shortcut(self, name: str, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        rule = reads.rule_for(name)
        if rule is None or kwargs.get("inplace") or kwargs.get("out") is not None:
            return NotImplemented
        operands: list[Tensor] = []
        outline = flatten((args, kwargs), operands, takes_any=True)
        if any(promise_of(operand) and not partial_of(operand) for operand in operands):
            return NotImplemented
        operands = [operand if partial_of(operand) else whole(operand) for operand in operands]
        values = list(map(values_of, operands))

        def function(tensors: list[Tensor]) -> Any:
            own_args, own_kwargs = unflatten(outline, tensors)
            return func(*own_args, **own_kwargs)

        generators = default_generators(values[:1]) if name == "dropout" else []
        generators = [generator.clone_state() for generator in generators]
        result = function(values)
        if result is values[0]:
            return operands[0]
        outputs: list[Tensor] = []
        result_outline = flatten(result, outputs, takes_any=True)
        if not outputs or outputs[0].device != self.values.device:
            return NotImplemented
        missing = rule(reads.Call(func, unflatten(outline, operands), result, _missing))
        if missing is None or any(mask.numel() and mask.all() for mask in missing):
            return NotImplemented
        lacking = {index: mask for index, mask in enumerate(missing) if mask.any()}
        uses = self._note_use(name, args, operands, outputs, bool(lacking))
        if not lacking:
            return result
        step = Step(lambda tensors: tensors_in(function(tensors)), Modes.now(self.tape.device))
        step.generators = generators
        return unflatten(result_outline, record(self.tape, step, operands, outputs, lacking, uses))

    def _note_use(
        self, name: str, args: Any, operands: list[Tensor], outputs: list[Tensor], goes_on: bool
    ) -> Uses | None:
        partials = list(filter(None, map(partial_of, operands)))
        uses = self.uses
        index: Any = args[1] if name == "getitem" else None
        if uses is not None and all(partial.uses is uses for partial in partials):
            is_pick = type(index) is tuple and len(index) > 1 and type(index[1]) is int
            if is_pick and index[0] == slice(None) and uses.positions is not None:
                uses.positions.add(index[1])
                return None
            keeps_rows = outputs[0].shape[:2] == self.values.shape[:2] and len(outputs) == 1
            if goes_on and keeps_rows and name not in ("getitem", "transpose", "permute"):
                return uses
        for partial in partials:
            partial.used_otherwise()
        return None


def partial_of(tensor: Any) -> Partial | None:
    promise = promise_of(tensor) if type(tensor) is StandIn else None
    return promise if isinstance(promise, Partial) else None


def values_of(tensor: Tensor) -> Tensor:
    """A plain tensor that is right wherever nothing is missing."""
    partial = partial_of(tensor)
    return whole(tensor) if partial is None else partial.values


def computed_values(tensor: Tensor) -> Tensor:
    """Like `values_of`, and the same after rows have been read, as a checkpoint needs it."""
    if type(tensor) is not StandIn:
        return tensor
    if not isinstance(partial := tensor.promise, Partial):
        return whole(tensor)
    if not tensor.is_adopted:
        return partial.values
    if not is_passed_on(tensor):
        return whole(tensor)
    # FSDP2 reduces a block's gradients when its own node runs.
    partial.has_exact_gradient = True
    return attached(partial.values.detach, [tensor])


def _missing(tensor: Any) -> Tensor | None:
    partial = partial_of(tensor)
    return None if partial is None else partial.entry.missing


def record(
    tape: Tape,
    step: Step,
    operands: Sequence[Tensor | Snapshot],
    outputs: Sequence[Tensor],
    missing: dict[int, Tensor],
    uses: Uses | None,
    weights: Sequence[Tensor] = (),
) -> list[Tensor]:
    """Puts a step on the tape. Returns its outputs, with a stand-in for each that lacks rows."""
    sources = []
    for operand in operands:
        if isinstance(operand, Snapshot):
            step.operands.append(operand)
            sources.append(operand.tensor)
        elif partial := partial_of(operand):
            step.operands.append(partial.entry)
            step.other_tapes += [partial.tape] * (partial.tape is not tape)
            sources.append(partial.values)
        else:
            sources.append(whole(operand))
            step.operands.append(tape.operand(sources[-1]))
    bases = set(map(id, map(base_of, sources)))
    step.operands += tape.weights(weights)
    tape.add(step)
    sources += weights
    places = [place for place, source in enumerate(sources) if source.requires_grad]
    results = list(outputs)
    for index, mask in missing.items():
        values, junction = outputs[index], None
        has_history = values.requires_grad and torch.is_grad_enabled()
        if has_history and (step.is_block or id(base_of(values)) not in bases):
            junction = Junction(mask, places)
            values = attached(values.detach, [values, *[sources[i] for i in places]], junction)
        entry = step.outputs[index] = Entry(weakref.ref(tape), mask, values, junction)
        partial = Partial(tape, entry, uses)
        results[index] = stand_in(
            values, partial, [values] * has_history, partial.pass_on, values.device
        )
    return results
