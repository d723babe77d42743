"""Ends the backward pass at the first trained layer, where a hook would drag it further down."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from sooner.profile.hooks import hooks_of, only_asks_for_gradient
from sooner.profile.operators import SHAPE_READERS
from sooner.profile.profile import Profile
from sooner.profile.trace import Op, Trace
from sooner.transforms.base import Choice, Transform

_LEAST_SHARE = 0.05
_READ = "your code may read the gradient of a frozen layer's output"


class FrozenPrefix(Transform):
    """It acts only while no other hook is on the model, and no frozen layer's output leaves it."""

    name = "frozen_prefix"
    minds_hooks = True

    def choose(self, profile: Profile) -> Choice:
        trace = profile.trace
        forcing = {m for m in profile.hooked if hooks_of(m) and _only_forces(m) and _is_frozen(m)}
        if not forcing or trace.reentrant:
            return self.off("no hook drags the backward pass below the first trained layer")
        if self.context.is_compiled_by_user:
            return self.off("you compile the model yourself")
        below = _below_training(trace, forcing)
        is_seen = any(op.is_output or op.readers - SHAPE_READERS - {"dtype"} for op in below)
        is_held = bool(trace.holders) and any(op.is_kept for op in below)
        if (
            profile.hooked - forcing
            or is_seen
            or is_held
            or any(o.name == "grad" for o in trace.ops)
        ):
            return self.off(_READ)
        work = {op: product.multiplications for op, product in profile.products.items()}
        share = sum(work.get(op, 0) for op in below) / max(1, sum(work.values()))
        if share < _LEAST_SHARE and self.must_pay:
            return self.off(f"only {share:.0%} of the arithmetic is below the first trained layer")
        self._options = _options_in(profile.inputs.kwargs)
        return Choice(True, f"{share:.0%} of the arithmetic", profile.names_of(forcing))

    def apply(self, choice: Choice) -> None:
        self._modules = list(map(self.context.model.get_submodule, choice.places))
        self.wrap_passes(self._cut)

    def _cut(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """An option that was not seen, such as `output_hidden_states`, may let an output out."""
        with ExitStack() as scope:
            if _options_in(kwargs) <= self._options and all(map(_only_forces, self._modules)):
                for module in self._modules:
                    scope.enter_context(module.register_forward_hook(_detach))
            return forward(*args, **kwargs)

    def may_have_caused(self, error: Exception) -> bool:
        return super().may_have_caused(error) or ("require" in str(error) and "grad" in str(error))


def _options_in(kwargs: dict[str, Any]) -> set[str]:
    return {name for name, value in kwargs.items() if value is True}


def _detach(module: nn.Module, args: Any, output: Any) -> Any:
    return output.detach() if isinstance(output, Tensor) and output.is_leaf else output


def _only_forces(module: nn.Module) -> bool:
    return all(map(only_asks_for_gradient, hooks_of(module)))


def _is_frozen(module: nn.Module) -> bool:
    return not any(parameter.requires_grad for parameter in module.parameters())


def _below_training(trace: Trace, forcing: set[nn.Module]) -> set[Op]:
    """What has a gradient only because of those modules' hooks."""
    below = {op for call in trace.calls if call.module in forcing for op in call.outputs}
    trained: set[Op] = set()
    for op in trace.ops:
        if any(s in trained or (s.parameter is not None and s.needs_gradient) for s in op.inputs):
            trained.add(op)
        elif op.dtype.is_floating_point and not below.isdisjoint(op.inputs):
            below.add(op)
    return below
