"""A value for each row of a head's logits, which exist only a block of rows at a time."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sooner.transforms.stand_in import unrecorded

# From some rows of logits, and their place among all, to one value for each.
RowFunction = Callable[[Tensor, slice], Tensor]
# Enough elements for a product to run at full speed, and few enough to stay in a CPU's cache.
_IN_A_BLOCK, _IN_A_SLICE = {"cpu": 1 << 23}, {"cpu": 1 << 18}
_ON_AN_ACCELERATOR = 1 << 26


def sweep(function: RowFunction, operands: Sequence[Tensor], *, is_summed: bool) -> Tensor:
    """`operands` are the hidden rows, the weight and perhaps a bias, all of one type."""
    if not (torch.is_grad_enabled() and any(operand.requires_grad for operand in operands)):
        values, _ = _run(function, operands, [False] * len(operands), None)
    elif _is_small(*operands[:2]):
        with torch.autocast("cpu", enabled=False), unrecorded():
            values = function(F.linear(*operands), slice(None))
    else:
        result: Tensor = _Sweep.apply(function, is_summed, *operands)  # type: ignore[no-untyped-call]
        return result
    return _total(values) if is_summed else values


def _is_small(hidden: Tensor, weight: Tensor) -> bool:
    """In float32 on a CPU, a sweep saves only memory, and takes up to a tenth longer."""
    fits = len(hidden) * len(weight) <= _IN_A_BLOCK["cpu"]
    return fits and hidden.is_cpu and hidden.dtype == torch.float32


def products_of(operands: Sequence[Tensor], *, is_summed: bool) -> int:
    """How many products with the weight `sweep` takes for each row, in both passes."""
    wanted = [torch.is_grad_enabled() and operand.requires_grad for operand in operands]
    return 1 + sum(wanted[:2]) + (any(wanted) and not _takes_one(operands, wanted, is_summed))


def _takes_one(operands: Sequence[Tensor], wanted: Sequence[bool], is_summed: bool) -> bool:
    """A weight's gradient needs each row's factor, and float16 needs the loss scale."""
    return (is_summed or not any(wanted[1:])) and operands[0].dtype != torch.float16


def _total(values: Tensor) -> Tensor:
    return values.sum(dtype=torch.promote_types(values.dtype, torch.float32))


class _Sweep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: RowFunction, is_summed: bool, *operands: Tensor) -> Tensor:
        wanted = ctx.needs_input_grad[2:]
        is_done = _takes_one(operands, wanted, is_summed)
        values, gradients = _run(function, operands, [is_done and own for own in wanted], None)
        ctx.function, ctx.is_done, ctx.count = function, is_done, len(operands)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*operands, *gradients)
        return _total(values) if is_summed else values

    @staticmethod
    def backward(ctx: Any, factors: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, wanted = ctx.saved_tensors, ctx.needs_input_grad[2:]
        operands, gradients = saved[: ctx.count], saved[ctx.count :]
        if factors is None:
            return None, None, *[None] * len(operands)
        if torch.is_grad_enabled():
            with torch.autocast(operands[0].device.type, enabled=False):
                values = ctx.function(F.linear(*operands), slice(None))
            trained = [own for own, is_wanted in zip(operands, wanted, strict=True) if is_wanted]
            found = iter(torch.autograd.grad((values * factors).sum(), trained, create_graph=True))
            return None, None, *[next(found) if own else None for own in wanted]
        if not ctx.is_done:
            _, gradients = _run(ctx.function, operands, wanted, factors.expand(len(operands[0])))
            return None, None, *gradients
        factors = factors[:, None] if factors.ndim else factors
        return None, None, *[None if own is None else own * factors for own in gradients]


def _slices(rows: slice, most: int) -> Iterator[slice]:
    """Of about equal size. There is one even for no rows."""
    total = rows.stop - rows.start
    size = max(1, -(-total // max(1, -(-total // max(1, most)))))
    for first in range(rows.start, max(rows.stop, rows.start + 1), size):
        yield slice(first, min(first + size, rows.stop))


def _run(
    function: RowFunction,
    operands: Sequence[Tensor],
    wanted: Sequence[bool],
    factors: Tensor | None,
) -> tuple[Tensor, list[Tensor | None]]:
    """The values, and the wanted gradients of their sum, with each times its factor."""
    hidden, weight, *bias = (operand.detach() for operand in operands)
    device, (classes, width) = hidden.device.type, weight.shape
    # With fewer rows than the weight has columns, passes over the weight would take most time.
    in_a_block = max(width, _IN_A_BLOCK.get(device, _ON_AN_ACCELERATOR) // classes)
    in_a_slice = _IN_A_SLICE.get(device, _ON_AN_ACCELERATOR) // classes
    values, of_hidden, totals = [], [], [None] * (len(operands) - 1)
    with torch.autocast(device, enabled=False), unrecorded():
        for block in _slices(slice(0, len(hidden)), in_a_block):
            logits = F.linear(hidden[block], weight, *bias)
            for rows in _slices(block, in_a_slice):
                own = logits[rows.start - block.start : rows.stop - block.start]
                if not any(wanted):
                    values.append(function(own, rows))
                    continue
                with torch.enable_grad():
                    value = function(leaf := own.detach().requires_grad_(), rows)
                seed = torch.ones_like(value) if factors is None else factors[rows].to(value.dtype)
                values.append(value.detach())
                own.copy_(torch.autograd.grad(value, leaf, seed)[0])
            if wanted[0]:
                of_hidden.append(logits @ weight)
            if wanted[1]:
                totals[0] = _accumulated(totals[0], logits.T @ hidden[block])
            if any(wanted[2:]):
                totals[1] = _accumulated(totals[1], logits.sum(0))
            del logits, own
    return torch.cat(values), [torch.cat(of_hidden) if of_hidden else None, *totals]


def _accumulated(so_far: Any, term: Tensor) -> Any:
    """In at least float32, from the second term on."""
    if so_far is None:
        return term
    return so_far.to(torch.promote_types(term.dtype, torch.float32)).add_(term)
