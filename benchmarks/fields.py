"""Functions of two coordinates for dense networks to learn: a Poisson problem, and a picture."""

import itertools
import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.harness import Options
from benchmarks.workloads import Batches, load_images

_EDGE_POINTS, _EDGE_WEIGHT, _TILES, _WAVES = 256, 100, 6, 64


def perceptron(*widths: int, activation: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    pairs = itertools.pairwise(widths)
    return nn.Sequential(
        *[part for pair in pairs for part in (nn.Linear(*pair), activation())][:-1]
    )


def _solution(points: Tensor) -> Tensor:
    return (math.pi * points[:, :1]).sin() * (2 * math.pi * points[:, 1:]).sin()


def poisson_loss(u: Tensor, points: Tensor) -> Tensor:
    """The residual of Δu = f, and the values on the edge, where the first points lie."""
    (slope,) = torch.autograd.grad(u.sum(), points, create_graph=True)
    curvatures = (torch.autograd.grad(slope[:, i].sum(), points, create_graph=True) for i in (0, 1))
    laplacian = sum(curvature[:, i : i + 1] for i, (curvature,) in enumerate(curvatures))
    residual = laplacian + 5 * math.pi**2 * _solution(points.detach())
    return residual.square().mean() + _EDGE_WEIGHT * u[:_EDGE_POINTS].square().mean()


@dataclass(frozen=True)
class Poisson:
    """For a physics-informed network. Scored by the relative error of the solution, in percent."""

    goal = "min"

    def batches(self, options: Options, size: int, seed: int) -> Batches:
        generator = torch.Generator().manual_seed(seed)
        while True:
            points = torch.rand(size, 2, generator=generator) * 2 - 1
            points[: _EDGE_POINTS // 2, 0].sign_()
            points[_EDGE_POINTS // 2 : _EDGE_POINTS, 1].sign_()
            points = points.to(options.device).requires_grad_()
            yield points, points

    def score(self, model: nn.Module, options: Options, split: str) -> float:
        generator = torch.Generator().manual_seed(len(split))
        points = (torch.rand(8192, 2, generator=generator) * 2 - 1).to(options.device)
        return 100 * float((model(points) - _solution(points)).norm() / _solution(points).norm())


def picture_loss(colours: Tensor, targets: Tensor) -> Tensor:
    return F.mse_loss(colours.float(), targets)


@dataclass(frozen=True)
class Picture:
    """For a neural field on random Fourier features (Tancik et al., arXiv 2006.10739).

    The picture is a mosaic of training images. The score is 1,000 times its squared error.
    """

    goal = "min"

    def _pixels(self, options: Options) -> tuple[Tensor, Tensor]:
        tiles = load_images(options, "train").images[: _TILES**2].unflatten(0, (_TILES, _TILES))
        colours = tiles.permute(0, 3, 1, 4, 2).reshape(-1, 3) / 255
        axis = torch.linspace(0, 1, math.isqrt(len(colours)))
        waves = 60 * torch.randn(2, _WAVES, generator=torch.Generator().manual_seed(0))
        angles = torch.cartesian_prod(axis, axis) @ waves
        return torch.cat([angles.sin(), angles.cos()], 1), colours

    def batches(self, options: Options, size: int, seed: int) -> Batches:
        (features, colours), generator = self._pixels(options), torch.Generator().manual_seed(seed)
        while True:
            rows = torch.randint(len(features), (size,), generator=generator)
            yield features[rows], colours[rows]

    def score(self, model: nn.Module, options: Options, split: str) -> float:
        features, colours = (tensor.to(options.device) for tensor in self._pixels(options))
        return 1000 * float(picture_loss(model(features), colours))
