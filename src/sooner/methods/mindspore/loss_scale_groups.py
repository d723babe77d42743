"""MindSpore's loss scaling by groups: each stretch of a float16 network gets a scale of its own."""

import bisect
import math
from collections.abc import Sequence
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

from sooner.errors import ConfigError, real_number, suggest, whole_number
from sooner.optim.optimizers import parameters_of, runs_line_search, stored_values
from sooner.profile.pytree import map_tensors, tensors_in
from sooner.profile.scaling import ScaledPass
from sooner.runtime.dry_run import DryRun
from sooner.runtime.events import Call, Update
from sooner.runtime.method import Method, Stage
from sooner.settings import (
    AsList,
    Count,
    Positive,
)

_GROWTH, _BACK_OFF = 2 ** (1 / 1000), 2 ** (-1 / 2)
_LEAST_SCALE, _MOST_SCALE = 2.0**-24, 2.0**60
_USUAL_GROUPS = 4


class LossScaleGroups(Method):
    """Takes `GradScaler`'s place. Gradients are unscaled again before `backward()` returns.

    `groups` is a number of about equal groups, or the names of the modules that open them, in
    forward order. `initial_scale` is one number, or one for each group.
    """

    name = "loss_scale_group"
    stage = Stage.OVERFLOW
    has_switch = watches_forward = True
    fails_when_sharded = "gradients pass through gathered copies. Use GradScaler"

    def __init__(
        self,
        groups: Count | Annotated[list[str], Field(min_length=1), AsList] | None = None,
        initial_scale: Positive | Annotated[list[Positive], Field(min_length=1), AsList] = 2.0**14,
    ) -> None:
        self.groups: int | list[str] | None = None
        if isinstance(groups, list | tuple) and groups and all(isinstance(g, str) for g in groups):
            self.groups = list(groups)
        elif groups is not None:
            self.groups = whole_number("groups, unless it lists modules,", groups, minimum=1)
        self.initial_scale: float | list[float] = (
            [real_number("initial_scale", scale) for scale in initial_scale]
            if isinstance(initial_scale, list | tuple) and initial_scale
            else real_number("initial_scale", initial_scale)
        )
        count = len(self.groups) if isinstance(self.groups, list) else self.groups
        if not isinstance(self.initial_scale, list):
            self._initial = [self.initial_scale] * (count or _USUAL_GROUPS)
        elif count in (None, len(self.initial_scale)):
            self._initial = self.initial_scale
        else:
            raise ConfigError(
                f"loss_scale_group has {count} groups and {len(self.initial_scale)} initial "
                "scales. Give one scale, or one for each group."
            )

    def set_up(self) -> None:
        if runs_line_search(self.context.optimizer):
            raise ConfigError("A line search cannot skip an overflow. Turn loss_scale_group off.")
        modules = dict(self.context.model.named_modules())
        for name in self.groups if isinstance(self.groups, list) else ():
            if name not in modules:
                raise ConfigError(
                    f"loss_scale_group names {name!r}, which is no module of this model. "
                    f"{suggest(name, modules)}"
                )
        self.scales, self._skipped = list(self._initial), 0
        self._group_of: dict[Tensor, int] = {}
        self._users: dict[Tensor, set[int]] = {}

    def prepare(self, dry_run: DryRun) -> None:
        if dry_run.trace is not None and dry_run.trace.reentrant:
            raise ConfigError(
                "loss_scale_group cannot see into reentrant checkpoints. Set use_reentrant=False."
            )
        named = dict(dry_run.model.named_parameters())
        names = {parameter: name for name, parameter in named.items()}
        used = [names[p] for p in dry_run.trace.parameters] if dry_run.trace else []
        order = [
            named[name] for name in self.context.broadcast(list(dict.fromkeys([*used, *named])))
        ]
        starts = (
            self._named_starts(order) if isinstance(self.groups, list) else self._even_starts(order)
        )
        self._group_of = {p: bisect.bisect_right(starts[1:], i) for i, p in enumerate(order)}
        self._report()

    def _even_starts(self, order: Sequence[Tensor]) -> list[int]:
        layers = [index for index, parameter in enumerate(order) if parameter.dim() > 1] or [0]
        return [
            layers[len(layers) * group // len(self.scales)] for group in range(len(self.scales))
        ]

    def _named_starts(self, order: Sequence[Tensor]) -> list[int]:
        assert isinstance(self.groups, list)
        positions, starts = {parameter: index for index, parameter in enumerate(order)}, [-1]
        for name in self.groups:
            own = [positions[p] for p in self.context.model.get_submodule(name).parameters()]
            if not (later := [position for position in own if position > starts[-1]]):
                raise ConfigError(
                    f"loss_scale_group's {name!r} has no parameter that runs after the group "
                    "before it begins. Name modules with parameters, in forward order."
                )
            starts.append(min(later))
        return starts[1:]

    def _report(self) -> None:
        powers = ", ".join(f"2^{math.log2(scale):.1f}" for scale in self.scales)
        self.report_applied(f"the scales are {powers}; {self._skipped} overflows were skipped")

    def after_forward(self, call: Call) -> None:
        if call.recomputing:
            return
        scaled = ScaledPass(self._group_of, self.scales, tensors_in((call.args, call.kwargs)))
        call.output = map_tensors(scaled.mark, call.output)
        self._users = {p: groups for p, groups in scaled.users.items() if len(groups) > 1}

    def gradients_ready(self, update: Update) -> None:
        if update.flushing:
            return
        overflowed = self._overflows()
        self.scales = [
            min(max(scale * (_BACK_OFF if overflow else _GROWTH), _LEAST_SCALE), _MOST_SCALE)
            for scale, overflow in zip(self.scales, overflowed, strict=True)
        ]
        if any(overflowed):
            update.held, self._skipped = True, self._skipped + 1
            for parameter in parameters_of(self.context.optimizer):
                parameter.grad = None
        self._report()

    def _overflows(self) -> list[bool]:
        members: list[list[Tensor]] = [[] for _ in self.scales]
        for parameter in parameters_of(self.context.optimizer):
            gradient = parameter.grad
            if gradient is not None and gradient.numel():
                values = stored_values(gradient)
                own = self._group_of.get(parameter, len(members) - 1)
                # A tied weight's gradient may have overflowed in any group that uses it.
                for group in {own, *self._users.get(parameter, ())}:
                    members[group].append(values)
        collectives, device = (
            self.context.collectives,
            parameters_of(self.context.optimizer)[0].device,
        )
        largest = [torch.nn.utils.get_total_norm(group, math.inf).to(device) for group in members]
        flags = (~torch.stack(largest).isfinite()).float()
        if collectives is not None and self.context.has_own_gradients:
            flags = collectives.sum(flags.to(collectives.device))
        return [flag > 0 for flag in flags.tolist()]

    def state_dict(self) -> dict[str, Any]:
        return {"scales": list(self.scales), "skipped": self._skipped}

    def check_state(self, state: dict[str, Any]) -> None:
        if len(state["scales"]) != len(self.scales) or not isinstance(state["skipped"], int):
            raise ValueError(
                f"The checkpoint has {len(state['scales'])} loss scales, but this run has "
                f"{len(self.scales)} groups. Resume with the same groups."
            )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scales, self._skipped = list(state["scales"]), state["skipped"]
