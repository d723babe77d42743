"""Judges a faster path by its outputs, gradients and memory, beside the plain one's."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sooner.autotune.probe import Observation

# Errors below these always pass. "variation" is the part of the outputs that differs between
# the examples of a batch, which a large constant part would otherwise hide.
_ALWAYS_FINE = {"outputs": 0.03, "variation": 0.5, "gradients": 0.1}
_SENSITIVITY_MARGIN = 3
_WORST_OUTPUT_ERROR = 0.5
_EXTRA_MEMORY = 0.08


@dataclass
class Reference:
    """The plain pass, and the yardstick for how far another may differ from it.

    No fixed tolerance can do. In a fresh ResNet-50, rounding the weights to bfloat16 moves the
    float32 gradient by more than its own length, and the network trains all the same. So an
    error also passes if it is within a few times what that rounding, a smaller change than one
    update makes, does to the plain pass.
    """

    plain: Observation
    observe_perturbed: Callable[[], Observation]
    trained_bytes: int
    # Workers share each finding, so that all of them run the perturbed pass or none does.
    agree: Callable[[Any], Any]

    def objection(self, candidate: Observation) -> str | None:
        mismatch: str | None = self.agree(self._mismatch(candidate))
        if mismatch:
            return mismatch
        for kind, error in self.agree(_errors(self.plain, candidate)).items():
            if not error <= _ALWAYS_FINE[kind] and not error <= (limit := self._limit(kind)):
                what = "the outputs' variation over the batch" if kind == "variation" else kind
                return f"its error in {what} is {error:.1%}, over the {limit:.1%} allowed"
        return None

    def _mismatch(self, candidate: Observation) -> str | None:
        plain = self.plain
        if (candidate.dtypes, candidate.shapes) != (plain.dtypes, plain.shapes):
            return "it changes the dtype or shape of an output"
        if candidate.gradients.keys() != plain.gradients.keys():
            return "it changes which parameters get a gradient"
        # Saved tensors peak as the forward pass ends, and gradients as the backward pass does.
        allowed = max(plain.saved_bytes, self.trained_bytes)
        allowed += int(_EXTRA_MEMORY * (plain.saved_bytes + 2 * self.trained_bytes))
        if candidate.saved_bytes > max(allowed, 1 << 24):
            return (
                f"it holds {candidate.saved_bytes >> 20} MiB for the backward pass, "
                f"against {plain.saved_bytes >> 20} MiB"
            )
        return None

    def _limit(self, kind: str) -> float:
        limit = max(_ALWAYS_FINE[kind], _SENSITIVITY_MARGIN * self._sensitivity[kind])
        if kind == "outputs" and not self.plain.is_random:
            return min(limit, _WORST_OUTPUT_ERROR)
        return limit

    @functools.cached_property
    def _sensitivity(self) -> dict[str, float]:
        return dict(self.agree(_errors(self.plain, self.observe_perturbed())))


def _errors(plain: Observation, other: Observation) -> dict[str, float]:
    pairs = [
        (a, b) for a, b in zip(plain.outputs, other.outputs, strict=False) if a.shape == b.shape
    ]
    names = [
        name
        for name, sample in plain.gradients.items()
        if name in other.gradients and other.gradients[name].shape == sample.shape
    ]
    gradients = [
        torch.cat([torch.zeros(1), *(o.gradients[n] for n in names)]) for o in (plain, other)
    ]
    return {
        "outputs": max((_relative_error(a, b) for a, b in pairs), default=0.0),
        "variation": max((_variation_error(a, b) for a, b in pairs), default=0.0),
        "gradients": _relative_error(*gradients),
    }


def _finite(tensor: Tensor) -> Tensor:
    return tensor.double().nan_to_num(0, 0, 0)


def _relative_error(expected: Tensor, actual: Tensor) -> float:
    if not torch.equal(expected.isfinite(), actual.isfinite()):
        return torch.inf
    expected, actual = _finite(expected), _finite(actual)
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-30))


def _variation_error(expected: Tensor, actual: Tensor) -> float:
    expected, difference = _finite(expected), _finite(actual) - _finite(expected)
    variation = (
        (expected - expected.mean(0)).norm().clamp(min=1e-3 * float(expected.norm()) + 1e-30)
    )
    return float((difference - difference.mean(0)).norm() / variation)
