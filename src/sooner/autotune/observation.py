"""What a dry run computed, in samples that are small enough to keep and to compare."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from sooner.profile.pytree import leaves, tensors_in
from sooner.profile.randomness import Generators
from sooner.profile.snapshot import Attributes
from sooner.profile.trace import memory_of
from sooner.runtime.dry_run import DryRun
from sooner.runtime.method import Method

_SAMPLE_SIZE = 4096
# Rounded copies are made of the first weights only, so that a model that just fits still does.
_ROUNDED_BYTES, _ROUNDED_SHARE = 1 << 25, 0.02


@dataclass
class Observation:
    # What the loop could trip over: of the outputs, and of the tensors that the pass has stored.
    forms: list[tuple[Any, ...]] = field(default_factory=list)
    # By its place among the tensors, some columns of each float output, a row for each example.
    outputs: dict[int, Tensor] = field(default_factory=dict)
    gradients: dict[str, Tensor] = field(default_factory=dict)
    saved_bytes: int = 0
    is_random: bool = False


def observe(
    dry_run: DryRun,
    methods: Sequence[Method],
    *,
    with_dropout: bool = False,
    output_gradients: Mapping[int, Tensor] | None = None,
    perturbed: bool = False,
) -> Observation:
    """With `output_gradients` the backward pass runs too: from these, or if empty from ones.

    `perturbed` rounds the first weights to bfloat16, and draws other random numbers.
    """
    seen, model, trace = Observation(), dry_run.model, dry_run.trace

    def observed() -> None:
        for module in trace.stochastic if trace and not with_dropout else ():
            module.training = False
        generators = Generators(model)
        if perturbed:
            generators.seed_global_ones(1)
        for name, parameter in model.named_parameters():
            if parameter.requires_grad and output_gradients is not None:
                hook = functools.partial(_sample_gradient, seen.gradients, name)
                parameter.register_post_accumulate_grad_hook(hook)
        sizes: dict[int, int] = dict.fromkeys(map(memory_of, model.parameters()), 0)

        def count(saved: Tensor) -> Tensor:
            if memory := memory_of(saved):
                sizes.setdefault(memory, saved.untyped_storage().nbytes())
            return saved.detach()

        attributes, before = Attributes(model), generators.torch_states()
        with dry_run.passing(methods, count) as output:
            seen.is_random = not all(map(torch.equal, before, generators.torch_states()))
            seen.saved_bytes = sum(sizes.values())
            _describe(output, seen)
            seen.forms += [(t.dtype, _is_contiguous(t)) for t in attributes.new_tensors()]
            if output_gradients is not None:
                _backward(tensors_in(output), output_gradients)

    if perturbed:
        dry_run.sandboxed(observed, _rounding_the_first(model))
    else:
        dry_run.sandboxed(observed)
    return seen


def _rounding_the_first(model: nn.Module) -> Callable[[Tensor], Tensor]:
    room = max(_ROUNDED_BYTES, _ROUNDED_SHARE * sum(p.nbytes for p in model.parameters()))

    def rounded(weight: Tensor) -> Tensor:
        nonlocal room
        if weight.dim() < 2 or not weight.is_floating_point() or weight.nbytes > room:
            return weight
        room -= weight.nbytes
        return weight.bfloat16().to(weight.dtype, copy=True)

    return rounded


def _backward(outputs: Sequence[Tensor], gradients: Mapping[int, Tensor]) -> None:
    if not gradients:
        gradients = {i: torch.ones_like(t) for i, t in enumerate(outputs) if t.requires_grad}
    with torch.autocast(outputs[0].device.type, enabled=False):
        torch.autograd.backward([outputs[index] for index in gradients], list(gradients.values()))


def _is_contiguous(tensor: Tensor) -> bool:
    """Where that decides whether `view` works on a feature map."""
    return tensor.dim() < 4 or tensor.layout != torch.strided or tensor.is_contiguous()


def _stride_for(size: int) -> int:
    """Odd, so that it does not fall in step with the usual widths."""
    return size // _SAMPLE_SIZE | 1


def _sample_gradient(samples: dict[str, Tensor], name: str, parameter: Tensor) -> None:
    gradient, parameter.grad = parameter.grad, None
    if gradient is None:
        return
    values = gradient.coalesce().values() if gradient.is_sparse else gradient
    stride = _stride_for(values.numel())
    sample = values.flatten()[::stride].abs() if values.is_complex() else values.flatten()[::stride]
    # The factor lets each sample weigh as much as its whole tensor would.
    samples[name] = samples.get(name, 0) + sample.float() * math.sqrt(stride)


def _describe(output: Any, seen: Observation) -> None:
    for leaf in leaves(output):
        # Tensors inside other objects, such as a distribution, cannot be cast back.
        held = [] if isinstance(leaf, Tensor) else getattr(leaf, "__dict__", {}).values()
        seen.forms += [(value.dtype,) for value in held if isinstance(value, Tensor)]
    for index, tensor in enumerate(tensors_in(output)):
        is_dense = tensor.layout == torch.strided and not tensor.is_nested
        seen.forms.append((tensor.dtype, tensor.shape if is_dense else None))
        if is_dense and tensor.is_floating_point() and tensor.numel():
            rows = tensor.detach().reshape(len(tensor) if tensor.dim() else 1, -1)
            seen.outputs[index] = rows[:, :: _stride_for(rows.shape[1])].float().cpu().clone()
