"""A run's methods in their order, and what they need of the runtime taken together."""

import copy
import functools
from collections.abc import Callable, Iterable, Sequence

from torch import nn

from sooner._versions import guard_requires_grad
from sooner.errors import ConfigError
from sooner.runtime.frozen import FrozenParameters
from sooner.runtime.method import Method

# Makes the listener that chooses the settings of the given methods, if any has one to choose.
Supervise = Callable[[Sequence[Method]], Method | None]


class Pipeline:
    def __init__(
        self,
        methods: Iterable[Method],
        supervise: Supervise | None,
        *,
        is_sharded: bool,
        optimizers: int,
    ) -> None:
        # An object that served an earlier run stays with that run.
        fresh = (copy.copy(m) if hasattr(m, "context") else m for m in methods)
        ordered = sorted(fresh, key=lambda method: method.stage)
        reasons = {m.name: _reason_to_leave_out(m, is_sharded, optimizers) for m in ordered}
        self.left_out = {name: reason for name, reason in reasons.items() if reason}
        self.methods = [method for method in ordered if method.name not in self.left_out]
        self.supervisor = supervise(self.methods) if supervise else None
        self.listeners = [*self.methods, *filter(None, [self.supervisor])]
        self.frozen = FrozenParameters()
        self._freezers = [method for method in self.methods if type(method).freezes]
        if self._freezers:
            guard_requires_grad()

    @functools.cached_property
    def watchers(self) -> list[Method]:
        """Known once all are set up."""
        return [method for method in self.listeners if method.watches_forward]

    @property
    def saves_traffic(self) -> bool:
        return any(method.applied and method.saves_traffic for method in self.methods)

    @property
    def calls_per_update(self) -> int:
        return max([1, *(method.calls_per_update for method in self.methods)])

    @property
    def node_size(self) -> int | None:
        return next(filter(None, (method.node_size for method in self.methods)), None)

    @property
    def hidden_parameters(self) -> Sequence[nn.Parameter]:
        return self.frozen.cleared

    @property
    def freezes(self) -> bool:
        return any(method.applied and method.freezes for method in self._freezers)

    @property
    def replaces_optimizer(self) -> bool:
        return any(method.replaces_optimizer for method in self.methods)

    @property
    def freezes_unasked(self) -> bool:
        """Then the loop must not be able to tell."""
        return any(method.applied and method.is_automatic for method in self._freezers)

    def frozen_parameters(self) -> Sequence[nn.Parameter]:
        return [p for method in self._freezers for p in method.frozen_parameters()]


def _reason_to_leave_out(method: Method, is_sharded: bool, optimizers: int) -> str | None:
    """Raises for a method that was asked for."""
    if is_sharded and method.fails_when_sharded:
        reason = f"cannot work under FSDP: {method.fails_when_sharded}"
    elif optimizers > 1 and not method.serves_any_optimizer:
        reason = f"works with one optimizer, and this run has {optimizers}"
    else:
        return None
    if not method.is_automatic and getattr(method, "use", True):
        raise ConfigError(f'{method.name} {reason}. To go without it, pass skip=["{method.name}"].')
    return f"it {reason}"
