"""A run's techniques in their order, and what they need of the runtime taken together."""

import copy
import functools
from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn

from sooner._versions import guard_requires_grad
from sooner.errors import ConfigError
from sooner.runtime.frozen import FrozenParameters
from sooner.runtime.method import Accumulates, Freezes, MayBreakPass, Method, ReplacesOptimizer
from sooner.runtime.technique import Technique


class Pipeline:
    def __init__(
        self, techniques: Iterable[Technique], *, is_sharded: bool, optimizers: int
    ) -> None:
        # An object that served an earlier run stays with that run.
        fresh = (copy.copy(t) if hasattr(t, "context") else t for t in techniques)
        ordered = sorted(fresh, key=lambda technique: technique.stage)
        reasons = {t.name: _reason_to_leave_out(t, is_sharded, optimizers) for t in ordered}
        self.left_out = {name: reason for name, reason in reasons.items() if reason}
        self.techniques = [t for t in ordered if t.name not in self.left_out]
        self.methods = [t for t in self.techniques if isinstance(t, Method)]
        self.frozen = FrozenParameters()
        self.freezers: list[Any] = self.methods_that(Freezes)
        self.replacement: Any = next(iter(self.methods_that(ReplacesOptimizer)), None)
        if self.freezers:
            guard_requires_grad()

    def release(self) -> None:
        """Its techniques lead back to it."""
        for members in (self.watchers, self.suspects, self.freezers, self.methods, self.techniques):
            members.clear()
        self.replacement = None

    def methods_that(self, protocol: Any) -> list[Any]:
        return [method for method in self.methods if isinstance(method, protocol)]

    @functools.cached_property
    def watchers(self) -> list[Method]:
        """Known once all are set up."""
        return [method for method in self.methods if method.watches_forward]

    @functools.cached_property
    def suspects(self) -> list[MayBreakPass]:
        return [t for t in self.techniques if isinstance(t, MayBreakPass)]

    @property
    def has_partial_update(self) -> bool:
        return any(method.has_partial_update() for method in self.methods_that(Accumulates))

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
        return any(method.applied and method.freezes for method in self.freezers)

    @property
    def replaces_optimizer(self) -> bool:
        return self.replacement is not None

    @property
    def freezes_unasked(self) -> bool:
        """Then the loop must not be able to tell."""
        return any(method.applied and method.is_automatic for method in self.freezers)

    def frozen_parameters(self) -> Sequence[nn.Parameter]:
        return [p for method in self.freezers for p in method.frozen_parameters()]


def _reason_to_leave_out(technique: Technique, is_sharded: bool, optimizers: int) -> str | None:
    """Raises for one that was asked for."""
    if is_sharded and technique.fails_when_sharded:
        reason = f"cannot work under FSDP: {technique.fails_when_sharded}"
    elif optimizers > 1 and not technique.serves_any_optimizer:
        reason = f"works with one optimizer, and this run has {optimizers}"
    else:
        return None
    if not technique.is_automatic and getattr(technique, "use", True):
        name = technique.name
        raise ConfigError(f'{name} {reason}. To go without it, pass skip=["{name}"].')
    return f"it {reason}"
