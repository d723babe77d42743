"""`torch.compile`, for runs that are long enough to repay it."""

import time
import types
from collections.abc import Callable
from contextlib import ExitStack
from math import inf
from typing import Any

import torch

from sooner._torch_private import without_donated_buffers
from sooner.autotune.hardware import unsafe_in_channels_last
from sooner.autotune.probe import Probe
from sooner.autotune.tunable import Tunable
from sooner.autotune.tuning import Tuner
from sooner.graph.nested import tensors_in
from sooner.graph.trace import Trace
from sooner.runtime.method import Call, Stage

# Inductor's first compilation on two CPU cores, fitted to networks of 70 to 250 operators.
_BASE_SECONDS, _SECONDS_PER_OPERATOR = 20, 0.25
# The most of a run's time that an attempt may cost, since it can turn out to gain nothing.
_AFFORDABLE_SHARE = 0.1


def _run(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return forward(*args, **kwargs)


class Compile(Tunable):
    """Compiles training passes with the first batch's shapes. Other shapes run eagerly.

    A last, smaller batch or a new sequence length thus never costs another compilation. Inputs
    that need a gradient run eagerly too: compiled code has no second derivative.
    """

    name = "compile"
    stage = Stage.RUNTIME
    fails_when_sharded = "compile each block yourself, before fully_shard"

    def set_up(self) -> None:
        super().set_up()
        self._compiled: Callable[..., Any] | None = None
        self._shapes: list[list[int]] | None = None

    def obstacle(self, probe: Probe, trace: Trace) -> str | None:
        self._operators = len(trace.ops)
        self._would_crash = bool(unsafe_in_channels_last(probe.model, trace, probe.device))
        if self.engine.compiled_by_user:
            return "you compile the model yourself"
        if any(method.freezes and method.applied for method in self.engine.methods):
            return "every freezing depth would need a compilation of its own"
        return None

    def decide(self, tuner: Tuner) -> None:
        engine = self.engine
        budget = engine.budget
        if budget.total_steps is None and budget.total_seconds is None:
            return self.drop("without total_steps there is no telling whether it would repay")
        inputs = tuner.probe.inputs
        if any(tensor.requires_grad for tensor in tensors_in((inputs.args, inputs.kwargs))):
            return self.drop("its inputs need a gradient, which the loop may differentiate again")
        if self._would_crash:
            return self.drop("on a CPU, Inductor's layout can crash a narrow, strided convolution")
        run_seconds = max(0, budget.total_seconds - budget.seconds) if budget.total_seconds else inf
        if budget.total_steps is not None:
            passes = max(0, budget.total_steps - engine.updates) * engine.calls_per_update
            run_seconds = min(run_seconds, passes * tuner.known_time())
        cost = _BASE_SECONDS + _SECONDS_PER_OPERATOR * self._operators
        if cost > _AFFORDABLE_SHARE * run_seconds:
            return self.drop(f"about {cost:.0f} s would not repay in a run of {run_seconds:.0f} s")
        start = time.perf_counter()
        # With dropout turned off for the check, the model would be compiled twice.
        tuner.race(self, [True], budgeted=False, quiet=False)
        self.detail += f" (the attempt took {time.perf_counter() - start:.0f} s)"
        self._shapes = None  # an example may be smaller than the real batches

    def install(self, undo: ExitStack) -> None:
        # Not just around the forward pass: torch reads the setting again in the backward pass.
        undo.enter_context(without_donated_buffers())

    def before_forward(self, call: Call) -> None:
        if not self.is_on or call.is_temporary:
            return
        inputs = tensors_in((call.args, call.kwargs))
        if any(tensor.requires_grad for tensor in inputs):
            return
        shapes = [list(tensor.shape) for tensor in inputs]
        if self._shapes is None:
            self._shapes = shapes
        if shapes != self._shapes:
            return
        if self._compiled is None:
            # Torch limits compilations for each code object, so each run gets its own.
            own_run = types.FunctionType(_run.__code__.replace(), globals())
            self._compiled = torch.compile(own_run, dynamic=False)
        call.args, call.kwargs = (call.function, call.args, call.kwargs), {}
        call.function = self._compiled

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        return {**state, "shapes": self._shapes} if state else state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._shapes = state.get("shapes")
