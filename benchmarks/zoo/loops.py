"""How the zoo's models are trained: on a few real batches, over and over."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from benchmarks.harness import Options
from benchmarks.models import loss_of
from benchmarks.workloads import library_text, load_images, text_windows
from sooner.demo.training import to_inputs

# A model, its optimizer, and an input if one was asked for.
Part = tuple[nn.Module, Optimizer, Any]
# The inputs are a tensor, or a dict of keyword arguments.
Batch = tuple[Any, Tensor]

_BATCHES, _BATCH_SIZE = 2, 8


def image_batches(options: Options, pixels: int) -> list[Batch]:
    data = load_images(options, "train")[: _BATCHES * _BATCH_SIZE]
    x = F.interpolate(to_inputs(data.images), pixels, mode="bilinear").to(options.device)
    labels = data.labels.to(options.device)
    return list(zip(x.chunk(_BATCHES), labels.chunk(_BATCHES), strict=True))


def text_batches(options: Options) -> list[Batch]:
    text = torch.frombuffer(bytearray(library_text("test")), dtype=torch.uint8).to(options.device)
    windows = text_windows(text, _BATCH_SIZE, 64, seed=0)
    return [(x.contiguous(), y.contiguous()) for x, y in (next(windows) for _ in range(_BATCHES))]


def adamw(model: nn.Module, rate: float = 3e-3) -> Optimizer:
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], rate)


def sgd(model: nn.Module, rate: float = 0.04) -> Optimizer:
    return torch.optim.SGD(model.parameters(), rate, momentum=0.9)


class Supervised:
    def __init__(
        self,
        model: nn.Module,
        batches: list[Batch],
        optimizer: Callable[[nn.Module], Optimizer] = adamw,
        loss: Callable[[Any, Tensor], Tensor] = loss_of,
    ) -> None:
        self._model, self._batches, self._loss = model.to(batches[0][1].device), batches, loss
        self._optimizer = optimizer(model.train())

    def parts(self, *, with_examples: bool = False) -> list[Part]:
        return [(self._model, self._optimizer, self._batches[0][0] if with_examples else None)]

    def step(self, index: int) -> float:
        inputs, targets = self._batches[index % len(self._batches)]
        output = self._model(**inputs) if isinstance(inputs, dict) else self._model(inputs)
        loss = self._loss(output, targets)
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss.item()


class Adversarial:
    """A GAN's losses say little, so it is judged by how far its mean image is from the data's."""

    def __init__(
        self, generator: nn.Module, critic: nn.Module, batches: list[Batch], noise: tuple[int, ...]
    ) -> None:
        # Darkened, since a fresh generator's grey is near the mean of most data already.
        self._images = (torch.cat([x for x, _ in batches]) - 2).tanh()
        self._noise = self._images.new_zeros(len(self._images), *noise)
        self._models = generator.to(self._noise.device), critic.to(self._noise.device)
        self._optimizers = [
            torch.optim.Adam(model.parameters(), 4e-3, (0.5, 0.999)) for model in self._models
        ]

    def parts(self, *, with_examples: bool = False) -> list[Part]:
        examples = (self._noise, self._images) if with_examples else (None, None)
        return list(zip(self._models, self._optimizers, examples, strict=True))

    def step(self, index: int) -> float:
        generator, critic = self._models
        fakes = generator(torch.randn_like(self._noise))
        errors = F.softplus(-critic(self._images)) + F.softplus(critic(fakes.detach()))
        self._update(self._optimizers[1], errors.mean())
        self._update(self._optimizers[0], F.softplus(-critic(fakes)).mean())
        return F.mse_loss(fakes.mean(0), self._images.mean(0)).item()

    def _update(self, optimizer: Optimizer, loss: Tensor) -> None:
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
