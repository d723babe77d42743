"""Steps for the two factors of a low-rank adapter, after PoLoRA.

Its authors derive it at github.com/nikhilgsh/lora-optimizers.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sooner.functional.orthogonal import orthogonalize

_DAMPING, _SQUARINGS, _TINY = 1e-4, 4, 1e-30


class Factor(NamedTuple):
    """Stacks of matrices, with a row for each rank. The adapter's weight is `up.mT @ down`."""

    values: Tensor
    momentum: Tensor
    # One row: the mean square of each column's gradients.
    curvature: Tensor
    # The step that the optimizer would have taken, at a learning rate of 1.
    usual_step: Tensor


def spectral_norm(matrices: Tensor) -> Tensor:
    """From above, and within 12% up to 1,000 rows. Unlike an SVD, it does not wait for a GPU.

    >>> round(spectral_norm(torch.tensor([[[3.0, 0.0], [0.0, 2.0]]])).item(), 3)
    3.0
    """
    largest = matrices.abs().amax((1, 2), keepdim=True).clamp_min(_TINY)
    gram = (unit := matrices / largest) @ unit.mT
    for squaring in range(1, _SQUARINGS + 2):
        norm = torch.linalg.vector_norm(gram, dim=(1, 2), keepdim=True)
        largest = largest * norm ** (0.5**squaring)
        gram = (unit := gram / norm.clamp_min(_TINY)) @ unit
    return largest


def low_rank_steps(down: Factor, up: Factor) -> tuple[Tensor, Tensor]:
    """Both factors of an adapter move by the same spectral norm, and all adapters change alike.

    Along the momentum, the whole stack goes as far as with its usual steps. So a learning rate
    keeps its meaning, where the published method needs one of its own.
    """
    radius = 1 / (spectral_norm(down.values) + spectral_norm(up.values)).clamp_min(_DAMPING)
    of_down, of_up = _direction(down, up).mul_(radius), _direction(up, down).mul_(radius)
    descent = (of_down * down.momentum).sum() + (of_up * up.momentum).sum()
    usual = (down.usual_step * down.momentum).sum() + (up.usual_step * up.momentum).sum()
    size = usual.clamp_min(0) / descent.clamp_min(_TINY)
    return of_down.mul_(size), of_up.mul_(size)


def _direction(own: Factor, other: Factor) -> Tensor:
    """The momentum, orthogonalized in the metric that the other factor and the curvature give."""
    gram = other.values * _relative(other.curvature) @ other.values.mT
    gram = gram / torch.linalg.vector_norm(gram, dim=(1, 2), keepdim=True).clamp_min(_TINY)
    identity = torch.eye(gram.shape[1], dtype=gram.dtype, device=gram.device)
    root = torch.linalg.cholesky_ex(gram + _DAMPING * identity).L
    rows = torch.linalg.solve_triangular(root, identity, upper=False)
    columns = _relative(own.curvature).rsqrt()
    direction: Tensor = (rows.mT @ orthogonalize((rows @ own.momentum).mul_(columns))).mul_(columns)
    return direction.div_(spectral_norm(direction).clamp_min(_TINY))


def _relative(curvature: Tensor) -> Tensor:
    return curvature / curvature.amax(2, keepdim=True).clamp_min(_TINY) + _DAMPING
