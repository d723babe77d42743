"""The base of transforms that run training passes through `torch.compile`."""

import types
from collections.abc import Callable
from typing import Any

import torch

from sooner._torch_private import noticing_new_hooks, with_sturdy_backward
from sooner._versions import guard_requires_grad
from sooner.profile.sandbox import Inputs
from sooner.runtime.events import Update
from sooner.runtime.interception import Around
from sooner.runtime.technique import Stage
from sooner.runtime.wrappers import Kind
from sooner.transforms.base import Choice, Transform

# Shapes count as changing when more than this share of the passes differ from the first.
_SHARE_OF_OTHER_SHAPES = 0.25


def _run(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return forward(*args, **kwargs)


def new_compiler(**options: Any) -> Around:
    """Torch keeps and limits compilations for each code object, so this has its own."""
    return torch.compile(types.FunctionType(_run.__code__.replace(), globals()), **options)


class Compiling(Transform):
    """Code is made for the first batch's shapes, or for any if they often differ."""

    stage = Stage.COMPILATION

    def set_up(self) -> None:
        super().set_up()
        self._shapes: list[list[int]] | None = None
        self._passes = self._other_passes = 0
        # It turns True between two updates, so that checkpointing repeats a pass as it was done.
        self.shapes_change = False
        self._suits = False

    def apply(self, choice: Choice) -> None:
        # Not just around the forward pass: torch reads the setting again in the backward pass.
        self.undo.enter_context(with_sturdy_backward())
        self.undo.enter_context(noticing_new_hooks())
        guard_requires_grad()
        self.listen(self.context.wrappers.on_pass, self._note_pass)
        self.listen(self.context.wrappers.on_gradients, self._note_update)

    @property
    def may_compile(self) -> bool:
        """For the last training pass."""
        return self._suits and not self.context.wrappers.is_temporary

    def _note_pass(self, kind: Kind, inputs: Inputs) -> None:
        if kind != Kind.TRAINING:
            return
        shapes = [[] if tensor.is_nested else list(tensor.shape) for tensor in inputs.tensors]
        self._shapes = shapes if self._shapes is None else self._shapes
        self._passes += 1
        self._other_passes += shapes != self._shapes
        # Compiled code has no second derivative.
        needs_gradient = any(tensor.requires_grad for tensor in inputs.tensors)
        self._suits = not needs_gradient and (self.shapes_change or shapes == self._shapes)

    def _note_update(self, update: Update) -> None:
        self.shapes_change |= self._other_passes > _SHARE_OF_OTHER_SHAPES * self._passes

    def may_have_caused(self, error: Exception) -> bool:
        return type(error).__module__.startswith(("torch._dynamo", "torch._inductor"))

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        seen = (self._passes, self._other_passes, self.shapes_change)
        return {**state, "shapes": self._shapes, "seen": seen} if self.applied else state

    def check_state(self, state: dict[str, Any]) -> None:
        super().check_state(state if "choice" in state else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state if "choice" in state else {})
        self._shapes = state.get("shapes")
        self._passes, self._other_passes, self.shapes_change = state.get("seen", (0, 0, False))
