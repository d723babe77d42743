"""Holds parameters still for one update, in a way that DDP, checkpointing and the loop accept."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sooner.distributed.buckets import cut_into_buckets, pieces_of
from sooner.profile.pytree import map_tensors, tensors_in
from sooner.profile.trace import Trace
from sooner.runtime.events import Call


class _Anchor(torch.autograd.Function):
    """Ties frozen parameters to the output, so that DDP and `autograd.grad` find them there."""

    @staticmethod
    def forward(ctx: Any, count: int, gives_zeros: bool, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.frozen, ctx.gives_zeros = tensors[count:], gives_zeros
        return tuple(tensor.detach() for tensor in tensors[:count])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        frozen = _zeros_like(ctx.frozen) if ctx.gives_zeros else [None] * len(ctx.frozen)
        return (None, None, *gradients, *frozen)


def _zeros_like(parameters: Sequence[Tensor]) -> list[Tensor]:
    """In one allocation for each dtype and device."""
    zeros: dict[Tensor, Tensor] = {}
    for alike in cut_into_buckets(parameters):
        flat = alike[0].new_zeros(sum(p.numel() for p in alike))
        zeros.update(zip(alike, pieces_of(flat, alike), strict=True))
    return [zeros[parameter] for parameter in parameters]


def modules_forcing_gradients(trace: Trace) -> list[nn.Module]:
    """Hugging Face's checkpointing marks the embedding's output as requiring a gradient.

    That drags the backward pass through every frozen block. Only reentrant checkpoints need it.
    """
    forcing = trace.callers(lambda op: op.name == "requires_grad_")
    return [] if trace.reentrant else [m for m in forcing if not list(m.children())]


def _cut_forced_gradient(module: nn.Module, args: Any, output: Any) -> Any:
    return output.detach() if isinstance(output, Tensor) and output.is_leaf else output


class FrozenParameters:
    """Clears `requires_grad` inside the forward pass and inside the backward pass.

    The second is for checkpointing, which repeats parts of the first and gives wrong gradients if
    the flags differ then. In between and afterwards, the flags are the loop's own.
    """

    def __init__(self) -> None:
        self.cleared: list[nn.Parameter] = []
        self._frozen: list[nn.Parameter] = []
        self._gives_zeros = False
        self._reentrant: set[nn.Parameter] = set()
        self._forcing: list[nn.Module] = []

    def learn(self, trace: Trace) -> None:
        self._reentrant = trace.reentrant
        self._forcing = modules_forcing_gradients(trace)

    def choose(self, parameters: Sequence[nn.Parameter], *, gives_zeros: bool) -> None:
        """With `gives_zeros`, a loop that reads every gradient finds one for these too."""
        self.restore_flags()
        if self._reentrant:
            # A reentrant checkpoint trains its weights only if its input needs a gradient,
            # so whatever feeds it keeps its flags. Those gradients are dropped at the update.
            parameters = [p for p in parameters if p in self._reentrant]
        self._frozen = [p for p in parameters if p.requires_grad]
        self._gives_zeros = gives_zeros

    def clear_flags(self) -> None:
        self.cleared += [p for p in self._frozen if p.requires_grad]
        for parameter in self.cleared:
            parameter.requires_grad = False

    def restore_flags(self) -> None:
        while self.cleared:
            self.cleared.pop().requires_grad = True

    def release(self) -> None:
        self.choose((), gives_zeros=False)

    def before_forward(self, call: Call) -> None:
        if self._frozen:
            self.clear_flags()
            call.scope.callback(self.restore_flags)
            for module in self._forcing:
                call.scope.enter_context(module.register_forward_hook(_cut_forced_gradient))

    def after_forward(self, call: Call, *, under_ddp: bool) -> None:
        """Once the flags are restored."""
        if not self._frozen:
            return
        floats = [tensor for tensor in tensors_in(call.output) if tensor.is_floating_point()]
        trained = [tensor for tensor in floats if tensor.requires_grad]
        if not floats:
            self.clear_flags()  # the start of the backward pass cannot be seen from such an output
        # With no trained output at all, `backward()` would raise.
        elif under_ddp or self._gives_zeros or not trained:
            outputs = list(dict.fromkeys(trained or floats))
            anchor: Callable[..., tuple[Tensor, ...]] = _Anchor.apply
            anchored = anchor(len(outputs), self._gives_zeros, *outputs, *self._frozen)
            swaps = dict(zip(outputs, anchored, strict=True))
            call.output = map_tensors(lambda tensor: swaps.get(tensor, tensor), call.output)

    def after_backward(self) -> None:
        self.restore_flags()
        if self._gives_zeros:
            lacking = [p for p in self._frozen if p.grad is None and p.requires_grad]
            for parameter, zeros in zip(lacking, _zeros_like(lacking), strict=True):
                parameter.grad = zeros
