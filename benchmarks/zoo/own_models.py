"""The zoo's networks that no library brings."""

import torch
from torch import Tensor, nn

NOISE = (32, 1, 1)


def _convolve(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, 1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.LeakyReLU(0.2))


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList(
            [_convolve(3, 8), _convolve(8, 16, 3, 2), _convolve(16, 32, 3, 2)]
        )
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, 2) for width in (16, 8))
        self.merge = nn.ModuleList(_convolve(2 * width, width) for width in (16, 8))
        self.head = nn.Conv2d(8, 1, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = [x := layer(x) for layer in self.down][:-1]
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([up(x), skips.pop()], 1))
        return self.head(x)


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.head = nn.Embedding(256, 32), nn.Linear(64, 256)
        self.lstm = nn.LSTM(32, 64, 2, batch_first=True, dropout=0.1)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.lstm(self.tokens(x))[0])


def sparse_embedding() -> nn.Module:
    layers = [nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 256)]
    return nn.Sequential(nn.Embedding(256, 32, sparse=True), *layers)


def generator() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs, stride, padding in ((NOISE[0], 32, 1, 0), (32, 16, 2, 1), (16, 16, 2, 1)):
        layers += [nn.ConvTranspose2d(inputs, outputs, 4, stride, padding, bias=False)]
        layers += [nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.ConvTranspose2d(16, 3, 4, 2, 1), nn.Tanh())


def critic() -> nn.Module:
    layers = [nn.Conv2d(3, 8, 4, 2, 1), nn.LeakyReLU(0.2), _convolve(8, 16, 4, 2)]
    return nn.Sequential(*layers, nn.Conv2d(16, 1, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
