"""Measures what 16 bits do to a model's outputs, by replaying its recorded operators."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from sooner.errors import summarize
from sooner.profile.operators import map_arguments
from sooner.profile.profile import Profile
from sooner.profile.tape import Step, Tape, as_recorded
from sooner.profile.trace import Op
from sooner.transforms.precision.regions import UP, Regions

# Errors below these always pass. The variation is the part of the outputs that differs between
# the examples of a batch, which a large constant part would otherwise hide.
_ALWAYS_FINE = {"the outputs": 0.03, "the outputs' variation over the batch": 0.5}
_SENSITIVITY_MARGIN, _WORST_ERROR = 4, 0.5
# Of a larger output, evenly spaced rows are compared.
_MOST_ELEMENTS = 1 << 18


@dataclass
class Rounding:
    # Why it is too much, if it is, and the operator that failed in 16 bits, if one did.
    fault: str | None = None
    failed: Op | None = None
    # By each output's place: its mean distance from the float32 one.
    distances: dict[int, float] = field(default_factory=dict)


class _Lowered:
    """Runs a tape's steps as the regions' wrappers would."""

    def __init__(self, profile: Profile, regions: Regions, dtype: torch.dtype) -> None:
        self._regions, self._dtype, self._device = regions, dtype, profile.device.type
        self._casts = {
            op: torch.float32 if regions.edges[call.module] == UP else dtype
            for call in profile.trace.calls
            if call.module in regions.edges
            for op in call.outputs
        }
        self._fused, self._products = set[Op](), profile.products
        self._rounded = set[Op]()
        for op in filter(regions.holds, profile.trace.ops):
            if call := next((own for own in op.call.stack if own.module in profile.fused), None):
                self._fused.add(op)
                if op in call.outputs:
                    self._rounded.add(op)
        self.op: Op | None = None

    def __call__(self, step: Step[Op], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.op = step.op
        if step.op in self._fused:
            result = self._in_fused_layer(step, args, kwargs)
        elif self._regions.holds(step.op):
            with torch.autocast(self._device, self._dtype, cache_enabled=False):
                result = step.function(*args, **kwargs)
        else:
            result = as_recorded(step, args, kwargs)
        if (dtype := self._casts.get(step.op)) is None:
            return result
        return _cast(result, dtype)

    def _in_fused_layer(self, step: Step[Op], args: Any, kwargs: Any) -> Any:
        """It rounds the factors of its products, and then only its result."""
        if step.op in self._products:
            args, kwargs = _cast(_cast((args, kwargs), self._dtype), torch.float32)
        result = step.function(*args, **kwargs)
        return _cast(result, self._dtype) if step.op in self._rounded else result


def _cast(value: Any, dtype: torch.dtype) -> Any:
    return map_arguments(lambda t: t.to(dtype) if t.is_floating_point() else t, Tensor, value)


def measure_rounding(profile: Profile, regions: Regions, dtype: torch.dtype) -> Rounding | None:
    """None if the pass cannot be replayed, even in float32.

    No fixed tolerance can do: a fresh, deep network magnifies any change, and trains all the same.
    So an error also passes if it is within a few times what rounding the weights does in float32.
    """
    weight, found = profile.weight, Rounding()
    if weight is None or not profile.trace.tapes:
        return None
    for tape in profile.trace.tapes:
        try:
            plain = _outputs(tape, as_recorded, weight)
        except Exception:
            return None
        runner = _Lowered(profile, regions, dtype)
        try:
            lowered = _outputs(tape, runner, weight)
        except Exception as error:
            return Rounding(f"it failed ({summarize(error)})", runner.op)
        for place, output in plain.items():
            distance = float((_finite(lowered[place]) - _finite(output)).abs().mean())
            found.distances[place] = max(distance, found.distances.get(place, 0.0))
        found.fault = found.fault or _fault(tape, weight, plain, _errors(plain, lowered))
    return found


def _fault(
    tape: Tape[Op],
    weight: Callable[[nn.Parameter], Tensor],
    plain: dict[int, Tensor],
    errors: dict[str, float],
) -> str | None:
    if all(error <= _ALWAYS_FINE[kind] for kind, error in errors.items()):
        return None
    usual = _errors(plain, _outputs(tape, as_recorded, functools.partial(_rounded, weight)))
    for kind, error in errors.items():
        limit = max(_ALWAYS_FINE[kind], _SENSITIVITY_MARGIN * usual[kind])
        if kind == "the outputs" and not any(step.is_random for step in tape.steps):
            limit = min(limit, _WORST_ERROR)
        if not error <= limit:
            return f"its error in {kind} is {error:.1%}, over the {limit:.1%} allowed"
    return None


def _rounded(weight: Callable[[nn.Parameter], Tensor], parameter: nn.Parameter) -> Tensor:
    value = weight(parameter)
    return value.bfloat16().to(value.dtype) if value.is_floating_point() else value


def _outputs(tape: Tape[Op], run: Any, weight: Any) -> dict[int, Tensor]:
    outputs = tape.replay(run, weight).items()
    usable = ((p, t) for p, t in outputs if t.is_floating_point() and t.layout == torch.strided)
    return {place: _sample(t) for place, t in usable if not t.is_nested and t.numel()}


def _sample(output: Tensor) -> Tensor:
    """On the host, where every dtype works."""
    rows = output.reshape(len(output) if output.dim() else 1, -1)
    spacing = min(rows.numel() // _MOST_ELEMENTS, rows.shape[1]) | 1
    return rows[:, ::spacing].cpu().double()


def _errors(plain: dict[int, Tensor], other: dict[int, Tensor]) -> dict[str, float]:
    pairs = [(output, other[place]) for place, output in plain.items()]
    measures = (_relative_error, _variation_error)
    return {
        kind: max((measure(*pair) for pair in pairs), default=0.0)
        for kind, measure in zip(_ALWAYS_FINE, measures, strict=True)
    }


def _finite(tensor: Tensor) -> Tensor:
    return tensor.nan_to_num(0, 0, 0)


def _relative_error(expected: Tensor, actual: Tensor) -> float:
    if not torch.equal(expected.isfinite(), actual.isfinite()):
        return math.inf
    expected, actual = _finite(expected), _finite(actual)
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-30))


def _variation_error(expected: Tensor, actual: Tensor) -> float:
    expected, difference = _finite(expected), _finite(actual) - _finite(expected)
    least = 1e-3 * float(expected.norm()) + 1e-30
    variation = (expected - expected.mean(0)).norm().clamp(min=least)
    return float((difference - difference.mean(0)).norm() / variation)
