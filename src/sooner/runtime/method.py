"""What a method is, and what it is handed at each event. Provisional: it may still change."""

from __future__ import annotations

import enum
import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Self

from torch import nn
from torch.optim import Optimizer

from sooner.errors import warn

if TYPE_CHECKING:
    from sooner.autotune.probe import Probe
    from sooner.distributed.collectives import Collectives
    from sooner.methods.mindspore.dim_reduce.closure import Trials
    from sooner.runtime.core import Runtime


# The report's words for `Method.applied`.
STATUS = {True: "applied", False: "skipped", None: "pending"}


class Stage(enum.IntEnum):
    """At every event, methods act in this order, and in the order given within a stage."""

    SURGERY = enum.auto()
    INITIALISATION = enum.auto()
    WORKERS = enum.auto()
    AVERAGING = enum.auto()
    INPUTS = enum.auto()
    FREEZING = enum.auto()
    OVERFLOW = enum.auto()
    ACCUMULATION = enum.auto()
    CLIPPING = enum.auto()
    GRADIENTS = enum.auto()
    SCHEDULE = enum.auto()
    UPDATE = enum.auto()
    PRECISION = enum.auto()
    KERNELS = enum.auto()
    RUNTIME = enum.auto()


@dataclass
class Call:
    """One training forward pass. A method may replace any field."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any = None
    # True when activation checkpointing repeats the pass, which must then be treated the same.
    recomputing: bool = False
    # True in a probe's pass, which must leave no trace.
    rehearsing: bool = False
    # Set by a method that changes the pass for a part of the run, so that it is not compiled.
    is_temporary: bool = False
    # Closed when the pass ends, also by an exception or Ctrl-C.
    scope: ExitStack = field(default_factory=ExitStack)


@dataclass
class Update:
    """One call of `optimizer.step()`."""

    # Closed when the call ends, however it ends.
    scope: ExitStack
    flushing: bool = False
    # Set at `gradients_ready` to end the call without changing weights.
    held: bool = False
    # For a method that replaces the optimizer: the loss of the batch, at any weights.
    trials: Trials | None = None


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str)


class Method:
    """One technique. Override the events that it needs; all state starts in `set_up`."""

    name: ClassVar[str]
    stage: ClassVar[Stage] = Stage.GRADIENTS
    # Whether it must see forward passes. Such a method rules out `fullgraph=True`.
    watches_forward: bool = False
    freezes: ClassVar[bool] = False
    # Whether it is timed to end with the run, so that a loop that goes on deserves a warning.
    follows_budget: ClassVar[bool] = False
    # Whether DDP would send more than it needs, so that the engine averages gradients itself.
    saves_traffic: ClassVar[bool] = False
    # Whether it changes the weights itself at `gradients_ready`, which takes `step(closure)`.
    replaces_optimizer: ClassVar[bool] = False
    # Why it cannot work under FSDP2, and what to do.
    fails_when_sharded: ClassVar[str | None] = None

    engine: Runtime
    # None until the method knows whether it applies.
    applied: bool | None = None
    detail: str = "waits for the first training forward pass"

    _call: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        method = super().__new__(cls)
        method._call = (args, kwargs)
        return method

    @property
    def arguments(self) -> dict[str, Any]:
        """What the constructor was given, by name."""
        args, kwargs = self._call
        return dict(zip(self._parameter_names(), args, strict=False)) | kwargs

    def _parameter_names(self) -> list[str]:
        return list(inspect.signature(type(self).__init__).parameters)[1:]

    def set_up(self) -> None:
        """Called once, inside `boost`. Register whatever undoes it with the engine."""

    def shared_settings(self) -> dict[str, Any]:
        """What must be equal on all workers: by default, the constructor's plain arguments."""
        names = self._parameter_names()
        return {
            name: value for name, value in vars(self).items() if name in names and _is_plain(value)
        }

    def meet_workers(self, collectives: Collectives) -> None:
        """The workers are known, and all are set up alike. Every one of them calls this."""

    def prepare(self, probe: Probe) -> None:
        """An input is known: the example, the first real batch, or the first after a load."""

    def frozen_parameters(self) -> Sequence[nn.Parameter]:
        """With `freezes`: the parameters that the coming update must leave alone."""
        return ()

    def before_forward(self, call: Call) -> None:
        """Training passes only: evaluation runs the model as the user wrote it."""

    def after_forward(self, call: Call) -> None:
        """In reverse order, so that methods nest."""

    def gradients_ready(self, update: Update) -> None:
        """Gradients are unscaled, less the frozen ones, and after accumulation also averaged."""

    def before_update(self, update: Update, optimizer: Optimizer) -> None:
        """The innermost optimizer is about to act. A wrapper such as LARS has had its turn."""

    def after_update(self) -> None:
        """The weights have changed, and `engine.updates` counts it."""

    def has_partial_update(self) -> bool:
        """Whether `Run.flush` has something to apply."""
        return False

    def unfinished(self) -> str | None:
        """For the report: what is amiss if the run stops now, as words that follow "it ends"."""
        return None

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain Python values only, so that `weights_only=True` loads it."""
        return {}

    def check_state(self, state: dict[str, Any]) -> None:
        """Raise if `state` does not fit. Nothing has been loaded yet."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Must not fail on a state that passed `check_state`."""

    def report_applied(self, detail: str) -> None:
        self.applied, self.detail = True, detail

    def report_skipped(self, reason: str) -> None:
        """For a method that was asked for and cannot act: warns, and notes it in the report."""
        if (self.applied, self.detail) != (False, reason):
            warn(f"{self.name} does nothing: {reason}.")
        self.applied, self.detail = False, reason
