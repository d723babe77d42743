"""Gradient accumulation, hidden inside `optimizer.step()`."""

from collections.abc import Collection
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from sooner.distributed.collectives import is_distributed
from sooner.errors import ConfigError, warn, whole_number
from sooner.optim.optimizers import is_wrapped, parameters_of, runs_line_search
from sooner.runtime.events import Update
from sooner.runtime.method import Method, Stage
from sooner.settings import (
    Int,
    Section,
)
from sooner.shards import laid_out_like, whole


class AccumulationSection(Section):
    grad_accumulation_step: Int = 1


class Accumulation(Method):
    """Every `window`-th call of `step` updates from the mean gradient; the others only collect.

    The sum has its own buffers: left in `.grad`, `GradScaler` would unscale it again each call.
    """

    name = "grad_accumulation"
    stage = Stage.ACCUMULATION
    section, has_switch = AccumulationSection, True
    saves_traffic = True

    @classmethod
    def from_config(
        cls, config: Any, *, in_level: bool, switched_on: Collection[str]
    ) -> Self | None:
        is_on = cls.name in switched_on
        return cls(config.grad_accumulation.grad_accumulation_step) if is_on else None

    def __init__(self, window: int) -> None:
        self.window = whole_number("grad_accumulation_step", window)

    def set_up(self) -> None:
        self._sums: dict[Tensor, Tensor] = {}
        self._calls = 0
        self._rates: list[float] | None = None
        self._calls_since_early_change = self.window
        self._warned = False
        if self.window <= 1:
            return self.stand_aside(f"grad_accumulation_step is {self.window}; set 2 or more")
        if runs_line_search(self.context.optimizer):
            raise ConfigError(
                "A line search, as in L-BFGS, cannot use accumulated gradients. "
                "Sum the micro-batches inside its closure instead."
            )
        self._refuse_outer_wrapper()
        self.calls_per_update = self.window
        self.report_applied(f"one update for every {self.window} calls of step()")

    def has_partial_update(self) -> bool:
        return self._calls > 0

    def gradients_ready(self, update: Update) -> None:
        if not self.applied:
            return
        if update.flushing:
            for total in self._sums.values():
                total.mul_(self.window / self._calls)
        else:
            self._refuse_outer_wrapper()
            self._watch_rates()
            self._collect()
            update.held = self._calls < self.window
        if not update.held:
            for parameter, mean in self._sums.items():
                parameter.grad = mean
            self._sums, self._calls = {}, 0
            update.needs_averaging = True

    def _refuse_outer_wrapper(self) -> None:
        if is_wrapped(self.context.optimizer):
            raise ConfigError(
                "The boosted optimizer sits inside a wrapper such as LARS, which would rescale "
                "each micro-batch. Wrap first, and pass the wrapper to boost."
            )

    def _collect(self) -> None:
        sums, gradients = [], []
        for parameter in parameters_of(self.context.optimizer):
            gradient, parameter.grad = parameter.grad, None
            if gradient is None:
                continue
            if parameter in self._sums:
                sums.append(self._sums[parameter])
                gradients.append(gradient)
            else:
                self._sums[parameter] = gradient * (1 / self.window)
        if sums:
            torch._foreach_add_(sums, gradients, alpha=1 / self.window)
        self._calls += 1

    def _watch_rates(self) -> None:
        """One change of rate inside a window may be an epoch's end. Two in close order are not."""
        rates = [group.get("lr") for group in self.context.optimizer.param_groups]
        # Reading a rate that lives on a GPU would wait for the device.
        readable = [float(r) for r in rates if r is not None and getattr(r, "is_cpu", True)]
        self._calls_since_early_change += 1
        if self._calls and self._rates is not None and readable != self._rates:
            if self._calls_since_early_change <= self.window and not self._warned:
                self._warned = True
                warn(
                    "the learning-rate scheduler runs ahead: it steps on every batch, but weights "
                    f"change once in {self.window}. Write `if run.updated: scheduler.step()`."
                )
            self._calls_since_early_change = 0
        self._rates = readable

    def state_dict(self) -> dict[str, Any]:
        parameters = enumerate(parameters_of(self.context.optimizer))
        sums = {index: whole(self._sums[p]) for index, p in parameters if p in self._sums}
        state = {"window": self.window, "calls": self._calls, "sums": sums}
        is_own = self._calls and self.context.has_own_gradients
        return {**state, "rank": dist.get_rank()} if is_own else state

    def check_state(self, state: dict[str, Any]) -> None:
        if state["calls"] and state["window"] != self.window:
            raise ValueError(
                f"The checkpoint was saved in mid-window with grad_accumulation_step "
                f"{state['window']}, but this run uses {self.window}. Resume with "
                f"{state['window']}, or call run.flush() before saving."
            )
        shapes = dict(enumerate(p.shape for p in parameters_of(self.context.optimizer)))
        if any(shapes.get(index) != total.shape for index, total in state["sums"].items()):
            raise ValueError(
                "The checkpoint's accumulated gradients do not fit this optimizer's parameters. "
                "Build the model and the optimizer as in the run that saved it."
            )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        parameters = parameters_of(self.context.optimizer)
        self._calls, self._rates = state["calls"], None
        self._sums = {
            parameters[i]: laid_out_like(parameters[i], total.to(parameters[i].dtype, copy=True))
            for i, total in state["sums"].items()
        }
        if is_distributed() and state.get("rank", dist.get_rank()) != dist.get_rank():
            warn(
                f"the checkpoint was saved in mid-window on rank {state['rank']}, and lacks this "
                "rank's part of the window. To resume exactly, save only if run.updated."
            )
