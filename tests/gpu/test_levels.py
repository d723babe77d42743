"""Both levels on the usual kinds of model, in the usual kinds of loop."""

import pytest
import torch
from support import DEVICE

import sooner
from benchmarks.models import GPT, loss_of, with_adapters
from sooner.demo.resnet import ResNet


def _images():
    return ResNet((1, 1)), torch.randn(8, 3, 8, 8), torch.randint(10, (8,))


def _text():
    tokens = torch.randint(256, (4, 9))
    return GPT(32, 2, 2), tokens[:, :-1], tokens[:, 1:]


def _adapters():
    model, x, y = _text()
    return with_adapters(model.requires_grad_(False), 4), x, y


MODELS = {"ResNet": _images, "GPT": _text, "LoRA": _adapters}


def losses(name, level, *, is_scaled=False):
    torch.manual_seed(0)
    model, x, y = (part.to(DEVICE) for part in MODELS[name]())
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 3e-3)
    scaler, found = torch.amp.GradScaler(DEVICE, 256.0, enabled=is_scaled), []
    run = level and sooner.boost(model, optimizer, level, total_steps=16)
    for _ in range(16):
        with torch.autocast(DEVICE, torch.float16) if is_scaled else torch.enable_grad():
            found.append(loss := loss_of(model(x), y))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert not run or (run.updates == 16 and "fail" not in run.report())
    return torch.stack(found).detach().cpu()


@pytest.mark.parametrize("name", MODELS)
def test_each_level_learns(name):
    plain, safe, fast = (losses(name, level) for level in (None, "safe", "fast"))
    torch.testing.assert_close(safe, plain, rtol=0.05, atol=0.02)
    assert fast[-1] < fast[0] - (plain[0] - plain[-1]) / 4


@pytest.mark.parametrize("name", MODELS)
def test_the_loops_own_autocast_and_scaler(name):
    plain, safe, fast = (losses(name, level, is_scaled=True) for level in (None, "safe", "fast"))
    torch.testing.assert_close(safe, plain, rtol=0.05, atol=0.02)
    assert fast[-1] < fast[0] - (plain[0] - plain[-1]) / 4
