"""What a call of one of torch's functions does, as far as its name and arguments tell."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

_IN_PLACE = {"setitem", "iadd", "isub", "imul", "itruediv", "idiv", "ipow", "imod", "ifloordiv"}
_IN_PLACE |= {"iand", "ior", "ixor", "ilshift", "irshift"}

# What tells nothing of a tensor's dtype, values or strides.
SHAPE_READERS = {"shape", "size", "dim", "ndim", "ndimension", "numel", "len", "device", "is_cuda"}
SHAPE_READERS |= {
    "get_device",
    "is_cpu",
    "is_mps",
    "is_xpu",
    "is_nested",
    "is_sparse",
    "layout",
    "requires_grad",
    "is_floating_point",
}


def name_of(function: Any) -> str:
    name: str = getattr(function, "__name__", "unknown")
    if name in ("__get__", "__set__"):  # a property, such as `Tensor.T`
        name = getattr(function.__self__, "__name__", name)
    return name[2:-2] if name.startswith("__") and name.endswith("__") else name


def memory_of(tensor: Tensor) -> int:
    """An identity for a tensor's memory, shared by its views. 0 for sparse and wrapper tensors."""
    try:
        return id(tensor.untyped_storage()) if not hasattr(tensor, "__tensor_flatten__") else 0
    except RuntimeError:
        return 0


def map_arguments(function: Callable[[Any], Any], kind: type, value: Any) -> Any:
    """`value` with `function` applied to each `kind` in it. Operators take no other containers."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, list | tuple):
        items = [map_arguments(function, kind, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if type(value) is dict:
        return {key: map_arguments(function, kind, item) for key, item in value.items()}
    if type(value) is slice:
        return slice(*map_arguments(function, kind, (value.start, value.stop, value.step)))
    return value


def operands_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    found: list[Tensor] = []
    map_arguments(found.append, Tensor, value)
    return found


def written_by(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """The operands that a call changes in place, apart from a norm's running statistics."""
    if name in ("embedding", "embedding_bag") and kwargs.get("max_norm") is not None:
        return operands_in(args[1])
    is_in_place = name in _IN_PLACE or (name.endswith("_") and name != "requires_grad_")
    if is_in_place or kwargs.get("inplace"):
        return operands_in(args[0] if args else kwargs.get("tensor"))
    return operands_in(kwargs["out"]) if "out" in kwargs else []
