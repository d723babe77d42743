"""MNIST digits under Accelerate: python examples/with_accelerate.py"""

import digits
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch.utils.data import DataLoader

import sooner

torch.manual_seed(0)
accelerator, model = Accelerator(), digits.network()
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
loader = DataLoader(digits.train_set(), 64, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

run = sooner.boost(model, optimizer, "fast", total_steps=2 * len(loader))
for _ in range(2):
    for x, y in loader:
        accelerator.backward(F.cross_entropy(model(x), y))
        optimizer.step()
        optimizer.zero_grad()

accelerator.print(run.report())
digits.print_accuracy(accelerator.unwrap_model(model))
