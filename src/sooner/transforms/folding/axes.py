"""What each axis of a tensor runs over, and how that survives a change of shape."""

import enum
from collections.abc import Hashable, Sequence
from typing import NamedTuple


class Unfoldable(Exception):
    """Its message says why a block has to run plain."""


class Role(enum.Enum):
    EXAMPLE = enum.auto()
    POSITION = enum.auto()
    # The positions that attention looks at: the block's own, and those of another sequence.
    KEY = enum.auto()
    MEMORY = enum.auto()


class Source(NamedTuple):
    """An axis of one of the block's arguments, whose role shows when it meets the activations."""

    argument: int
    dim: int


# The tag of an axis along which the block's own values vary, such as a table of positions.
OWN = "own"


class Factor(NamedTuple):
    """A reshape can merge several of these into one axis. An axis of size 1 has none."""

    size: int
    tags: frozenset[Hashable] = frozenset()

    @property
    def role(self) -> Role | None:
        return next((tag for tag in self.tags if isinstance(tag, Role)), None)


Axis = tuple[Factor, ...]


def axis(size: int, *tags: Hashable) -> Axis:
    return () if size == 1 else (Factor(size, frozenset(tags)),)


def tags_of(*axes: Axis) -> frozenset[Hashable]:
    return frozenset(tag for own in axes for factor in own for tag in factor.tags)


def roles_of(*axes: Axis) -> list[Role]:
    return [factor.role for own in axes for factor in own if factor.role]


def simplified(own: Axis) -> Axis:
    """Neighbouring features become one factor, so that heads can be split in any way."""
    merged: list[Factor] = []
    for factor in own:
        if merged and factor.tags <= {OWN} and merged[-1].tags == factor.tags:
            factor = Factor(merged.pop().size * factor.size, factor.tags)
        merged.append(factor)
    return tuple(merged)


def reshaped(axes: Sequence[Axis], shape: Sequence[int]) -> tuple[list[Axis], list[Factor]]:
    """The axes in a new shape, and the factors that had to be cut up for it."""
    pending = list(reversed(simplified(tuple(factor for own in axes for factor in own))))
    result, cut = [], []
    for size in shape:
        factors = []
        while size > 1:
            factor = pending.pop()
            if size % factor.size:
                while factor.size % size:
                    cut.append(factor)
                    following = pending.pop()
                    factor = Factor(factor.size * following.size, following.tags)
                cut.append(factor)
                left_over = frozenset([OWN] if factor.tags else [])
                if factor.size > size:
                    pending.append(Factor(factor.size // size, left_over))
                factor = Factor(size, left_over)
            factors.append(factor)
            size //= factor.size
        result.append(tuple(factors))
    return result, cut
