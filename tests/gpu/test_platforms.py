"""What differs between CUDA, Apple's MPS and Intel's XPU, and torch's default device."""

import signal

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_same, manual, sgd, weights_of
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import sooner
from sooner import ft
from sooner import methods as m


def classifier():
    layers = [module for _ in range(3) for module in (nn.Linear(32, 32), nn.ReLU())]
    return nn.Sequential(nn.Dropout(0.1), *layers, nn.Linear(32, 4)).to(DEVICE)


@pytest.fixture(params=["cpu", DEVICE], ids="default device {}".format)
def default_device(request):
    torch.set_default_device(None if request.param == "cpu" else DEVICE)
    yield request.param
    torch.set_default_device(None)


def test_a_head_is_solved_whether_or_not_the_device_has_float64(default_device):
    model, y = classifier(), torch.arange(64, device=DEVICE) % 4
    x, optimizer = 3 * F.one_hot(y, 32).float(), sgd(model, lr=0.0)
    run = sooner.boost(model, optimizer, "O0", methods=[m.SolvedHead()])
    for _ in range(3):
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert run.applied == ["solved_head"]
    assert model.eval()(x).argmax(1).equal(y)


def test_dim_reduce_trains(default_device, tmp_path):
    model, x = classifier(), torch.randn(16, 32, device=DEVICE)
    for index in range(4):
        noisy = {
            k: v.cpu() + 0.01 * torch.randn_like(v).cpu() for k, v in weights_of(model).items()
        }
        torch.save(noisy, tmp_path / f"{index}.pt")
    section = {"n_components": 2, "weight_load_dir": str(tmp_path)}
    optimizer = sgd(model)
    sooner.boost(model, optimizer, "O1", config=manual(dim_reduce=section))

    def closure():
        optimizer.zero_grad()
        (loss := model(x).square().mean()).backward()
        return loss

    losses = [float(optimizer.step(closure).detach()) for _ in range(6)]
    assert losses[-1] < losses[0]


def test_a_job_resumes_where_it_stopped(default_device, tmp_path):
    data = TensorDataset(torch.randn(32, 32), torch.randn(32, 4))

    def train(folder, seed, stop_at=None):
        torch.manual_seed(seed)
        model = classifier()
        optimizer = torch.optim.Adam(model.parameters())
        sooner.boost(model, optimizer, config={"bfloat16": {"use": "untimed"}})
        order = torch.Generator(default_device).manual_seed(0)
        job = ft.Job(model, optimizer, DataLoader(data, 8, True, generator=order), dir=folder)
        for step in job.steps(8):
            with step:
                for x, y in step.batches:
                    F.mse_loss(job.model(x.to(DEVICE)), y.to(DEVICE)).backward()
                if step.index == stop_at:
                    signal.raise_signal(signal.SIGTERM)
                step.commit()
        return weights_of(model)

    with pytest.raises(SystemExit):
        train(tmp_path / "stopped", 0, stop_at=3)
    assert_same(train(tmp_path / "stopped", 1), train(tmp_path / "whole", 0))


def test_16_bits_and_their_reviews(default_device, monkeypatch):
    monkeypatch.setattr("sooner.autotune.tuner.REVIEW_ON_GPU", 5)
    monkeypatch.setattr("sooner.transforms.precision.base._pays", lambda *_: True)
    model = classifier()
    run = sooner.boost(model, optimizer := torch.optim.AdamW(model.parameters()))
    for _ in range(40):
        x, y = torch.randn(8, 32, device=DEVICE), torch.randint(4, (8,), device=DEVICE)
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert ("bfloat16" in run.applied) == (DEVICE != "cuda" or torch.cuda.is_bf16_supported(False))
    assert "fail" not in run.report()


@pytest.mark.parametrize("level", ["safe", "fast"])
def test_planning_uses_up_none_of_the_devices_random_numbers(level):
    def draws_after_training(level):
        torch.manual_seed(0)
        model, x = classifier(), torch.ones(8, 32, device=DEVICE)
        optimizer = sgd(model)
        level and sooner.boost(model, optimizer, level, total_steps=9, skip=["initialisation"])
        for _ in range(3):
            model(x).sum().backward()
            optimizer.step()
        return torch.rand(4, device=DEVICE)

    assert_same(draws_after_training(level), draws_after_training(None))
