"""The operators that need float32, whatever the weights are."""

from collections import Counter
from collections.abc import Mapping

import torch

from sooner.profile.products import ATTENTION, Product
from sooner.profile.profile import Profile
from sooner.profile.trace import Op, Trace

# Narrower products gain nothing from 16 bits.
_LEAST_SIDE = 16
# A weight that is used more often belongs to a recurrence, in which errors pile up.
_MOST_USES = 32
_CLASS_LOSSES = {"cross_entropy", "log_softmax"}
_PERIODIC = {"sin", "cos", "tan", "polar"}
# These sum many terms in their input's dtype, lack a 16-bit kernel, or refuse autocast.
_EXACTING = {"lstm", "gru", "rnn_tanh", "rnn_relu", "lstm_cell", "gru_cell", "grad", "cdist"}
_EXACTING |= {"binary_cross_entropy", "cumsum", "cumprod", "logcumsumexp", "grid_sample"}
_EXACTING |= {"scatter_add", "scatter_reduce", "index_add", "index_reduce", "segment_reduce"}
_EXACTING |= {"view_as_complex", "complex", "stft", "istft", "_sparse_mm"}
# Made in the dtype of an activation, their positions would be rounded.
_RANGES = {"arange", "linspace", "logspace"}
_DATA_READERS = {"numpy", "array", "data_ptr", "register_hook", "retain_grad"}


def is_wide(op: Op, product: Product) -> bool:
    """Whether it is worth lowering. A depthwise convolution is not."""
    if op.name == ATTENTION or product.weight is None:
        return op.name == ATTENTION
    return min(product.inner, product.outputs) >= _LEAST_SIDE and min(product.weight.shape[:2]) > 1


def sensitive_operators(profile: Profile) -> set[Op]:
    trace, products = profile.trace, profile.products
    found = {op for op in trace.ops if _is_exacting(op)}
    found |= {op for op, product in products.items() if _reads_raw_numbers(product)}
    found |= _output_layers(trace, products) | _angles(trace, products)
    uses: Counter[Op | None] = Counter(
        p.weight for p in products.values() if p.weight and p.weight.parameter is not None
    )
    return found | {op for op, product in products.items() if uses[product.weight] > _MOST_USES}


def _is_exacting(op: Op) -> bool:
    name = op.name.rstrip("_")
    is_known = name in _EXACTING or name in _PERIODIC or name.startswith(("fft_", "linalg_s"))
    is_numeric = op.dtype.is_floating_point or op.dtype.is_complex
    has_own_dtype = is_numeric and (op.dtype != torch.float32 or op.in_autocast_block)
    is_read = not op.readers.isdisjoint(_DATA_READERS)
    return (
        op.is_custom or has_own_dtype or (is_numeric and (is_known or is_read or name in _RANGES))
    )


def _reads_raw_numbers(product: Product) -> bool:
    """Inputs, positions and constants may differ only in their last digits."""
    return len(product.factors) < 2 or not all(factor.from_weights for factor in product.factors)


def _output_layers(trace: Trace, products: Mapping[Op, Product]) -> set[Op]:
    """The last products with a weight, unless they score classes or words."""
    weighted = {op for op, product in products.items() if product.weight is not None}
    hidden: set[Op] = set()
    for op in reversed(trace.ops):
        if any(user in weighted or user in hidden for user in op.users):
            hidden.add(op)
    tables = (source for op in trace.ops if op.name == "embedding" for source in op.inputs[1:])
    vocabularies = {table.shape[0] for table in tables if table.shape[0] > table.shape[-1]}
    last = (op for op in products if op not in hidden and op.from_input)
    return {op for op in last if not (products[op].outputs in vocabularies or _scores_classes(op))}


def _scores_classes(op: Op) -> bool:
    """Whether the model itself passes the result on to a loss over classes."""
    level = [op]
    for _ in range(6):  # past casts, slices and reshapes
        level = [user for source in level for user in source.users]
        if any(user.name in _CLASS_LOSSES for user in level):
            return True
    return False


def _angles(trace: Trace, products: Mapping[Op, Product]) -> set[Op]:
    """The products whose results go into a sine."""
    leads_there: set[Op] = set()
    for op in reversed(trace.ops):
        if op.name in _PERIODIC or (op in leads_there and op not in products):
            leads_there.update(op.inputs)
    return leads_there & products.keys()
