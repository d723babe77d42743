"""The base of techniques that change the maths, and the protocols for their rarer needs.

Provisional: it may still change.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Protocol, runtime_checkable

from torch import nn
from torch.optim import Optimizer

from sooner.distributed.collectives import Collectives
from sooner.runtime.dry_run import DryRun
from sooner.runtime.events import Backward, Call, Update
from sooner.runtime.technique import AUTO as AUTO
from sooner.runtime.technique import Stage as Stage
from sooner.runtime.technique import Technique


class Method(Technique):
    """Override the events that it needs."""

    # Whether it must see forward passes. Such a method rules out `fullgraph=True`.
    watches_forward: bool = False
    # Whether it is timed to end with the run, so that a loop that goes on deserves a warning.
    follows_budget: ClassVar[bool] = False
    # Whether DDP would send more than it needs, so that the runtime averages gradients itself.
    saves_traffic: ClassVar[bool] = False
    # How many calls of `optimizer.step()` it makes into one update.
    calls_per_update: int = 1
    # If set, gradients are averaged only within each run of this many consecutive ranks.
    node_size: int | None = None

    @property
    def needs_gradients(self) -> bool:
        """If none does, a fused optimizer's kernel is left to unscale them and to skip overflows.

        Then `gradients_ready` does not come, and a skipped step counts as an update.
        """
        changes_maths = Stage.INITIALISATION < self.stage < Stage.PRECISION
        return (self.listens_to("gradients_ready") or changes_maths) and self.applied is not False

    @property
    def idle_updates(self) -> float:
        """For how many updates it can do with `before_update` and `after_update` alone."""
        return math.inf if self.applied is False else 0

    @classmethod
    def listens_to(cls, event: str) -> bool:
        return getattr(cls, event) is not getattr(Method, event)

    def prepare(self, dry_run: DryRun) -> None:
        """An input is known. It comes again after a load, and when the model or its batches change.

        All ranks get it at the same point.
        """

    def before_forward(self, call: Call) -> None:
        """A training pass begins."""

    def after_forward(self, call: Call) -> None:
        """In reverse order, so that methods nest."""

    def after_backward(self, backward: Backward) -> None:
        """With several passes in one loss, it comes once for each."""

    def gradients_ready(self, update: Update) -> None:
        """Gradients are unscaled, less the frozen ones, and after accumulation also averaged."""

    def before_update(self, update: Update, optimizer: Optimizer) -> None:
        """The innermost optimizer is about to act. A wrapper such as LARS has had its turn."""

    def after_update(self) -> None:
        """The weights have changed, and `context.updates` counts it."""


@runtime_checkable
class Freezes(Protocol):
    # Whether it does in this run.
    freezes: bool

    def frozen_parameters(self) -> Sequence[nn.Parameter]:
        """The parameters that the coming update must leave alone."""


@runtime_checkable
class ReplacesOptimizer(Protocol):
    """It changes the weights itself at `gradients_ready`, which takes `step(closure)`."""

    def run_closure(self, closure: Callable[[], Any]) -> Any:
        """Computes the loss and the gradients, and returns the loss."""


@runtime_checkable
class Accumulates(Protocol):
    def has_partial_update(self) -> bool:
        """Whether `Run.flush` has something to apply."""


@runtime_checkable
class MeetsWorkers(Protocol):
    def meet_workers(self, collectives: Collectives) -> None:
        """The workers are known, and all are set up alike. Every one of them calls this."""


@runtime_checkable
class ChecksItself(Protocol):
    """It changes the passes in a way that the model or the loop may turn out not to bear."""

    def begin_update(self, dry_run: DryRun) -> None:
        """The first training pass of an update is about to begin, on all ranks."""


@runtime_checkable
class MayBreakPass(Protocol):
    """A failed pass is done again without each suspect, until it works."""

    name: ClassVar[str]

    def may_have_caused(self, error: Exception) -> bool: ...

    def take_blame(self, reason: str) -> None:
        """The pass has worked without it."""


@runtime_checkable
class EndsWithRun(Protocol):
    def unfinished(self) -> str | None:
        """For the report: what is amiss if the run stops now, as words that follow "it ends"."""
