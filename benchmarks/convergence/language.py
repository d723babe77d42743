"""Language models that predict the next byte."""

import copy
import functools
import math

import torch
from torch import Tensor, nn

from benchmarks.convergence.kinds import Boost, kind, predict, text, update, windows
from benchmarks.models import GPT, loss_of, with_adapters

_BATCH, _LENGTH = 16, 32


def _loss_on(model: nn.Module, tokens: Tensor, count: int = 256) -> float:
    x, y = windows(tokens, count, _LENGTH, seed=0)
    return loss_of(predict(model, x), y).item()


def _step(model: nn.Module, optimizer: torch.optim.Optimizer, tokens: Tensor) -> None:
    x, y = windows(tokens, _BATCH, _LENGTH)
    update(optimizer, loss_of(model(x), y), clip=1.0)


@kind("GPT, cosine decay set by hand", "loss", "min")
def gpt(boost: Boost, steps: int = 200) -> float:
    model = GPT(32, 2, 2)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, betas=(0.9, 0.95))
    boost(model, optimizer, steps)
    for step in range(steps):
        cosine = 0.55 + 0.45 * math.cos(math.pi * step / steps)
        optimizer.param_groups[0]["lr"] = 1e-2 * min((step + 1) / 10, cosine)
        _step(model, optimizer, text("train"))
    return _loss_on(model, text("test"))


@kind("GPT, constant learning rate, no total_steps", "loss", "min")
def gpt_open_ended(boost: Boost) -> float:
    model = GPT(32, 2, 2)
    optimizer = torch.optim.AdamW(model.parameters(), 6e-3)
    boost(model, optimizer, None)
    for _ in range(150):
        _step(model, optimizer, text("train"))
    return _loss_on(model, text("test"))


@kind("GPT on batches of two short texts", "loss", "min")
def gpt_small_batch(boost: Boost, steps: int = 600) -> float:
    model = GPT(32, 2, 2)
    optimizer = torch.optim.AdamW(model.parameters(), 6e-3)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, total_steps=steps)
    boost(model, optimizer, steps)
    for _ in range(steps):
        x, y = windows(text("train"), 2, _LENGTH)
        update(optimizer, loss_of(model(x), y), clip=1.0)
        scheduler.step()
    return _loss_on(model, text("test"))


@functools.cache
def _pretrained_gpt() -> GPT:
    """Trained on text that runs backwards."""
    with torch.random.fork_rng():
        torch.manual_seed(100)
        model, tokens = GPT(32, 2, 2), text("train").flip(0)
        optimizer = torch.optim.AdamW(model.parameters(), 6e-3)
        for _ in range(300):
            _step(model, optimizer, tokens)
    return model


@kind("Fine-tuning a GPT", "loss", "min")
def gpt_fine_tuning(boost: Boost, steps: int = 100) -> float:
    model = copy.deepcopy(_pretrained_gpt())
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    boost(model, optimizer, steps)
    for _ in range(steps):
        _step(model, optimizer, text("train"))
    return _loss_on(model, text("test"))


@kind("LoRA on a GPT", "loss", "min")
def gpt_lora(boost: Boost, steps: int = 100) -> float:
    model = with_adapters(copy.deepcopy(_pretrained_gpt()).requires_grad_(False), rank=4)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-2)
    boost(model, optimizer, steps)
    for _ in range(steps):
        _step(model, optimizer, text("train"))
    return _loss_on(model, text("test"))


class _WordModel(nn.Module):
    def __init__(self, width: int = 48) -> None:
        super().__init__()
        self.tokens, self.lstm = nn.Embedding(256, width), nn.LSTM(width, width, batch_first=True)
        self.head = nn.Linear(width, 256)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.lstm(self.tokens(x))[0])


@kind("LSTM that lowers its own learning rate", "perplexity", "min")
def lstm(boost: Boost) -> float:
    """After the word language model in pytorch/examples."""
    model, lowest = _WordModel(), math.inf
    optimizer = torch.optim.SGD(model.parameters(), 20.0)
    boost(model, optimizer, 12 * 25)
    for _ in range(12):
        for _ in range(25):
            x, y = windows(text("train"), _BATCH, _LENGTH)
            update(optimizer, loss_of(model(x), y), clip=0.25)
        loss = _loss_on(model, text("validation"), 64)
        if loss > lowest:
            optimizer.param_groups[0]["lr"] /= 4
        lowest = min(loss, lowest)
    return math.exp(_loss_on(model, text("test")))
