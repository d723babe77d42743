"""Reads from a block's arguments which rows have to be computed, with one wait for the device."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sooner.transforms.folding.anatomy import Anatomy, Dims, Mask

LEFT_OUT = -1
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# The odd multiplier of SplitMix64 (Steele, Lea and Flood, 2014), as a signed number.
_MIXER = 0x9E3779B97F4A7C15 - (1 << 64)


@dataclass(eq=False)
class Layout:
    # For each example and position: the example whose row stands for it, or `LEFT_OUT`.
    owners: NDArray[np.int64]
    # Whether a computed position sees no key. Its result then depends on the shapes.
    has_blind: bool = False
    # The positions of the other sequence that the computed ones depend on.
    memory: NDArray[np.bool_] | None = None

    @functools.cached_property
    def computed(self) -> NDArray[np.bool_]:
        own: NDArray[np.bool_] = self.owners == np.arange(len(self.owners))[:, None]
        return own

    @functools.cached_property
    def missing(self) -> NDArray[np.bool_]:
        own: NDArray[np.bool_] = self.owners == LEFT_OUT
        return own

    @functools.cached_property
    def shares(self) -> bool:
        return not (self.computed | self.missing).all()


def layout_of(is_computed: NDArray[np.bool_]) -> Layout:
    return Layout(np.where(is_computed, np.arange(len(is_computed))[:, None], LEFT_OUT))


def by_rows(tensor: Tensor, dims: Dims) -> Tensor:
    """With the axes of examples, positions and keys first, each of size 1 where there is none."""
    order = []
    for dim in dims:
        if dim is None:
            dim, tensor = tensor.ndim, tensor.unsqueeze(-1)
        order.append(dim)
    return tensor.movedim(order, (0, 1, 2))


def _visible(masks: Sequence[Mask], tensors: Sequence[Tensor]) -> tuple[Tensor, Tensor] | None:
    """The keys that a query sees in any head, and those that it sees in all."""
    some = every = None
    for premise, dims in masks:
        shown = ~premise.holds(by_rows(tensors[premise.argument], dims)).unsqueeze(-1).flatten(3)
        pair = (shown[..., 0],) * 2 if shown.shape[3] == 1 else (shown.any(3), shown.all(3))
        some, every = pair if some is None or every is None else (some & pair[0], every & pair[1])
    return None if some is None or every is None else (some, every)


def _bits(tensor: Tensor) -> Tensor:
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return tensor.detach().view(_INTEGERS[tensor.itemsize])


def _prefixes(rows: Sequence[Tensor], counts: Tensor) -> tuple[Tensor, Tensor]:
    """For each row, the first example that seems to begin alike, and whether their rows are equal.

    Sums of bits only propose the example. `counts` is False for rows that no other row sees.
    """
    sums = _bits(rows[0]).flatten(2).sum(2)
    for other in rows[1:]:
        sums = sums * _MIXER + _bits(other).flatten(2).sum(2)
    steps = torch.arange(1, counts.shape[1] + 1, device=counts.device)
    mixed = (sums + steps * _MIXER) * _MIXER
    keys, order = ((mixed ^ (mixed >> 31)) * _MIXER * counts).cumsum(1).sort(dim=0, stable=True)
    places = torch.arange(len(keys), device=keys.device)[:, None]
    starts = (places * (keys != keys.roll(1, 0))).cummax(0).values
    first = torch.empty_like(order).scatter_(0, order, order.gather(0, starts))
    columns = steps - 1
    is_equal = torch.ones_like(counts)
    for own in rows:
        is_equal &= (own[first, columns] == own).flatten(2).all(2)
    return first, (counts[first, columns] == counts) & (is_equal | ~counts)


def read_layout(
    anatomy: Anatomy,
    tensors: Sequence[Tensor],
    *,
    least_rows: float,
    guess: Callable[[], Tensor],
    lookups: Sequence[Tensor] | None,
) -> Layout:
    """Padding is left out if it has `least_rows`, and prefixes are shared if there are `lookups`.

    `guess` finds trailing padding where the mask shows none.
    """
    stream = tensors[anatomy.stream].detach()
    stream = stream.transpose(0, 1) if anatomy.is_time_first else stream
    examples, length = stream.shape[:2]
    every_pair = torch.ones((1, length, length), dtype=torch.bool, device=stream.device)
    some, every = _visible(anatomy.masks or (), tensors) or (every_pair[:, :1],) * 2
    if anatomy.is_causal:
        some, every = some & every_pair.tril(), every & every_pair.tril()
    is_seen = some.any(1).expand(examples, length)
    looks_ahead = (some & every_pair.triu(1)).any(2)
    may_be_causal = some.shape[1] > 1
    facts = [is_seen, ~every.any(2), looks_ahead, guess() if may_be_causal else ~is_seen]
    if lookups is not None and may_be_causal:
        rows = [stream, *(ids[..., None] for ids in lookups)]
        for index, dims in anatomy.arguments.items():
            own = by_rows(tensors[index].detach(), dims)
            if len(own) > 1:
                rows.append(_own_rows(own, length, some))
        facts += _prefixes(rows, is_seen)
    table = [fact.expand(examples, length).long() for fact in facts]
    if anatomy.memory is not None:
        table.append(_memory_seen(anatomy, tensors, stream.device).long())
    read = np.split(torch.cat(table, 1).cpu().numpy(), np.arange(1, len(table)) * length, 1)
    memory = read.pop().astype(bool) if anatomy.memory is not None else None
    layout = _decide(
        least_rows, anatomy.zeroes_blind_rows, *(part.astype(bool) for part in read[:4]), *read[4:]
    )
    layout.memory = memory
    return layout


def _own_rows(argument: Tensor, length: int, visible: Tensor) -> Tensor:
    """What each position depends on in an argument that has `by_rows`' axes."""
    if argument.shape[1] == 1:
        return argument.transpose(1, 2).expand(-1, length, *[-1] * (argument.ndim - 2))
    if argument.shape[2] == 1 or argument.dtype == torch.bool:
        return argument
    return argument.masked_fill(~visible.reshape(*visible.shape, *[1] * (argument.ndim - 3)), 0)


def _memory_seen(anatomy: Anatomy, tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    assert anatomy.memory is not None
    shape = tensors[anatomy.memory].shape[:2]
    shape = shape[::-1] if anatomy.is_time_first else shape
    if (visible := _visible(anatomy.memory_masks or (), tensors)) is None:
        return torch.ones(shape, dtype=torch.bool, device=device)
    some, every = visible
    return (some | ~every.any(2, True)).any(1).expand(shape)


def _decide(
    least_rows: float,
    zeroes_blind_rows: bool,
    is_seen: NDArray[np.bool_],
    is_blind: NDArray[np.bool_],
    looks_ahead: NDArray[np.bool_],
    is_unread: NDArray[np.bool_],
    first: NDArray[np.int64] | None = None,
    is_equal: NDArray[np.int64] | None = None,
) -> Layout:
    is_causal = not (looks_ahead & is_seen).any()
    is_blind = is_blind & (not zeroes_blind_rows)
    if (is_blind & is_seen).any():
        # A finite mask spreads such a position's attention over all keys.
        return layout_of(np.ones_like(is_seen))
    is_live = is_seen & ~is_unread if is_causal and is_seen.all() else is_seen
    # Of padding on the left, a classifier reads the start, and the first label the end.
    is_edge = np.roll(is_live, -1, 1) if is_causal else np.zeros_like(is_live)
    is_edge[:, -1], is_edge[:, 0] = False, is_edge[:, 0] | (not is_causal)
    is_live = is_live | (is_edge & ~is_blind)
    is_live = np.ones_like(is_seen) if (~is_live).sum() < least_rows else is_live
    layout = layout_of(is_live)
    layout.has_blind = bool((is_blind & is_live).any())
    if is_causal and first is not None and is_equal is not None:
        columns = np.arange(first.shape[1])
        is_alike = np.logical_and.accumulate(is_equal, 1) & is_seen & is_live
        is_shared = is_alike & is_alike[first, columns]
        # An example that stops following another stops for good.
        is_shared &= np.logical_and.accumulate(is_shared | ~is_seen, 1)
        layout.owners = np.where(is_shared & is_shared[first, columns], first, layout.owners)
    return layout


def guess_unread(inputs: Sequence[Tensor], shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Trailing positions that look like padding, for a causal model whose mask shows none.

    They lack a label, or else repeat one token. A wrong guess costs time and nothing else, since
    whatever is read gets computed.
    """
    guess = torch.zeros(shape, dtype=torch.bool, device=device)
    candidates = [t.to(device) for t in inputs if t.shape == shape and t.dtype == torch.int64]
    if candidates:
        tokens = candidates[0]
        is_filler = _trailing(tokens == tokens[:, -1].mode().values)
        # The first of them may be the token that ends the example.
        guess[:, 1:] = is_filler[:, :-1]
    for mask in (tensor for tensor in inputs if tensor.shape == shape):
        guess &= (mask != 1).any().to(device)  # a mask of ones says that there is no padding
    for labels in candidates:
        is_unlabelled = _trailing(labels < 0)
        guess[:, 1:] = torch.where(is_unlabelled.any(), is_unlabelled, guess)[:, 1:]
    return guess


def _trailing(flags: Tensor) -> Tensor:
    return flags.flip(1).cumprod(1).flip(1).bool()
