"""`torch.compile`, for runs that are long enough to repay it."""

import types
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from sooner._torch_private import without_donated_buffers
from sooner.autotune.hardware import unsafe_in_channels_last
from sooner.autotune.method import Autotuned, Conditions
from sooner.graph.pytree import tensors_in
from sooner.graph.trace import Trace
from sooner.runtime.dry_run import DryRun
from sooner.runtime.events import Call
from sooner.runtime.method import Stage

# Inductor's first compilation on two CPU cores, fitted to networks of 70 to 250 operators.
_BASE_SECONDS, _SECONDS_PER_OPERATOR = 20, 0.25


def _run(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return forward(*args, **kwargs)


class Compile(Autotuned):
    """Compiles training passes with the first batch's shapes. Other shapes run eagerly.

    A last, smaller batch or a new sequence length thus never costs another compilation. Inputs
    that need a gradient run eagerly too: compiled code has no second derivative.
    """

    name = "compile"
    stage = Stage.COMPILATION
    is_checked_as_trained = True
    fails_when_sharded = "compile each block yourself, before fully_shard"

    def set_up(self) -> None:
        super().set_up()
        self._compiled: Callable[..., Any] | None = None
        self._shapes: list[list[int]] | None = None

    def obstacle(self, dry_run: DryRun, trace: Trace) -> str | None:
        self._operators = len(trace.ops)
        self._would_crash = bool(unsafe_in_channels_last(dry_run.model, trace, dry_run.device))
        if self.context.is_compiled_by_user:
            return "you compile the model yourself"
        if self.context.has_freezing:
            return "every freezing depth would need a compilation of its own"
        return None

    def candidates(self, dry_run: DryRun, conditions: Conditions) -> Sequence[bool] | str:
        if any(tensor.requires_grad for tensor in dry_run.inputs.tensors):
            return "its inputs need a gradient, which the loop may differentiate again"
        if self._would_crash:
            return "on a CPU, Inductor's layout can crash a narrow, strided convolution"
        return [True]

    def seconds_to_try(self) -> float:
        return _BASE_SECONDS + _SECONDS_PER_OPERATOR * self._operators

    def may_have_caused(self, error: Exception) -> bool:
        return self.is_on and type(error).__module__.startswith(
            ("torch._dynamo", "torch._inductor")
        )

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
        if self._shapes is None and not call.is_dry_run:  # an example may be a smaller batch
            self._shapes = shapes
        if shapes != self._shapes and not call.is_dry_run:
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
