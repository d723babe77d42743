"""Follows examples and positions through the operators of one call of a block.

Only an operator with a rule may touch the activations, and only masked attention may mix their
positions. So the verdict does not depend on the weights, or on the values of this batch.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from sooner.transforms.folding.axes import (
    OWN,
    Axis,
    Factor,
    Role,
    Source,
    Unfoldable,
    axis,
    roles_of,
    simplified,
    tags_of,
)
from sooner.transforms.folding.masks import ITSELF, Known, Premise


@dataclass(eq=False)
class Facts:
    """What is known of one tensor."""

    axes: list[Axis]
    # Whether it comes from the hidden states, in which padding may hold any values.
    is_activation: bool = False
    # Whether it comes from no argument at all.
    is_constant: bool = False
    known: Known = field(default_factory=dict)
    # The value of all its elements, if they are filled in alike.
    fill: float | None = None
    # It and the tensors that view the same memory. None for memory that is older than the call.
    views: list["Facts"] | None = None
    serial: int = 0


class Flow:
    """The facts about a call's tensors, and what they have shown so far."""

    def __init__(self) -> None:
        self.facts: Any = WeakIdKeyDictionary()
        self.serials = itertools.count(1)
        self.operator = ""
        # The roles that each axis of an argument, and the block's own values, have met.
        self.roles: dict[Hashable, set[Role | None]] = defaultdict(set)
        # Axes of arguments that were cut, merged or reduced, and so cannot be gathered.
        self.reworked: set[Source] = set()
        # For each kind of attention, the premises that hide a key wherever it occurs.
        self.hiding: dict[Role, set[Premise]] = {}
        # Counts the operators that are not the same function for every row.
        self.irregular = 0
        self.attentions = 0
        self.is_random = False
        # False as long as keys are hidden only by a Boolean mask of torch's own attention.
        self.has_finite_mask = False
        # The serials of the activations that operators have read, in order.
        self.read: list[int] = []

    def of(self, tensor: Tensor) -> Facts:
        facts: Facts | None = self.facts.get(tensor)
        if facts is None:
            return Facts([axis(size, OWN) for size in tensor.shape], is_constant=True)
        if facts.is_activation:
            self.read.append(facts.serial)
        return facts

    def note(self, tensor: Tensor, axes: Sequence[Axis], *origins: Facts) -> Facts:
        is_activation = any(origin.is_activation for origin in origins)
        axes = [
            own if math.prod(f.size for f in own) == size else self._blank(size, is_activation)
            for own, size in zip(axes, tensor.shape, strict=True)
        ]
        is_constant = all(origin.is_constant for origin in origins)
        facts = Facts(axes, is_activation, is_constant, serial=next(self.serials))
        facts.views = [facts]
        self.facts[tensor] = facts
        self.irregular += is_activation and not all(
            o.is_activation or o.is_constant for o in origins
        )
        return facts

    @staticmethod
    def _blank(size: int, is_activation: bool) -> Axis:
        return axis(size) if is_activation else axis(size, OWN)

    def consume(self, *axes: Axis) -> None:
        """For axes whose entries an operator mixes or picks from."""
        if roles := roles_of(*axes):
            what = "examples" if set(roles) == {Role.EXAMPLE} else "positions"
            raise Unfoldable(f"`{self.operator}` mixes or picks {what} outside of attention")
        self.reworked.update(tag for tag in tags_of(*axes) if isinstance(tag, Source))

    def aligned(self, operands: Sequence[tuple[Facts, Sequence[Axis]]]) -> list[Axis]:
        """The axes that result from broadcasting these."""
        is_activation = any(facts.is_activation for facts, _ in operands)
        result = []
        for dim in range(-max(len(axes) for _, axes in operands), 0):
            column = [(f, axes[dim]) for f, axes in operands if len(axes) >= -dim and axes[dim]]
            others = [own for facts, own in column if not facts.is_activation]
            if not is_activation:
                result.append(self._merged(others))
                continue
            active = [(f, simplified(own)) for f, own in column if f.is_activation]
            size = math.prod(factor.size for factor in column[0][1]) if column else 1
            result.append(self._common(active) if active else axis(size))
            for other in others:
                self.meet(result[-1], other)
        return result

    def _common(self, active: list[tuple[Facts, Axis]]) -> Axis:
        """Relative positions add terms to the scores that depend on the query or the key alone."""
        axes = [own for _, own in active]
        common = max(axes, key=lambda own: (Role.KEY in roles_of(own), len(roles_of(own))))
        for facts, own in active:
            is_key_term = common == axis(common[0].size, Role.KEY) and Role.KEY not in roles_of(
                *facts.axes
            )
            if own == common:
                continue
            if roles_of(own) and not (is_key_term and own == axis(own[0].size, Role.POSITION)):
                self.consume(*axes)
            self.meet(common, axis(math.prod(factor.size for factor in own), OWN))
        return common

    def meet(self, active: Axis, other: Axis) -> None:
        """An axis of the activations tells what the same axis of another tensor runs over."""
        self.irregular += bool(roles_of(active) and tags_of(other))
        if [factor.size for factor in active] == [factor.size for factor in other]:
            pairs = list(zip(active, other, strict=True))
        else:
            pairs = list(itertools.product(active, other))
        for mine, theirs in pairs:
            for tag in theirs.tags:
                self.roles[tag].add(mine.role)

    def _merged(self, axes: list[Axis]) -> Axis:
        axes = [own for own in axes if tags_of(own)] or axes[:1]
        if len({tuple(factor.size for factor in own) for own in axes}) > 1:
            return axis(math.prod(factor.size for factor in axes[0]), *tags_of(*axes))
        return tuple(Factor(same[0].size, tags_of(same)) for same in zip(*axes, strict=True))

    def attends(self, role: Role, hiding: set[Premise]) -> None:
        if role is Role.KEY and ITSELF in hiding:
            raise Unfoldable("its attention hides a position from itself")
        self.hiding[role] = self.hiding.get(role, hiding) & hiding
        self.irregular += 1
        self.attentions += 1

    def overwrite(self, old: Facts, new: Facts) -> None:
        """Brings the other views of a tensor up to date with a write."""
        assert old.views is not None
        others = [view for view in old.views if view is not old]
        if others and new.is_activation and not old.is_activation:
            raise Unfoldable(f"`{self.operator}` writes activations into a part of a tensor")
        for view in others:
            view.known, view.fill = {}, None
            view.is_constant &= new.is_constant
            if not view.is_activation:
                self.consume(*view.axes, *new.axes)
                view.axes = [axis(math.prod(f.size for f in own), OWN) for own in view.axes]
        old.views[:] = [*others, new]
        new.views = old.views


def scalar(value: float, like: Tensor) -> Tensor:
    return torch.tensor(value, dtype=torch.float64, device="cpu").to(like.dtype)
