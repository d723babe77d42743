"""Finds where feature maps can be channels-last without the model's own code noticing."""

from collections import defaultdict
from collections.abc import Collection

from torch import nn

from sooner.profile.code import is_torchs_own, names_in, sets_attributes
from sooner.profile.operators import SHAPE_READERS
from sooner.profile.profile import Profile
from sooner.profile.trace import Op

LAYERS = (nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_CONVOLUTIONS = {"conv2d", "conv3d", "conv_transpose2d", "conv_transpose3d"}
_SPATIAL = ("max_pool", "avg_pool", "adaptive_avg_pool", "adaptive_max_pool", "dropout")
# Their results have the layout of their operands, and the same values in any.
_KEEPING = {*_CONVOLUTIONS, "batch_norm", "group_norm", "interpolate", "cat", "pad", "clone"}
_KEEPING |= {"relu", "relu6", "leaky_relu", "prelu", "gelu", "silu", "mish", "elu", "selu", "celu"}
_KEEPING |= {"hardswish", "hardtanh", "hardsigmoid", "sigmoid", "tanh", "softplus", "clamp"}
_KEEPING |= {"add", "sub", "mul", "div", "truediv", "neg", "pow", "abs", "exp", "sqrt", "rsqrt"}
_KEEPING |= {"iadd", "isub", "imul", "radd", "rsub", "rmul", "float", "to", "detach", "dropout"}
_KEEPING |= {f"{kind}{axes}d" for kind in _SPATIAL for axes in (2, 3)} | {"pixel_shuffle"}
# Their results have other strides than in plain PyTorch, but need not be channels-last.
_PASSING = {"permute", "transpose", "getitem", "chunk", "split", "unsqueeze", "squeeze", "expand"}
_PASSING |= {"where", "zeros_like", "type_as", "expand_as"}
# Their results are laid out as in plain PyTorch.
_ENDING = {"linear", "layer_norm", "instance_norm", "new_empty", "new_zeros", "mean", "sum", "amax"}
# What these do depends on strides: a write to the result of `reshape` may or may not go through.
_STRIDED = {"view", "view_as", "reshape", "reshape_as", "flatten", "ravel", "contiguous"}
_STRIDED |= {"as_strided", "is_contiguous", "data_ptr", "numpy", "untyped_storage"}


def find_edges(
    profile: Profile, unsafe: Collection[nn.Module]
) -> tuple[set[nn.Module], set[nn.Module], float]:
    """The layers that convert their input, those that convert their result back, and the share of
    the convolutions whose results stay channels-last. `unsafe` modules convolve channels-first."""
    plain, exits = _needed_plain(profile, unsafe)
    entries: set[nn.Module] = set()
    surely: set[Op] = set()
    possibly: set[Op] = set()
    reached: set[nn.Module] = set()
    convolutions = [op for op in profile.trace.ops if op.name in _CONVOLUTIONS]
    for op in profile.trace.ops:
        name, maps = op.name.rstrip("_"), [source for source in op.inputs if _is_map(source)]
        is_sure = bool(maps) and surely.issuperset(maps) and name in _KEEPING
        is_possible = name not in _ENDING and not possibly.isdisjoint(op.inputs)
        if name in _CONVOLUTIONS and op.module in unsafe:
            continue
        is_layer = (
            name in _CONVOLUTIONS and isinstance(op.module, LAYERS) and is_torchs_own(op.module)
        )
        if is_layer and not is_sure and op not in plain:
            entries.add(op.module)
        is_entry = is_layer and op.module in entries
        if (is_possible or is_entry) and op.module in exits and op in op.call.outputs:
            reached.add(op.module)
        elif (is_possible or is_entry) and _has_layout(op):
            possibly.add(op)
            surely.update([op] * (is_sure or is_entry))
    return entries, reached, sum(op in possibly for op in convolutions) / max(1, len(convolutions))


def _has_layout(op: Op) -> bool:
    """With one pixel, both layouts are the same."""
    return len(op.shape) > 1 and (len(op.shape) < 4 or set(op.shape[2:]) != {1})


def _is_map(op: Op) -> bool:
    return op.from_input and len(op.shape) > 3 and _has_layout(op)


def _needed_plain(
    profile: Profile, unsafe: Collection[nn.Module]
) -> tuple[set[Op], set[nn.Module]]:
    """The results that must be laid out as ever, and the layers that can see to that."""
    trace, opaque = profile.trace, _opaque_modules(profile)
    plain = profile.exposed | {op for op in trace.ops if op.readers - SHAPE_READERS - {"dtype"}}
    for call in trace.calls:
        if call.module in opaque or (call.parent is not None and call.parent.module in opaque):
            plain.update(call.inputs if call.module in opaque else (), call.outputs)
    exits: set[nn.Module] = set()
    for op in reversed(trace.ops):
        name, is_needed = op.name.rstrip("_"), op in plain and _has_layout(op)
        is_known = name in _KEEPING or name in _PASSING or name in _ENDING
        is_unsafe = name in _CONVOLUTIONS and op.module in unsafe
        if not is_known or op.is_custom or (is_unsafe and not isinstance(op.module, LAYERS)):
            plain.update(op.inputs)
        elif is_needed and _can_convert(op):
            exits.add(op.module)
        elif is_needed and name not in _ENDING and not is_unsafe:
            plain.update(op.inputs)
    return plain, exits


def _can_convert(op: Op) -> bool:
    """Whether it is the fresh result of one of torch's layers, which nothing else has seen yet."""
    is_leaf = is_torchs_own(op.module) and next(op.module.children(), None) is None
    return is_leaf and op.call.outputs == [op] and not op.is_alias and len(op.shape) > 3


def _opaque_modules(profile: Profile) -> set[nn.Module]:
    """Those that may, on a branch that was not seen, depend on strides or keep a feature map."""
    seen: dict[nn.Module, set[str]] = defaultdict(set)
    for op in profile.trace.ops:
        seen[op.module].add(op.name)
    called = {call.module for call in profile.trace.calls}

    def is_opaque(module: nn.Module, names: Collection[str]) -> bool:
        unseen = (names_in(module) & _STRIDED) - {*names, *dict(module.named_children())}
        return sets_attributes(module) or bool(unseen)

    def has_opaque_idler(module: nn.Module) -> bool:
        return any(is_opaque(idler, ()) for idler in _idlers(module, called))

    return {m for m in called if is_opaque(m, seen[m]) or has_opaque_idler(m)}


def _idlers(module: nn.Module, called: Collection[nn.Module]) -> list[nn.Module]:
    idle = [child for child in module.children() if child not in called]
    return idle + [inner for child in idle for inner in _idlers(child, called)]
