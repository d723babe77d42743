"""Turns an operator that treats each row alone into a node of the record."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from sooner.transforms.deferred.blocks import Blocks, split
from sooner.transforms.deferred.layout import Dims, Form, Geometry, Layout, place
from sooner.transforms.deferred.ledger import Ledger, Weight
from sooner.transforms.deferred.record import Node, Operand, Recipe, evaluate
from sooner.transforms.deferred.rows import RowMap, Rows, every, from_mask, preimage
from sooner.transforms.deferred.tensor import (
    Deferred,
    Memory,
    is_sparse,
    is_waiting,
    placement_of,
    unpack,
)


def is_ordinary(tensor: Tensor) -> bool:
    """Other subclasses, such as quantized weights, and sparse tensors have rules of their own."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return isinstance(tensor, Deferred) or (is_plain and not tensor.is_nested)


# The last fields of an `Operand`.
_View = tuple[RowMap, Dims, Dims, int, int]


@lru_cache(maxsize=4096)
def _view_on(shape: Dims, dims: Dims, layout: Layout, view: Geometry) -> _View | None:
    """None unless the view steps through rows in `dims` alone, and through features elsewhere."""
    if (placement := place(layout, view)) is None:
        return None
    extra = len(shape) - len(view.shape)
    rows, features = ((0,) * extra + strides for strides in placement[:2])
    if any(features[dim] if dim in dims else rows[dim] for dim in range(len(shape))):
        return None
    row_map = RowMap.of([shape[d] for d in dims], [rows[d] for d in dims], placement.row_offset)
    packed = tuple(1 if d in dims else size for d, size in enumerate((1,) * extra + view.shape))
    return row_map, packed, features, placement.feature_offset, dims[0]


class Grid:
    """The dimensions `dims` of `shape` number the rows. Tensors broadcast to it as usual."""

    def __init__(self, shape: Sequence[int], dims: Dims, like: Deferred) -> None:
        self.shape, self.dims = tuple(shape), dims
        self.ledger, self.device = like.memory.ledger, like.device
        self.sizes = [shape[dim] for dim in dims]
        self.count = math.prod(self.sizes)

    @classmethod
    def find(cls, tensors: Sequence[Any], form: Form, mixed: Sequence[int] = ()) -> "Grid | None":
        """By the tensor with the most rows. None if there is none, or the operator mixes them."""
        if not all(is_ordinary(tensor) for tensor in tensors if isinstance(tensor, Tensor)):
            return None
        shape, best, like = form.geometry.shape, (False, 1), None
        for tensor in tensors:
            if placement := placement_of(tensor):
                own = [dim + len(shape) - tensor.ndim for dim in placement.row_dims]
                # A gradient is cheap to rearrange, while an activation would have to be computed.
                rank = (not is_sparse(tensor), math.prod(shape[dim] for dim in own))
                if own and rank > best:
                    best, like, dims = rank, tensor, own
        if like is None or 0 in shape or any(dim % len(shape) in dims for dim in mixed):
            return None
        return cls(shape, form.geometry.by_stride(dims), like)

    def _widen(self, values: Sequence[int], filler: int) -> list[int]:
        return [filler] * (len(self.shape) - len(values)) + list(values)

    def varies(self, tensor: Tensor) -> bool:
        shape = tensor.shape
        extra = len(self.shape) - len(shape)
        return any(dim >= extra and shape[dim - extra] > 1 for dim in self.dims)

    def spans(self, tensor: Tensor) -> bool:
        shape = self._widen(tensor.shape, 1)
        return [shape[dim] for dim in self.dims] == self.sizes

    def _fitting(self, tensor: Tensor) -> _View | None:
        if type(tensor) is not Deferred or tensor.memory.real is not None:
            return None
        return _view_on(self.shape, self.dims, tensor.memory.layout, tensor.form.geometry)

    def operand(self, tensor: Tensor, *, copy: bool = True) -> Operand:
        """With `copy`, later changes to a plain tensor do not show."""
        if isinstance(tensor, Deferred) and (view := self._fitting(tensor)):
            return Operand(tensor.memory.node, tensor.memory.result, *view)
        plain = _without_repeats(unpack(tensor))
        plain = plain.view(self._widen(plain.shape, 1))
        layout = Layout(Geometry.dense(plain.shape), self.dims)
        matrix = layout.to_matrix(plain)
        if copy and matrix.data_ptr() == plain.data_ptr():
            matrix = matrix.clone()
        if copy and matrix.is_floating_point():
            self.ledger.watch(matrix.detach().sum(dtype=torch.float32))
        strides = tuple(s * (n > 1) for n, s in zip(*layout.geometry[:2], strict=True))
        repeated = Geometry(tuple(self._widen(tensor.shape, 1)), strides)
        view = _view_on(self.shape, self.dims, layout, repeated)
        assert view is not None
        return Operand(Node.known(layout.count, every(layout.count), [matrix]), 0, *view)

    def support(self, tensor: Tensor) -> Rows:
        """Rows outside which it is zero. It reads the values, unless they are stored by row."""
        if self.ledger.has_nan:
            return every(self.count)
        if is_sparse(tensor) and self._fitting(tensor):
            operand = self.operand(tensor)
            return preimage(operand.row_map, operand.node.support) or 1
        plain = _without_repeats(unpack(tensor))
        plain = plain.view(self._widen(plain.shape, 1))
        features = [dim for dim in range(plain.ndim) if dim not in self.dims]
        nonzero = (plain.any(features, keepdim=True) if features else plain) != 0
        grid = nonzero.permute(*self.dims, *features).flatten(len(self.dims) - 1)
        return from_mask(grid.expand(self.sizes)) or 1

    def read(self, tensors: Sequence[Tensor], rows: Rows) -> list[Tensor]:
        operands = [self.operand(tensor, copy=False) for tensor in tensors]
        _held = evaluate(operand.demand(rows) for operand in operands)
        return [operand.packed(rows) for operand in operands]

    def in_blocks(
        self, tensors: Sequence[Tensor], rows: Rows, width: int
    ) -> Iterable[list[Tensor]]:
        """Like `read`, for tensors among which one has rows of `width` that are not to be kept."""
        if len(blocks := split(rows, width, self.device)) == 1:
            return [self.read(tensors, rows)]
        operands = [self.operand(tensor, copy=False) for tensor in tensors]
        return Blocks(operands, blocks, width, self.ledger)

    def read_gradient(self, tensors: Sequence[Any], rows: Rows) -> Iterable[list[Tensor]]:
        widths = [tensor.memory.layout.width for tensor in tensors if is_waiting(tensor)]
        return self.in_blocks(tensors, rows, max(widths, default=0))

    def gradient(
        self, run: Callable[..., Any], args: Sequence[Any], rows: Rows, form: Form
    ) -> Deferred:
        """`run` on `rows`, and zero on the others. It waits if an argument does."""
        if not any(map(is_waiting, args)):
            return self.sparse(self.now(run, args, rows), rows, form)
        (result,) = self.later(run, args, [form])
        result.memory.node.support = rows
        return result

    def sparse(self, packed: Tensor, rows: Rows, form: Form, dims: Dims | None = None) -> Deferred:
        """The tensor that is `packed` on `rows`, and zero on the others."""
        layout = Layout(form.geometry, self.dims if dims is None else dims)
        node = Node.known(self.count, rows, [layout.to_matrix(packed)])
        node.support = rows
        return self.tensor(node, 0, layout, form.dtype)

    def tensor(self, node: Node, result: int, layout: Layout, dtype: torch.dtype) -> Deferred:
        memory = Memory(node, result, layout, self.ledger)
        return Deferred(memory, layout.geometry, dtype, self.device)

    def now(
        self, run: Callable[..., Any], args: Sequence[Any], rows: Rows, fixed: Sequence[int] = ()
    ) -> Any:
        """`run` on `rows` of the arguments. Those at the places `fixed` are passed whole."""
        varying, call = self._varying(args, fixed), list(args)
        for index, packed in zip(varying, self.read([args[i] for i in varying], rows), strict=True):
            call[index] = packed
        return run(*(unpack(arg) if isinstance(arg, Deferred) else arg for arg in call))

    def later(
        self,
        run: Callable[..., Any],
        args: Sequence[Any],
        forms: Sequence[Form],
        *,
        fixed: Sequence[int] = (),
        dims: Dims | None = None,
        matters: dict[int, Rows] | None = None,
        work: int = 0,
    ) -> list[Deferred]:
        """Records `run`, whose results have their rows in `dims`, and which costs `work` a row."""
        varying, ledger = self._varying(args, fixed), self.ledger
        operands = [
            self.operand(args[index])._replace(matters=matters[index])
            if matters and index in matters
            else self.operand(args[index])
            for index in varying
        ]
        kept = [
            None if index in varying else _keep(arg, ledger, is_weight=index in fixed)
            for index, arg in enumerate(args)
        ]
        layouts = [Layout(form.geometry, self.dims if dims is None else dims) for form in forms]
        ledger.whole_work += work * self.count

        def run_packed(rows: Rows, *packed: Tensor) -> list[Tensor]:
            call = [arg.read() if isinstance(arg, Weight) else arg for arg in kept]
            for index, tensor in zip(varying, packed, strict=True):
                call[index] = tensor
            results = run(*call)
            ledger.work += work * rows.bit_count()
            results = [results] if isinstance(results, Tensor) else results
            return [layout.to_matrix(r) for layout, r in zip(layouts, results, strict=True)]

        node = Node(self.count, Recipe(operands, run_packed, None, layouts[0].width, work > 0))
        tensors = [self.tensor(node, i, layouts[i], form.dtype) for i, form in enumerate(forms)]
        if fixed and ledger.room < 0:
            evaluate([(node, every(self.count))])
        return tensors

    def _varying(self, args: Sequence[Any], fixed: Sequence[int]) -> list[int]:
        tensors = (i for i, arg in enumerate(args) if isinstance(arg, Tensor) and i not in fixed)
        return [index for index in tensors if self.varies(args[index])]


def _without_repeats(tensor: Tensor) -> Tensor:
    strides = tensor.stride()
    return tensor[tuple(slice(None if s else 1) for s in strides)] if 0 in strides else tensor


def _keep(argument: Any, ledger: Ledger, *, is_weight: bool) -> Any:
    if not isinstance(argument, Tensor):
        return argument
    if is_weight and not isinstance(argument, Deferred):
        return ledger.keep_weight(argument)
    return unpack(argument).clone()
