"""Holds parameters still for one update, in a way that DDP and checkpointing accept."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sooner.graph.nested import map_tensors, tensors_in
from sooner.graph.trace import Trace
from sooner.runtime.method import Call


class _Anchor(torch.autograd.Function):
    """Ties frozen parameters to the output, so that DDP counts them as done and does not wait."""

    @staticmethod
    def forward(ctx: Any, output_count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.frozen_count = len(tensors) - output_count
        return tuple(tensor.detach() for tensor in tensors[:output_count])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return (None, *gradients, *[None] * ctx.frozen_count)


def _cut_forced_gradient(module: nn.Module, args: Any, output: Any) -> Any:
    return output.detach() if isinstance(output, Tensor) and output.is_leaf else output


class FrozenParameters:
    """Clears `requires_grad` from a forward pass until its `optimizer.step()`.

    Not just for the forward pass: checkpointing repeats it during backward, and gives wrong
    gradients if the flags differ then.
    """

    def __init__(self) -> None:
        self._cleared: list[nn.Parameter] = []
        self._reentrant: set[nn.Parameter] = set()
        self._forcing: list[nn.Module] = []

    @property
    def saves_less(self) -> bool:
        return bool(self._reentrant)

    def learn(self, trace: Trace) -> None:
        self._reentrant = trace.reentrant
        # Hugging Face's checkpointing marks the embedding's output as requiring a gradient,
        # which would drag the backward pass through every frozen block.
        forcing = trace.callers(lambda op: op.name == "requires_grad_")
        self._forcing = [] if trace.reentrant else [m for m in forcing if not list(m.children())]

    @property
    def cleared(self) -> set[nn.Parameter]:
        return set(self._cleared)

    def clear_flags(self, parameters: Sequence[nn.Parameter]) -> None:
        if self._reentrant:
            # A reentrant checkpoint trains its weights only if its input needs a gradient,
            # so whatever feeds it keeps its flags. Those gradients are dropped at the update.
            parameters = [p for p in parameters if p in self._reentrant]
        self._cleared += [p for p in parameters if p.requires_grad]
        self._set_flags(False)

    def before_forward(self, call: Call) -> None:
        for module in self._forcing if self._cleared else ():
            call.scope.enter_context(module.register_forward_hook(_cut_forced_gradient))

    def after_forward(self, call: Call, *, under_ddp: bool) -> None:
        if not self._cleared:
            return
        floats = [tensor for tensor in tensors_in(call.output) if tensor.is_floating_point()]
        trained = [tensor for tensor in floats if tensor.requires_grad]
        # With no trained output at all, `backward()` would raise.
        if floats and (under_ddp or not trained):
            outputs = list(dict.fromkeys(trained or floats))
            self._set_flags(True)
            anchor: Callable[..., tuple[Tensor, ...]] = _Anchor.apply
            anchored = anchor(len(outputs), *outputs, *self._cleared)
            self._set_flags(False)
            swaps = dict(zip(outputs, anchored, strict=True))
            call.output = map_tensors(lambda tensor: swaps.get(tensor, tensor), call.output)

    def release(self) -> None:
        self._set_flags(True)
        self._cleared.clear()

    def thaw_copies(self, memo: dict[int, Any]) -> None:
        """A deep copy made while the flags are cleared must not stay frozen for good."""
        for parameter in self._cleared:
            if id(parameter) in memo:
                memo[id(parameter)].requires_grad = True

    def _set_flags(self, value: bool) -> None:
        for parameter in self._cleared:
            parameter.requires_grad = value
