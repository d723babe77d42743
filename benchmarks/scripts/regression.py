"""The script of verdicts.py: a regression whose steps mostly wait, counted in epochs.

Each run has batches of its own, so that equal recipes get unequal scores.
"""

import os
import sys
import time

import torch
import torch.nn.functional as F

world, epochs, seed = map(int, sys.argv[1:])
torch.manual_seed(1000 * world + seed)
model, truth = torch.nn.Linear(16, 1), torch.randn(16, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.015)
# The planted gain: a recipe with clipping, which never acts, waits half as long.
pause = 0.01 if "clip_norm" in os.environ.get("SOONER_RUN", "") else 0.02
torch.seed()
for epoch in range(epochs):
    for _ in range(4):
        end, x = time.perf_counter() + pause, torch.randn(64, 16)
        optimizer.zero_grad()
        F.mse_loss(model(x), x @ truth).backward()
        optimizer.step()
        time.sleep(max(0, end - time.perf_counter()))
    print(f"epoch {epoch}: error={F.mse_loss(model.weight, truth.T).log().item()}")
