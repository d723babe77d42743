"""The script of costs.py: 200 tiny models of several widths, each trained and dropped."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
x, y = torch.randn(64, 16), torch.randint(4, (64,))


def trial(width: int, rate: float) -> float:
    model = nn.Sequential(
        nn.Linear(16, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 4)
    )
    optimizer = torch.optim.Adam(model.parameters(), rate)
    for _ in range(50):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
    return loss.item()


print(min((trial(16 + 8 * (i % 10), 10 ** (-4 + i / 100)), i) for i in range(200)))
