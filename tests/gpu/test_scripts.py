"""`sooner run` on a script that trains on the device."""

import json
import subprocess
import sys

import pytest

SCRIPT = """
import torch
from torch import nn
torch.manual_seed(0)
layers = nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32, 4)
model = nn.DataParallel(nn.Sequential(*layers).cuda(), [0])
optimizer = torch.optim.AdamW(model.parameters())
x, y = torch.randn(8, 3, 4, 4).cuda(), torch.arange(8).cuda() % 4
for _ in range(15):
    optimizer.zero_grad()
    (loss := nn.functional.cross_entropy(model(x), y)).backward()
    optimizer.step()
print(loss.item())
"""


def test_data_parallel_on_one_gpu_is_boosted_and_its_losses_are_recorded(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "sooner", "run", "--json", tmp_path / "run.json", script]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    record = json.loads((tmp_path / "run.json").read_text())
    (network,) = record["networks"]
    assert (network["updates"], "fused_optimizer" in network["applied"]) == (15, True)
    assert record["curve"][-1]["loss"] == pytest.approx(float(done.stdout), rel=1e-3)
