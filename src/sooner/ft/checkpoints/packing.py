"""Splits nested state into its tensors and a small skeleton, which is read without running code."""

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sooner.distributed.buckets import cut_into_buckets, pieces_of
from sooner.distributed.collectives import Collectives, decode, encode
from sooner.shards import is_shard, local

_ARRAY = "sooner: a NumPy array"
_BUCKET_BYTES = 1 << 22


def _map(function: Callable[[str, Tensor], Any], value: Any, path: str = "") -> Any:
    if isinstance(value, Tensor):
        return function(path.removeprefix("."), value)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray):
        return {_ARRAY: _map(function, torch.from_numpy(value.copy()), path)}
    if isinstance(value, Mapping):
        mapped: Any = copy.copy(value) if type(value).__name__ in ("OrderedDict", "Counter") else {}
        for key, item in value.items():
            mapped[key] = _map(function, item, f"{path}.{key}")
        return mapped
    if type(value) in (list, tuple):
        return type(value)(_map(function, item, f"{path}.{i}") for i, item in enumerate(value))
    return value


def _with_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        if _ARRAY in value:
            return value[_ARRAY].numpy()
        for key, item in value.items():
            value[key] = _with_arrays(item)
    return type(value)(map(_with_arrays, value)) if type(value) in (list, tuple) else value


def split(state: Any, cuts: dict[str, Any] | None = None) -> tuple[Any, dict[str, Tensor]]:
    """The skeleton holds tensors without data. The real ones come by name, tied ones once.

    `cuts` is filled with the whole shape of each tensor that is a shard.
    """
    tensors: dict[str, Tensor] = {}
    shells: dict[Any, Tensor] = {}

    def hollow(path: str, tensor: Tensor) -> Tensor:
        part = local(tensor.detach()).to_dense()
        key = (part.data_ptr() or path, part.device, part.dtype, part.shape, part.stride())
        if key not in shells:
            name = path + "'" * (path in tensors)
            tensors[name], shells[key] = part, torch.empty_like(part, device="meta")
            if cuts is not None and is_shard(tensor):
                cuts[name] = list(tensor.shape)
        return shells[key]

    return _map(hollow, state), tensors


def shells_in(skeleton: Any) -> list[Tensor]:
    """In the order of the tensors that `split` gave."""
    shells: dict[Tensor, None] = {}
    _map(lambda _, shell: shells.setdefault(shell), skeleton)
    return list(shells)


def join(skeleton: Any, tensors: Iterable[Tensor]) -> Any:
    real = dict(zip(shells_in(skeleton), tensors, strict=True))

    def fill(path: str, shell: Tensor) -> Tensor:
        # A tensor that was cut anew has another shape than its shell.
        if real[shell].shape == shell.shape and real[shell].stride() != shell.stride():
            real[shell] = torch.empty_like(shell, device="cpu").copy_(real[shell])
        return real[shell]

    return _with_arrays(_map(fill, skeleton))


def pack(state: Any) -> Tensor:
    """A small state as bytes. Unlike `encode`, it takes NumPy's arrays and numbers too."""
    return encode(_map(lambda _, tensor: tensor, state))


def unpack(message: Tensor) -> Any:
    return _with_arrays(decode(message))


def copied(state: Any, device: str | None = None) -> Any:
    """With plain tensors of its own, on `device` or where they are."""
    return _with_arrays(_map(lambda _, t: local(t.detach()).to(device, copy=True), state))


def broadcast_state(collectives: Collectives, source: int, state: Any, *, keeps: bool) -> Any:
    """`state` counts on rank `source` alone. A rank that `keeps` it gets a copy, on the CPU."""
    skeleton, named = split(state) if collectives.rank == source else (None, {})
    skeleton = collectives.broadcast_object(skeleton, source)
    shells = shells_in(skeleton)
    own = dict(zip(shells, named.values(), strict=False))
    received: dict[Tensor, Tensor] = {}
    scratch = torch.empty(0, dtype=torch.uint8, device=collectives.device)
    for bucket in cut_into_buckets(shells, most_bytes=_BUCKET_BYTES):
        size = sum(shell.nbytes for shell in bucket)
        if collectives.rank == source:
            parts = [own[shell].to(collectives.device).reshape(-1) for shell in bucket]
            raw = (
                (torch.cat(parts) if len(parts) > 1 else parts[0].contiguous()).view(torch.uint8)
                if size
                else scratch
            )
        else:
            scratch = scratch.new_empty(size) if keeps or len(scratch) < size else scratch
            raw = scratch[:size]
        if size:
            collectives.broadcast(raw, source)
        if keeps:
            flat = raw.cpu().view(bucket[0].dtype) if size else raw[:0].to("cpu", bucket[0].dtype)
            pieces = pieces_of(flat, bucket)
            is_shared = len(bucket) > 1 or collectives.rank == source
            received.update(
                zip(bucket, (p.clone() if is_shared else p for p in pieces), strict=True)
            )
    return join(skeleton, (received[shell] for shell in shells)) if keeps else None
