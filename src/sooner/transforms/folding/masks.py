"""Proves which entries of which argument hide a key from attention.

A premise such as "argument 1 is False here" is followed through the block's operators. If it
ends in an attention weight of zero, whatever the activations are, then that value hides a key.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

# An additive mask hides a key at or below this, which covers the -10,000 of older models.
HIDDEN = -9000.0
# The same, after the mask has been scaled along with the scores.
_LOW = -1000.0


class Premise(NamedTuple):
    argument: int
    value: float

    def holds(self, mask: Tensor) -> Tensor:
        return mask <= HIDDEN if self.value == HIDDEN else mask == self.value


# Premises about a mask that the block makes itself: the key is later, or is the query itself.
LATER, ITSELF = Premise(-1, 0.0), Premise(-1, 1.0)
Known = dict[Premise, float]


def premises_about(argument: int, tensor: Tensor) -> Known:
    values = (0.0, 1.0, HIDDEN) if tensor.is_floating_point() else (0.0, 1.0)
    return {Premise(argument, value): value for value in values}


def premises_of_constant(tensor: Tensor) -> Known:
    if tensor.ndim < 2 or not tensor.shape[-1] == tensor.shape[-2] > 1 or tensor.is_complex():
        return {}
    later = tensor[..., torch.ones(tensor.shape[-2:], dtype=torch.bool).triu(1)]
    parts = {LATER: later, ITSELF: tensor.diagonal(0, -2, -1)}
    ranges = {premise: part.double().aminmax() for premise, part in parts.items()}
    return {key: float(high) for key, (low, high) in ranges.items() if low == high or high <= _LOW}


def is_low(value: float | None) -> bool:
    return value is not None and value <= _LOW


def outcome(
    name: str,
    premise: Premise,
    operands: Sequence[float | None],
    evaluate: Callable[[], Any],
) -> float | None:
    """An elementwise operator's result, where `None` is a value that is not known."""
    if name in ("eq", "ne") and premise.value == HIDDEN:
        return None  # it stands for a range of values
    if name in ("_to_copy", "clone", "native_dropout") and operands[0] == 0:
        return 0.0
    if name in ("where", "masked_fill"):
        order = (0, 1, 2) if name == "where" else (1, 2, 0)
        condition, chosen, other = (operands[index] for index in order)
        if condition is not None:
            return chosen if condition else other
        if chosen is None or other is None:
            return None
        return max(chosen, other) if chosen == other or is_low(max(chosen, other)) else None
    if None not in operands and name != "native_dropout":
        return float(evaluate())
    if name in ("mul", "bitwise_and", "logical_and") and 0 in operands:
        return 0.0
    if name in ("bitwise_or", "logical_or") and 1 in operands:
        return 1.0
    if name in ("add", "minimum"):
        return next(filter(is_low, operands), None)
    if name == "sub" and operands[1] is not None and is_low(-operands[1]):
        return -operands[1]
    return None
