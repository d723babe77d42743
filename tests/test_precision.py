"""Reduced precision: what is lowered, what never is, and when it steps back."""

import copy

import pytest
import torch
import torch.nn.functional as F
from networks import small_resnet
from scripted import wide_mlp
from support import assert_same
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import sooner
from benchmarks.models import GPT

PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "convolution")


class Lowered(TorchDispatchMode):
    """The operators that compute in bfloat16, and the products that do not."""

    def __init__(self):
        super().__init__()
        self.low, self.products, self.float32_products = set(), 0, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        is_low = any(getattr(arg, "dtype", None) == torch.bfloat16 for arg in args)
        if is_low:
            self.low.add(name)
        if name in PRODUCTS:
            self.products += is_low
            self.float32_products += not is_low
        return func(*args, **(kwargs or {}))


def boosted(model, lr=1e-3):
    optimizer = torch.optim.Adam(model.parameters(), lr)
    run = sooner.boost(model, optimizer, "O0", config={"bfloat16": {"use": "untimed"}})
    return run, optimizer


def update(optimizer, loss):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def detail(run):
    return run.as_dict()["methods"]["bfloat16"]["detail"]


def lowered_in(function, *args):
    with Lowered() as seen:
        function(*args)
    return seen


@pytest.mark.parametrize(
    ("make", "x", "low", "float32"),
    [
        # The layer that reads raw inputs and a regression's output layer are left alone.
        (wide_mlp, torch.ones(8, 16), 2, 2),
        (lambda: GPT(32, 1, 2), torch.arange(32).view(2, 16), 5, 0),
    ],
)
def test_hidden_products_are_lowered_and_nothing_else(make, x, low, float32):
    model = make()
    run, optimizer = boosted(model)
    update(optimizer, model(x).square().mean())
    seen = lowered_in(model, x)
    assert run.applied == ["bfloat16"]
    assert (seen.products, seen.float32_products) == (low, float32)
    computing = {name for name in seen.low if "attention" not in name}
    assert computing <= {*PRODUCTS, "_to_copy", "t", "view", "_unsafe_view", "detach"}
    assert lowered_in(model.eval(), x).low == set()


class Keeper(nn.Module):
    """Keeps features, carries a state, makes angles by a product, and has a rare branch."""

    def __init__(self):
        super().__init__()
        self.body, self.expert, self.head = wide_mlp(16, 32), nn.Linear(32, 32), nn.Linear(32, 4)
        self.register_buffer("speeds", torch.logspace(0, -3, 32)[None])
        self.register_buffer("mean", torch.zeros(32))
        self.cache = {}

    def forward(self, x, rare=None):
        self.angles = torch.arange(1000.0, 1000 + len(x))[:, None] @ self.speeds
        features = self.cache["features"] = self.body(x) * self.angles.cos()
        self.mean = 0.9 * self.mean + 0.1 * features.detach().mean(0)
        if rare is not None:
            features = features.float().clone()
            features[rare] = self.expert(features[rare])
        return self.head(features)


def test_no_bfloat16_value_reaches_the_models_own_code():
    model, x = Keeper(), torch.randn(8, 16)
    plain = copy.deepcopy(model)
    run, optimizer = boosted(model)
    update(optimizer, model(x).square().mean() + model.expert(model.cache["features"]).mean())
    update(optimizer, model(x, x[:, 0] > 0).square().mean())
    assert lowered_in(model, x).products == 3
    assert run.applied == ["bfloat16"]
    assert {model.cache["features"].dtype, model.mean.dtype} == {torch.float32}
    plain(x)
    assert_same(model.angles, plain.angles)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("make", [wide_mlp, small_resnet])
def test_training_mode_passes_agree_with_or_without_gradients(make, context):
    model = make()
    x = torch.randn(8, 16) if make is wide_mlp else torch.randn(8, 3, 16, 16)
    optimizer = torch.optim.Adam(model.parameters())
    config = {"bfloat16": {"use": "untimed"}}
    run = sooner.boost(model, optimizer, config=config, skip=["compile"])
    for _ in range(12):  # other kernels take turns meanwhile
        with context():
            old = model(x)
        new = model(x)
        assert_same(new.detach(), old.clone())
        update(optimizer, new.sub(1).square().mean())
    assert "bfloat16" in run.applied


@pytest.mark.parametrize("evaluates_first", [True, False])
def test_it_steps_back_where_an_evaluation_pass_is_held_against_a_training_pass(evaluates_first):
    model = wide_mlp()
    run, optimizer = boosted(model)
    for _ in range(2):
        states = torch.randn(64, 16)
        if not evaluates_first:
            new = model.train()(states[:16])
        with torch.no_grad():
            old = torch.cat([model.eval()(part) for part in states.split(4)])
        if evaluates_first:
            new = model.train()(states[:16])
        agree = torch.allclose(new, old[:16], atol=1e-6)
        assert agree or not evaluates_first
        update(optimizer, new.square().mean())
    assert agree
    assert "evaluation mode" in detail(run)


def test_validation_on_other_data_keeps_it_on():
    model = wide_mlp()
    run, optimizer = boosted(model)
    for _ in range(3):
        update(optimizer, model.train()(torch.randn(8, 16)).sub(1).square().mean())
        model.eval()(torch.randn(8, 16))
    assert run.applied == ["bfloat16"]


class Forces(nn.Module):
    def __init__(self):
        super().__init__()
        self.energy = wide_mlp(outputs=1)

    def forward(self, x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(self.energy(x).sum(), x, create_graph=True)[0]


@pytest.mark.parametrize("where", ["loop", "model", "later"])
def test_derivatives_with_respect_to_the_input_are_exact(where):
    model = Forces() if where == "model" else wide_mlp()
    run, optimizer = boosted(model)
    if where == "later":
        update(optimizer, model(torch.randn(8, 16)).sub(1).square().mean())
        assert run.applied == ["bfloat16"]
    x = torch.randn(8, 16, requires_grad=where != "model")

    def slope(network):
        y = network(x)
        return y if where == "model" else torch.autograd.grad(y.sum(), x, create_graph=True)[0]

    assert_same(slope(model), slope(copy.deepcopy(model)))
    assert "derivatives" in detail(run)


def test_a_late_dtype_error_under_pinned_autocast_is_redone_in_float32():
    model, x = Keeper(), torch.randn(8, 16)
    optimizer = torch.optim.Adam(model.parameters())
    run = sooner.boost(model, optimizer, "O0", config={"bfloat16": {"use": True}})
    update(optimizer, model(x).square().mean())
    expected = Keeper()
    expected.load_state_dict(model.state_dict())
    with pytest.warns(sooner.errors.SoonerWarning, match="bfloat16 is turned off"):
        output = model(x, x[:, 0] > 0)
    assert_same(output, expected(x, x[:, 0] > 0))
    assert run.applied == []


def fit(model, optimizer, target, steps):
    generator = torch.Generator().manual_seed(0)
    for _ in range(steps):
        x = torch.randn(32, 16, generator=generator)
        update(optimizer, F.mse_loss(model(x), target(x)))


def test_the_guard_goes_back_to_float32_once_rounding_matters(monkeypatch):
    monkeypatch.setattr("sooner.autotune.guard._PERIOD_ON_CPU", 7)
    model = wide_mlp()
    run, optimizer = boosted(model, lr=1e-6)
    fit(model, optimizer, lambda x: x[:, :4], 15)
    assert run.applied == ["bfloat16"]
    fit(model, optimizer, copy.deepcopy(model).requires_grad_(False), 8)  # next to its floor
    assert run.applied == []
    assert "back to float32 at update 22: its rounding could move the loss" in detail(run)


def test_the_guard_leaves_a_classifier_whose_loss_is_small(monkeypatch):
    monkeypatch.setattr("sooner.autotune.guard._PERIOD_ON_CPU", 20)
    model, x, y = wide_mlp(), torch.randn(16, 16), torch.arange(16) % 4
    run, optimizer = boosted(model, lr=2e-2)
    for _ in range(82):
        update(optimizer, loss := F.cross_entropy(model(x), y))
    assert loss < 1e-3
    assert run.applied == ["bfloat16"]


def test_the_guard_adds_under_one_pass_in_a_hundred():
    model = wide_mlp()
    run, optimizer = boosted(model)
    fit(model, optimizer, lambda x: x.flip(0)[:, :4], 1)
    # A dry run takes back what a hook has stored in a list, but not in a tensor's memory.
    passes = torch.zeros(())
    model[0].register_forward_hook(lambda *_: passes.add_(1) and None)
    fit(model, optimizer, lambda x: x.flip(0)[:, :4], 430)
    assert run.applied == ["bfloat16"]
    assert 430 < passes <= 434


def test_a_model_that_is_moved_to_another_dtype_goes_on_in_it():
    model, x = wide_mlp(), torch.randn(8, 16)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    run = sooner.boost(model, optimizer, config={"bfloat16": {"use": "untimed"}})
    for dtype in (torch.float32, torch.float64, torch.bfloat16, torch.float32):
        model.to(dtype)
        output = model(x.to(dtype))
        if dtype != torch.float32:
            assert_same(output, copy.deepcopy(model)(x.to(dtype)))
        update(optimizer, output.sub(1).square().mean())
        assert ("bfloat16" in run.applied) == (dtype == torch.float32)
