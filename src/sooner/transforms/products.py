"""Finds the large products with a weight in them, and runs just those in a lower precision."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sooner._versions import open_multi_head_attention
from sooner.profile.trace import Op, Trace
from sooner.transforms.cast_weight import cast_of

# Runs a function of float32 tensors in the lower precision, and returns float32.
Lower = Callable[[Callable[..., Tensor], Sequence[Any], dict[str, Any]], Tensor]

ATTENTION = "scaled_dot_product_attention"
_CONVOLUTIONS = [f"conv{kind}{axes}d" for kind in ("", "_transpose") for axes in (1, 2, 3)]
_NAMES: dict[Any, str] = {
    F.linear: "linear",
    F.scaled_dot_product_attention: ATTENTION,
    **{getattr(torch, name): name for name in _CONVOLUTIONS},
    **{getattr(home, name): name for home in (torch, Tensor) for name in ("matmul", "mm", "addmm")},
    Tensor.__matmul__: "matmul",
}
# Narrower weights gain nothing, and are where positions, times and angles enter a model.
_LEAST_SIDE = 16
_CLASS_LOSSES = {"cross_entropy", "log_softmax"}


@dataclass(frozen=True)
class Products:
    # For each module, the products of its own code: the operator's name and the weight's shape.
    by_module: dict[nn.Module, set[tuple[str, tuple[int, ...]]]]
    # Of the arithmetic in all products with a weight, and in attention.
    share: float


def products_to_lower(trace: Trace) -> Products:
    """Not a layer that reads raw inputs, nor an output layer unless it scores classes or words."""
    weights = {op: weight for op in trace.ops if (weight := _weight_of(op)) is not None}
    has_later_weight: set[Op] = set()
    for op in reversed(trace.ops):
        if any(user in weights or user in has_later_weight for user in op.users):
            has_later_weight.add(op)
    tables = (s for op in trace.ops if op.name == "embedding" for s in op.inputs[1:])
    vocabularies = {table.shape[0] for table in tables if table.shape[0] > table.shape[-1]}
    by_module, flops = defaultdict(set), {True: 0, False: 0}
    for op in trace.ops:
        if op.name == ATTENTION and len(op.inputs) >= 3:
            shape: tuple[int, ...] = ()
            is_lowered, inner = True, 2 * op.inputs[1].shape[-2]
        elif op in weights and op.shape:
            shape = tuple(weights[op].shape)
            outputs = op.shape[1 if op.name.startswith("conv") and len(op.shape) > 1 else -1]
            inner = math.prod(shape) // max(outputs, 1)
            is_hidden = op in has_later_weight or outputs in vocabularies or _scores_classes(op)
            is_large = min(inner, outputs) >= _LEAST_SIDE and min(shape[:2]) > 1
            reads_features = all(
                source.from_weights for source in _factors(op) if source.from_input
            )
            is_lowered = is_hidden and is_large and reads_features
        else:
            continue
        is_lowered &= not op.in_autocast_block  # the model's own code has settled the precision
        flops[is_lowered] += math.prod(op.shape) * inner
        if is_lowered:
            by_module[op.module].add((op.name, shape))
    return Products(dict(by_module), flops[True] / max(1, sum(flops.values())))


def _factors(op: Op) -> list[Op]:
    return op.inputs[-2:] if op.name == "addmm" else op.inputs[:2]


def _weight_of(op: Op) -> Op | None:
    """The factor that comes from parameters alone, if the other one comes from the batch."""
    if op.name not in _NAMES.values() or op.name == ATTENTION or len(_factors(op)) < 2:
        return None
    features, weight = _factors(op)
    is_weight = weight.from_weights and not weight.from_input and len(weight.shape) > 1
    return weight if is_weight and features.from_input else None


def _scores_classes(op: Op) -> bool:
    """Whether the model itself passes the result on to a loss over classes."""
    level = [op]
    for _ in range(6):  # past casts, slices and reshapes
        level = [user for source in level for user in source.users]
        if any(user.name in _CLASS_LOSSES for user in level):
            return True
    return False


class LoweredProducts(TorchFunctionMode):
    """Each of `products` takes float32 and gives float32, so no other code sees the difference."""

    def __init__(self, products: set[tuple[str, tuple[int, ...]]], lower: Lower) -> None:
        super().__init__()
        self.products, self.lower = products, lower

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.multi_head_attention_forward:
            with self:  # its own products would be out of this mode's sight
                return open_multi_head_attention(*args, **kwargs)
        name = _NAMES.get(func)
        place = 2 if name == "addmm" else 1
        if name is None or len(args) <= place or "out" in kwargs:
            return func(*args, **kwargs)
        features, weight = args[place - 1], args[place]
        is_plain = all(_is_dense_float32(tensor) for tensor in (features, weight))
        if is_plain and (name, () if name == ATTENTION else tuple(weight.shape)) in self.products:
            return self.lower(func, args, kwargs)
        return func(*args, **kwargs)


def _is_dense_float32(value: Any) -> bool:
    is_float32 = isinstance(value, Tensor) and value.dtype == torch.float32
    return is_float32 and value.layout == torch.strided and not value.is_nested


def in_dtype(
    dtype: torch.dtype, function: Callable[..., Tensor], args: Sequence[Any], kwargs: dict[str, Any]
) -> Tensor:
    """A `Lower`, once `dtype` is bound."""

    def cast(value: Any) -> Any:
        return cast_of(value, dtype).to(dtype) if _is_dense_float32(value) else value

    if function is F.scaled_dot_product_attention:
        mask = args[3] if len(args) > 3 else kwargs.get("attn_mask")
        if mask is not None and mask.is_floating_point():
            # The lowest float32 would round to minus infinity, and a fully masked row would change.
            mask = torch.where(mask.isinf(), mask, mask.clamp(min=torch.finfo(dtype).min))
            args, kwargs = (
                ((*args[:3], mask, *args[4:]), kwargs)
                if len(args) > 3
                else (args, {**kwargs, "attn_mask": mask})
            )
    return function(*map(cast, args), **{key: cast(v) for key, v in kwargs.items()}).float()
