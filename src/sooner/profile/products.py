"""The matrix products, convolutions and attention of a trace, with the arithmetic of each."""

import math
from dataclasses import dataclass

from sooner.profile.trace import Op, Trace

ATTENTION = "scaled_dot_product_attention"
CONVOLUTION_NAMES = {f"conv{kind}{axes}d" for kind in ("", "_transpose") for axes in (1, 2, 3)}
_ADDING = {"addmm", "baddbmm", "addbmm", "addmv"}
_MATRIX_NAMES = {"linear", "matmul", "rmatmul", "mm", "bmm", "mv", "einsum", "tensordot", *_ADDING}
_MATRIX_NAMES |= {"bilinear", "inner", "linalg_vecdot", "linalg_multi_dot", "_sparse_mm"}


@dataclass(frozen=True)
class Product:
    # Those that the trace has seen made. A buffer is not among them.
    factors: list[Op]
    # The factor that comes from parameters alone, if there is one and another comes from the batch.
    weight: Op | None
    # The terms in each element of the result, and the result's features or channels.
    inner: int
    outputs: int
    multiplications: int

    @property
    def rows(self) -> int:
        return self.multiplications // max(1, self.inner * self.outputs)


def products_in(trace: Trace) -> dict[Op, Product]:
    names = {ATTENTION, *CONVOLUTION_NAMES, *_MATRIX_NAMES}
    return {op: _describe(op) for op in trace.ops if op.name in names}


def _describe(op: Op) -> Product:
    if op.name == ATTENTION:
        factors = op.inputs[:3]
        inner = 2 * factors[1].shape[-2] if len(factors) == 3 and factors[1].shape else 1
        return Product(factors, None, inner, op.shape[-1] if op.shape else 1, op.size * inner)
    factors = op.inputs[-2:] if op.name in _ADDING else op.inputs[:2]
    weights = [f for f in factors if f.from_weights and not f.from_input and len(f.shape) > 1]
    weight = weights[0] if len(weights) == 1 and len(factors) == 2 else None
    is_convolution = op.name in CONVOLUTION_NAMES and len(op.shape) > 1
    outputs = max(1, op.shape[1 if is_convolution else -1] if op.shape else 1)
    if weight is not None:
        inner = weight.size // outputs
    else:
        inner = math.prod(factors[0].shape[-1:]) if factors else 1
    return Product(factors, weight, inner, outputs, op.size * inner)
