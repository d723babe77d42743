"""A recommender with a million rows, on synthetic clicks."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.fine_tuning.examples import Batch

_USERS, _ITEMS, _WIDTH = 900_000, 100_000, 64


class Recommender(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.users, self.items = nn.Embedding(_USERS, _WIDTH), nn.Embedding(_ITEMS, _WIDTH)
        self.top = nn.Sequential(nn.Linear(2 * _WIDTH, 256), nn.ReLU(), nn.Linear(256, 1))

    def forward(self, users: Tensor, items: Tensor, labels: Tensor) -> dict[str, Tensor]:
        logits = self.top(torch.cat([self.users(users), self.items(items)], 1))[:, 0]
        return {"loss": F.binary_cross_entropy_with_logits(logits.float(), labels.float())}


def clicks(folder: Path, split: str) -> list[list[int]]:
    """Users and items are drawn by Zipf's law. Every third item is clicked more often."""
    count, generator = 300_000, torch.Generator().manual_seed(int(split == "train"))
    draws = torch.rand(3, count, generator=generator, dtype=torch.float64)
    users, items = (_USERS ** draws[0]).long() - 1, (_ITEMS ** draws[1]).long() - 1
    labels = draws[2] < 0.2 + 0.6 * (items % 3 == 0)
    return torch.stack([users, items, labels], 1).tolist()


def columns(rows: list[list[int]]) -> Batch:
    return dict(zip(("users", "items", "labels"), torch.tensor(rows).T.contiguous(), strict=True))
