"""Loops whose result is a precise number."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.convergence.kinds import (
    Boost,
    EarlyStopping,
    accuracy,
    digits,
    kind,
    mlp,
    predict,
    update,
)


@kind("Physics-informed network, heat equation", "log10 of the error", "min")
def pinn(boost: Boost) -> float:
    def solution(points: Tensor) -> Tensor:
        return (torch.pi * points[:, :1]).sin() * (-points[:, 1:]).exp()

    def derivative(values: Tensor, points: Tensor) -> Tensor:
        return torch.autograd.grad(values.sum(), points, create_graph=True)[0]

    model = mlp(2, 32, 32, 32, 1, activation=nn.Tanh)
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 130, 0.3)
    boost(model, optimizer, 400)
    for _ in range(400):
        inside, border = torch.rand(128, 2, requires_grad=True), torch.rand(96, 2)
        border[:32, 1], border[32:64, 0], border[64:, 0] = 0, 0, 1
        first = derivative(model(inside), inside)
        residual = first[:, 1] - derivative(first[:, 0], inside)[:, 0] / torch.pi**2
        update(optimizer, residual.square().mean() + F.mse_loss(model(border), solution(border)))
        scheduler.step()
    points = torch.rand(2000, 2)
    return F.mse_loss(predict(model, points), solution(points)).sqrt().log10().item()


@kind("Tabular regression, early stopping", "squared error", "min")
def tabular(boost: Boost) -> float:
    """Friedman's first problem, with `epochs` as a cap."""
    x = torch.rand(3500, 10, generator=(generator := torch.Generator().manual_seed(0)))
    y = 10 * (torch.pi * x[:, 0] * x[:, 1]).sin() + 20 * (x[:, 2] - 0.5) ** 2
    y = (y + 10 * x[:, 3] + 5 * x[:, 4] - 14 + torch.randn(3500, generator=generator))[:, None]
    x = 3.5 * (x - 0.5)
    model = mlp(10, 64, 64, 1)
    optimizer, stopping = torch.optim.AdamW(model.parameters(), 3e-3), EarlyStopping(model, 5)
    boost(model, optimizer, 1000 * 16)
    for _ in range(1000):
        for rows in torch.randperm(2000).split(125):
            update(optimizer, F.mse_loss(model(x[rows]), y[rows]))
        if stopping.should_stop(F.mse_loss(predict(model, x[2000:2500]), y[2000:2500]).item()):
            break
    stopping.restore()
    return F.mse_loss(predict(model, x[2500:]), y[2500:]).item()


@kind("Neural field, at a low learning rate", "squared error", "min")
def field(boost: Boost, steps: int = 300) -> float:
    """A mosaic of digits, from random Fourier features of each pixel's place."""
    picture = digits("train", 14)[0][:16, 0].view(4, 4, 14, 14).transpose(1, 2).reshape(-1, 1)
    axis = torch.linspace(0, 1, 56)
    angles = torch.cartesian_prod(axis, axis) @ (25 * torch.randn(2, 32))
    features, model = torch.cat([angles.sin(), angles.cos()], 1), mlp(64, 64, 64, 1)
    optimizer = torch.optim.Adam(model.parameters(), 3e-4)
    boost(model, optimizer, steps)
    for _ in range(steps):
        update(optimizer, F.mse_loss(model(features), picture))
    return F.mse_loss(predict(model, features), picture).item()


@kind("Tabular classifier that sees its whole, small table in each batch", "accuracy, %", "max")
def full_batch(boost: Boost) -> float:
    (x, y), (test_x, test_y) = (digits(split, 8, 0.2) for split in ("train", "test"))
    model = nn.Sequential(nn.Flatten(), mlp(64, 64, 64, 10))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    boost(model, optimizer, 300)
    for _ in range(300):
        update(optimizer, F.cross_entropy(model(x), y))
    return accuracy(model, test_x, test_y)
