"""Cheap dropout masks have the distribution of torch's, and follow its generator."""

import copy

import pytest
import torch
from support import assert_same, sgd
from torch import nn
from torch.utils.checkpoint import checkpoint

import sooner
from sooner.functional.dropout import keep_mask
from sooner.methods import Dropout


@pytest.mark.parametrize("p", [0.001, 0.1, 0.5, 0.999])
def test_masks_are_independent_and_drop_exactly_the_share_asked_for(p):
    count = 1 << 23
    dropped = 1 - keep_mask((count,), p, 1, torch.device("cpu")).float()
    other = 1 - keep_mask((count,), p, 2, torch.device("cpu")).float()
    pairs = [dropped * other, *(dropped * dropped.roll(lag) for lag in (1, 8))]
    for events, chance in [(dropped, p), *((pair, p * p) for pair in pairs)]:
        assert abs(events.double().mean() - chance) < 6 * (chance * (1 - chance) / count) ** 0.5


def boosted(model):
    optimizer = sgd(model)
    return optimizer, sooner.boost(model, optimizer, "O0", methods=[Dropout("untimed")])


@pytest.mark.parametrize("inplace", [False, True])
def test_kept_elements_are_scaled_and_alone_get_a_gradient(inplace):
    model = nn.Sequential(nn.Linear(8, 64), nn.Dropout(0.25, inplace))
    x = torch.randn(64, 8)
    whole = model[0](x).detach()
    boosted(model)
    output = model(x)
    output.sum().backward()
    kept = output != 0
    assert kept.float().mean() == pytest.approx(0.75, abs=0.03)
    torch.testing.assert_close(output, whole * kept / 0.75)
    torch.testing.assert_close(model[0].bias.grad, kept.sum(0) / 0.75)
    assert_same(model.eval()(x), whole)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_masks(reentrant):
    class Model(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[1], self[0](x), use_reentrant=reentrant)

    model = Model(nn.Linear(8, 64), nn.Dropout(0.5))
    optimizer, run = boosted(model)
    for _ in range(2):
        optimizer.zero_grad()
        output = model(torch.randn(64, 8))
        output.sum().backward()
        assert_same(model[0].bias.grad, 2.0 * (output != 0).sum(0))
        optimizer.step()
    assert run.applied == ["dropout"]


@pytest.mark.parametrize("replays_first", [False, True])
def test_a_pass_from_the_same_seed_gets_the_same_masks_at_any_time(replays_first):
    model, x = nn.Sequential(nn.Linear(8, 64), nn.Dropout(0.5)), torch.randn(64, 8)
    plain = copy.deepcopy(model)
    optimizer, run = boosted(model)

    def masks(network, has_gradients):
        torch.manual_seed(1)
        with torch.set_grad_enabled(has_gradients):
            output = network(x)
        if has_gradients:
            output.mean().backward()
            optimizer.step()
        return output != 0

    seen = [masks(model, (index % 2 == 0) != replays_first) for index in range(40)]
    assert all(mask.equal(seen[0]) for mask in seen)
    assert not seen[0].equal(masks(plain, False))
    assert run.applied == ["dropout"]
