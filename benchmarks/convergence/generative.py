"""Generative models."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.convergence.kinds import Boost, digits, kind, mlp, predict, sample, update
from benchmarks.convergence.vision import UNet


class _VAE(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.decoder = mlp(196, 128, 16), mlp(8, 128, 196)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        mean, log_variance = self.encoder(x).chunk(2, 1)
        code = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        return self.decoder(code), mean, log_variance


@kind("VAE", "negative ELBO", "min")
def vae(boost: Boost) -> float:
    def loss(x: Tensor, logits: Tensor, mean: Tensor, log_variance: Tensor) -> Tensor:
        divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum() / 2
        reconstruction = F.binary_cross_entropy_with_logits(logits, x, reduction="sum")
        return (reconstruction + divergence) / len(x)

    model, images = _VAE(), digits("train", 14)[0].flatten(1)
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    boost(model, optimizer, 300)
    for _ in range(300):
        (x,) = sample(64, images)
        update(optimizer, loss(x, *model(x)))
    x = digits("test", 14)[0].flatten(1)
    return loss(x, *predict(model, x)).item()


@kind("GAN, with a call for each network", "sliced Wasserstein distance", "min")
def gan(boost: Boost) -> float:
    def real(size: int) -> Tensor:
        angles = torch.randint(8, (size,)) * torch.pi / 4
        return torch.stack([angles.cos(), angles.sin()], 1) + 0.1 * torch.randn(size, 2)

    def loss(points: Tensor, label: float) -> Tensor:
        logits = critic(points)
        return F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, label))

    generator, critic = mlp(8, 64, 64, 2), mlp(2, 64, 64, 1, activation=nn.LeakyReLU)
    making, judging = (
        torch.optim.Adam(network.parameters(), 1e-3, betas=(0.5, 0.999))
        for network in (generator, critic)
    )
    boost(generator, making, 500)
    boost(critic, judging, 500)
    for _ in range(500):
        fake = generator(torch.randn(128, 8))
        update(judging, loss(real(128), 1) + loss(fake.detach(), 0))
        update(making, loss(fake, 1))
    directions = F.normalize(torch.randn(2, 64), dim=0)
    both = predict(generator, torch.randn(4000, 8)), real(4000)
    return F.l1_loss(*((points @ directions).sort(0).values for points in both)).item()


@kind("Diffusion with a U-Net", "denoising loss", "min")
def diffusion(boost: Boost, steps: int = 200) -> float:
    def noised(x: Tensor) -> tuple[Tensor, Tensor]:
        """The noisy images with their time as a second channel, and the noise."""
        angle, noise = torch.rand(len(x), 1, 1, 1) * torch.pi / 2, torch.randn_like(x)
        noisy = angle.cos() * (2 * x - 1) + angle.sin() * noise
        return torch.cat([noisy, angle.expand_as(x)], 1), noise

    model, images = UNet(2, 1), digits("train", 16)[0]
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    boost(model, optimizer, steps)
    for _ in range(steps):
        x, noise = noised(*sample(16, images))
        update(optimizer, F.mse_loss(model(x), noise))
    x, noise = noised(digits("test", 16)[0])
    return F.mse_loss(predict(model, x), noise).item()
