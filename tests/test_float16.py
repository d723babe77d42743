"""Regions in float16. A CPU runs them slowly, with the same range and rounding as a GPU."""

import copy

import pytest
import torch
from contract import use_cheap_compiler
from scripted import Loop, wide_mlp
from support import assert_same, pinned, sgd, weights_of
from torch import nn

import sooner
from sooner import methods as m
from sooner.selection import select


def distance(actual, expected):
    return float((actual - expected).detach().double().norm() / expected.detach().double().norm())


def gradient_of(model):
    return torch.cat([p.grad.flatten() for p in model.parameters()])


@pytest.mark.parametrize("choice", ["regions", "products"])
@pytest.mark.parametrize("seed", range(6))
def test_no_scale_of_the_loss_overflows_or_vanishes(choice, seed):
    torch.manual_seed(seed)
    model, x, scale = Mixed(), torch.randn(4, 3, 5), 10 ** (torch.rand(()) * 24 - 12)
    plain = copy.deepcopy(model)
    run = sooner.boost(model, sgd(model), config=pinned(float16=choice))
    for network in (model, plain):
        (network(x).square().mean() * scale).backward()
    assert 1e-5 < distance(gradient_of(model), gradient_of(plain)) < 5e-3
    assert run.applied == ["float16"]
    assert all(isinstance(weight, nn.Parameter) for weight in model.parameters())


def test_an_update_that_overflows_is_skipped_and_the_rest_run_in_float32():
    loop = Loop(wide_mlp(), m.Float16("untimed")).train(x := torch.randn(4, 16), 2)
    loop.model[1] = nn.Identity()
    before = weights_of(loop.model)
    assert_same(weights_of(loop.train(x * 1e7, 1).model), before)
    assert "back to float32 at update 3: a number left its range" in loop.report
    assert loop.train(x, 1).run.updates == 3


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.conv = nn.Conv1d(3, 16, 1), nn.Conv1d(16, 16, 3, padding=1)
        self.layer = nn.TransformerEncoderLayer(
            16, 2, 32, dropout=0.0, activation="gelu", batch_first=True
        )
        self.weight, self.head = nn.Parameter(torch.randn(16, 16) / 4), nn.Linear(16, 2)

    def forward(self, x):
        x = self.layer(self.conv(self.stem(x)).mT).flatten(0, 1)
        return self.head(torch.addmm(self.conv.bias, x, self.weight) @ self.weight)


@pytest.mark.parametrize("compiles", [False, True])
def test_the_loop_sees_true_gradients_of_a_loss_too_small_for_float16(compiles, monkeypatch):
    use_cheap_compiler(monkeypatch.setattr)
    model, x = Mixed(), torch.randn(4, 3, 5)
    plain = copy.deepcopy(model)
    run = sooner.boost(model, sgd(model), config=pinned(float16="products", compile=compiles))
    for network in (model, plain):
        (network(x).square().mean() * 1e-9).backward()
    assert 1e-5 < distance(gradient_of(model), gradient_of(plain)) < 5e-3
    assert len(run.applied) == 1 + compiles


def test_a_loop_with_its_own_autocast_and_scaler_is_left_to_them():
    model = wide_mlp()
    loop = Loop(model, m.Float16("untimed"))
    with torch.autocast("cpu", torch.float16):
        run = loop.train(torch.randn(2, 16), 1).run
    assert run.applied == []
    assert "your own autocast block" in run.report()


@pytest.mark.parametrize(
    ("capability", "reason"),
    [((6, 0), "tensor cores"), ((7, 5), "ask for it"), ((8, 0), "has bfloat16")],
)
def test_it_is_offered_on_gpus_with_tensor_cores_and_no_bfloat16(capability, reason, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    found = m.Float16().slowness(torch.device("cuda"))
    assert reason in found


@pytest.mark.parametrize(
    ("old", "new"), [("bfloat16", "float16"), ("compile", "cuda_graphs")], ids=str
)
def test_turning_off_a_method_turns_off_its_variant(old, new):
    def names(**arguments):
        return {method.name for method in select(**arguments).methods if method.is_automatic}

    assert new in names()
    assert new not in names(skip=[old]) | names(config={old: {"use": False}})
