"""The two ways for a block to leave rows out, and the choice between them.

Folded, the whole block runs on rows that several examples share. Otherwise the block keeps its
shapes, and only those of its parts that work row by row get fewer rows.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sooner.transforms.folding.anatomy import Anatomy
from sooner.transforms.folding.layout import Layout, layout_of
from sooner.transforms.folding.outline import flatten, unflatten
from sooner.transforms.folding.packing import Packing, Shelves, in_one_row, rounded
from sooner.transforms.stand_in import unrecorded

# Rough costs in multiplications, for each feature: of a row's norms and activations, of moving
# it into a part and out, and of a pair of positions in attention.
_ROW, _MOVE, _PAIR = 800, 100, 8


@dataclass(eq=False)
class Route:
    anatomy: Anatomy
    layout: Layout
    folded: Packing | None = None
    # By the names of the parts.
    parts: dict[str, Packing] = field(default_factory=dict)
    # Estimates, in multiplications.
    cost: float = 0.0
    plain_cost: float = 0.0

    def run(
        self,
        forward: Callable[..., Any],
        outline: Hashable,
        tensors: list[Tensor],
        gathered: dict[int, Tensor],
    ) -> tuple[Hashable, list[Tensor]]:
        """`gathered` keeps the folded arguments, which the next block will get too."""
        anatomy, folded, given = self.anatomy, self.folded, list(tensors)
        if folded is not None:
            assert anatomy.masks
            given[anatomy.stream] = folded.pack(tensors[anatomy.stream], anatomy.is_time_first)
            premise = anatomy.masks[0].premise
            for index, dims in anatomy.arguments.items():
                if index not in gathered:
                    with unrecorded():
                        own = premise if index == premise.argument else None
                        gathered[index] = folded.gather(tensors[index], dims, own)
                given[index] = gathered[index]
        args, kwargs = unflatten(outline, given)
        outputs: list[Tensor] = []
        result = flatten(forward(*args, **kwargs), outputs)
        if folded is not None:
            outputs[anatomy.result] = folded.unpack(outputs[anatomy.result], anatomy.is_time_first)
            for index, dims in anatomy.by_products.items():
                sizes = dict(zip(dims, (*folded.batch_shape, folded.batch_shape[1]), strict=True))
                shape = [sizes.get(dim, size) for dim, size in enumerate(outputs[index].shape)]
                outputs[index] = outputs[index].flatten()[0].expand(shape)
            for index, argument in anatomy.handed_on.items():
                outputs[index] = tensors[argument]
        return result, outputs

    def only_at(self, positions: list[int], device: torch.device) -> "Route":
        """For a last block, of which nothing reads other positions."""
        is_read = np.zeros_like(self.layout.missing)
        is_read[:, [own for own in positions if -is_read.shape[1] <= own < is_read.shape[1]]] = True
        is_read &= ~self.layout.missing
        late = [part.name for part in self.anatomy.parts if part.is_after_attention]
        if self.layout.shares or not late or not is_read.any():
            return self
        needed = is_read
        if self.folded is not None:
            needed = np.zeros(self.folded.shape, bool)
            needed.flat[self.folded.slots[is_read]] = True
        parts = self.parts | dict.fromkeys(late, in_one_row(layout_of(needed), device))
        return Route(
            self.anatomy, layout_of(is_read), self.folded, parts, self.cost, self.plain_cost
        )


def folded_route(anatomy: Anatomy, layout: Layout, stream: Tensor) -> Route:
    width, shelves, options = stream.shape[2], Shelves(layout), []
    for count in shelves.row_counts():
        length, rows = shelves.fill(count)
        length = rounded(length, stream.device)
        cost = count * length * (anatomy.weights + width * (_ROW + _PAIR * length))
        options.append((cost, length, rows))
    cost, length, rows = min(options, key=lambda option: option[0])
    return Route(anatomy, layout, shelves.packing(rows, length, stream.device), cost=cost)


def route_in_parts(
    anatomy: Anatomy, layout: Layout, stream: Tensor, memory: Layout | None
) -> Route:
    route, width = Route(anatomy, layout), stream.shape[2]
    route.cost = _plain_cost(anatomy, layout, width)
    for reads_memory, own in ((False, layout), (True, memory)):
        if own is None or not own.computed.any():
            continue
        spared = own.owners.size - int(own.computed.sum())
        gains = {
            part.name: spared * part.weights - own.owners.size * width * _MOVE
            for part in anatomy.parts
            if part.reads_memory == reads_memory
        }
        # Narrow models would have no part that repays its moves, and may still be asked to fold.
        chosen = [name for name, gain in gains.items() if gain > 0] or list(gains)
        if spared and chosen:
            route.parts |= dict.fromkeys(chosen, in_one_row(own, stream.device))
            route.cost -= sum(gains[name] for name in chosen)
    return route


def _plain_cost(anatomy: Anatomy, layout: Layout, width: int) -> float:
    length = layout.owners.shape[1]
    return float(layout.owners.size * (anatomy.weights + width * (_ROW + _PAIR * length)))


def best_route(
    anatomy: Anatomy, layout: Layout, stream: Tensor, memory: Layout | None, needs_all: bool
) -> Route:
    """With `needs_all`, nothing can be left for later, as a folded block's by-products are."""
    route = route_in_parts(anatomy, layout, stream, memory)
    has_room = layout.computed.any() and not layout.computed.all() and not layout.has_blind
    if anatomy.can_fold and has_room and not (needs_all and anatomy.by_products):
        route = min(folded_route(anatomy, layout, stream), route, key=lambda own: own.cost)
    route.plain_cost = _plain_cost(anatomy, layout, stream.shape[2])
    return route
