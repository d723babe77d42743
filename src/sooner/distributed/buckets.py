"""Averages gradients over workers, in flat buckets that leave while the backward pass goes on."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from sooner.distributed.collectives import Collectives


def cut_into_buckets(
    tensors: Iterable[Tensor], opening: Collection[Tensor] = (), most_bytes: float = math.inf
) -> list[list[Tensor]]:
    """Runs of one dtype and device. A tensor in `opening` starts a new one."""
    buckets: list[list[Tensor]] = []
    filling: dict[Any, tuple[list[Tensor], int]] = {}
    for tensor in tensors:
        if tensor in opening:
            filling.clear()
        kind = (tensor.dtype, tensor.device)
        bucket, size = filling.get(kind, ([], 0))
        if not bucket or size + tensor.nbytes > most_bytes:
            bucket, size = [], 0
            buckets.append(bucket)
        bucket.append(tensor)
        filling[kind] = (bucket, size + tensor.nbytes)
    return buckets


def pieces_of(flat: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Views of consecutive parts of `flat`, in the shapes of `tensors`."""
    sizes = [tensor.numel() for tensor in tensors]
    parts = flat[: sum(sizes)].split(sizes)
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


@dataclass
class _Bucket:
    parameters: list[Tensor]
    awaited: set[Tensor]
    # The gradients, then for each parameter whether it has one.
    flat: Tensor = field(init=False)
    work: Any = None
    is_stale: bool = False


class Reduction:
    """One averaging of `.grad`. A parameter that no worker has a gradient for keeps none."""

    def __init__(self, collectives: Collectives, buckets: Sequence[list[Tensor]]) -> None:
        self._collectives = collectives
        # Every worker sends them in this order: last layers first, as their gradients come.
        self._buckets = [_Bucket(members, set(members)) for members in reversed(buckets)]
        self._bucket_of = {p: bucket for bucket in self._buckets for p in bucket.parameters}
        self._sent = 0

    def mark_ready(self, parameter: Tensor) -> None:
        if (bucket := self._bucket_of.get(parameter)) is None:
            return
        # Under reentrant checkpointing, a shared weight's gradient comes in several parts.
        bucket.is_stale |= bucket.work is not None
        bucket.awaited.discard(parameter)
        while self._sent < len(self._buckets) and not self._buckets[self._sent].awaited:
            self._send(self._buckets[self._sent])
            self._sent += 1

    def finish(self) -> None:
        for bucket in self._buckets:
            if bucket.work is None or bucket.is_stale:
                self._send(bucket)
        for bucket in self._buckets:
            self._receive(bucket)

    @torch.no_grad()
    def _send(self, bucket: _Bucket) -> None:
        parameters = bucket.parameters
        size = sum(p.numel() for p in parameters)
        flat = bucket.flat = parameters[0].new_empty(size + len(parameters))
        flat[size:] = 1
        pieces, gradients = [], []
        for index, piece in enumerate(pieces_of(flat, parameters)):
            if (gradient := parameters[index].grad) is None:
                piece.zero_()
                flat[size + index] = 0
            else:
                pieces.append(piece)
                gradients.append(gradient.to_dense())
        if pieces:
            torch._foreach_copy_(pieces, gradients)
        # Divided first, so that a sum in half precision does not overflow.
        flat[:size].div_(self._collectives.size)
        bucket.work = self._collectives.start_sum(flat)

    @torch.no_grad()
    def _receive(self, bucket: _Bucket) -> None:
        self._collectives.wait(bucket.work)
        parameters = bucket.parameters
        # Reading the counts waits for the device, so it is done only where they matter.
        has_all = all(p.grad is not None for p in parameters)
        counts = [1] * len(parameters) if has_all else bucket.flat[-len(parameters) :].tolist()
        gradients, means = [], []
        for p, mean, count in zip(
            parameters, pieces_of(bucket.flat, parameters), counts, strict=True
        ):
            if count and (p.grad is None or p.grad.is_sparse):
                p.grad = torch.empty_like(p)
            if p.grad is not None:
                gradients.append(p.grad)
                means.append(mean)
        if gradients:
            torch._foreach_copy_(gradients, means)
