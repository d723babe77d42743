"""Each workload's model, optimizer and real batches."""

import sysconfig
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks import models
from benchmarks.harness import Options
from sooner.demo import training
from sooner.demo.data import Dataset, Split
from sooner.demo.resnet import ResNet

Batches = Iterator[tuple[Tensor, Tensor]]


def save_images(data: Dataset, path: Path) -> None:
    """As 32 px colour images, with a tenth of the training set held out for validation."""

    def plain(split: Split) -> list[Tensor]:
        images = F.interpolate(split.images, 32).expand(-1, 3, -1, -1)
        return [images.contiguous(), split.labels]

    order = torch.randperm(len(data.train), generator=torch.Generator().manual_seed(0))
    held = len(order) // 10
    splits = {"train": data.train[order[held:]], "validation": data.train[order[:held]]}
    torch.save({name: plain(split) for name, split in {**splits, "test": data.test}.items()}, path)


def load_images(options: Options, split: str) -> Split:
    # Mapped, so that the data does not pad every arm's peak memory.
    return Split(*torch.load(options.images, weights_only=True, mmap=True)[split])


def _image_batches(options: Options, size: int, pixels: int) -> Batches:
    for x, y in training.batches(load_images(options, "train")[:1024], size, seed=0, flip=True):
        yield (x if pixels == 32 else F.interpolate(x, pixels, mode="bilinear")), y


def library_text(split: str) -> bytes:
    """The standard library's source. A tenth of its files is for validation, and one for tests."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    splits = {3: "validation", 7: "test"}
    chosen = [f for i, f in enumerate(files) if splits.get(i % 10, "train") == split]
    return b"".join(file.read_bytes() for file in chosen)


def text_windows(tokens: Tensor, size: int, length: int, seed: int) -> Batches:
    generator = torch.Generator().manual_seed(seed)
    while True:
        starts = torch.randint(len(tokens) - length - 1, (size, 1), generator=generator)
        window = tokens[starts + torch.arange(length + 1)].long()
        yield window[:, :-1], window[:, 1:]


def _text_batches(options: Options, size: int, length: int) -> Batches:
    tokens = torch.frombuffer(bytearray(library_text("train")), dtype=torch.uint8)
    return text_windows(tokens, size, length, seed=0)


def adamw(model: nn.Module, rate: float, fused: bool | None = None) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), rate, fused=fused)


@dataclass(frozen=True)
class Workload:
    model: Callable[[], nn.Module]
    optimizer: Callable[[nn.Module, float, bool | None], torch.optim.Optimizer]
    rate: float
    source: Callable[[Options, int, int], Batches]
    batch_size: int
    extent: int  # pixels along a side, or tokens

    @property
    def takes_images(self) -> bool:
        return self.source is _image_batches

    def batches(self, options: Options) -> Batches:
        size = max(2, self.batch_size // 8) if options.quick else self.batch_size
        return self.source(options, size, self.extent)


WORKLOADS = {
    "ResNet-20": Workload(ResNet, training.make_optimizer, 0.05, _image_batches, 128, 32),
    "ResNet-50": Workload(models.resnet50, training.make_optimizer, 0.002, _image_batches, 8, 224),
    "MobileNetV2": Workload(
        models.mobilenet_v2, training.make_optimizer, 0.005, _image_batches, 16, 224
    ),
    "ViT": Workload(models.ViT, adamw, 3e-4, _image_batches, 64, 32),
    "GPT": Workload(models.GPT, adamw, 1e-3, _text_batches, 32, 128),
}
