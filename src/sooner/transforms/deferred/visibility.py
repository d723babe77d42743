"""Which keys each query sees, and the examples in groups of about equal length."""

import math
import weakref
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from sooner._torch_private import version_of
from sooner.transforms.deferred.ledger import Ledger
from sooner.transforms.deferred.rows import Indices, Rows, as_index, from_mask, to_mask

# A key whose mask is this far below the query's highest has a weight of exactly zero, unless its
# score is thousands above the others. Older models mask with -10000.
_HIDDEN_BELOW = 9000
# A further group is worth its overhead if it saves this many multiplications.
_LEAST_SAVING = 1 << 20


def is_visible(bias: Tensor) -> Tensor:
    """Where a mask that is added to the scores leaves a key any weight. NaN hides nothing."""
    return ~((bias < bias.amax(-1, keepdim=True) - _HIDDEN_BELOW) | (bias == -math.inf))


class Group(NamedTuple):
    """Examples with their rows moved to the front, and filled up with repeats of the first."""

    examples: Tensor
    # By example and slot: the position in the sequence, and the place among the packed rows.
    query_positions: Tensor
    query_places: Tensor
    key_positions: Tensor
    key_places: Tensor
    # Whether a query's slot sees a key's, apart from the mask.
    sees: Tensor
    # Whether that is all that `is_causal` would hide.
    is_triangular: bool
    # Whether each example's keys are its first positions.
    keys_lead: bool
    # For the kernel to keep what it makes of the mask.
    biases: dict[torch.dtype, tuple[Tensor, Tensor | None]]


class Plan(NamedTuple):
    groups: list[Group]
    # Each packed query's place among the slots of all groups.
    slots: Tensor


class Spans(NamedTuple):
    """Where each example's packed rows begin, and where the last one's end."""

    query_starts: Tensor
    key_starts: Tensor
    most_queries: int
    most_keys: int
    # If so, an example's last query sees all its keys, and each earlier query one fewer.
    is_causal: bool


class Visibility:
    """`mask` has four dimensions, and is boolean or added to the scores."""

    def __init__(
        self, mask: Tensor | None, is_causal: bool, sizes: tuple[int, ...], device: torch.device
    ) -> None:
        self.sizes, self.is_causal, self._device = sizes, is_causal, device
        self.mask = None if mask is None else mask.detach().clone()
        self._origin = None if mask is None else (weakref.ref(mask), version_of(mask))
        self._keys: dict[Rows, Rows] = {}
        self._plans: dict[tuple[Rows, int], Plan] = {}
        self._spans: dict[Rows, Spans | None] = {}

    @classmethod
    def of(
        cls, mask: Tensor | None, is_causal: bool, sizes: tuple[int, ...], like: Tensor, at: Ledger
    ) -> Self:
        """`sizes` are the batch's, the queries' and the keys'."""
        key = (is_causal, sizes, like.device)
        for seen in at.masks:
            if (seen.is_causal, seen.sizes, seen._device) == key and seen._has(mask):
                return seen  # type: ignore[no-any-return]
        new = cls(mask, *key)
        at.masks = [new, *at.masks[:3]]
        return new

    def _has(self, mask: Tensor | None) -> bool:
        if mask is None or self.mask is None or self._origin is None:
            return mask is self.mask
        if self._origin[0]() is mask and self._origin[1] == version_of(mask):
            return True
        return mask.dtype == self.mask.dtype and torch.equal(mask, self.mask)

    def _visible(self) -> Tensor:
        _, queries, keys = self.sizes
        visible = torch.ones(1, 1, 1, keys, dtype=torch.bool, device=self._device)
        if self.is_causal:
            visible = visible.expand(1, 1, queries, keys).tril()
        if self.mask is not None and self.mask.dtype == torch.bool:
            visible = visible & self.mask
        elif self.mask is not None:
            visible = is_visible(torch.where(visible, self.mask, -math.inf))
        return visible.any(1)

    def keys(self, queries: Rows) -> Rows:
        if queries not in self._keys:
            batch, length, _ = self.sizes
            asking = torch.as_tensor(to_mask(queries, batch * length), device=self._device)
            asking = asking.view(batch, length, 1)
            visible = self._visible()
            if visible.shape[1] == 1:
                asking = asking.any(1, keepdim=True)
            seen = (visible & asking).any(1)
            seen[:, 0] |= asking.any(1)[:, 0] & ~seen.any(1)  # no kernel takes no keys
            self._keys[queries] = from_mask(seen)
        return self._keys[queries]

    def spans(self, queries: Rows) -> Spans | None:
        """None unless the mask does nothing more than `Spans` can say."""
        if queries not in self._spans:
            self._spans[queries] = self._find_spans(queries)
        return self._spans[queries]

    def _find_spans(self, queries: Rows) -> Spans | None:
        (batch, length, key_length), mask, visible = self.sizes, self.mask, self._visible()
        if mask is not None and mask.shape[1] > 1:
            return None
        if mask is not None and mask.is_floating_point():
            visible = visible.to(torch.uint8) * (1 + (mask[:, 0] != 0))  # a bias matches nothing
        asking = to_mask(queries, batch * length).reshape(batch, length)
        seen = to_mask(self.keys(queries), batch * key_length).reshape(batch, key_length)
        counts = [rows.sum(1)[asking.any(1)] for rows in (asking, seen)]
        last_seen = asking.cumsum(1) + (seen.sum(1) - asking.sum(1))[:, None]
        arrays = (asking[:, :, None], seen[:, None], last_seen[:, :, None], seen.cumsum(1)[:, None])
        is_query, is_key, last, rank = (as_index(array, self._device) for array in arrays)
        for is_causal in (False, True):
            expected = is_key & (rank <= last) if is_causal else is_key
            if ((visible == expected) | ~is_query).all() and (last_seen[asking] > 0).all():
                starts = (np.append(0, own.cumsum()) for own in counts)
                query_starts, key_starts = (as_index(own, self._device).int() for own in starts)
                most_queries, most_keys = (int(own.max()) for own in counts)
                return Spans(query_starts, key_starts, most_queries, most_keys, is_causal)
        return None

    def plan(self, queries: Rows, width: int) -> Plan:
        """A pair of a query and a key costs `width` multiplications."""
        if (queries, width) not in self._plans:
            self._plans[queries, width] = self._plan(queries, width)
        return self._plans[queries, width]

    def _plan(self, queries: Rows, width: int) -> Plan:
        batch, length, key_length = self.sizes
        asking = to_mask(queries, batch * length).reshape(batch, length)
        seen = to_mask(self.keys(queries), batch * key_length).reshape(batch, key_length)
        slots, first, groups = np.empty(queries.bit_count(), np.intp), 0, []
        for examples in _similar(asking.sum(1), seen.sum(1), width):
            (q_positions, q_places, is_query), (k_positions, k_places, is_key) = (
                _to_front(mask, examples) for mask in (asking, seen)
            )
            slots[q_places[is_query]] = first + np.flatnonzero(is_query)
            first += is_query.size
            queries_lead, keys_lead = (
                bool((p == np.arange(p.shape[1]))[is_real].all())
                for p, is_real in ((q_positions, is_query), (k_positions, is_key))
            )
            is_triangular = self.is_causal and self.mask is None and queries_lead and keys_lead
            is_triangular &= length <= key_length
            sees = is_key[:, None, None, :]
            if self.is_causal:
                sees = sees & (k_positions[:, None, None, :] <= q_positions[:, None, :, None])
            arrays = (examples, q_positions, q_places, k_positions, k_places, sees)
            tensors = [as_index(array, self._device) for array in arrays]
            groups.append(Group._make((*tensors, is_triangular, keys_lead, {})))
        return Plan(groups, as_index(slots, self._device))


def _similar(queries: Indices, keys: Indices, width: int) -> list[Indices]:
    """The examples that have queries, cut in two again and again while that pays."""
    order = np.argsort(-queries * keys, kind="stable")[: np.count_nonzero(queries)]

    def costs(examples: Indices) -> Indices:
        """Of the first one, the first two, and so on, as one group."""
        most = np.maximum.accumulate
        sizes: Indices = np.arange(1, len(examples) + 1)
        return sizes * most(queries[examples]) * most(keys[examples]) * width

    def cut(examples: Indices) -> list[Indices]:
        heads, tails = costs(examples), costs(examples[::-1])[::-1]
        in_two = heads[:-1] + tails[1:]
        if not len(in_two) or heads[-1] - in_two.min() < _LEAST_SAVING:
            return [examples]
        best = int(in_two.argmin()) + 1
        return cut(examples[:best]) + cut(examples[best:])

    return cut(order)


def _to_front(mask: np.ndarray, examples: Indices) -> tuple[Indices, Indices, np.ndarray]:
    """By example and slot: the position, the place among all rows of `mask`, and if it is real."""
    counts = mask.sum(1)
    slots = np.arange(counts[examples].max())
    is_real = slots < counts[examples, None]
    slots = slots * is_real
    positions = np.take_along_axis(np.argsort(~mask[examples], axis=1, kind="stable"), slots, 1)
    return positions, (counts.cumsum() - counts)[examples, None] + slots, is_real
