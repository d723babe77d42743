"""Freezing that sooner chose must not show in the loop, whatever the loop does in mid-run."""

import itertools

import pytest
import torch
from support import sgd
from torch import nn

import sooner
from sooner.methods.fewer_steps import progressive_freezing

STEPS = 50


def convnet():
    widths = [3, 8, 8, 8, 16, 16]
    blocks = [
        nn.Sequential(nn.Conv2d(i, o, 3, 1, 1, bias=False), nn.BatchNorm2d(o), nn.ReLU())
        for i, o in itertools.pairwise(widths)
    ]
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 4))


def reads_every_gradient(model, x, loss, step):
    loss.backward()
    assert sum(p.grad.norm() for p in model.parameters()) > 0


def asks_autograd_for_them(model, x, loss, step):
    parameters = list(model.parameters())
    for parameter, gradient in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
        parameter.grad = gradient


def adds_a_loss_on_the_first_layers(model, x, loss, step):
    loss.backward()
    model[:2](x).square().mean().backward()


def penalises_the_weights(model, x, loss, step):
    (loss + 1e-4 * sum(p.square().sum() for p in model.parameters())).backward()


def goes_backward_twice(model, x, loss, step):
    loss.backward(retain_graph=True)
    (loss + model(x).mean()).backward()


def attacks_the_input(model, x, loss, step):
    x = x.clone().requires_grad_()
    assert torch.autograd.grad(model(x).square().mean(), x)[0].any()
    loss.backward()


def freezes_and_unfreezes(model, x, loss, step):
    loss.backward()
    assert all(p.requires_grad == (step != STEPS - 2) for p in model[0].parameters())
    model[0].requires_grad_(step != STEPS - 3)


def replaces_the_head(model, x, loss, step):
    loss.backward()
    if step == STEPS - 4:
        model[-1] = nn.Sequential(model[-1], nn.Tanh())


def drops_a_block(model, x, loss, step):
    loss.backward()
    if step == STEPS - 4:
        del model[1]


@pytest.mark.parametrize(
    "body",
    [
        reads_every_gradient,
        asks_autograd_for_them,
        adds_a_loss_on_the_first_layers,
        penalises_the_weights,
        goes_backward_twice,
        attacks_the_input,
        freezes_and_unfreezes,
        replaces_the_head,
        drops_a_block,
    ],
)
def test_the_loop_goes_on_while_the_first_layer_is_held_still(body, monkeypatch):
    monkeypatch.setattr(progressive_freezing, "_LEAST_UPDATES", 1)
    model = convnet()
    optimizer = sgd(model)
    freezing = sooner.methods.ProgressiveFreezing(use="auto")
    sooner.boost(model, optimizer, "O0", methods=[freezing], total_steps=STEPS)
    moved = []
    for step in range(STEPS):
        x, before = torch.randn(16, 3, 8, 8), model[0][0].weight.clone()
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), torch.arange(16) % 4)
        # The first update's loss decides whether sooner freezes at all.
        (body if step else reads_every_gradient)(model, x, loss, step)
        optimizer.step()
        moved.append(not model[0][0].weight.equal(before))
    assert moved[0]
    assert not all(moved[: STEPS - 3])
    assert all(p.requires_grad and p.isfinite().all() for p in model.parameters())
