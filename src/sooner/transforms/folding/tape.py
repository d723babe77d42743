"""Keeps what it takes to compute the rows that a pass has left out, should anything read them."""

import copy
import functools
import math
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from sooner._torch_private import version_of
from sooner.profile.randomness import PrivateRandomness
from sooner.transforms.frozen_casts import copy_on_write
from sooner.transforms.stand_in import Modes, attached, unrecorded


@dataclass(eq=False)
class Snapshot:
    """An operand that nothing else writes to, once the tape is sealed."""

    tensor: Tensor


class Junction:
    """Splits a gradient between the computed rows and, once they are read, those left out.

    The autograd graph holds it, so it must not hold the tape.
    """

    def __init__(self, missing: Tensor, places: list[int]) -> None:
        # Of the step's operands that need a gradient.
        self._missing, self._places = missing, places
        # Once it is read: what runs the step in full, its operands, and the place of this output.
        self.repeated: tuple[Callable[[list[Tensor]], Sequence[Tensor]], list[Tensor], int] | None
        self.repeated = None

    def __call__(self, gradient: Tensor) -> list[Any]:
        """It runs the step once more, so that a pass never holds two sets of activations."""
        if self.repeated is None or not self._places:
            return [gradient, *[None] * len(self._places)]
        missing, (run, operands, index) = self._missing.to(gradient.device), self.repeated
        with torch.enable_grad():
            # One operand may descend from another, whose gradient would then count twice.
            operands = [own.view_as(own) if own.requires_grad else own for own in operands]
        output = run(operands)[index]
        others = torch.autograd.grad(
            output,
            [operands[place] for place in self._places],
            gradient.masked_fill(~missing, 0).to(output.dtype),
            create_graph=torch.is_grad_enabled(),
            allow_unused=True,
        )
        return [gradient.masked_fill(missing, 0), *others]


@dataclass(eq=False)
class Entry:
    """One output of a step."""

    tape: "weakref.ref[Tape]"
    # On the host, with size 1 along the axes where it does not vary. True where a row is left out.
    missing: Tensor
    # Right wherever nothing is missing. Every gradient goes through it, so hooks see them all.
    values: Tensor
    # None for a view, and for a tensor without history.
    junction: Junction | None
    exact: Tensor | None = None


@dataclass(eq=False)
class Step:
    function: Callable[[list[Tensor]], Sequence[Tensor]]
    modes: Modes
    operands: list[Entry | Snapshot] = field(default_factory=list)
    outputs: dict[int, Entry] = field(default_factory=dict)
    # A block's dropout cannot be repeated in other shapes, so its computed rows are put back in.
    is_block: bool = False
    # For dropout outside the blocks: copies of the generators, from just before it.
    generators: Sequence[torch.Generator] = ()
    # Those of operands from other passes.
    other_tapes: list["Tape"] = field(default_factory=list)


class Tape:
    """The steps from the first folded block to every stand-in of one pass. Stand-ins hold it.

    Weights are copied only if a stand-in outlives the pass, unless they are gathered from shards.
    """

    def __init__(self, device: torch.device, on_read: Callable[[], None], is_sharded: bool) -> None:
        self.device, self._on_read, self._is_sharded = device, on_read, is_sharded
        self.is_read = False
        self.copied_bytes = 0
        self._steps: deque[Step] = deque()
        # Until the pass ends: its operands by identity and version, and the weights among them.
        self._copies: dict[tuple[int, int], tuple[Tensor, Snapshot]] | None = {}
        self._weights: dict[int, Snapshot] = {}

    def add(self, step: Step) -> None:
        self._steps.append(step)

    def operand(self, tensor: Tensor) -> Snapshot:
        if isinstance(tensor, nn.Parameter):
            return self.weights([tensor])[0]
        if self._copies is None:
            return Snapshot(tensor.clone())
        key = id(tensor), version_of(tensor)
        if key not in self._copies:
            self._copies[key] = tensor, Snapshot(tensor.clone())
        return self._copies[key][1]

    def weights(self, weights: Sequence[Tensor]) -> list[Snapshot]:
        if self._is_sharded:
            self.copied_bytes += sum([weight.nbytes for weight in weights])
            return [Snapshot(weight.clone()) for weight in weights]
        known = self._weights
        snapshots = [known.setdefault(id(weight), Snapshot(weight)) for weight in weights]
        if self._copies is None:
            self.seal()
        return snapshots

    def seal(self, room: float = math.inf) -> bool:
        """From here on, the loop may change the weights. False if their copies exceed `room`."""
        snapshots, self._weights, self._copies = list(self._weights.values()), {}, None
        others = []
        for snapshot in () if self.is_read else snapshots:
            if (shared := copy_on_write(snapshot.tensor)) is None:
                others.append(snapshot)
            else:
                snapshot.tensor = shared
        if (size := sum([snapshot.tensor.nbytes for snapshot in others])) > room:
            self.complete()
            return False
        self.copied_bytes += size
        for snapshot in others:
            # A quantized weight keeps its scales in attributes, which `clone` would drop.
            is_plain = (own := snapshot.tensor).requires_grad or type(own) in (Tensor, nn.Parameter)
            snapshot.tensor = own.clone() if is_plain else copy.deepcopy(own)
        return True

    def complete(self, until: Entry | None = None) -> None:
        """In the steps' own order, and all at once, since the reader may write to what it gets."""
        if not self.is_read:
            self.is_read = True
            self._on_read()
        others = []
        while self._steps and (until is None or until.exact is None):
            others += self._steps[0].other_tapes
            self._repeat(self._steps.popleft())
        for other in others if until is None else ():
            other.complete()

    def _repeat(self, step: Step) -> None:
        run = functools.partial(_run, step.function, step.modes, len(self._steps), step.generators)
        with step.modes.restored(), unrecorded():
            operands = list(map(_exact, step.operands))
            if any(entry.junction for entry in step.outputs.values()):
                # The reader may write to what it gets, before the backward pass needs it.
                pairs = zip(operands, step.operands, strict=True)
                operands = [own.clone() if isinstance(kind, Entry) else own for own, kind in pairs]
            outputs = run(operands)
            for index, entry in step.outputs.items():
                exact, values = outputs[index], entry.values
                if step.is_block:
                    missing = entry.missing.to(values.device)
                    exact = torch.where(missing, exact.detach().to(values.dtype), values.detach())
                if entry.junction is not None:
                    entry.junction.repeated = run, operands, index
                    exact = attached(exact.detach, [values])
                entry.exact = exact


def _run(
    function: Callable[[list[Tensor]], Sequence[Tensor]],
    modes: Modes,
    seed: int,
    generators: Sequence[torch.Generator],
    operands: list[Tensor],
) -> Sequence[Tensor]:
    with modes.restored(), unrecorded(), PrivateRandomness(seed, generators):
        return function(operands)


def _exact(operand: Entry | Snapshot) -> Tensor:
    if isinstance(operand, Snapshot):
        return operand.tensor
    if operand.exact is None and (tape := operand.tape()):
        tape.complete(operand)
    assert operand.exact is not None
    return operand.exact
