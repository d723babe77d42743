"""An optimizer that trains one of several groups of parameters on each update."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sooner.functional import FreezeSchedule
from sooner.methods.mindspore.freezing import Freezing
from sooner.optim.optimizers import OptimizerWrapper, parameters_of, require_optimizer
from sooner.runtime.core import Runtime
from sooner.runtime.method import Method

_DEFAULT_GROUPS, _DEFAULT_STRIDE = 10, 6

Groups = Sequence[Sequence[nn.Parameter]]
Schedule = Sequence[int] | FreezeSchedule


class ListedFreezing(Freezing):
    """Freezing whose groups of trained parameters, and schedule, are given outright."""

    def __init__(self, groups: Groups, schedule: Schedule, optimizer_state: str) -> None:
        super().__init__(optimizer_state)
        self.groups, self.schedule = groups, schedule
        # Set by a step of `freeze_cell`, which is made for one depth.
        self.forced_depth: int | None = None

    def set_up(self) -> None:
        super().set_up()
        held = parameters_of(self.context.optimizer)
        self.frozen_by_depth = [
            [p for p in held if p not in trained] for trained in map(set, self.groups)
        ]
        self.report_applied(f"{len(self.groups)} depths, in registration order")

    def depth(self) -> int:
        if self.forced_depth is not None:
            return self.forced_depth
        return self.schedule[self.context.updates % len(self.schedule)]

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "forced_depth": self.forced_depth}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.forced_depth = state.get("forced_depth")


class FreezeOpt(OptimizerWrapper):
    """Update t trains `train_parameter_groups[train_strategy[t]]` and leaves the rest untouched.

    Without groups there are ten, and group i trains the parameters from index 6·i on. Without a
    schedule the groups take turns. On its own it only discards gradients. To spare the backward
    pass their work, get it from `GradientFreeze.freeze_generate` or use it in `freeze_cell`.
    """

    def __init__(
        self,
        opt: Optimizer,
        train_parameter_groups: Groups | None = None,
        train_strategy: Schedule | Tensor | None = None,
        *,
        optimizer_state: str = "shared",
    ) -> None:
        require_optimizer(opt)
        if train_parameter_groups is None and train_strategy is not None:
            raise ValueError("train_strategy names groups, so give train_parameter_groups too.")
        groups = _checked_groups(train_parameter_groups, parameters_of(opt))
        schedule = _checked_schedule(train_strategy, len(groups))
        self.freezing = ListedFreezing(groups, schedule, optimizer_state)
        super().__init__(opt)
        self.runtime = Runtime(None, self, [self.freezing])

    def bind(self, network: nn.Module | None, extra: Sequence[Method] = ()) -> None:
        """Freeze ahead of `network`'s forward passes from now on, and add the `extra` methods."""
        old, state = self.runtime, self.state_dict()
        old.cleanup.close()
        try:
            self.runtime = Runtime(network, self, [self.freezing, *extra])
        except BaseException:
            self.runtime = Runtime(old.run_state.model, self, old.methods)
            raise
        finally:
            self.freezing = next(m for m in self.runtime.methods if isinstance(m, ListedFreezing))
            self.load_state_dict(state)

    def __reduce__(self) -> Any:
        settings = (self.freezing.groups, self.freezing.schedule, self.freezing.optimizer_state)
        return _rebuild, (self.optimizer, *settings, self.state_dict())


def _rebuild(
    opt: Optimizer, groups: Groups, schedule: Schedule, mode: str, state: dict[str, Any]
) -> FreezeOpt:
    optimizer = FreezeOpt(opt, groups, schedule, optimizer_state=mode)
    optimizer.load_state_dict(state)
    return optimizer


def _checked_groups(groups: Any, held: list[nn.Parameter]) -> Groups:
    if groups is None:
        return [held[_DEFAULT_STRIDE * index :] for index in range(_DEFAULT_GROUPS)]
    if not isinstance(groups, list | tuple):
        raise TypeError(
            f"train_parameter_groups must be a list or tuple, got {type(groups).__name__}."
        )
    if not groups:
        raise ValueError("train_parameter_groups is empty. Give at least one group.")
    known = set(held)
    for index, group in enumerate(groups):
        if not isinstance(group, list | tuple) or not all(isinstance(p, Tensor) for p in group):
            raise TypeError(
                f"Group {index} must be a list or tuple of parameters, got {group!r:.80}."
            )
        if not known.issuperset(group):
            raise ValueError(
                f"Group {index} has a parameter that the optimizer lacks. Add it there."
            )
    return [list(group) for group in groups]


def _checked_schedule(schedule: Any, groups: int) -> Schedule:
    if schedule is None:
        return list(range(groups))
    if isinstance(schedule, FreezeSchedule) and schedule.groups <= groups:
        return schedule
    if isinstance(schedule, Tensor):
        if schedule.dim() != 1 or schedule.dtype != torch.int32:
            raise ValueError(
                "A train_strategy tensor must be one-dimensional int32, "
                f"got {schedule.dtype} of shape {tuple(schedule.shape)}."
            )
        schedule = schedule.tolist()
    if not isinstance(schedule, list | tuple):
        raise TypeError(
            f"train_strategy must be a list, tuple or tensor, got {type(schedule).__name__}."
        )
    if not schedule:
        raise ValueError("train_strategy is empty. Give at least one depth.")
    for entry in schedule:
        if (
            isinstance(entry, bool)
            or not isinstance(entry, Integral)
            or not 0 <= int(entry) < groups
        ):
            raise ValueError(
                f"train_strategy holds {entry!r}. Use integers from 0 to {groups - 1}."
            )
    return [int(entry) for entry in schedule]
