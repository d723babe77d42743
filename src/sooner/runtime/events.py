"""What a method is handed at each event."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Self

from torch import Tensor, nn

from sooner.profile.sandbox import Inputs


@dataclass(frozen=True, eq=False)
class EntryPoint:
    """A method that the loop trains through: the model's `forward`, another, or a submodule's."""

    owner: nn.Module
    name: str
    function: Callable[..., Any]


@dataclass(frozen=True)
class Batch:
    """The shapes of the tensors that the loop passed to the model."""

    shapes: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, inputs: Inputs) -> Self:
        return cls(tuple((t.numel(),) if t.is_nested else tuple(t.shape) for t in inputs.tensors))

    @property
    def size(self) -> int:
        """The elements of the largest tensor, to which the work of a pass is about proportional."""
        return max([1, *map(math.prod, self.shapes)])


@dataclass
class Call:
    """One training forward pass. A method may replace any field."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any = None
    # True when activation checkpointing repeats the pass, which must then be treated the same.
    recomputing: bool = False
    # True in a dry run, which must leave no trace.
    is_dry_run: bool = False
    # Set by a method that changes the pass for a part of the run, so that it is not compiled.
    is_temporary: bool = False
    # Closed when the pass ends, also by an exception or Ctrl-C.
    scope: ExitStack = field(default_factory=ExitStack)

    @property
    def inputs(self) -> Inputs:
        return Inputs(self.args, self.kwargs)


@dataclass(frozen=True)
class Backward:
    """A backward pass has gone through one training pass. Keeping this keeps the batch alive."""

    inputs: Inputs
    batch: Batch
    # What `backward` was called on, if that is one number. It includes any loss scale.
    loss: Tensor | None
    # Whether the loop asked for `create_graph=True`, to take a second derivative.
    creates_graph: bool = False
    # The loss's `grad_fn`, which shows how it was computed. Keeping it keeps the graph alive.
    loss_node: Any = None


@dataclass
class Update:
    """One call of `optimizer.step()`."""

    # Closed when the call ends, however it ends.
    scope: ExitStack
    # The passes whose gradients have gone into this update so far, and the last one's loss.
    batches: Sequence[Batch] = ()
    loss: Tensor | None = None
    flushing: bool = False
    # Set at `gradients_ready` to end the call without changing weights.
    held: bool = False
    # Set at `gradients_ready` if `.grad` now holds a sum that DDP has not averaged.
    needs_averaging: bool = False


@dataclass(frozen=True)
class StepTimes:
    """The seconds of one update, with all its passes. Dry runs do not count."""

    # Everything outside the other three: mostly loading, but also logging and validation.
    data: float
    forward: float
    # From the model's output on, so the loss is part of it.
    backward: float
    optimizer: float
    # The sum of the batches' sizes.
    size: int
    # How many training passes it had.
    count: int
    # The part of `backward` before the gradient reached the model's output.
    loss: float = 0.0

    @property
    def passes(self) -> float:
        return self.forward + self.backward

    @property
    def total(self) -> float:
        return self.data + self.passes + self.optimizer
