"""Ends the backward pass at the first trained layer, where a hook would drag it further down."""

import math
import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from sooner._torch_private import count_forward_hooks, has_gradient_hook
from sooner.autotune.method import Autotuned, Conditions
from sooner.profile.pytree import tensors_in
from sooner.profile.trace import Op, Trace
from sooner.profile.weights import linear_maps
from sooner.runtime.dry_run import DryRun
from sooner.runtime.events import Call
from sooner.runtime.frozen import modules_forcing_gradients

_LEAST_SHARE = 0.05
_READ = "your code may read the gradient of a frozen layer's output"


class FrozenPrefix(Autotuned):
    """Otherwise autograd stops there by itself."""

    name = "frozen_prefix"
    changes_rounding = False

    def obstacle(self, dry_run: DryRun, trace: Trace) -> str | None:
        self._hooks = {m: count_forward_hooks(m) for m in modules_forcing_gradients(trace)}
        if not self._hooks:
            return "no hook drags the backward pass below the first trained layer"
        if self.context.is_compiled_by_user:
            return "you compile the model yourself"
        if any(op.name == "grad" for op in trace.ops):
            return _READ
        self._share = _share_below_training(trace)
        self._cut: list[weakref.ref[Tensor]] = []
        # The check takes two dry runs, which a share that `candidates` turns down is not worth.
        may_act = self._share >= _LEAST_SHARE if self.is_automatic else self._share > 0
        return _READ if may_act and self._is_read(dry_run) else None

    def _is_read(self, dry_run: DryRun) -> bool:
        """Whether the cut would leave an output without a gradient, or a kept tensor."""

        def seen(output: Any) -> list[bool]:
            is_kept = any(tensor() is not None for tensor in self._cut)
            return [is_kept, *(tensor.requires_grad for tensor in tensors_in(output))]

        plain, choice = dry_run.forward((), seen), self.choice
        try:
            self.choose(True)
            return dry_run.forward([self], seen) != plain
        finally:
            self.choose(choice)

    def candidates(self, dry_run: DryRun, conditions: Conditions) -> Sequence[bool] | str:
        if self._share < _LEAST_SHARE:
            return f"only {self._share:.0%} of the arithmetic is below the first trained layer"
        return [True]

    @property
    def scope(self) -> str:
        return f"{self._share:.0%} of the arithmetic" if self.applied and self.is_installed else ""

    def before_forward(self, call: Call) -> None:
        if not (self.is_on and self.is_installed):
            return
        self._cut = []
        # A further hook has come after the check, and may want the gradient.
        if all(count_forward_hooks(module) <= count for module, count in self._hooks.items()):
            for module in self._hooks:
                call.scope.enter_context(module.register_forward_hook(self._detach))

    def _detach(self, module: nn.Module, args: Any, output: Any) -> Any:
        if not isinstance(output, Tensor) or not output.is_leaf or has_gradient_hook(output):
            return output
        self._cut.append(weakref.ref(output))
        return output.detach()

    def may_have_caused(self, error: Exception) -> bool:
        return self.is_on and "require" in str(error) and "grad" in str(error)


def _share_below_training(trace: Trace) -> float:
    """Of the products' arithmetic: what needs a gradient, though no trained weight went into it."""
    trained: set[Op] = set()
    for op in trace.ops:
        if any(
            s in trained or (s.parameter is not None and s.parameter.requires_grad)
            for s in op.inputs
        ):
            trained.add(op)
    work = {
        op: math.prod(op.shape) * weight.numel() / max(1, weight.shape[axis])
        for op, weight, axis in linear_maps(trace)
        if op.name != "embedding"
    }
    below = sum(own for op, own in work.items() if op.needs_gradient and op not in trained)
    return below / max(1, sum(work.values()))
