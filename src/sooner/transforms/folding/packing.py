"""Puts the rows that have to be computed side by side, and their results back in place."""

import heapq
import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sooner.transforms.folding.anatomy import Dims
from sooner.transforms.folding.layout import LEFT_OUT, Layout, by_rows
from sooner.transforms.folding.masks import HIDDEN, Premise


class _Take(torch.autograd.Function):
    """Picks rows. It saves no tensor, so that a checkpoint sees only those of the block."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Tensor, inverse: Tensor | None) -> Tensor:
        ctx.count, ctx.index, ctx.inverse = len(rows), index, inverse
        return rows.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        if ctx.inverse is None:
            total = gradient.new_zeros(ctx.count, gradient.shape[1])
            return total.index_add_(0, ctx.index, gradient), None, None
        if len(gradient) > ctx.count:  # a row of zeros would cost a copy of the larger tensor
            rows = gradient.index_select(0, ctx.inverse.clamp(max=len(gradient) - 1))
            return rows.masked_fill_((ctx.inverse == len(gradient))[:, None], 0), None, None
        with_zeros = torch.cat([gradient, gradient.new_zeros(1, gradient.shape[1])])
        return with_zeros.index_select(0, ctx.inverse), None, None


def _on(device: torch.device, array: NDArray[Any]) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(array)).to(device, non_blocking=True)


class Packing:
    """A map between the `[examples, positions]` of a batch and a smaller grid of slots.

    Empty slots, and rows that are left out, hold a copy of a real row. That keeps them finite.
    """

    def __init__(self, layout: Layout, slots: NDArray[np.int64], device: torch.device) -> None:
        """`slots` has each slot's flat place in the batch, or `LEFT_OUT`. Each row starts full."""
        owners, self.shape, self.device = layout.owners, slots.shape, device
        self.batch_shape, length = owners.shape, owners.shape[1]
        is_full = slots != LEFT_OUT
        self.places = np.where(is_full, slots, slots[:, :1])
        slot_of = np.full(owners.size, slots.size)
        slot_of[slots[is_full]] = np.flatnonzero(is_full)
        self.slots = np.where(
            layout.missing, LEFT_OUT, slot_of[owners * length + np.arange(length)]
        )
        self._into = _on(device, self.places.ravel()), _on(device, slot_of)
        sources = (
            None if layout.shares else _on(device, np.where(is_full, slots, owners.size).ravel())
        )
        self._back = _on(device, self.slots.clip(0).ravel()), sources

    def pack(self, tensor: Tensor, is_time_first: bool = False) -> Tensor:
        return _moved(tensor, self._into, self.shape, is_time_first)

    def unpack(self, tensor: Tensor, is_time_first: bool = False) -> Tensor:
        return _moved(tensor, self._back, self.batch_shape, is_time_first)

    def gather(self, argument: Tensor, dims: Dims, premise: Premise | None) -> Tensor:
        """An argument for the slots. With a premise, it also hides the examples from each other."""
        examples, positions = (
            _on(self.device, a) for a in np.divmod(self.places, self.batch_shape[1])
        )
        rows = by_rows(argument, dims)
        indices = examples[:, :, None], positions[:, :, None], positions[:, None, :]
        first, second, third = (
            index if size > 1 else index.new_zeros(1, 1, 1)
            for index, size in zip(indices, rows.shape, strict=False)
        )
        gathered = rows[first, second, third]
        gathered = gathered.expand(*self.shape, *gathered.shape[2:])
        if premise is not None:
            slots = torch.arange(math.prod(self.shape), device=self.device, dtype=torch.int32)
            table = _on(self.device, self.slots.astype(np.int32))
            is_other = table[indices[0], indices[2]] != slots.view(self.shape[0], 1, -1)
            is_other = is_other.view(*is_other.shape, *[1] * (rows.ndim - 3))
            hidden = torch.finfo(argument.dtype).min if premise.value == HIDDEN else premise.value
            gathered = gathered.masked_fill(is_other, hidden)
        places = [dim for dim in dims if dim is not None]
        gathered = gathered.squeeze(2) if dims.key is None else gathered
        return gathered.movedim([*range(len(places))], places).contiguous()


def _moved(tensor: Tensor, indices: Any, shape: tuple[int, ...], is_time_first: bool) -> Tensor:
    rows = (tensor.transpose(0, 1) if is_time_first else tensor).flatten(0, 1)
    moved: Tensor = _Take.apply(rows, *indices)  # type: ignore[no-untyped-call]
    moved = moved.unflatten(0, shape)
    return moved.transpose(0, 1).contiguous() if is_time_first else moved


def rounded(length: int, device: torch.device) -> int:
    """A few sizes keep kernels aligned and compiled code valid. oneDNN compiles for each size."""
    granule = 16 if device.type != "cpu" or length >= 256 else 8 if length >= 32 else 1
    return -(-length // granule) * granule


def in_one_row(layout: Layout, device: torch.device) -> Packing:
    places = np.flatnonzero(layout.computed)
    slots = np.full((1, rounded(len(places), device)), LEFT_OUT)
    slots[0, : len(places)] = places
    return Packing(layout, slots, device)


class Shelves:
    """Deals the examples into rows of about equal length. Those with one prefix share a row."""

    def __init__(self, layout: Layout) -> None:
        self._layout, count = layout, len(layout.owners)
        self._groups = np.where(layout.missing, count, layout.owners).min(1)
        sizes = np.bincount(self._groups, layout.computed.sum(1), count + 1).astype(int)
        self._sizes = sorted(((n, g) for g, n in enumerate(sizes.tolist()) if n), reverse=True)

    def row_counts(self) -> list[int]:
        """Those that are worth a look: from rows that just fit the longest, to twice as long."""
        most = sum(n for n, _ in self._sizes) // self._sizes[0][0]
        return sorted(
            {
                min(len(self._sizes), max(1, count))
                for count in (*range(most - 3, most + 2), most * 3 // 4, most // 2)
            }
        )

    def fill(self, count: int) -> tuple[int, dict[int, int]]:
        """The length of the longest row, and each group's row."""
        heap, rows = [(0, row) for row in range(count)], {}
        for size, group in self._sizes:
            filled, rows[group] = heap[0]
            heapq.heapreplace(heap, (filled + size, rows[group]))
        return max(heap)[0], rows

    def packing(self, rows: dict[int, int], length: int, device: torch.device) -> Packing:
        places = np.flatnonzero(self._layout.computed)
        row_of = np.zeros(len(self._groups) + 1, np.int64)
        row_of[list(rows)] = list(rows.values())
        own = row_of[self._groups[places // self._layout.owners.shape[1]]]
        order = np.argsort(own, kind="stable")
        own, slots = own[order], np.full((max(rows.values()) + 1, length), LEFT_OUT)
        slots[own, np.arange(len(own)) - np.searchsorted(own, own)] = places[order]
        return Packing(self._layout, slots, device)
