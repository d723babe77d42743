"""The weights that Muon takes, and its steps for them, in few operator calls."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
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

    def own_parts(self, stacked: Tensor) -> list[Tensor]:
        pairs = zip(self.parameters, stacked.unbind(), strict=True)
        return [local(laid_out_like(parameter, tensor)) for parameter, tensor in pairs]


def batches_of(parameters: list[Tensor], roles: Mapping[Tensor, Weight]) -> Iterator[list[Stack]]:
    """Each is on one device, and small enough to be copied a few times."""
    alike: dict[Any, dict[Any, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
    for p in parameters:
        role = roles[p]
        kind = (role.output_axis, role.blocks, role.is_normalized)
        alike[p.device][p.shape, p.dtype, kind].append(p)
    for device, kinds in alike.items():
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
        matrices.append(by_slice.reshape(len(by_slice) * blocks, by_slice.shape[1] // blocks, -1))
        shapes.append(by_slice.shape)
    spare_flops = _CPU_SPARE_FLOPS if stacked[0].is_cpu else _GPU_SPARE_FLOPS
    results = orthogonalize_together(matrices, spare_flops)
    for (index, (axis, _)), result, shape in zip(cuts.items(), results, shapes, strict=True):
        by_slice = result.reshape(shape)
        stacked[index] = by_slice.transpose(1, 2) if axis else by_slice


def turning_steps(parameters: list[Tensor], directions: Tensor, angle: float) -> Tensor:
    """What moves each weight by `angle` times its norm, and keeps that norm.

    Behind a norm only a weight's direction counts, so this rate means the same in every layer.
    """
    axes, tiny = tuple(range(1, directions.dim())), torch.finfo(directions.dtype).tiny

    def norms(stacked: Tensor) -> Tensor:
        lengths: Tensor = torch.linalg.vector_norm(stacked, dim=axes, keepdim=True)
        return lengths

    weights = torch.stack([whole(weight) for weight in parameters])
    radii = norms(weights)
    radii.add_(radii == 0)  # a weight that starts at zero must be able to leave it
    turned = weights.addcmul(directions / norms(directions).clamp_min(tiny), radii, value=angle)
    return turned.div_(norms(turned).clamp_min(tiny)).mul_(radii).sub_(weights)
