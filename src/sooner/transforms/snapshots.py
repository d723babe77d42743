"""Keeps weights as they are at one moment, for work that is put off."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from sooner.transforms.frozen_casts import cast_of

# Frozen weights are copied too if they are at most this large in all.
_SMALL_BYTES = 1 << 24


@dataclass(eq=False)
class Snapshot:
    tensor: Tensor
    # That of the original, if `tensor` is its cast.
    dtype: torch.dtype | None = None

    def restored(self) -> Tensor:
        return self.tensor if self.dtype is None else self.tensor.to(self.dtype)


def part_from_weights(snapshots: Sequence[Snapshot]) -> int:
    """Gives snapshots that still are weights memory of their own. Returns the bytes copied.

    A large frozen weight without a cast is not copied, since that would double the memory of a
    run with adapters.
    """
    frozen, copied_bytes = [], 0
    for snapshot in snapshots:
        weight = snapshot.tensor
        if weight.requires_grad:
            snapshot.tensor, copied_bytes = weight.clone(), copied_bytes + weight.nbytes
        elif (cast := cast_of(weight)) is not None:
            snapshot.tensor, snapshot.dtype = cast, weight.dtype
        elif type(weight) in (Tensor, nn.Parameter):
            frozen.append(snapshot)
    is_small = sum([snapshot.tensor.nbytes for snapshot in frozen]) <= _SMALL_BYTES
    for snapshot in frozen:
        snapshot.tensor = snapshot.tensor.clone() if is_small else snapshot.tensor.detach()
    return copied_bytes
