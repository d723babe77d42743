"""Loops that learn from labelled or augmented images."""

import copy
import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.convergence.kinds import (
    Boost,
    EarlyStopping,
    accuracy,
    conv_block,
    digits,
    kind,
    mlp,
    predict,
    sample,
    update,
)
from sooner.demo.resnet import ResNet


def small_resnet() -> ResNet:
    return ResNet((1, 1, 1), width=8, channels=1)


def _one_cycle(boost: Boost, steps: int, images: Callable[[str], tuple[Tensor, Tensor]]) -> float:
    model, data = small_resnet(), images("train")
    optimizer = torch.optim.SGD(model.parameters(), 0.2, momentum=0.9, weight_decay=5e-4)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.2, total_steps=steps)
    boost(model, optimizer, steps)
    for _ in range(steps):
        x, y = sample(32, *data)
        update(optimizer, F.cross_entropy(model(x), y))
        scheduler.step()
    return accuracy(model, *images("test"))


@kind("ResNet classifier, one-cycle SGD", "accuracy, %", "max")
def resnet(boost: Boost, steps: int = 250) -> float:
    return _one_cycle(boost, steps, lambda split: digits(split, 20))


@kind("ResNet classifier on digits turned by any angle", "accuracy, %", "max", seeds=12)
def resnet_turned(boost: Boost, steps: int = 250) -> float:
    def turned(split: str) -> tuple[Tensor, Tensor]:
        x, y = digits(split, 20)
        angles = 2 * torch.pi * torch.rand(len(x), generator=torch.Generator().manual_seed(0))
        cos, sin, zero = angles.cos(), angles.sin(), torch.zeros_like(angles)
        turns = torch.stack([cos, -sin, zero, sin, cos, zero], 1).view(-1, 2, 3)
        grid = F.affine_grid(turns, x.shape, align_corners=False)
        return F.grid_sample(x, grid, align_corners=False), y

    return _one_cycle(boost, steps, turned)


def _constant(boost: Boost, steps: int, total_steps: int) -> float:
    model, data = small_resnet(), digits("train", 16, 0.3)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    boost(model, optimizer, total_steps)
    for _ in range(steps):
        x, y = sample(32, *data)
        update(optimizer, F.cross_entropy(model(x), y))
    return accuracy(model, *digits("test", 16, 0.3))


@kind("ResNet classifier, constant learning rate", "accuracy, %", "max", seeds=20)
def resnet_constant(boost: Boost, steps: int = 200) -> float:
    return _constant(boost, steps, steps)


@kind("ResNet classifier that stops long before its cap", "accuracy, %", "max", seeds=30)
def resnet_stopped(boost: Boost) -> float:
    return _constant(boost, 150, 2000)


@kind("CNN near its best score, no total_steps", "accuracy, %", "max")
def cnn_open_ended(boost: Boost) -> float:
    blocks = conv_block(1, 8), conv_block(8, 16, 2), conv_block(16, 16, 2)
    model, data = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(144, 10)), digits("train", 12)
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    boost(model, optimizer, None)
    for _ in range(600):
        x, y = sample(32, *data)
        update(optimizer, F.cross_entropy(model(x), y))
    return accuracy(model, *digits("test", 12))


@kind("CNN without norms, early stopping", "accuracy, %", "max")
def cnn_early_stopping(boost: Boost) -> float:
    model = nn.Sequential(
        *(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Conv2d(8, 16, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Dropout(0.25), nn.Flatten(), mlp(400, 32, 10), nn.LogSoftmax(1)),
    )
    data, (held_x, held_y) = digits("train", 14, 0.3), digits("validation", 14, 0.3)
    optimizer, stopping = torch.optim.Adam(model.parameters(), 3e-3), EarlyStopping(model, 2)
    boost(model, optimizer, 20 * 40)
    for _ in range(20):
        for _ in range(40):
            x, y = sample(64, *data)
            update(optimizer, F.nll_loss(model(x), y))
        if stopping.should_stop(F.nll_loss(predict(model, held_x), held_y).item()):
            break
    stopping.restore()
    return accuracy(model, *digits("test", 14, 0.3))


@functools.cache
def _pretrained_resnet() -> ResNet:
    """Trained on digits that lie on their side."""
    with torch.random.fork_rng():
        torch.manual_seed(100)
        model, data = small_resnet(), digits("train", 16, 0.3)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
        for _ in range(300):
            x, y = sample(32, *data)
            update(optimizer, F.cross_entropy(model(x.mT), y))
    return model


@kind("Fine-tuning a ResNet", "accuracy, %", "max")
def resnet_fine_tuning(boost: Boost, steps: int = 120) -> float:
    model, data = copy.deepcopy(_pretrained_resnet()), digits("train", 16, 0.3)
    model.fc = nn.Linear(model.fc.in_features, 10)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    boost(model, optimizer, steps)
    for _ in range(steps):
        x, y = sample(32, *data)
        update(optimizer, F.cross_entropy(model(x), y))
    return accuracy(model, *digits("test", 16, 0.3))


class UNet(nn.Module):
    def __init__(self, inputs: int, outputs: int, width: int = 8) -> None:
        super().__init__()
        self.first = conv_block(inputs, width)
        self.down = nn.Sequential(conv_block(width, 2 * width, 2), conv_block(2 * width, 2 * width))
        self.last = nn.Sequential(conv_block(3 * width, width), nn.Conv2d(width, outputs, 1))

    def forward(self, x: Tensor) -> Tensor:
        skip = self.first(x)
        return self.last(torch.cat([skip, F.interpolate(self.down(skip), scale_factor=2)], 1))


def _segment(boost: Boost, steps: int, loss: Callable[[Tensor, Tensor], Tensor]) -> float:
    def scenes(split: str) -> tuple[Tensor, Tensor]:
        """Each pixel is background, or ink of an even or an odd digit."""
        (clean, labels), (noisy, _) = digits(split, 16), digits(split, 16, 0.2)
        return noisy, (clean[:, 0] > 0.3) * (1 + labels % 2)[:, None, None]

    model, data = UNet(1, 3), scenes("train")
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    boost(model, optimizer, steps)
    for _ in range(steps):
        x, y = sample(16, *data)
        update(optimizer, loss(model(x), y))
    x, y = scenes("test")
    guess = predict(model, x).argmax(1)
    overlaps = [((guess == c) & (y == c)).sum() / ((guess == c) | (y == c)).sum() for c in range(3)]
    return 100 * torch.stack(overlaps).mean().item()


@kind("Segmentation with a U-Net", "mean IoU, %", "max")
def segmentation(boost: Boost, steps: int = 200) -> float:
    return _segment(boost, steps, F.cross_entropy)


@kind("The same, with cross-entropy and Dice's loss", "mean IoU, %", "max")
def segmentation_dice(boost: Boost) -> float:
    def loss(scores: Tensor, labels: Tensor) -> Tensor:
        shares, truth = scores.softmax(1), F.one_hot(labels, 3).movedim(3, 1)
        dice = 2 * (shares * truth).sum((0, 2, 3)) / (shares + truth).sum((0, 2, 3))
        return F.cross_entropy(scores, labels) + 1 - dice.mean()

    return _segment(boost, 200, loss)


class _Detector(nn.Module):
    """After CenterNet. As torchvision's detectors do, it takes its targets and returns its loss."""

    def __init__(self) -> None:
        super().__init__()
        blocks = conv_block(1, 8, 2), conv_block(8, 16, 2), conv_block(16, 16)
        self.body = nn.Sequential(*blocks, nn.Conv2d(16, 3, 1))

    def forward(self, images: Tensor, centres: Tensor | None = None) -> Tensor:
        maps = self.body(images)
        columns, heat, offsets = maps.shape[3], maps[:, 0].flatten(1), maps[:, 1:].flatten(2)
        if centres is None:
            cell = heat.argmax(1)
            corner = torch.stack([cell // columns, cell % columns], 1)
            return 4 * (corner + offsets[torch.arange(len(cell)), :, cell])
        corner = (centres // 4).long().clamp(max=columns - 1)
        cell = corner[:, 0] * columns + corner[:, 1]
        offset = offsets[torch.arange(len(cell)), :, cell]
        return F.cross_entropy(heat, cell) + F.l1_loss(offset, centres / 4 - corner)


@kind("Detection, with targets in pixels", "error, pixels", "min", seeds=20)
def detection(boost: Boost) -> float:
    def scenes(size: int) -> tuple[Tensor, Tensor]:
        centres, axis = 2 + 28 * torch.rand(size, 2), torch.arange(32.0)
        rows, columns = ((axis - centre[:, None]).square() for centre in centres.T)
        blobs = (-(rows[:, :, None] + columns[:, None]) / 12).exp()[:, None]
        return blobs + 0.4 * torch.randn_like(blobs), centres

    model = _Detector()
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    boost(model, optimizer, 130)
    for _ in range(130):
        update(optimizer, model(*scenes(32)))
    x, centres = scenes(1000)
    return (predict(model, x) - centres).norm(dim=1).mean().item()


@kind("Contrastive learning, after SimCLR", "nearest-neighbour accuracy, %", "max", seeds=20)
def contrastive(boost: Boost, steps: int = 200) -> float:
    def view(x: Tensor) -> Tensor:
        warp = torch.eye(2, 3) + 0.15 * torch.randn(len(x), 2, 3)
        grid = F.affine_grid(warp, x.shape, align_corners=False)
        return F.grid_sample(x, grid, align_corners=False) + 0.1 * torch.randn_like(x)

    blocks = conv_block(1, 8, 2), conv_block(8, 16, 2), conv_block(16, 32)
    encoder = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    model, (images, labels) = nn.Sequential(encoder, mlp(32, 32, 16)), digits("train", 16)
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    boost(model, optimizer, steps)
    for _ in range(steps):
        (x,) = sample(48, images)
        z = F.normalize(model(torch.cat([view(x), view(x)])))
        similarities = (z @ z.T / 0.2).fill_diagonal_(-1e4)
        update(optimizer, F.cross_entropy(similarities, torch.arange(96).roll(48)))
        scheduler.step()
    x, y = digits("test", 16)
    nearest = torch.cdist(predict(encoder, x), predict(encoder, images)).argmin(1)
    return 100 * (labels[nearest] == y).float().mean().item()
