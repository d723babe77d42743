"""What the runtime is attached to. Its parts share this; methods see it through a `Context`."""

from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.optim import Optimizer

from sooner.distributed.ranks import Ranks
from sooner.errors import ConfigError
from sooner.optim.optimizers import parameters_of
from sooner.profile.freshness import sign_of_training
from sooner.runtime.budget import BudgetKeeper
from sooner.runtime.events import StepTimes
from sooner.runtime.overflows import Overflows
from sooner.runtime.wrappers import Wrappers

_KEPT_STEPS, _KEPT_ENDS = 64, 2048


@dataclass(eq=False)
class RunState:
    # None for methods that need nothing but the optimizer.
    model: nn.Module | None
    # The steps of the first are the run's updates.
    optimizers: list[Optimizer]
    keeper: BudgetKeeper
    ranks: Ranks
    wrappers: Wrappers
    loader: Callable[[], Any]
    seed: int = 0
    example: Any = None
    is_sharded: bool = False
    is_compiled_by_user: bool = False
    # Whether the run began with trained weights, and why. Later, any model looks trained.
    pretrained: tuple[bool, str] | None = None
    # Whether the last `optimizer.step()` changed the weights.
    updated: bool = False
    overflows: Overflows = field(default_factory=Overflows)
    # Set once a loop is seen to train a model that it keeps in evaluation mode.
    trains_in_eval: bool = False
    recent_steps: deque[StepTimes] = field(default_factory=lambda: deque(maxlen=_KEPT_STEPS))
    # For the summary: when the last updates ended.
    update_ends: deque[float] = field(default_factory=lambda: deque(maxlen=_KEPT_ENDS))
    # `cleanup` runs on `remove()`. `rollback`, for surgery, runs only if set-up fails.
    cleanup: ExitStack = field(default_factory=ExitStack)
    rollback: ExitStack = field(default_factory=ExitStack)

    @property
    def network(self) -> nn.Module:
        if self.model is None:
            raise ConfigError("This method needs the model. Add it through sooner.boost.")
        return self.model

    def optimized_parameters(self) -> dict[nn.Parameter, str]:
        """The model's parameters that an optimizer holds, with names, in registration order."""
        held = {p for optimizer in self.optimizers for p in parameters_of(optimizer)}
        return {p: name for name, p in self.network.named_parameters() if p in held}

    def is_pretrained(self) -> bool:
        if self.pretrained is None:
            sign = sign_of_training(self.network)
            found = (sign is not None, sign or "no weight shows a sign of training")
            self.pretrained = self.ranks.broadcast(found)
        return self.pretrained[0]
