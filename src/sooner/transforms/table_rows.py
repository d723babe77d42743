"""Knows which rows of an embedding table's gradient and optimizer state are not zero."""

import contextlib
import weakref
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sooner._torch_private import count_views, is_batched, is_unchanged, mark_unchanged


def nonzero_rows(tensor: Tensor) -> Tensor:
    """A mask. The largest byte takes one quick pass, and counts NaN too."""
    return tensor.view(torch.uint8).amax(1) > 0


def _seal(tensor: Tensor, views: int) -> None:
    """A further view, such as NumPy's, could be written to unseen. Shared memory takes no mark."""
    if count_views(tensor) <= views:
        with contextlib.suppress(RuntimeError):
            mark_unchanged(tensor)


class TableGradient:
    """A dense gradient whose memory is used again, so that only its last rows need clearing."""

    def __init__(self) -> None:
        self._memory: Tensor | None = None
        # While the memory is unchanged, all other rows are zero.
        self._rows = torch.empty(0, dtype=torch.int64, device="cpu")

    def make(self, count: int, indices: Tensor, terms: Tensor, padding: int | None) -> Tensor:
        memory = self._memory
        if memory is None or (memory.shape, memory.dtype) != ((count, terms.shape[1]), terms.dtype):
            memory = self._memory = terms.new_zeros(count, terms.shape[1])
        elif count_views(memory) > 1:
            memory = terms.new_zeros(count, terms.shape[1])
        elif is_unchanged(memory):
            memory.index_fill_(0, self._rows, 0)
        else:
            memory.zero_()
        memory.index_add_(0, indices, terms)
        if padding is not None:
            memory[padding] = 0
        if memory is self._memory:
            self._rows = indices.to(torch.int64, copy=True)
            _seal(memory, 1)
        return memory.detach()

    def rows_in(self, gradient: Tensor) -> Tensor:
        """The indices of the rows that may not be zero."""
        is_own = self._memory is not None and gradient.is_set_to(self._memory)
        if is_own and is_unchanged(gradient):
            return self._rows
        rows = nonzero_rows(gradient).nonzero()[:, 0]
        if is_own:
            self._rows = rows
            _seal(gradient, 2)
        return rows


class LookUp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, indices: Tensor, padding: int | None, gradient: TableGradient
    ) -> Tensor:
        ctx.count, ctx.padding, ctx.gradient = len(weight), padding, gradient
        ctx.save_for_backward(indices)
        return F.embedding(indices, weight).detach()

    @staticmethod
    def backward(ctx: Any, terms: Tensor) -> tuple[Tensor | None, ...]:
        indices, terms = ctx.saved_tensors[0].flatten(), terms.reshape(-1, terms.shape[-1])
        if not (torch.is_grad_enabled() or is_batched(terms)):
            return ctx.gradient.make(ctx.count, indices, terms, ctx.padding), None, None, None
        padding = -1 if ctx.padding is None else ctx.padding
        dense = torch.ops.aten.embedding_dense_backward(terms, indices, ctx.count, padding, False)
        return dense, None, None, None


class UsedRows:
    """The rows of a table that have had a gradient, or that have any optimizer state."""

    def __init__(self, table: nn.Parameter) -> None:
        self.mask = torch.zeros(len(table), dtype=torch.bool, device=table.device)
        self._sealed: dict[str, weakref.ref[Tensor]] = {}

    def add(self, rows: Tensor, state: dict[str, Tensor]) -> None:
        """State that anyone else has written to or replaced is searched again."""
        self.mask[rows] = True
        for key, tensor in state.items():
            known = self._sealed.get(key)
            if known is None or known() is not tensor or not is_unchanged(tensor):
                self.mask |= nonzero_rows(tensor)

    def seal(self, state: dict[str, Tensor]) -> None:
        for key, tensor in state.items():
            _seal(tensor, 1)
            self._sealed[key] = weakref.ref(tensor)
