"""Judges a faster path by what it computes and the memory that it holds, beside the plain one."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from sooner.autotune.hardware import free_memory
from sooner.autotune.method import Autotuned
from sooner.autotune.observation import Observation, observe
from sooner.errors import summarize
from sooner.runtime.context import Context
from sooner.runtime.dry_run import DryRun
from sooner.runtime.method import Stage

# Errors below these always pass. "variation" is the part of the outputs that differs between
# the examples of a batch, which a large constant part would otherwise hide.
_ALWAYS_FINE = {"outputs": 0.03, "variation": 0.5, "gradients": 0.25}
_SENSITIVITY_MARGIN = 4
_WORST_OUTPUT_ERROR = 0.5
# A choice may hold this much more for the backward pass, in any case and as a share of the rest.
_LITTLE_MEMORY, _MOST_EXTRA_MEMORY = 1 << 24, 0.5


class Check:
    """Holds the methods' present choices against the plain pass. All ranks get the same answer.

    No fixed tolerance can do. In a fresh ResNet-50, rounding the weights to bfloat16 moves the
    float32 gradient by more than its own length, and the network trains all the same. So an
    error also passes if it is within a few times what that rounding, a smaller change than one
    update makes, does to the plain pass.

    Gradients are compared only if `output_gradients`, the real ones of this batch, are given.
    """

    def __init__(
        self,
        dry_run: DryRun,
        methods: Sequence[Autotuned],
        context: Context,
        output_gradients: Mapping[int, Tensor] | None = None,
    ) -> None:
        self._dry_run, self._context = dry_run, context
        self._methods = [method for method in methods if method.phase == "passes"]
        self._output_gradients = output_gradients
        self._plain: dict[tuple[bool, bool], Observation | str] = {}
        # Of the last candidate: each output's mean distance from the plain one.
        self.distances: dict[int, float] = {}
        # False if the plain pass could not be run, so that an objection is not the candidate's.
        self.is_conclusive = True

    @functools.cached_property
    def _on_sample(self) -> "Check | None":
        sample = self._dry_run.sample if self._output_gradients is None else None
        return None if sample is None else Check(sample, self._methods, self._context)

    def objection(self) -> str | None:
        at_work = [method for method in self._methods if method.is_on]
        as_trained = any(method.is_checked_as_trained for method in at_work)
        if not as_trained and self._on_sample and self._on_sample.objection() is None:
            self.distances, self.is_conclusive = self._on_sample.distances, True
            return None
        with_dropout = as_trained
        plain = self._observe_plain(with_dropout, perturbed=False)
        if isinstance(plain, str) and not with_dropout:  # its random parts decide what it returns
            plain = self._observe_plain(with_dropout := True, perturbed=False)
        self.is_conclusive = not isinstance(plain, str)
        if isinstance(plain, str):
            return f"a dry run of the model failed ({plain})"
        trace, gradients = self._dry_run.trace, self._output_gradients
        if gradients is None and (as_trained or (trace and trace.has_custom_backward)):
            gradients = {}  # only to see that the backward pass runs
        candidate = self._observe(at_work, with_dropout=with_dropout, output_gradients=gradients)
        if isinstance(candidate, str):
            return f"it failed ({candidate})"
        if mismatch := self._context.any_reason(self._mismatch(plain, candidate)):
            return mismatch
        self.distances = {
            index: float((_finite(candidate.outputs[index]) - _finite(output)).abs().mean())
            for index, output in plain.outputs.items()
        }
        errors = self._worst(_errors(plain, candidate))
        if all(error <= _ALWAYS_FINE[kind] for kind, error in errors.items()):
            return None
        perturbed = self._observe_plain(with_dropout, perturbed=True)
        sensitivity = self._worst(
            _errors(plain, plain if isinstance(perturbed, str) else perturbed)
        )
        is_random = any(self._context.gather(plain.is_random))
        for kind, error in errors.items():
            limit = max(_ALWAYS_FINE[kind], _SENSITIVITY_MARGIN * sensitivity[kind])
            if kind == "outputs" and not is_random:
                limit = min(limit, _WORST_OUTPUT_ERROR)
            if not error <= limit:
                what = "the outputs' variation over the batch" if kind == "variation" else kind
                return f"its error in {what} is {error:.1%}, over the {limit:.1%} allowed"
        return None

    def _worst(self, errors: dict[str, float]) -> dict[str, float]:
        everyone = self._context.gather(errors)
        return {kind: max(own[kind] for own in everyone) for kind in errors}

    def _observe(self, methods: Sequence[Autotuned], **options: Any) -> Observation | str:
        """A failure on any rank is one on all, so that none waits for the others."""
        seen, failure = None, None
        try:
            seen = observe(self._dry_run, methods, **options)
        except Exception as error:
            failure = summarize(error)
        return self._context.any_reason(failure) or seen or ""

    def _observe_plain(self, with_dropout: bool, *, perturbed: bool) -> Observation | str:
        if (with_dropout, perturbed) not in self._plain:
            with self._everything_off():
                self._plain[with_dropout, perturbed] = self._observe(
                    (),
                    with_dropout=with_dropout,
                    output_gradients=self._output_gradients,
                    perturbed=perturbed,
                )
        return self._plain[with_dropout, perturbed]

    @contextmanager
    def _everything_off(self) -> Iterator[None]:
        """A dry run leaves methods out by itself, but not their settings of the whole process."""
        with ExitStack() as restore:
            for method in self._methods:
                if method.is_on and method.lowers_precision and method.stage != Stage.PRECISION:
                    restore.callback(method.choose, method.choice)
                    method.choose(method.choices[0])
            yield

    def _mismatch(self, plain: Observation, candidate: Observation) -> str | None:
        if candidate.forms != plain.forms:
            return "it changes the dtype, shape or layout of an output, or of a tensor that is kept"
        if self._output_gradients and candidate.gradients.keys() != plain.gradients.keys():
            return "it changes which parameters get a gradient"
        extra = (candidate.saved_bytes - plain.saved_bytes) / self._dry_run.share
        is_meant = any(method.is_on and method.spends_memory for method in self._methods)
        if extra <= _LITTLE_MEMORY or self._output_gradients or is_meant:
            return None
        trained = sum(p.nbytes for p in self._dry_run.model.parameters() if p.requires_grad)
        # Besides the activations, the gradients and an optimizer's state may be yet to come.
        needed = plain.saved_bytes / self._dry_run.share + 3 * trained
        spare = free_memory(self._dry_run.device) - needed
        if extra <= min(_MOST_EXTRA_MEMORY * needed, spare / 2):
            return None
        return (
            f"it holds {candidate.saved_bytes >> 20} MiB for the backward pass, against "
            f"{plain.saved_bytes >> 20} MiB, which is more than there is to spare"
        )


def _errors(plain: Observation, other: Observation) -> dict[str, float]:
    pairs = [
        (output, other.outputs[index])
        for index, output in plain.outputs.items()
        if index in other.outputs and other.outputs[index].shape == output.shape
    ]
    names = [
        name
        for name, sample in plain.gradients.items()
        if name in other.gradients and other.gradients[name].shape == sample.shape
    ]
    gradients = [
        torch.cat([torch.zeros(1), *(o.gradients[n].cpu() for n in names)]) for o in (plain, other)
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
