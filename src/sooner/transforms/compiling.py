"""The base of methods that run training passes through `torch.compile`."""

import types
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from sooner._torch_private import noticing_new_hooks, without_donated_buffers
from sooner._versions import guard_requires_grad
from sooner.autotune.method import Autotuned, Conditions
from sooner.profile.trace import Trace
from sooner.runtime.dry_run import DryRun
from sooner.runtime.events import Backward, Call, StepTimes
from sooner.runtime.interception import Around
from sooner.runtime.method import AUTO, Stage

# Inductor's first compilation on two CPU cores, fitted to networks of 70 to 250 operators.
_BASE_SECONDS, _SECONDS_PER_OPERATOR = 20, 0.25
# Shapes count as changing when more than this share of the passes differ from the first.
_SHARE_OF_OTHER_SHAPES = 0.25


def _run(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return forward(*args, **kwargs)


def new_compiler(**options: Any) -> Around:
    """Torch keeps and limits compilations for each code object, so this has its own."""
    return torch.compile(types.FunctionType(_run.__code__.replace(), globals()), **options)


def seconds_to_compile(operators: int) -> float:
    return _BASE_SECONDS + _SECONDS_PER_OPERATOR * operators


def is_value(leaf: Any) -> bool:
    """False for an object that may hold tensors of its own."""
    return isinstance(leaf, torch.Tensor | int | float | str | None)


def _shapes_of(call: Call) -> list[list[int]]:
    return [[] if tensor.is_nested else list(tensor.shape) for tensor in call.inputs.tensors]


class Compiling(Autotuned):
    """It watches the loop while it is off, so that it knows what to compile for."""

    stage = Stage.COMPILATION
    is_checked_as_trained = True

    def ways(self, conditions: Conditions) -> Sequence[Any] | str:
        """The candidates, for a loop that allows compilation."""
        raise NotImplementedError

    def set_up(self) -> None:
        super().set_up()
        self._is_candidate = False
        self._shapes: list[list[int]] | None = None
        self._passes = self._other_passes = 0
        # It turns True between two updates, so that checkpointing repeats a pass as it was done.
        self.shapes_change = False

    def obstacle(self, dry_run: DryRun, trace: Trace) -> str | None:
        self.operators, self._is_candidate = len(trace.ops), False
        return "you compile the model yourself" if self.context.is_compiled_by_user else None

    def candidates(self, dry_run: DryRun, conditions: Conditions) -> Sequence[Any] | str:
        if any(tensor.requires_grad for tensor in dry_run.inputs.tensors):
            return "its inputs need a gradient, which the loop may differentiate again"
        ways = self.ways(conditions)
        self._is_candidate = not isinstance(ways, str)
        return ways

    @property
    def is_open(self) -> bool:
        """Whether autotuning may still turn it on or off."""
        return self._is_candidate and self.given is None

    def install(self, undo: ExitStack) -> None:
        # Not just around the forward pass: torch reads the setting again in the backward pass.
        undo.enter_context(without_donated_buffers())
        undo.enter_context(noticing_new_hooks())
        guard_requires_grad()

    def may_compile(self, call: Call) -> bool:
        """Call it once for each pass. Compiled code has no second derivative."""
        if call.is_temporary or not (self.is_on or self.is_open):
            return False
        if any(tensor.requires_grad for tensor in call.inputs.tensors):
            return False
        if call.is_dry_run:  # an example may be a smaller batch
            return self.is_on
        shapes = _shapes_of(call)
        self._shapes = shapes if self._shapes is None else self._shapes
        if not call.recomputing:
            self._passes += 1
            self._other_passes += shapes != self._shapes
        return self.is_on and (self.shapes_change or shapes == self._shapes)

    def after_backward(self, backward: Backward) -> None:
        if backward.creates_graph and self.is_open:
            self.step_back("the loop takes second derivatives, which compiled code lacks")

    def end_update(self, times: StepTimes | None) -> None:
        super().end_update(times)
        # What has won its trial stays as it was timed.
        if not (self.use == AUTO and self.applied):
            self.shapes_change |= self._other_passes > _SHARE_OF_OTHER_SHAPES * self._passes

    def may_have_caused(self, error: Exception) -> bool:
        is_compilers = type(error).__module__.startswith(("torch._dynamo", "torch._inductor"))
        return self.is_on and is_compilers

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        seen = (self._passes, self._other_passes, self.shapes_change)
        return {**state, "shapes": self._shapes, "seen": seen} if state and self.is_on else state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._shapes = state.get("shapes")
        self._passes, self._other_passes, self.shapes_change = state.get("seen", (0, 0, False))
