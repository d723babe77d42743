"""Rows as wide as a vocabulary, computed a block at a time and not kept."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from sooner.transforms.deferred.ledger import Ledger
from sooner.transforms.deferred.record import Node, Operand, Values, evaluate
from sooner.transforms.deferred.rows import Rows, from_indices, members

# Enough for a matrix product to run at full speed.
_ELEMENTS = {"cpu": 1 << 23, "cuda": 1 << 26}
# The logits of so few blocks are kept, which spares the backward pass their product.
_MOST_KEPT = 4


def split(rows: Rows, width: int, device: torch.device) -> list[Rows]:
    count = -(-rows.bit_count() * width // _ELEMENTS[device.type])
    if count <= 1:
        return [rows]
    indices = members(rows)
    size = -(-len(indices) // count)
    return [from_indices(indices[first : first + size]) for first in range(0, len(indices), size)]


def accumulated(so_far: Tensor | None, term: Tensor) -> Tensor:
    """In at least float32, from the second term on. It may overwrite `so_far`."""
    if so_far is None:
        return term
    return so_far.to(torch.promote_types(so_far.dtype, torch.float32)).add_(term)


def total(terms: Iterable[Tensor]) -> Tensor:
    """In the type of the first, which it may overwrite."""
    result = next(terms := iter(terms))
    dtype = result.dtype
    for term in terms:
        result = accumulated(result, term)
    return result.to(dtype)


def is_untouched(node: Node, width: int) -> bool:
    """Whether it has rows of this width, each computed alone, and none yet."""
    return node.recipe is not None and node.recipe.width == width and not node.values().rows


class Blocks:
    """Iterates over the packed operands. It passes through wide nodes, as far as a product."""

    def __init__(
        self, operands: Sequence[Operand], blocks: Sequence[Rows], width: int, ledger: Ledger
    ) -> None:
        self._operands, self._blocks, self._width, self._ledger = operands, blocks, width, ledger
        self._passed: set[Node] = set()
        demands = [need for operand in operands for need in self._needs(operand, sum(blocks))]
        self._held = evaluate(demands)

    def _needs(
        self, operand: Operand, rows: Rows, may_pass: bool = True
    ) -> Iterator[tuple[Node, Rows]]:
        node, wanted = operand.demand(rows)
        recipe = node.recipe if may_pass and is_untouched(node, self._width) else None
        if recipe is None or (recipe.is_product and len(self._blocks) <= _MOST_KEPT):
            yield node, wanted
            return
        self._passed.add(node)
        for own in recipe.operands:
            yield from self._needs(own, wanted, not recipe.is_product)

    def _packed(self, operand: Operand, rows: Rows) -> Tensor:
        node, wanted = operand.demand(rows)
        if node not in self._passed or node.recipe is None:
            return operand.packed(rows)
        wanted = wanted & node.support or node.support & -node.support
        inputs = [self._packed(own, wanted) for own in node.recipe.operands]
        with torch.no_grad(), self._ledger.discarding():
            return operand.packed(rows, Values(wanted, node.recipe.run(wanted, *inputs)))

    def __iter__(self) -> Iterator[list[Tensor]]:
        for rows in self._blocks:
            yield [self._packed(operand, rows) for operand in self._operands]
