"""AdaSum's rule for merging weight changes (Maleki et al., arXiv 2006.02924)."""

from collections.abc import Sequence

import torch
from torch import Tensor

# On a CPU, pieces of this size stay in the cache between their conversion and their products.
_CPU_PIECE, _DEVICE_PIECE = 1 << 16, 1 << 22


def products(a: Tensor, b: Tensor) -> Tensor:
    """‖a‖², ‖b‖² and a·b of two flat tensors, in double precision."""
    size = _CPU_PIECE if a.is_cpu else _DEVICE_PIECE
    x, y = a.new_empty((2, min(size, len(a))), dtype=torch.float64)
    sums = []
    for a_piece, b_piece in zip(a.split(size), b.split(size), strict=True):
        if len(a_piece) < len(x):
            x, y = x[: len(a_piece)], y[: len(a_piece)]
        x.copy_(a_piece)
        y.copy_(b_piece)
        sums += [x.dot(x), y.dot(y), x.dot(y)]
    return torch.stack(sums).view(-1, 3).sum(0)


def coefficients(products: Tensor) -> Tensor:
    """The factors of a and of b, from `products` in the last axis."""
    squares, shared = products[..., :2], products[..., 2:]
    return torch.where(squares > 0, 1 - shared / (2 * squares), 1.0)


def adasum(deltas: Sequence[Tensor]) -> Tensor:
    """Merges one tensor's changes pair by pair: orthogonal ones add, parallel ones average.

    >>> adasum([torch.tensor([2.0, 0.0]), torch.tensor([0.0, 4.0])]).tolist()
    [2.0, 4.0]
    >>> adasum([torch.tensor([2.0, 0.0]), torch.tensor([4.0, 0.0])]).tolist()
    [3.0, 0.0]
    """
    level = list(deltas)
    shapes = {tuple(delta.shape) for delta in level}
    if len(shapes) != 1:
        raise ValueError(f"adasum takes one or more tensors of one shape, got {sorted(shapes)}.")
    while len(level) > 1:
        pairs = zip(level[::2], level[1::2], strict=False)
        level = [_merge(a, b) for a, b in pairs] + level[len(level) // 2 * 2 :]
    return level[0]


def _merge(a: Tensor, b: Tensor) -> Tensor:
    of_a, of_b = coefficients(products(a.detach().flatten(), b.detach().flatten()))
    dtype = a.dtype if a.is_floating_point() else torch.get_default_dtype()
    merged: Tensor = of_a * a.double() + of_b * b.double()
    return merged.to(dtype)
