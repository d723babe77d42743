"""SOAP: its maths, its place in Adam, and where level "fast" chooses it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import pinned
from torch import nn

import sooner
from benchmarks.convergence.kinds import mlp
from benchmarks.peers import import_peer
from sooner.errors import SoonerWarning
from sooner.functional.eigenbases import Eigenbases
from sooner.methods import Soap


@pytest.mark.parametrize("seed", range(6))
def test_directions_match_pytorch_optimizers(seed):
    torch.manual_seed(seed)
    # Square, since a covariance of lower rank leaves a part of its basis open.
    side = int(torch.randint(2, 9, ()))
    gradients = torch.randn(25, side, side)
    weight = nn.Parameter(torch.zeros(side, side))
    options = {"betas": (0.9, 0.99), "shampoo_beta": 0.95, "weight_decay": 0, "eps": 1e-12}
    peer = import_peer("pytorch_optimizer").SOAP([weight], 1.0, **options)
    bases, momentum = Eigenbases.of(gradients[0]), torch.zeros(side, side)
    expected = torch.zeros(side, side)
    for step, gradient in enumerate(gradients):
        weight.grad = gradient.clone()
        peer.step()
        if step:
            momentum.lerp_(gradient, 0.1)
            expected -= bases.direction(gradient, momentum, 0.99, 1e-12) / (1 - 0.9**step)
    torch.testing.assert_close(weight.detach(), expected, atol=5e-3, rtol=0)


def train(
    model, optimizer, steps, rows=4096, loss=lambda y, x: F.mse_loss(y, (3 * x[:, :1]).sin())
):
    x = torch.randn(rows, 2, generator=torch.Generator().manual_seed(0)).requires_grad_()
    for _ in range(steps):
        optimizer.zero_grad()
        (value := loss(model(x), x)).backward()
        optimizer.step()
    return value.item()


@pytest.mark.parametrize("rate", [2e-4, 5e-3])
def test_it_is_ahead_of_adam_at_a_low_learning_rate_too(rate):
    losses = []
    for methods in ([], [Soap()]):
        torch.manual_seed(0)
        model = mlp(2, 32, 32, 1, activation=nn.Tanh)
        optimizer = torch.optim.Adam(model.parameters(), rate)
        sooner.boost(model, optimizer, "O0", methods=methods)
        losses.append(train(model, optimizer, 150, 256))
    assert losses[1] < losses[0]


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
@pytest.mark.parametrize("maximize", [False, True])
def test_it_keeps_adams_own_state_and_decay(kind, maximize):
    """A matrix of one entry has nothing to rotate."""
    models = [nn.Linear(1, 1, bias=False).double() for _ in range(2)]
    models[1].load_state_dict(models[0].state_dict())
    plain, ours = (kind(m.parameters(), 1e-9, weight_decay=5, maximize=maximize) for m in models)
    sooner.boost(models[1], ours, "O0", methods=[Soap()])
    for model, optimizer in zip(models, (plain, ours), strict=True):
        for _ in range(4):
            optimizer.zero_grad()
            model(torch.ones(1).double()).backward()
            optimizer.step()
    torch.testing.assert_close(ours.state[models[1].weight], plain.state[models[0].weight])


def test_masked_entries_stay_and_a_gradient_of_nan_raises_nothing():
    model = mlp(2, 8, 8, 1)
    weight, mask = model[2].weight, torch.rand(8, 8) > 0.5
    weight.register_hook(lambda gradient: gradient * mask)
    optimizer, before = torch.optim.Adam(model.parameters()), weight.clone()
    twin = copy.deepcopy(model)
    sooner.boost(model, optimizer, "O0", methods=[Soap()])
    train(model, optimizer, 12, 64)
    assert weight[~mask].equal(before[~mask])
    assert not weight.equal(before)
    sooner.boost(twin, other := torch.optim.Adam(twin.parameters()), "O0", methods=[Soap()])
    train(twin, other, 12, 64, lambda y, x: y.sum() * torch.nan)
    assert twin[2].weight.isnan().any()


def residual(y, x):
    return (torch.autograd.grad(y.sum(), x, create_graph=True)[0] - x).square().mean()


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({}, None),
        ({"rows": 1024, "loss": residual}, None),
        ({"rows": 256}, "so small a batch"),
        ({"loss": lambda y, x: F.softplus(y).mean()}, "this kind of loss"),
    ],
)
def test_fast_chooses_it_by_its_cost_and_safe_foresees_that(options, reason):
    reports = []
    for level in ("safe", "fast"):
        model = mlp(2, 64, 64, 64, 1, activation=nn.Tanh)
        optimizer = torch.optim.Adam(model.parameters())
        run = sooner.boost(model, optimizer, level, config=pinned())
        train(model, optimizer, 3, **options)
        reports.append(" ".join(run.report().split()))
    assert run.applied == ([] if reason else ["soap"])
    assert (reason or "try 80% of your usual steps") in reports[1]
    assert ('"fast" would act' in reports[0]) == (reason is None)


def test_it_says_when_it_cannot_act():
    model = mlp(2, 4, 1)
    with pytest.warns(SoonerWarning, match="not SGD"):
        sooner.boost(model, torch.optim.SGD(model.parameters()), "O0", methods=[Soap()])


@pytest.mark.parametrize(
    ("options", "interval"),
    [({}, 10), ({"rows": 4096, "loss": residual}, 1), ({"rows": 512, "loss": residual}, 4)],
)
def test_with_derivatives_it_refreshes_as_often_as_the_batch_repays(options, interval, monkeypatch):
    """Also after a checkpoint."""
    model, refreshed = mlp(2, 64, 64, 64, 1, activation=nn.Tanh), set()
    saved = None
    monkeypatch.setattr(Eigenbases, "_refresh", lambda bases: refreshed.add(bases.steps))
    for _ in range(2):
        optimizer = torch.optim.Adam(model.parameters())
        run = sooner.boost(model, optimizer, "fast", config=pinned())
        if saved:
            optimizer.load_state_dict(saved)
        train(model, optimizer, 6, **options)
        saved = optimizer.state_dict()
        run.remove()
    assert refreshed == set(range(interval, 12, interval))
