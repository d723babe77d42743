"""AdaSum across nodes by recursive halving, for any number and size of nodes.

A block is a run of nodes that are merged already. Its workers each hold one interval of the merged
vector. When two blocks merge, the vector is cut anew among all their workers, who then fetch both
blocks' values for their own, shorter interval. The result travels back the same way.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sooner.distributed.collectives import Collectives
from sooner.functional.merging import coefficients, products

# The interval of the vector that each rank of a block holds.
Layout = dict[int, range]


@dataclass(frozen=True)
class _Round:
    """One worker's part in one level of the tree. Each move is a peer and an interval."""

    pairs: int
    # None if this worker's block is left without a partner.
    pair: int | None = None
    is_second: bool = False
    held: range = range(0)
    given: Sequence[tuple[int, range]] = ()
    from_own_block: Sequence[tuple[int, range]] = ()
    from_other_block: Sequence[tuple[int, range]] = ()


def _spread(ranks: Sequence[int], length: int) -> Layout:
    edges = [length * index // len(ranks) for index in range(len(ranks) + 1)]
    return {rank: range(*ends) for rank, ends in zip(ranks, itertools.pairwise(edges), strict=True)}


def _overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def _overlaps(layout: Layout, interval: range, rank: int) -> list[tuple[int, range]]:
    parts = ((peer, _overlap(held, interval)) for peer, held in layout.items() if peer != rank)
    return [(peer, part) for peer, part in parts if part]


def _part(flat: Tensor, interval: range, origin: int = 0) -> Tensor:
    return flat[interval.start - origin : interval.stop - origin]


class HalvingPlan:
    """What worker `rank` of `workers` sends and computes to merge tensors of the given sizes."""

    def __init__(self, rank: int, workers: int, node_size: int, sizes: Sequence[int]) -> None:
        edges = [0, *itertools.accumulate(sizes)]
        self._tensors, length = [range(*ends) for ends in itertools.pairwise(edges)], edges[-1]
        nodes = [range(first, first + node_size) for first in range(0, workers, node_size)]
        blocks = [_spread(node, length) for node in nodes]
        node = blocks[rank // node_size]
        self._first_held = node[rank]
        self._node_peers = [(peer, held) for peer, held in node.items() if peer != rank]
        self.rounds: list[_Round] = []
        while len(blocks) > 1:
            pairs = list(zip(blocks[::2], blocks[1::2], strict=False))
            this_round, merged = _Round(len(pairs)), []
            for index, (first, second) in enumerate(pairs):
                both = first | second
                # In this order, each worker keeps a part of the interval that it has.
                layout = _spread(sorted(both, key=lambda r: both[r].start + both[r].stop), length)
                merged.append(layout)
                if rank in both:
                    own, other = (first, second) if rank in first else (second, first)
                    this_round = _Round(
                        *(len(pairs), index, rank in second, layout[rank]),
                        given=_overlaps(layout, own[rank], rank),
                        from_own_block=_overlaps(own, layout[rank], rank),
                        from_other_block=_overlaps(other, layout[rank], rank),
                    )
            self.rounds.append(this_round)
            blocks = merged + blocks[2 * len(pairs) :]

    @property
    def last_held(self) -> range:
        return self.rounds[-1].held

    def reduce(self, collectives: Collectives, flat: Tensor, spare: Tensor) -> Tensor:
        """From this node's changes in `flat`, to all nodes' merged ones in its part `last_held`.

        `spare` has room for half of this worker's share of its node's vector.
        """
        for this_round in self.rounds:
            self._halve(collectives, flat, spare, this_round)
        return _part(flat, self.last_held)

    def spread(self, collectives: Collectives, flat: Tensor) -> None:
        """Fills every worker's `flat` from the parts that the others hold last."""
        for this_round in reversed(self.rounds):
            sources = (*this_round.from_own_block, *this_round.from_other_block)
            collectives.transfer(
                [(peer, _part(flat, interval)) for peer, interval in sources],
                [(peer, _part(flat, interval)) for peer, interval in this_round.given],
            )
        collectives.transfer(
            [
                (peer, _part(flat, self._first_held))
                for peer, _ in self._node_peers
                if self._first_held
            ],
            [(peer, _part(flat, held)) for peer, held in self._node_peers if held],
        )

    def _halve(
        self, collectives: Collectives, flat: Tensor, spare: Tensor, this_round: _Round
    ) -> None:
        held = this_round.held
        collectives.transfer(
            [(peer, _part(flat, interval)) for peer, interval in this_round.given],
            [(peer, _part(flat, interval)) for peer, interval in this_round.from_own_block]
            + [
                (p, _part(spare, interval, held.start))
                for p, interval in this_round.from_other_block
            ],
        )
        pieces = {
            index: (_part(flat, part), _part(spare, part, held.start))
            for index, tensor in enumerate(self._tensors)
            if (part := _overlap(tensor, held))
        }
        order = -1 if this_round.is_second else 1
        table = flat.new_zeros((this_round.pairs, len(self._tensors), 3), dtype=torch.float64)
        for index, piece in pieces.items():
            table[this_round.pair, index] = products(*piece[::order])
        # One sum over all workers serves every pair of blocks, which thus need no group each.
        factors = coefficients(collectives.sum(table)).to(flat.dtype)
        for index, (own, other) in pieces.items():
            of_own, of_other = factors[this_round.pair, index].unbind()[::order]
            own.mul_(of_own).addcmul_(other, of_other)
