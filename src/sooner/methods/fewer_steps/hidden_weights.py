"""The weights that Muon takes, and its steps for them, in few operator calls."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sooner.functional.orthogonal import orthogonalization_flops, orthogonalize_together
from sooner.profile.roles import Weight, weights_in
from sooner.profile.trace import Trace
from sooner.shards import laid_out_like, local, whole

NO_HIDDEN_WEIGHT = "the model trains no weight matrix between its first layer and its head"
_LEAST_SIDE = 2
# These bound the temporary memory of one batch of weights.
_CPU_BATCH_ELEMENTS, _GPU_BATCH_ELEMENTS = 2**22, 2**24
# Roughly what each device computes in the time that the host needs to start one iteration.
_CPU_SPARE_FLOPS, _GPU_SPARE_FLOPS = 4e6, 4e9


def hidden_weights(trace: Trace, trained: Mapping[nn.Parameter, str]) -> dict[Tensor, Weight]:
    """Without those that the forward pass overwrites, as a masked convolution does."""
    return {
        parameter: weight
        for parameter, weight in weights_in(trace).items()
        if weight.is_hidden and parameter in trained and parameter.is_floating_point()
        if trained[parameter] not in trace.overwritten
        if min(matrix_shape(parameter, weight)) >= _LEAST_SIDE
    }


def matrix_shape(parameter: Tensor, weight: Weight) -> tuple[int, int]:
    outputs = parameter.shape[weight.output_axis]
    return outputs // weight.blocks, parameter.numel() // max(outputs, 1)


def step_flops(parameter: Tensor, weight: Weight) -> int:
    once = weight.blocks * orthogonalization_flops(*matrix_shape(parameter, weight))
    return once * (1 + _has_taps(parameter))


@dataclass
class Stack:
    """Parameters of one shape and role."""

    parameters: list[Tensor]
    weight: Weight

    @property
    def size(self) -> int:
        return len(self.parameters) * self.parameters[0].numel()

    def view_of(self, memory: Tensor) -> Tensor:
        """In the parameters' own layout, without which a GPU's foreach kernels go one by one."""
        first = self.parameters[0]
        order = sorted(range(first.dim()), key=first.stride, reverse=True)
        stacked = memory.view(-1, *(first.shape[axis] for axis in order))
        return stacked.permute(0, *(order.index(axis) + 1 for axis in range(first.dim())))

    def new_empty(self, dtype: torch.dtype) -> Tensor:
        return self.view_of(torch.empty(self.size, dtype=dtype, device=self.parameters[0].device))

    def own_parts(self, stacked: Tensor) -> list[Tensor]:
        pairs = zip(self.parameters, stacked.unbind(), strict=True)
        return [local(laid_out_like(parameter, tensor)) for parameter, tensor in pairs]


def batches_of(parameters: list[Tensor], roles: Mapping[Tensor, Weight]) -> Iterator[list[Stack]]:
    """Each has one device and dtype, and is small enough to be copied a few times."""
    alike: dict[Any, dict[Any, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
    for p in parameters:
        role = roles[p]
        kind = (role.output_axis, role.blocks, role.is_normalized)
        alike[p.device, p.dtype][p.shape, kind].append(p)
    for (device, _), kinds in alike.items():
        most = _CPU_BATCH_ELEMENTS if device.type == "cpu" else _GPU_BATCH_ELEMENTS
        batch: list[Stack] = []
        room = most
        for members in kinds.values():
            count = max(1, most // members[0].numel())
            for part in (members[i : i + count] for i in range(0, len(members), count)):
                size = len(part) * part[0].numel()
                if batch and size > room:
                    yield batch
                    batch, room = [], most
                batch.append(Stack(part, roles[part[0]]))
                room -= size
        yield batch


def unscale(stacks: list[Stack], scale: Tensor | None, found_inf: Tensor) -> None:
    """As a fused optimizer does for `GradScaler`. After an overflow, all gradients become zero."""
    gradients = [p.grad for stack in stacks for p in stack.parameters if p.grad is not None]
    memory = gradients[0].new_empty(sum(stack.size for stack in stacks))
    copies = members(map(Stack.view_of, stacks, memory.split([stack.size for stack in stacks])))
    torch._foreach_copy_(copies, gradients)
    factor = (found_inf == 0) / (1.0 if scale is None else scale)
    memory.nan_to_num_(0, 0, 0).mul_(factor.to(memory.device).squeeze())
    torch._foreach_copy_(gradients, copies)


def orthogonalized(stacked: Sequence[Tensor], roles: Sequence[Weight]) -> list[Tensor]:
    results = list(stacked)
    # A kernel is so wide a matrix that its outputs alone would leave its inputs correlated.
    _orthogonalize_along(
        results,
        {i: (1 - role.output_axis, 1) for i, role in enumerate(roles) if _has_taps(stacked[i], 1)},
    )
    _orthogonalize_along(results, {i: (r.output_axis, r.blocks) for i, r in enumerate(roles)})
    return results


def _has_taps(tensor: Tensor, leading_axes: int = 0) -> bool:
    return math.prod(tensor.shape[leading_axes + 2 :]) > 1


def _orthogonalize_along(stacked: list[Tensor], cuts: Mapping[int, tuple[int, int]]) -> None:
    """For each `index: (axis, blocks)`: the slices along the axis, within each equal block."""
    matrices, shapes = [], []
    for index, (axis, blocks) in cuts.items():
        by_slice = stacked[index].transpose(1, 2) if axis else stacked[index]
        matrices.append(by_slice.reshape(len(by_slice) * blocks, -1, *by_slice.shape[2:]))
        shapes.append(by_slice.shape)
    spare_flops = _CPU_SPARE_FLOPS if stacked[0].is_cpu else _GPU_SPARE_FLOPS
    results = orthogonalize_together(matrices, spare_flops)
    for (index, (axis, _)), result, shape in zip(cuts.items(), results, shapes, strict=True):
        by_slice = result.reshape(shape)
        stacked[index] = by_slice.transpose(1, 2) if axis else by_slice


def members(stacked: Iterable[Tensor]) -> list[Tensor]:
    return [member for stack in stacked for member in stack.unbind()]


@functools.lru_cache(64)
def _owners_of_rows(sizes: tuple[int, ...], device: torch.device) -> Tensor:
    """Tensors of these sizes, end to end, are cut into equal rows. Says whose each row is."""
    rows = torch.tensor(sizes, device="cpu") // math.gcd(*sizes)
    return torch.repeat_interleave(rows).to(device, non_blocking=device.type == "cuda")


@functools.lru_cache(64)
def _as_tensors(norms: tuple[float, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
    """The norms, and a row with a 1 for each that is zero."""
    rows = torch.tensor([norms, [not norm for norm in norms]], dtype=dtype, device="cpu")
    return rows.to(device, non_blocking=device.type == "cuda")


def _usual_norm(parameter: Tensor, weight: Weight) -> float:
    """What torch's own initialisation gives. Behind a norm layer, any other is as good."""
    return 0.0 if weight.is_normalized else math.sqrt(parameter.shape[weight.output_axis] / 3)


def turning_steps(stacks: list[Stack], directions: list[Tensor], angle: float) -> list[Tensor]:
    """For each stack: what moves each weight by `angle` times its norm, and keeps that norm.

    Behind a norm only a weight's direction counts, so this rate means the same in every layer.
    Elsewhere, a weight that starts small moves as one of the usual norm does, and may grow to it.
    """
    parameters = [whole(p) for stack in stacks for p in stack.parameters]
    sizes, tiny = tuple(p.numel() for p in parameters), torch.finfo(parameters[0].dtype).tiny
    owners = _owners_of_rows(sizes, parameters[0].device)

    def new_rows() -> tuple[Tensor, list[Tensor]]:
        memory = parameters[0].new_empty(sum(sizes))
        parts = memory.split([stack.size for stack in stacks])
        return memory.view(len(owners), -1), list(map(Stack.view_of, stacks, parts))

    def norms(stacked: list[Tensor]) -> Tensor:
        return torch.stack(torch._foreach_norm(members(stacked)))

    (weights, stacked_weights), (rows, steps) = new_rows(), new_rows()
    torch._foreach_copy_(members(stacked_weights), parameters)
    torch._foreach_copy_(steps, directions)
    radii, lengths = norms(stacked_weights + steps).chunk(2)
    usual = tuple(_usual_norm(p, stack.weight) for stack in stacks for p in stack.parameters)
    least = radii
    if any(usual):
        floors, has_none = _as_tensors(usual, radii.device, radii.dtype)
        least = torch.where(radii == 0, has_none, radii)
        radii = least.maximum(floors)
    else:
        radii = radii + (radii == 0)  # a weight that starts at zero must be able to leave it
    rows.div_(lengths.clamp_min(tiny)[owners, None])
    torch.addcmul(weights, rows, radii[owners, None], value=angle, out=rows)
    reached = norms(steps).clamp_min(tiny)
    kept = reached.clamp(least, radii) if any(usual) else radii
    rows.mul_((kept / reached)[owners, None]).sub_(weights)
    return steps
