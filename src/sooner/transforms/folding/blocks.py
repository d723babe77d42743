"""Finds the blocks that may be folded and the heads that may wait, by what they compute."""

import functools
import math
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from torch import nn

from sooner.profile.profile import Profile
from sooner.profile.trace import Op, Trace


def attention_blocks(model: nn.Module, trace: Trace) -> list[list[str]]:
    """The outermost members of a stack that hold attention, grouped by their operators."""
    attending, embedding, called = set(), set(), set(trace.timeline)
    for op in trace.ops:
        if op.from_input and op.name == "embedding":
            embedding.add(op.module)
        elif op.name in ("scaled_dot_product_attention", "softmax") and len(op.shape) > 2:
            attending.add(op.module)

    candidates = functools.partial(_candidates, model, called, attending, embedding)
    blocks = list(dict.fromkeys(candidates(True))) or list(candidates(False))
    owners = {part: block for block in blocks for part in block.modules()}
    programs = defaultdict(list)
    for op in trace.ops:
        if op.module in owners:
            programs[owners[op.module]].append((op.name, op.shape))
    groups, names = defaultdict(list), {module: name for name, module in model.named_modules()}
    for block in blocks:
        groups[tuple(programs[block])].append(names[block])
    return list(groups.values())


def _candidates(
    module: nn.Module,
    called: set[Any],
    attending: set[nn.Module],
    embedding: set[nn.Module],
    must_be_listed: bool,
) -> Iterator[nn.Module]:
    is_stack = isinstance(module, nn.ModuleList | nn.Sequential | nn.ModuleDict)
    has_attention = not attending.isdisjoint(module.modules())
    for child in module.children() if has_attention else ():
        parts = set(child.modules())
        is_between = isinstance(module, nn.ModuleList) and len(parts) > 1
        is_block = child in called and not parts & embedding and (is_between or parts & attending)
        if is_block and (is_stack or not must_be_listed):
            yield child
        else:
            yield from _candidates(child, called, attending, embedding, must_be_listed)


def work_in(profile: Profile, blocks: Collection[nn.Module]) -> int:
    """The multiplications of the blocks' forward pass."""
    inner = {call for call in profile.trace.calls if any(c.module in blocks for c in call.stack)}
    seen = {op: own.multiplications for op, own in profile.products.items() if op.call in inner}
    # A quantized layer has its product in a function of its own, which the profile cannot read.
    hidden = inner - {op.call for op in seen}
    return sum(seen.values()) + sum(
        call.outputs[0].size * call.module.in_features
        for call in hidden
        if isinstance(call.module, nn.Linear) and call.outputs
    )


def wide_heads(profile: Profile, least_size: int) -> list[str]:
    """Linear layers with many classes, whose result goes into no further product."""
    model, trace, products = profile.model, profile.trace, profile.products
    names, heads = {module: name for name, module in model.named_modules()}, dict[str, bool]()
    for op in trace.ops:
        layer: Any = op.module
        if op.name == "linear" and type(layer).forward is nn.Linear.forward and layer in names:
            is_wide = layer.out_features >= 2 * layer.in_features and op.size >= least_size
            is_last = is_wide and not any(own.is_custom or own in products for own in after([op]))
            heads[names[layer]] = heads.get(names[layer], True) and is_last
    return [name for name, is_head in heads.items() if is_head]


def feeds_custom_code(trace: Trace, blocks: Collection[nn.Module]) -> bool:
    """Whether a custom function gets all the rows that the last block returns."""
    calls = [call for call in trace.calls if call.module in blocks and call.outputs]
    if not calls or len(calls[-1].outputs[0].shape) < 3:
        return False
    *rows, width = calls[-1].outputs[0].shape
    # Short of one position for each example, as when labels are shifted.
    least = (math.prod(rows) - min(rows)) * width
    return any(
        op.is_custom and source.size >= least and source.from_input and not source.is_custom
        for op in after(calls[-1].outputs[:1])
        for source in op.inputs
    )


def after(ops: Iterable[Op]) -> Iterator[Op]:
    """The operators that depend on any of these."""
    pending, seen = deque(user for op in ops for user in op.users), set()
    while pending:
        if (op := pending.popleft()) not in seen:
            seen.add(op)
            yield op
            pending += op.users
