"""Finds out how much of a model's work is dead, and whether leaving it out changes anything."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from sooner.autotune.observation import Observation
from sooner.profile.pytree import tensors_in
from sooner.profile.trace import Trace
from sooner.runtime.events import Call
from sooner.transforms.deferred.rowwise import is_ordinary
from sooner.transforms.deferred.tensor import Deferred

_PRODUCTS = {"linear", "addmm", "matmul", "mm"}
# The relative error of the gradients that rounding explains, by the narrowest type's bits.
_ROUNDING = {16: 0.2, 32: 0.01}
_OUTPUT_MARK = "sooner.output"
# Torch's own autograd functions that only pass a module's output on.
_HARMLESS = {"BackwardHookFunction", "_DDPSink"}


def work_in(trace: Trace) -> int:
    """The multiplications of a forward pass's products with a weight."""
    total = 0
    for op in trace.ops:
        weights = [s for s in op.inputs if len(s.shape) == 2 and not s.from_input]
        if op.name in _PRODUCTS and weights and op.shape:
            total += math.prod(op.shape[:-1]) * math.prod(weights[0].shape)
    return total


class StandInLoss:
    """In a dry run, replaces the output by the model's own loss, or by one that reads few rows."""

    name = "dead_rows"

    def __init__(self) -> None:
        # Whether the rows that are read depend on the loop's own code.
        self.is_up_to_the_loop = False

    def before_forward(self, call: Call) -> None:
        pass

    def after_forward(self, call: Call) -> None:
        outputs = [t for t in tensors_in(call.output) if t.requires_grad and t.numel()]
        losses = [tensor for tensor in outputs if not tensor.ndim]
        if not losses:
            self.is_up_to_the_loop = any(isinstance(tensor, Deferred) for tensor in outputs)
            losses = [_uneven_sum(t[:, 0] if t.ndim > 2 else t) for t in outputs]
        call.output = sum(losses)


def _uneven_sum(tensor: Tensor) -> Tensor:
    """An even one would have no gradient behind a norm or a softmax."""
    return tensor.flatten() @ torch.arange(tensor.numel()).cos().to(tensor)


def difference(plain: Observation, other: Observation, bits: int) -> str | None:
    """Between the gradients of two dry runs, if rounding does not explain it."""
    if plain.gradients.keys() != other.gradients.keys():
        return "other parameters got a gradient"
    expected, actual = (
        torch.cat([torch.zeros(1), *(seen.gradients[name].cpu() for name in plain.gradients)])
        for seen in (plain, other)
    )
    if plain.is_random or not expected.isfinite().all():
        return None
    error = float((actual - expected).norm() / expected.norm().clamp(min=1e-30))
    return None if error <= _ROUNDING[bits] else f"the gradients differed by {error:.1%}"


class LoopsLoss:
    """What the loop's own loss does with the outputs of plain passes."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._weights = model, torch.zeros(0)
        # Between the pass and its loss. Through `.data`, that leaves no other trace.
        self.moves_weights = False
        # The greatest share of an output's rows that got no gradient.
        self.unread: float | None = None
        # An autograd function in the loss that is not torch's, and may call native code.
        self.foreign: str | None = None

    def _sample_weights(self) -> Tensor:
        weights = (p.detach() for p in self._model.parameters() if is_ordinary(p) and p.numel())
        return torch.cat([w.flatten()[:: w.numel() // 16 | 1].real.float().cpu() for w in weights])

    def watch(self, output: Any) -> None:
        self._weights = self._sample_weights()
        for tensor in tensors_in(output):
            node: Any = tensor.grad_fn
            if node is not None:
                node.metadata[_OUTPUT_MARK] = True
                node.register_prehook(self._note_gradients)

    def _note_gradients(self, gradients: Sequence[Tensor | None]) -> None:
        now, before = self._sample_weights(), self._weights
        self.moves_weights |= now.shape != before.shape or not now.allclose(before, 0, 0, True)
        for gradient in gradients:
            if gradient is not None and gradient.layout == torch.strided and gradient.ndim > 1:
                unread = 1 - float(gradient.any(-1).float().mean())
                self.unread = max(self.unread or 0.0, unread)

    def search(self, loss_node: Any) -> None:
        pending = [loss_node]
        seen = {None}
        while pending:
            node = pending.pop()
            if node not in seen and _OUTPUT_MARK not in node.metadata:
                seen.add(node)
                pending += [parent for parent, _ in node.next_functions]
                name = node.name().removesuffix("Backward")
                is_custom = isinstance(node, BackwardCFunction) or "CppNode" in name
                if is_custom and name not in _HARMLESS:
                    self.foreign = name
