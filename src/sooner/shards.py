"""Lets one piece of code handle both plain tensors and FSDP2's shards. Use without gradients."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sooner.functional.normalization import slice_means

# A check holds all weights and activations on each worker, which a sharded model may not allow.
_GATHERED_BYTES_ON_CPU, _GATHERED_SHARE_OF_GPU = 1 << 31, 1 / 16


def _dtensor_module() -> Any:
    """Slow to import, and nothing is sharded unless the user has imported it."""
    return sys.modules.get("torch.distributed.tensor")


def is_shard(tensor: Tensor) -> bool:
    module = _dtensor_module()
    return module is not None and isinstance(tensor, module.DTensor)


def sharded_modules(model: nn.Module) -> list[Any]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return [m for m in model.modules() if isinstance(m, fsdp.FSDPModule)] if fsdp else []


def can_gather(model: nn.Module) -> bool:
    parameters = list(model.parameters())
    size, device = sum(p.numel() * p.element_size() for p in parameters), parameters[0].device
    if device.type != "cuda":
        return size <= _GATHERED_BYTES_ON_CPU
    return bool(
        size <= _GATHERED_SHARE_OF_GPU * torch.cuda.get_device_properties(device).total_memory
    )


def local(tensor: Any) -> Tensor:
    """This worker's part, in the tensor's own memory."""
    part: Tensor = tensor.to_local() if is_shard(tensor) else tensor
    return part


def local_parts(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [local(tensor) for tensor in tensors]


def whole(tensor: Any) -> Tensor:
    """Gathers a shard, so every worker must call it."""
    gathered: Tensor = tensor.full_tensor() if is_shard(tensor) else tensor
    return gathered


def laid_out_like(model: Any, tensor: Tensor) -> Tensor:
    """The whole `tensor`, on the device of `model` and cut as it is. Nothing is sent."""
    if not is_shard(model) or is_shard(tensor):
        return tensor.to(model.device)
    shard: Tensor = _dtensor_module().distribute_tensor(
        tensor, model.device_mesh, model.placements, src_data_rank=None
    )
    return shard


def as_shard_of(model: Any, part: Any) -> Any:
    """`part` as this worker's shard of a tensor like `model`, if it is one."""
    if not (is_shard(model) and isinstance(part, Tensor) and part.shape == local(model).shape):
        return part
    return _dtensor_module().DTensor.from_local(
        part.to(model.device),
        model.device_mesh,
        model.placements,
        shape=model.shape,
        stride=model.stride(),
    )


def shard_index(model: nn.Module) -> int:
    """Equal on the workers that hold the same shards."""
    shard: Any = next(filter(is_shard, model.parameters()))
    index, mesh = 0, shard.device_mesh
    for placement, size, place in zip(
        shard.placements, mesh.shape, mesh.get_coordinate(), strict=True
    ):
        index = index if placement.is_replicate() else index * size + place
    return index


def summed_over_shards(model: Any, partial: Tensor, *, except_axis: int | None = None) -> Tensor:
    """Adds up `partial` over the workers that hold different parts of `model`."""
    if not is_shard(model):
        return partial
    module = _dtensor_module()
    placements = [
        module.Replicate() if p.is_replicate() or p.dim == except_axis else module.Partial()
        for p in model.placements
    ]
    return whole(module.DTensor.from_local(partial, model.device_mesh, placements))


def norms(tensors: Sequence[Any]) -> Tensor:
    """Each whole tensor's L2 norm, with one exchange for all that are sharded alike."""
    parts = local_parts(tensors)
    results = list(torch._foreach_norm(parts))
    alike: dict[Any, list[int]] = {}
    for index, tensor in enumerate(tensors):
        if is_shard(tensor):
            alike.setdefault((tensor.device_mesh, tensor.placements), []).append(index)
    for indices in alike.values():
        squares = torch.stack([results[index] for index in indices]).float().square()
        totals = summed_over_shards(tensors[indices[0]], squares).sqrt()
        for index, total in zip(indices, totals, strict=True):
            results[index] = total
    return torch.stack([result.to(parts[0].device) for result in results])


def local_slice_means(tensor: Any, axis: int) -> Tensor:
    """The whole tensor's mean over all axes but `axis`, shaped to broadcast over the local part."""
    if not is_shard(tensor):
        return slice_means(tensor, axis)
    axis %= tensor.dim()
    others = [index for index in range(tensor.dim()) if index != axis]
    sums = summed_over_shards(tensor, local(tensor).sum(others, keepdim=True), except_axis=axis)
    return sums.div_(tensor.numel() // tensor.shape[axis])
