"""What the deferred tensors of one forward pass share."""

import math
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from sooner._torch_private import base_of, version_of
from sooner.profile.trace import memory_of


class Ledger:
    """`on_late_read` is told when rows are computed after the update, and if they are exact.

    `room` is the bytes of temporary weights, such as dequantized ones, that operators may hold
    while they wait. `buffers` is the memory of the tensors that a pass may change at any time.
    """

    def __init__(
        self,
        on_late_read: Callable[[bool], None] = lambda is_exact: None,
        room: float = math.inf,
        buffers: Collection[int] = (),
    ) -> None:
        self.on_late_read, self.room, self._buffers = on_late_read, room, buffers
        # Multiplications in the forward pass's matrix products: on all rows, and as done.
        self.whole_work = self.work = 0
        self.most_rows = 0
        self.is_closed = self.is_discarding = False
        # The attention masks last seen, since most layers get the same one.
        self.masks: list[Any] = []
        self.weights: weakref.WeakSet[Weight] = weakref.WeakSet()
        # Of the deferred tensors that exist.
        self.memories: weakref.WeakSet[Any] = weakref.WeakSet()
        self._sums: list[Tensor] = []
        self._has_nan = False

    def watch(self, total: Tensor) -> None:
        """Takes the sum of a plain tensor that goes into deferred ones."""
        self._sums.append(total)

    @property
    def has_nan(self) -> bool:
        """Then no row is dead: NaN spreads through a product with zero."""
        if self._sums:
            sums, self._sums = [total.to(self._sums[0].device) for total in self._sums], []
            self._has_nan |= bool(torch.stack(sums).isnan().any())
        return self._has_nan

    def keep_weight(self, tensor: Tensor) -> "Weight | Tensor":
        """Autograd, too, counts on a weight staying as it is until the backward pass."""
        if isinstance(base_of(tensor), nn.Parameter):
            return Weight(tensor, self)
        self.room -= tensor.nbytes
        stays = torch.is_grad_enabled() and memory_of(tensor) not in self._buffers
        return Weight(tensor, self) if stays else tensor.clone()

    @contextmanager
    def discarding(self) -> Iterator[None]:
        """For rows that are computed and not kept. They must stay exact, so their weights are."""
        self.is_discarding = True
        try:
            yield
        finally:
            self.is_discarding = False

    @property
    def trained_weights(self) -> list["Weight"]:
        """Those that are needed for the missing rows of a tensor that still exists."""
        return [weight for weight in self.weights if weight.is_trained]

    def close(self, copy_to: torch.device | None = None) -> None:
        """The weights are about to move. With copies, late reads still get the true values."""
        self.is_closed, self.masks = True, []
        copies: dict[Any, Tensor] = {}
        for weight in self.trained_weights:
            if not (copy_to or weight.is_always_copied):
                continue
            tensor = weight.tensor
            key = (tensor.data_ptr(), tensor.shape, tensor.stride())
            if key not in copies:
                copies[key] = tensor.detach().to(copy_to, copy=True)
            weight.replace(copies[key])


class Weight:
    """An operand that is too large to be copied for each operator that waits to run."""

    def __init__(self, tensor: Tensor, ledger: Ledger) -> None:
        self._ledger, self._device = ledger, tensor.device
        self.tensor, self._version, self._has_moved = tensor, version_of(tensor), False
        # A cast of a parameter is a copy, which the optimizer leaves alone.
        self.is_trained = base_of(tensor).requires_grad and base_of(tensor).is_leaf
        self.is_always_copied = False
        ledger.weights.add(self)

    def replace(self, copy: Tensor) -> None:
        self._has_moved |= version_of(self.tensor) != self._version
        self.tensor, self._version, self.is_trained = copy, version_of(copy), False

    def read(self) -> Tensor:
        # Fused optimizers and writes to `.data` leave the version as it is.
        is_closed = self._ledger.is_closed
        self.is_always_copied |= self._ledger.is_discarding
        has_moved = self._has_moved or version_of(self.tensor) != self._version
        if has_moved or is_closed:
            self._ledger.on_late_read(not (has_moved or self.is_trained))
        return self.tensor.to(self._device)
