"""What each weight does in the network: embedding, first layer, hidden matrix or head."""

import math
from dataclasses import dataclass

from torch import nn

from sooner.profile.trace import Op, Trace
from sooner.profile.weights import linear_maps

_CHANNEL_NORMS = {"batch_norm", "group_norm", "instance_norm"}
_TOKEN_NORMS = {"layer_norm", "rms_norm"}
_RESHAPES = {"view", "reshape", "permute", "transpose", "unflatten", "unsqueeze", "squeeze"}
_RESHAPES |= {"contiguous", "flatten", "rearrange", "to"}
_SPLITS = {"split", "chunk", "unbind", "getitem", "tensor_split", "narrow", "select"}
_LOOKUPS = {"embedding", "embedding_bag"}
_SUMS = {"add", "iadd", "add_"}
_LEAST_POSITIONS = 8


@dataclass
class Weight:
    """A parameter that the model uses as a linear map or a lookup table."""

    output_axis: int
    is_embedding: bool = False
    # No other weight comes before it, or after it.
    is_first: bool = False
    is_head: bool = False
    # Its output goes straight into a norm, so its own scale has no effect.
    is_normalized: bool = True
    # 3 for the query, key and value projections in one tensor.
    blocks: int = 1
    flops: int = 0

    @property
    def is_hidden(self) -> bool:
        return not (self.is_embedding or self.is_first or self.is_head)


def weights_in(trace: Trace) -> dict[nn.Parameter, Weight]:
    """In execution order. A weight with several uses gets every role that one of them has."""
    uses = list(linear_maps(trace))
    weighted = {op for op, _, _ in uses} | {op for op in trace.ops if _holds_matrix(op)}
    after_weights, before_weights = set(), set()
    for op in trace.ops:
        if any(source in weighted or source in after_weights for source in op.inputs):
            after_weights.add(op)
    for op in reversed(trace.ops):
        if any(user in weighted or user in before_weights for user in op.users):
            before_weights.add(op)

    weights: dict[nn.Parameter, Weight] = {}
    for op, parameter, axis in uses:
        weight = weights.setdefault(parameter, Weight(axis))
        outputs = parameter.shape[axis]
        inputs = parameter.numel() // max(outputs, 1)
        weight.is_embedding |= op.name in _LOOKUPS
        weight.is_first |= op not in after_weights
        weight.is_head |= op not in before_weights
        weight.is_normalized &= len(op.users) == 1 and op.users[0].name in _CHANNEL_NORMS
        if op.name not in _LOOKUPS:
            weight.flops += 2 * math.prod(op.shape) * inputs
        if outputs == 3 * inputs and _is_split(op):
            weight.blocks = 3
    return weights


def norm_layers(trace: Trace) -> list[list[nn.Parameter]]:
    """The parameters of each norm layer: its scale, then its shift if it has one."""
    norms = [op for op in trace.ops if op.name in _CHANNEL_NORMS | _TOKEN_NORMS]
    layers = ([s.parameter for s in op.inputs if s.parameter is not None] for op in norms)
    return list({layer[0]: layer for layer in layers if layer}.values())


def normalized_embeddings(trace: Trace) -> list[nn.Parameter]:
    """Tables whose rows are summed with learnt values alone, and then normalized."""
    lookups = [(op, weight) for op, weight, _ in linear_maps(trace) if op.name == "embedding"]
    return list(dict.fromkeys(weight for op, weight in lookups if _sums_into_norm(op)))


def position_tables(trace: Trace) -> list[nn.Parameter]:
    """Normalized embeddings that give a row to each place of a sequence, whatever it holds."""
    tables = [
        table
        for op, table, _ in linear_maps(trace)
        if op.name == "embedding" and not op.from_input and _sums_into_norm(op)
        # A table of segments is looked up in the same way, but has too few rows.
        if len(table) >= max(_LEAST_POSITIONS, math.prod(op.shape[-2:-1]))
        if _is_added_to_input(op)
    ]
    return list(dict.fromkeys(tables))


def _is_added_to_input(op: Op) -> bool:
    while len(op.users) == 1 and op.users[0].name in _RESHAPES:
        op = op.users[0]
    return any(user.name in _SUMS and user.from_input for user in op.users)


def _sums_into_norm(op: Op) -> bool:
    while not any(user.name in _TOKEN_NORMS for user in op.users):
        if len(op.users) != 1:
            return False
        op = op.users[0]
        # An addition with one traced input adds a fixed table, which would drown smaller rows.
        is_learnt_sum = op.name in _SUMS and len(op.inputs) == 2
        if not (is_learnt_sum or op.name in _RESHAPES or op.name == "dropout"):
            return False
    return True


def _holds_matrix(op: Op) -> bool:
    """Grouped convolutions and recurrent layers are weights too, though no plain matrices."""
    return op.from_input and any(s.parameter is not None and len(s.shape) > 1 for s in op.inputs)


def _is_split(op: Op) -> bool:
    while len(op.users) == 1 and op.users[0].name in _RESHAPES:
        op = op.users[0]
    return bool(op.users) and all(user.name in _SPLITS for user in op.users)
