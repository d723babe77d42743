"""Loss-scale groups, on the reference sequence and on networks that really compute in float16."""

import copy

import pytest
import torch
import torch.nn.functional as F
from contract import batch
from networks import Checkpointed, Hybrid
from support import assert_same, manual, on_ranks, parameters_in, sgd, vectors
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import sooner
from sooner import methods as m
from sooner.errors import ConfigError


def boosted(model, *arguments):
    optimizer, method = sgd(model), m.LossScaleGroups(*arguments)
    return optimizer, method, sooner.boost(model, optimizer, "O0", methods=[method])


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters()}


def test_reference_scales():
    case, model = vectors("loss_scale_group"), nn.Sequential(*(nn.Linear(2, 2) for _ in range(3)))
    optimizer, method, run = boosted(model, None, case["initial_scales"])
    for expected in case["steps"]:
        before = parameters_in(model)
        model(torch.ones(2)).sum().backward()
        for layer, overflows in zip(model, expected["overflow"], strict=True):
            layer.bias.grad[0] += torch.nan if overflows else 0
        optimizer.step()
        optimizer.zero_grad()
        assert method.scales == pytest.approx(expected["scales_after"], rel=1e-7)
        assert (
            run.updated == expected["update_applied"] != model[0].weight.equal(before["0.weight"])
        )


@pytest.mark.parametrize("make", [Hybrid, lambda: Checkpointed(reentrant=False)])
@pytest.mark.parametrize("groups", [1, 3, 7])
def test_gradients_are_true_when_backward_returns_even_across_shortcuts(make, groups):
    model = make().eval().train()
    plain = copy.deepcopy(model)
    boosted(model, groups, [2.0 ** (3 * index - 4) for index in range(groups)])
    results = []
    for network in (model, plain):
        torch.manual_seed(1)
        source = (batch(0)[0] if make is Hybrid else torch.randn(4, 8)).requires_grad_()
        penalty = sum(p.square().sum() for p in network.parameters())
        (network(source * 2).sin().sum() + network(source).sum() + penalty).backward()
        results.append((gradients(network), source.grad))
    torch.testing.assert_close(*results)


class Fading(nn.Module):
    """Its gradients shrink by 2^-36 on their way back, which is more than float16 spans."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(16, 16) for _ in range(5)))
        with torch.no_grad():
            for layer in self.layers[1:]:
                layer.weight.copy_(torch.linalg.qr(layer.weight)[0] * 2**-9)

    def forward(self, x):
        return self.layers(x)


def test_groups_keep_float16_gradients_that_no_single_scale_can():
    model, x = Fading(), torch.randn(8, 16)
    model(x).square().mean().backward()
    true = gradients(model)

    def worst_error(*arguments):
        network = copy.deepcopy(model)
        network.zero_grad()
        boosted(network, *arguments)
        with torch.autocast("cpu", torch.float16):
            output = network(x)
        output.square().mean().backward()
        errors = [
            (g - true[name]).norm() / true[name].norm() for name, g in gradients(network).items()
        ]
        return torch.stack(errors).nan_to_num(1.0).max()

    assert all(worst_error(1, 2.0**power) > 0.05 for power in range(0, 40, 2))
    names = [f"layers.{index}" for index in range(5)]
    assert worst_error(names, [2.0 ** (12 + 9 * depth) for depth in (4, 3, 2, 1, 0)]) < 0.01


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.middle = nn.Embedding(5, 8), nn.Linear(8, 8)

    def forward(self, tokens):
        return F.linear(self.middle(self.table(tokens)).tanh(), self.table.weight)


@pytest.mark.parametrize("whole_model_in_float16", [False, True])
def test_a_float16_model_backs_off_from_real_overflows_and_learns(whole_model_in_float16):
    model, tokens = Tied().to(torch.float16 if whole_model_in_float16 else None), torch.arange(5)
    optimizer, method, run = boosted(model, ["table", "middle"], 2.0**22)
    for _ in range(80):
        with torch.autocast("cpu", torch.float16, enabled=not whole_model_in_float16):
            loss = F.cross_entropy(model(tokens), tokens.roll(1))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert 50 < run.updates < 75
    assert max(method.scales) < 2**20
    assert loss < 0.05


def _overflow_on_one_rank(rank):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    optimizer, wrapper = sgd(model), DistributedDataParallel(model)
    config = manual(
        loss_scale_group={"groups": 2},
        grad_accumulation={"grad_accumulation_step": 2},
        adasum={"device_number": 1},
    )
    run, updated = sooner.boost(wrapper, optimizer, "O0", config=config), []
    for index in range(5):
        (wrapper(torch.randn(2)).sum() * (torch.inf if (index, rank) == (1, 1) else 1)).backward()
        optimizer.step()
        optimizer.zero_grad()
        updated.append(run.updated)
    # The ranks' reports are compared, and the summary holds each one's own times.
    return parameters_in(model), updated, run.report().removeprefix(run.summary())


def test_an_overflow_on_one_worker_is_discarded_by_all(tmp_path):
    first, second = on_ranks(_overflow_on_one_rank, 2, tmp_path)
    assert_same(first[0], second[0])
    assert first[1:] == second[1:]
    assert first[1] == [False, False, True, False, True]


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (Checkpointed(), (["stem", "haed"],), "Did you mean 'head'"),
        (Checkpointed(), (["head", "stem"],), "in forward order"),
        (Checkpointed(), (3, [1.0, 2.0]), "3 groups and 2 initial scales"),
        (Checkpointed(), (0,), "groups"),
        (Checkpointed(reentrant=True), (), "use_reentrant=False"),
    ],
)
def test_bad_groups(model, arguments, message):
    def first_pass():
        boosted(model, *arguments)
        model(torch.ones(8))

    with pytest.raises(ConfigError, match=message):
        first_pass()
