"""The record of operators that wait to run, and their evaluation on the rows that are wanted."""

import heapq
import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple, Self

import torch
from torch import Tensor

from sooner.transforms.deferred.layout import Dims
from sooner.transforms.deferred.rows import RowMap, Rows, every, image, places, take

# A loop that reads its examples one by one gets all the rest at once, after so many.
_MOST_PARTIAL_RUNS = 3
_serials = itertools.count()


class Values:
    """The rows that a node has computed: a matrix for each of its results.

    Only tensors and operators that have yet to run hold this, so that memory is freed when plain
    PyTorch would free it, with activation checkpointing too.
    """

    __slots__ = ("__weakref__", "matrices", "rows")

    def __init__(self, rows: Rows = 0, matrices: Sequence[Tensor] = ()) -> None:
        self.rows, self.matrices = rows, matrices

    def add(self, rows: Rows, matrices: Sequence[Tensor]) -> None:
        if self.rows:
            union = self.rows | rows
            same = RowMap.identity(union.bit_length())
            matrices = [
                take(old, self.rows, same, union).index_copy_(
                    0, places(union, same, rows, new.device)[0], new
                )
                for old, new in zip(self.matrices, matrices, strict=True)
            ]
        self.rows, self.matrices = self.rows | rows, matrices


@lru_cache(maxsize=256)
def _with_rows(own_shape: Dims, own_strides: Dims, lead: int, matrix: Dims) -> tuple[Dims, Dims]:
    shape, strides, step = list(own_shape), list(own_strides), 1
    shape[lead], strides[lead] = matrix
    for dim in reversed(range(len(shape))):  # oneDNN is slow on odd strides, even unused ones
        strides[dim] = step if shape[dim] == 1 else strides[dim]
        step = max(step, strides[dim] * shape[dim])
    return tuple(shape), tuple(strides)


class Operand(NamedTuple):
    """A view of a node's result. Packed, it has all its rows in the dimension `lead`."""

    node: "Node"
    result: int
    row_map: RowMap
    shape: Dims
    strides: Dims
    offset: int
    lead: int
    # The rows on which its value matters. On others it may read as anything finite.
    matters: Rows = -1

    def packed(self, rows: Rows, values: Values | None = None) -> Tensor:
        values = values or self.node.values()
        matrix = take(values.matrices[self.result], values.rows, self.row_map, rows)
        shape, strides = _with_rows(self.shape, self.strides, self.lead, matrix.shape)
        return matrix.as_strided(shape, strides, matrix.storage_offset() + self.offset)

    def demand(self, rows: Rows) -> tuple["Node", Rows]:
        # At least one row, since only running an operator shows the form of its result.
        return self.node, image(self.row_map, rows & self.matters or 1)


class Recipe(NamedTuple):
    operands: Sequence[Operand]
    # From the rows and the packed operands to a matrix for each result.
    run: Callable[..., Sequence[Tensor]]
    # The rows to take of each operand, if not the same as the result's.
    reads: Callable[[Rows], Sequence[Rows]] | None = None
    # For one that may be run a block of rows at a time: the features of a row.
    width: int = 0
    is_product: bool = False

    def inputs(self, rows: Rows) -> list[tuple[Operand, Rows]]:
        wanted = self.reads(rows) if self.reads else [rows] * len(self.operands)
        return list(zip(self.operands, wanted, strict=True))


class Node:
    """Without a recipe it is complete: the rows that it does not store are zero."""

    __slots__ = ("_kept", "_serial", "_values", "count", "recipe", "runs", "support")

    def __init__(self, count: int, recipe: Recipe | None) -> None:
        self.count, self.recipe, self.runs = count, recipe, 0
        # Of a gradient: the rows outside which it is zero.
        self.support: Rows = -1
        self._serial = next(_serials)
        self._values: Callable[[], Values | None] = lambda: None
        self._kept = [operand.node.values() for operand in recipe.operands] if recipe else []

    @classmethod
    def known(cls, count: int, rows: Rows, matrices: Sequence[Tensor]) -> Self:
        node = cls(count, None)
        node._kept = [node.values()]
        node._kept[0].add(rows, matrices)
        return node

    @property
    def is_sparse(self) -> bool:
        return self.support != -1

    def __lt__(self, other: "Node") -> bool:
        return self._serial > other._serial

    def values(self) -> Values:
        if (values := self._values()) is None:
            values = Values()
            self._values = weakref.ref(values)
        return values

    def run(self, rows: Rows, inputs: Iterable[tuple[Operand, Rows]]) -> None:
        assert self.recipe is not None
        values = self.values()
        values.add(rows, self.recipe.run(rows, *(o.packed(wanted) for o, wanted in inputs)))
        self.runs, self._kept = self.runs + 1, []
        if values.rows == every(self.count) & self.support:
            self.recipe, self._kept = None, [values]


def evaluate(demands: Iterable[tuple[Node, Rows]]) -> list[Values]:
    """The nodes have these rows for as long as the result is held."""
    wanted: dict[Node, Rows] = {}
    latest_first: list[Node] = []

    def want(node: Node, rows: Rows) -> Values:
        values = node.values()
        if node.recipe is not None and rows & ~values.rows:
            if node not in wanted:
                heapq.heappush(latest_first, node)
            wanted[node] = wanted.get(node, 0) | rows
        return values

    results = [want(node, rows) for node, rows in demands]
    steps = []
    while latest_first:
        node = heapq.heappop(latest_first)
        assert node.recipe is not None
        rows = wanted.pop(node)
        if node.is_sparse or node.runs >= _MOST_PARTIAL_RUNS:
            rows = every(node.count) & node.support
        rows &= ~node.values().rows
        inputs = node.recipe.inputs(rows)
        steps.append((node, rows, inputs, [want(*o.demand(read)) for o, read in inputs]))
    if steps:
        with torch.no_grad():
            while steps:  # a step's inputs are let go with it
                node, rows, inputs, _held = steps.pop()
                node.run(rows, inputs)
    return results
