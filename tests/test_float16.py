"""Products in float16. A CPU runs them slowly, with the same range and rounding as a GPU."""

import copy

import pytest
import torch
import torch.nn.functional as F
from contract import use_cheap_compiler
from scripted import wide_mlp
from support import pinned, sgd
from torch import nn

import sooner
from sooner import methods as m
from sooner.functional.half_precision import float16_product
from sooner.selection import select

PRODUCTS = {F.linear: ((7, 24), (16, 24)), F.conv1d: ((2, 8, 9), (6, 8, 3))}


def distance(actual, expected):
    return float((actual - expected).detach().double().norm() / expected.detach().double().norm())


def gradient_of(model):
    return torch.cat([p.grad.flatten() for p in model.parameters()])


@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize("seed", range(12))
def test_no_scale_of_input_weight_or_gradient_overflows_or_vanishes(product, seed):
    torch.manual_seed(seed)
    # Equal elements reach the bound that the norms give.
    draw = torch.ones if seed % 3 == 0 else torch.randn
    scales = 10 ** (torch.rand(3) * 24 - 12)
    shapes = PRODUCTS[product]
    operands = [(draw(shapes[index]) * scales[index]).requires_grad_() for index in (0, 1)]
    exact, lowered = product(*operands), float16_product(product, *operands)
    gradient = draw(exact.shape) * scales[2]
    expected, actual = ((y, *torch.autograd.grad(y, operands, gradient)) for y in (exact, lowered))
    assert all(tensor.dtype == torch.float32 for tensor in actual)
    assert max(map(distance, actual, expected)) < 2e-3
    assert not lowered.equal(exact)


def test_zeros_stay_zeros_and_an_infinite_gradient_reaches_the_loops_scaler():
    x, weight = torch.zeros(2, 3), torch.ones(4, 3, requires_grad=True)
    assert not float16_product(F.linear, x, weight).any()
    (float16_product(F.linear, x + 1, weight).sum() * torch.inf).backward()
    assert not weight.grad.isfinite().any()


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.conv = nn.Conv1d(3, 16, 1), nn.Conv1d(16, 16, 3, padding=1)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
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
    run = sooner.boost(model, sgd(model), "O0", methods=[m.Float16("untimed")])
    with torch.autocast("cpu", torch.float16):
        model(torch.randn(2, 16))
    assert run.applied == []
    assert "your own autocast block" in run.report()


@pytest.mark.parametrize(
    ("capability", "reason"), [((6, 0), "tensor cores"), ((7, 5), None), ((8, 0), "has bfloat16")]
)
def test_it_is_tried_on_gpus_with_tensor_cores_and_no_bfloat16(capability, reason, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    found = m.Float16().slowness(torch.device("cuda"))
    assert reason in found if reason else found is None


@pytest.mark.parametrize(
    ("old", "new"), [("bfloat16", "float16"), ("compile", "cuda_graphs")], ids=str
)
def test_turning_off_a_method_turns_off_its_variant(old, new):
    def names(**arguments):
        return {method.name for method in plan(**arguments).methods if method.is_automatic}

    assert new in names()
    assert new not in names(skip=[old]) | names(config={old: {"use": False}})
