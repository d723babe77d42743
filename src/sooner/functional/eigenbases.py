"""Adam's step in the eigenbases of a matrix's gradients: SOAP (Vyas et al., arXiv 2409.11321)."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from sooner.functional.discriminant import float64_device

# A longer side is left as it is, since its basis would cost more than it gains.
_LONGEST_SIDE = 512
_MEMORY = 0.95
# The paper's number of steps between two refreshes of the bases.
LONGEST_INTERVAL = 10
# Over its count of operations, a QR decomposition is about this much slower than a product.
_QR_SLOWNESS = 10


def _rotated_axes(shape: tuple[int, ...]) -> list[int]:
    return [axis for axis in (0, 1) if 1 < shape[axis] <= _LONGEST_SIDE]


def step_flops(rows: int, columns: int) -> float:
    """Three rotations and a covariance for each side."""
    return 8 * rows * columns * sum((rows, columns)[a] for a in _rotated_axes((rows, columns)))


def refresh_flops(rows: int, columns: int) -> float:
    sides = [(rows, columns)[axis] for axis in _rotated_axes((rows, columns))]
    return sum((2 + 3 * _QR_SLOWNESS) * side**3 for side in sides)


def _covariance(gradient: Tensor, axis: int) -> Tensor:
    return gradient.T @ gradient if axis else gradient @ gradient.T


@dataclass
class Eigenbases:
    """What SOAP keeps for one matrix, beside its momentum."""

    # Each by axis.
    covariances: dict[int, Tensor]
    bases: dict[int, Tensor]
    # The mean square of each entry of the rotated gradient, and the steps that it has seen.
    squares: Tensor
    # Steps between two refreshes of the bases.
    interval: int
    steps: int = 0

    @classmethod
    def of(cls, gradient: Tensor, interval: int = LONGEST_INTERVAL) -> Self:
        """That gradient is diagonal in these bases, so it is of no use for a step in them."""
        covariances = {
            axis: _covariance(gradient, axis).mul_(1 - _MEMORY).nan_to_num_(0, 0, 0)
            for axis in _rotated_axes(gradient.shape)
        }
        bases = {
            axis: torch.linalg.eigh(matrix.to(float64_device(matrix.device)).double())[1]
            for axis, matrix in covariances.items()
        }
        bases = {axis: basis.flip(1).to(gradient).contiguous() for axis, basis in bases.items()}
        return cls(covariances, bases, gradient.new_zeros(gradient.shape), interval)

    def _rotated(self, matrix: Tensor, *, back: bool = False) -> Tensor:
        for axis, basis in self.bases.items():
            turn = basis.T if back else basis
            matrix = matrix @ turn if axis else turn.T @ matrix
        return matrix

    def direction(self, gradient: Tensor, momentum: Tensor, beta2: float, eps: float) -> Tensor:
        """Adam's, for a momentum that includes this gradient. It then learns from the gradient."""
        rotated = self._rotated(gradient)
        self.steps += 1
        self.squares.mul_(beta2).addcmul_(rotated, rotated, value=1 - beta2)
        scales = self.squares.sqrt().div_(math.sqrt(1 - beta2**self.steps)).add_(eps)
        direction = self._rotated(self._rotated(momentum) / scales, back=True)
        for axis, covariance in self.covariances.items():
            factors = (gradient.T, gradient) if axis else (gradient, gradient.T)
            covariance.addmm_(*factors, beta=_MEMORY, alpha=1 - _MEMORY)
        if self.steps % self.interval == 0:
            self._refresh()
        return direction

    def _refresh(self) -> None:
        """One round of power iteration, with the strongest directions first."""
        for axis, covariance in self.covariances.items():
            image = covariance @ self.bases[axis]
            order = (self.bases[axis] * image).sum(0).argsort(descending=True, stable=True)
            self.squares = self.squares.index_select(axis, order)
            self.bases[axis] = torch.linalg.qr(image.index_select(1, order))[0].contiguous()
