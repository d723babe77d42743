"""Finds low-rank adapters by what the model computes, whichever library has added them."""

from collections import Counter
from typing import NamedTuple

from torch import nn

from sooner.profile.trace import Trace
from sooner.profile.weights import linear_maps

# What may stand between the two products.
_SCALINGS = {"mul", "rmul", "div", "truediv", "to", "type", "type_as", "dropout"}


class Adapter(NamedTuple):
    down: nn.Parameter
    up: nn.Parameter
    # In each factor, the axis that runs over the rank.
    rank_axes: tuple[int, int]


def adapters_in(trace: Trace) -> list[Adapter]:
    """Two matrices that are applied in a row, with at most half as many features between them."""
    maps = {
        op: (weight, axis)
        for op, weight, axis in linear_maps(trace)
        if weight.dim() == 2 and op.name != "embedding" and op.from_input
    }
    found = {}
    for op, (down, axis) in maps.items():
        while len(op.users) == 1 and op.users[0].name in _SCALINGS and len(op.users[0].inputs) == 1:
            op = op.users[0]
        if len(op.users) == 1 and op.users[0] in maps:
            up, other = maps[op.users[0]]
            rank, features = down.shape[axis], min(down.shape[1 - axis], up.shape[other])
            if up.shape[1 - other] == rank and 2 * rank <= features:
                found[down, up] = Adapter(down, up, (axis, 1 - other))
    partners = Counter(factor for pair in found for factor in pair)
    return [own for own in found.values() if partners[own.down] == partners[own.up] == 1]
