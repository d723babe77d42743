"""MindSpore's gradient freezing: on some updates the backward pass stops short."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from sooner.errors import ConfigError, suggest, warn
from sooner.functional import FreezeSchedule, first_trained_indices
from sooner.layers import RemovedNorm
from sooner.optim.optimizers import parameters_of, runs_line_search
from sooner.profile.pytree import map_tensors
from sooner.runtime.dry_run import DryRun
from sooner.runtime.events import Update
from sooner.runtime.method import Method, Stage
from sooner.settings import (
    Count,
    Int,
    Share,
)
from sooner.shards import laid_out_like, whole

_STATE_MODES = ("shared", "per_depth")


class Freezing(Method):
    """Freezes `frozen_by_depth[depth()]`. Subclasses say what the depths are and when they come."""

    name = "grad_freeze"
    stage = Stage.FREEZING
    watches_forward = True
    freezes = saves_traffic = True

    def __init__(self, optimizer_state: str) -> None:
        if optimizer_state not in _STATE_MODES:
            raise ConfigError(
                f"Unknown optimizer_state {optimizer_state!r}. "
                f"{suggest(optimizer_state, _STATE_MODES)}"
            )
        self.optimizer_state = optimizer_state

    def depth(self) -> int:
        raise NotImplementedError

    def set_up(self) -> None:
        self.frozen_by_depth: Sequence[Sequence[nn.Parameter]] = [()]
        # With "per_depth", the optimizer's own state is depth 0's.
        self._states: dict[int, dict[Tensor, Any]] = {}

    def frozen_parameters(self) -> Sequence[nn.Parameter]:
        return self.frozen_by_depth[self.depth()] if self.applied else ()

    def before_update(self, update: Update, optimizer: Optimizer) -> None:
        if self.applied and self.optimizer_state == "per_depth" and (depth := self.depth()):
            self._swap_state(optimizer, depth)
            update.scope.callback(self._swap_state, optimizer, depth)

    def _swap_state(self, optimizer: Optimizer, depth: int) -> None:
        incoming = self._states.get(depth, {})
        self._states[depth] = dict(optimizer.state)
        optimizer.state.clear()
        optimizer.state.update(incoming)

    def state_dict(self) -> dict[str, Any]:
        indices = {p: i for i, p in enumerate(parameters_of(self.context.optimizer))}
        per_depth = {
            depth: {indices[p]: map_tensors(whole, state) for p, state in states.items()}
            for depth, states in self._states.items()
        }
        return {"per_depth": per_depth}

    def check_state(self, state: dict[str, Any]) -> None:
        if state["per_depth"] and self.optimizer_state != "per_depth":
            raise ValueError(
                "The checkpoint has an optimizer state for each freezing depth. "
                'Resume with optimizer_state "per_depth".'
            )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        parameters = parameters_of(self.context.optimizer)
        self._states = {
            depth: {parameters[i]: _beside(parameters[i], saved) for i, saved in states.items()}
            for depth, states in state["per_depth"].items()
        }


def _beside(parameter: Tensor, state: dict[str, Any]) -> dict[str, Any]:
    """A copy of `state` on the parameter's device. Step counters stay where they are."""

    def move(tensor: Tensor) -> Tensor:
        if tensor.dim() and tensor.shape == parameter.shape:
            return laid_out_like(parameter, tensor.clone())
        return tensor.to(parameter.device if tensor.dim() else tensor.device, copy=True)

    return dict(map_tensors(move, state))


class GradientFreezing(Freezing):
    """Freezes a prefix of the network, in execution order, on a share 1 − `freeze_p` of updates.

    `total_steps` is the schedule's length; `boost`'s own `total_steps` overrides it.
    """

    levels, gives_way_to = ("O1", "O2"), ("dim_reduce",)
    section_title, has_switch = "FreezeSection", True

    @classmethod
    def check_section(cls, section: Any) -> None:
        if section.freeze_type == 0 and section.freeze_p == 1:
            raise ValueError("freeze_p = 1 makes the cycle of freeze_type 0 endless; lower it")

    def __init__(
        self,
        param_groups: Count = 10,
        freeze_type: Annotated[Int, Field(ge=0, le=1)] = 1,
        freeze_p: Share = 0.7,
        total_steps: Count = 65536,
        optimizer_state: Literal["shared", "per_depth"] = "shared",
    ) -> None:
        super().__init__(optimizer_state)
        self._schedule = FreezeSchedule(param_groups, freeze_type, freeze_p, total_steps)
        self.param_groups, self.total_steps = self._schedule.groups, total_steps

    def set_up(self) -> None:
        super().set_up()
        self._seed = self.context.seed
        self._order: list[str | None] | None = None
        self._warned = self._is_reentrant = False
        if runs_line_search(self.context.optimizer):
            self.watches_forward = False
            return self.stand_aside("a line search moves all weights together")
        if not any(map(is_lazy, self.context.model.parameters())):
            self._form_groups(self._registration_order())

    def shared_settings(self) -> dict[str, Any]:
        schedule = {"freeze_type": self._schedule.kind, "freeze_p": self._schedule.full_share}
        return super().shared_settings() | schedule

    def prepare(self, dry_run: DryRun) -> None:
        self._is_reentrant = bool(dry_run.trace and dry_run.trace.reentrant)
        order = self._order or self._execution_order(dry_run)
        self._order, self._seed = self.context.broadcast((order, self._seed))
        self._form_groups(self._order or [])

    def _registration_order(self) -> list[str | None]:
        """Names of the trained parameters. None marks a parameter that LessBN has removed."""
        model = self.context.model
        entries: list[nn.Module | nn.Parameter] = []
        for module in model.modules():
            entries += [module, *module.parameters(recurse=False)]
        return self._names(list(dict.fromkeys(entries)))

    def _execution_order(self, dry_run: DryRun) -> list[str | None]:
        """A parameter that the pass did not use is never frozen."""
        if dry_run.trace is None:
            warn(f"grad_freeze goes by registration order, since {dry_run.failure}.")
            return self._registration_order()
        return self._names(dry_run.trace.timeline)

    def _names(self, timeline: Sequence[nn.Module | nn.Parameter]) -> list[str | None]:
        names = self.context.trained_parameters()
        order: list[str | None] = []
        for entry in timeline:
            if isinstance(entry, RemovedNorm):
                order += [None] * len(entry.removed_parameters)
            elif isinstance(entry, nn.Parameter) and entry in names:
                order.append(names[entry])
        return order

    def _form_groups(self, order: list[str | None]) -> None:
        named = dict(self.context.model.named_parameters())
        may_open = [name is not None and named[name].dim() >= 2 for name in order]
        starts = first_trained_indices(may_open, self.param_groups)
        self.frozen_by_depth = [[named[name] for name in order[:start] if name] for start in starts]
        old = self._schedule
        total_steps = self.context.budget.total_steps or self.total_steps
        self._schedule = FreezeSchedule(
            len(starts), old.kind, old.full_share, total_steps, self._seed
        )
        if len(starts) == 1 or old.full_share == 1:
            cause = "the trained parameters form a single group"
            return self.stand_aside("freeze_p is 1" if len(starts) > 1 else cause)
        if len(starts) < self.param_groups and not self._warned:
            self._warned = True
            warn(
                f"the model has only {len(starts)} units to freeze, fewer than param_groups = "
                f"{self.param_groups}, so {len(starts)} groups are used."
            )
        detail = f"{len(starts)} depths; {1 - old.full_share:.0%} of updates freeze a prefix"
        if self._is_reentrant:
            detail += "; reentrant checkpointing limits the saving, so set use_reentrant=False"
        self.report_applied(detail)

    def depth(self) -> int:
        return self._schedule[self.context.updates]

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "seed": self._seed, "order": self._order}

    def check_state(self, state: dict[str, Any]) -> None:
        super().check_state(state)
        names = dict(self.context.model.named_parameters())
        if unknown := [name for name in state.get("order") or () if name and name not in names]:
            raise ValueError(
                f"The checkpoint's freezing groups hold {unknown[0]!r}, which this model lacks. "
                "Build and boost the model as in the run that saved it."
            )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._seed, self._order = state.get("seed", self._seed), state.get("order")
        if self.watches_forward:
            self._form_groups(self._order or self._registration_order())
