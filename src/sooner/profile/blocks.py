"""Finds norm layers by their place in a block, from the shape of the graph around them."""

from collections.abc import Iterator

from torch import nn

from sooner._torch_private import is_batch_norm
from sooner.profile.trace import Op, Trace

_CONVOLUTION, _NORM, _ACTIVATION = "C", "N", "A"
_ACTIVATIONS = {
    *("relu", "relu6", "hardtanh", "leaky_relu", "prelu"),
    *("elu", "gelu", "silu", "mish", "hardswish"),
}
_UNCHANGED = {"contiguous", "clone", "to", "float", "type", "pad"}
_BROADCASTS = {"view", "reshape", "unsqueeze", "expand", "expand_as"}
# More operators than any block has; the bound keeps the search linear in the model's size.
_LONGEST_PATH = 40


def removable_norms(trace: Trace) -> list[nn.Module]:
    """In execution order. A layer that runs in several places must be removable in all."""
    removable: set[Op] = set()
    for op in trace.ops:
        if _is_addition(op):
            removable.update(_in_residual_block(op))
        elif _kind(op) == _NORM and (_expands_inverted_residual(op) or _reads_concatenation(op)):
            removable.add(op)
    verdicts: dict[nn.Module, bool] = {}
    for op in trace.ops:
        if is_batch_norm(op.module) and op.from_input:
            # A subclass that computes more than the normalization cannot become the identity.
            harmless = op in removable or _plain_name(op) in _UNCHANGED
            verdicts[op.module] = verdicts.get(op.module, True) and harmless
    matched = {op.module for op in removable}
    return [module for module, verdict in verdicts.items() if verdict and module in matched]


def branch_scales(trace: Trace) -> list[nn.Parameter]:
    """The scale of each BatchNorm layer that ends a residual branch."""
    scales = []
    for op in filter(_is_addition, trace.ops):
        _, branch = _sides_of(op)
        if _pattern(branch).count(_CONVOLUTION) > 1 and _kind(branch[-1]) == _NORM:
            scales += [s.parameter for s in branch[-1].inputs if s.parameter is not None][:1]
    return list(dict.fromkeys(scales))


def _sides_of(addition: Op) -> tuple[list[Op], list[Op]]:
    """The layers on the shortcut and on the branch that meet here. Empty if there are none."""
    if len(addition.activations) != 2:
        return [], []
    left, right = (list(_path_back(op)) for op in addition.activations)
    fork = next((op for op in left if op in right), None)
    if fork is None:
        return [], []
    sides = [[op for op in side[: side.index(fork)][::-1] if _kind(op)] for side in (left, right)]
    shortcut, branch = sorted(sides, key=len)
    return shortcut, branch


def _in_residual_block(addition: Op) -> list[Op]:
    """Every norm of a basic or bottleneck block but the one before its addition."""
    shortcut, branch = _sides_of(addition)
    if _pattern(shortcut) not in ("", "C", "CN") or _pattern(branch) not in ("CNACN", "CNACNACN"):
        return []
    if any(_is_depthwise(op) for op in branch if _kind(op) == _CONVOLUTION):
        return []
    return [op for op in branch[:-1] + shortcut if _kind(op) == _NORM]


def _expands_inverted_residual(norm: Op) -> bool:
    """A 1×1 widening, then a depthwise convolution, then a projection without an activation."""
    expansion = _source(norm)
    if expansion is None or not _is_pointwise(expansion) or not expansion.activations:
        return False
    source = expansion.activations[0]
    if source.name == "input" or expansion.shape[1] <= source.shape[1]:
        return False
    rest = [op for op in _path_forward(norm) if _kind(op)][:7]
    pattern = _pattern(rest)
    return (
        pattern.startswith("ACNACN")
        and not pattern.startswith("ACNACNA")
        and _is_depthwise(rest[1])
        and _is_pointwise(rest[4])
    )


def _reads_concatenation(norm: Op) -> bool:
    source = _source(norm)
    if source is None or source.name not in ("cat", "concat", "concatenate"):
        return False
    following = (op for op in _path_forward(norm) if not _changes_nothing(op))
    return len(source.activations) > 1 and _pattern(list(following)[:2]) == "AC"


def _source(op: Op) -> Op | None:
    """What produced the input of `op`, past operators that change nothing."""
    earlier = (other for other in _path_back(op) if other is not op)
    return next((other for other in earlier if not _changes_nothing(other)), None)


def _main_input(op: Op) -> Op | None:
    """The one input that carries the signal, as opposed to a gate or a drop-path mask."""
    inputs = op.activations
    if len(inputs) == 2 and _plain_name(op) in ("mul", "imul"):
        inputs = [source for source in inputs if source.shape == op.shape and not _is_gate(source)]
    return inputs[0] if len(inputs) == 1 else None


def _is_gate(op: Op) -> bool:
    while op.name in _BROADCASTS and op.inputs:
        op = op.inputs[0]
    return _plain_name(op) in ("sigmoid", "hardsigmoid")


def _path_back(start: Op) -> Iterator[Op]:
    op: Op | None = start
    for _ in range(_LONGEST_PATH):
        if op is None:
            return
        yield op
        op = _main_input(op)


def _path_forward(op: Op) -> Iterator[Op]:
    for _ in range(_LONGEST_PATH):
        users = [user for user in op.users if _main_input(user) is op]
        if len(users) > 1:
            # Side branches, such as squeeze-and-excitation, return through a multiplication.
            users = [user for user in users if _plain_name(user) in ("mul", "imul")]
        if len(users) != 1:
            return
        op = users[0]
        yield op


def _plain_name(op: Op) -> str:
    return op.name.removesuffix("_")


def _is_addition(op: Op) -> bool:
    return _plain_name(op) in ("add", "iadd")


def _changes_nothing(op: Op) -> bool:
    return _plain_name(op) in _UNCHANGED or "dropout" in op.name


def _kind(op: Op) -> str:
    if op.name in ("conv1d", "conv2d", "conv3d"):
        return _CONVOLUTION
    if op.name == "batch_norm":
        return _NORM
    return _ACTIVATION if _plain_name(op) in _ACTIVATIONS else ""


def _pattern(ops: list[Op]) -> str:
    return "".join(_kind(op) or "?" for op in ops)


def _kernel_shape(convolution: Op) -> tuple[int, ...]:
    return next((op.shape for op in convolution.inputs[1:2]), ())


def _is_depthwise(convolution: Op) -> bool:
    return _kernel_shape(convolution)[1:2] == (1,) and convolution.inputs[0].shape[1] > 1


def _is_pointwise(op: Op) -> bool:
    return _kind(op) == _CONVOLUTION and set(_kernel_shape(op)[2:]) == {1}
