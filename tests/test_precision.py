"""Reduced precision: what is lowered, what never is, and when it steps back."""

import copy
from contextlib import ExitStack

import pytest
import torch
import torch.nn.functional as F
from networks import small_resnet
from scripted import wide_mlp
from support import assert_same, sgd
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import sooner
from benchmarks.models import GPT
from sooner.demo.resnet import ResNet
from sooner.profile.pytree import tensors_in
from sooner.transforms.precision.guard import Guard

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


def settled(model, *inputs):
    """The run, after the update that its plan is made from."""
    run, optimizer = boosted(model)
    update(optimizer, model(*inputs).sub(1).square().mean())
    return run, optimizer


@pytest.mark.parametrize(
    ("make", "x", "low", "float32"),
    [
        # The layer that reads raw inputs and a regression's output layer are left alone.
        (wide_mlp, torch.ones(8, 16), 2, 2),
        (lambda: GPT(32, 1, 2), torch.arange(32).view(2, 16), 5, 0),
        (lambda: ResNet((1, 1)), torch.randn(4, 3, 8, 8), 5, 2),
    ],
)
def test_hidden_products_are_lowered_in_training_alone(make, x, low, float32):
    model = make()
    run, _ = settled(model, x)
    seen = lowered_in(model, x)
    assert run.applied == ["bfloat16"]
    assert (seen.products, seen.float32_products) == (low, float32)
    assert model(x).dtype == torch.float32
    assert lowered_in(model.eval(), x).low == set()


def test_norms_and_activations_stay_in_16_bits_unless_single_products_are_pinned():
    model, x = ResNet((1, 1)), torch.randn(4, 3, 8, 8)
    settled(model, x)
    assert {"native_batch_norm", "relu_", "add_"} <= lowered_in(model, x).low
    sooner.boost(model, sgd(model), "O0", config={"bfloat16": {"use": "products"}})
    model(x)
    assert lowered_in(model, x).low == {"convolution", "_to_copy"}


class Around(nn.Module):
    """`function(self, features)` lies inside a block that would otherwise be one region."""

    def __init__(self, function):
        super().__init__()
        self.one, self.two, self.function = nn.Linear(32, 32), nn.Linear(32, 32), function

    def forward(self, x):
        return self.two(self.function(self, self.one(x)))


class _Own(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


def _in_own_block(self, h):
    with torch.autocast("cpu", enabled=False):
        return h @ h.T @ h / 100


NEEDS_FLOAT32 = {
    "a sum over rows": lambda self, h: h.cumsum(0),
    "a sine": lambda self, h: (30 * h).sin(),
    "positions": lambda self, h: h + torch.arange(32, dtype=h.dtype) / 32,
    "a constant factor": lambda self, h: h @ torch.eye(32),
    "a Fourier transform": lambda self, h: torch.fft.fft(h).real,
    "an own function": lambda self, h: _Own.apply(h),
    "an own autocast block": _in_own_block,
    "NumPy": lambda self, h: h + float(h.detach().numpy().mean()),
    "a kept tensor": lambda self, h: KEPT.append(h.detach()) or h,
    "an operator that mixes no dtypes": lambda self, h: torch.zeros(8, 32).lerp(h, 0.5),
}
KEPT = []


@pytest.mark.parametrize("case", NEEDS_FLOAT32)
def test_code_that_needs_float32_gets_it_and_the_layers_around_it_are_still_lowered(case):
    dtypes = []

    def function(self, h):
        dtypes.append(h.dtype)
        return NEEDS_FLOAT32[case](self, h)

    model = nn.Sequential(nn.Linear(16, 32), Around(NEEDS_FLOAT32[case]), nn.Linear(32, 4))
    run, optimizer = settled(model, x := torch.randn(8, 16))
    model[1].function = function
    update(optimizer, model(x).square().mean())
    assert dtypes == [torch.float32]
    assert "1.two" in run._runtime.tuner.plan["bfloat16"]["places"]


@pytest.mark.parametrize("when", [0, 1, 25])
@pytest.mark.parametrize("kind", ["forward", "pre", "backward", "global"])
def test_a_hook_sees_float32_whenever_it_comes(kind, when):
    model, x, seen = GPT(32, 2, 2), torch.arange(32).view(2, 16), set()
    run, optimizer = boosted(model)
    layer = model.blocks[1].mlp[1]

    def note(module, *values):
        seen.update(t.dtype for t in tensors_in(values) if t.is_floating_point())

    register = {
        "forward": layer.register_forward_hook,
        "pre": layer.register_forward_pre_hook,
        "backward": layer.register_full_backward_hook,
        "global": nn.modules.module.register_module_forward_hook,
    }[kind]
    with ExitStack() as scope:
        for index in range(when + 3):
            if index == when:
                scope.enter_context(register(note))
            update(optimizer, F.cross_entropy(model(x).flatten(0, 1), x.flatten()))
        assert lowered_in(model, x).products >= 8
    assert (seen, run.applied) == ({torch.float32}, ["bfloat16"])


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
    for _ in range(12):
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
    for _ in range(3):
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

    for _ in range(2):
        assert_same(found := slope(model), slope(copy.deepcopy(model)))
        update(optimizer, found.square().mean())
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
    expected.mean = model.mean
    assert_same(output, expected(x, x[:, 0] > 0))
    assert run.applied == []


def fit(model, optimizer, target, steps):
    generator = torch.Generator().manual_seed(0)
    for _ in range(steps):
        x = torch.randn(32, 16, generator=generator)
        update(optimizer, F.mse_loss(model(x), target(x)))


def test_the_guard_goes_back_to_float32_once_rounding_matters():
    model = wide_mlp()
    run, optimizer = boosted(model, lr=1e-6)
    fit(model, optimizer, lambda x: x[:, :4], 15)
    assert run.applied == ["bfloat16"]
    fit(model, optimizer, copy.deepcopy(model).requires_grad_(False), 200)  # next to its floor
    assert run.applied == []
    assert "its rounding could move the loss" in detail(run)


def test_the_guard_leaves_a_classifier_whose_loss_is_small(monkeypatch):
    monkeypatch.setattr("sooner.autotune.tuner.REVIEW_ON_CPU", 20)
    model, x, y = wide_mlp(), torch.randn(16, 16), torch.arange(16) % 4
    run, optimizer = boosted(model, lr=2e-2)
    for _ in range(82):
        update(optimizer, loss := F.cross_entropy(model(x), y))
    assert loss < 1e-3
    assert run.applied == ["bfloat16"]


@pytest.mark.parametrize("has_shape_from_start", [False, True])
def test_the_guard_sees_a_loss_term_in_the_update_that_it_joins(has_shape_from_start):
    model, x = wide_mlp(), torch.randn(32, 16)
    run, optimizer = boosted(model)
    for index in range(31):
        assert run.applied == ["bfloat16"] * (index > 0)
        loss = F.mse_loss(model(x), x[:, :4])
        if has_shape_from_start or index == 30:
            slope = (model(x + 1e-3) - model(x - 1e-3)) / 2e-3
            loss = loss + (index == 30) * F.mse_loss(slope, x[:, :4])
        update(optimizer, loss)
    assert "back to float32 at update 31: its rounding could move the loss" in detail(run)


def test_off_the_host_the_guard_reads_late_unless_the_update_has_a_new_shape():
    def updates_until_fault(passes):
        guard, weight = Guard({0: 1.0}, is_on_host=False), torch.ones(4, requires_grad=True)
        for index in range(1, 99):
            outputs = [weight * 1 for _ in range(passes if index > 20 else 1)]
            list(map(guard.gradients.watch, outputs))
            (sum(outputs).sum() * (1 if index > 20 else 1e-3) + 1).backward()
            if guard.end_update():
                return index

    assert (updates_until_fault(1), updates_until_fault(2)) == (48, 21)


def test_a_review_finds_rounding_that_has_grown_and_runs_none_of_the_users_code(monkeypatch):
    monkeypatch.setattr("sooner.autotune.tuner.REVIEW_ON_CPU", 13)
    KEPT.clear()
    model = nn.Sequential(
        nn.Linear(16, 32), Around(lambda self, h: KEPT.append(1) or h), nn.Linear(32, 4)
    )
    run, optimizer = settled(model, x := torch.randn(8, 16))
    with torch.no_grad():  # in 16 bits, these biases swallow what differs between examples
        model[1].one.bias.fill_(3000)
        model[1].two.bias.copy_(-model[1].two.weight.sum(1) * 3000)
    optimizer.param_groups[0]["lr"] = 0.0
    for _ in range(14):
        update(optimizer, model(x).sub(100).square().mean())
    assert "back to float32 at update 14: its error in the outputs" in detail(run)
    assert len(KEPT) == 15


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
