import copy
import random
import tracemalloc
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from networks import VECTOR_MODELS, Checkpointed, Hybrid, mlp6, small_resnet
from support import assert_matches, assert_same, assert_values, load_values, rate_at, sgd, vectors
from torch import nn

import sooner
from benchmarks.costs.freezing import costs_by_depth, tied_gpt2
from sooner.demo.resnet import ResNet
from sooner.errors import SoonerWarning
from sooner.functional import FreezeSchedule
from sooner.methods import GradientFreezing


def in_turn(groups, **options):
    """Depths 0, 1, 2, … in turn."""
    return GradientFreezing(groups, freeze_type=0, freeze_p=1 / groups, **options)


def frozen_by_depth(model, loss, groups, **arguments):
    """The names of the parameters that get no gradient, for one cycle of depths."""
    optimizer = sgd(model)
    sooner.boost(model, optimizer, **{"level": "O0", **arguments}, methods=[in_turn(groups)])
    frozen = []
    for _ in range(groups):
        loss().backward()
        frozen.append({name for name, p in model.named_parameters() if p.grad is None})
        optimizer.step()
        optimizer.zero_grad()
    return frozen


@pytest.mark.parametrize("case", vectors("freeze_schedule")["type0"])
def test_type_0_schedule_vectors(case):
    schedule = FreezeSchedule(case["param_groups"], 0, case["freeze_p"], case["total_steps"])
    assert list(schedule) == case["sequence"]


@pytest.mark.parametrize("case", vectors("freeze_schedule")["upstream_only"])
def test_type_0_rounds_its_cycle(case):
    schedule = FreezeSchedule(case["param_groups"], 0, case["freeze_p"], case["total_steps"])
    assert list(schedule).index(1) == case["our_full_steps_per_cycle"]


@pytest.mark.parametrize("case", vectors("freeze_schedule")["type1"])
def test_type_1_schedule_vectors(case):
    schedule = FreezeSchedule(case["param_groups"], 1, case["freeze_p"], case["total_steps"])
    assert "".join(str(int(depth > 0)) for depth in schedule) == case["frozen_pattern"]
    long = FreezeSchedule(case["param_groups"], 1, case["freeze_p"], 20_000)
    drawn = Counter(depth for depth in long if depth)
    for depth, count in drawn.items():
        expected = case["depth_probabilities"][str(depth)]
        assert count / drawn.total() == pytest.approx(expected, abs=0.03)


def test_type_1_closed_form_equals_the_recurrence():
    generator = random.Random(0)
    shares = [0.0, 1.0, *(k / 20 for k in range(20)), *(generator.random() for _ in range(10))]
    for share in shares:
        schedule, frozen = FreezeSchedule(2, 1, share, 1000), 0
        for count in range(1, len(schedule)):
            expected = frozen / count < 1 - share
            assert schedule[count] == expected, (share, count)
            frozen += expected


def test_schedule_restarts_and_depends_on_its_seed_alone():
    state = random.getstate()
    schedule = FreezeSchedule(10, 1, 0.7, 100, seed=1)
    assert [schedule[101 + update] for update in range(101)] == list(schedule)
    assert list(schedule) != list(FreezeSchedule(10, 1, 0.7, 100, seed=2))
    assert random.getstate() == state


def test_a_billion_steps_cost_no_memory():
    model = ResNet()
    optimizer = sgd(model)
    tracemalloc.start()
    sooner.boost(model, optimizer, "O0", methods=[GradientFreezing()], total_steps=10**9)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6  # a list would take 8 GB; first-time imports take some of this


@pytest.mark.parametrize("name", ["no_momentum_lr_list", "momentum", "batch_norm"])
def test_training_vectors_through_boost(name):
    case = next(case for case in vectors("freeze_training")["cases"] if case["name"] == name)
    model = load_values(VECTOR_MODELS[case["model"]](), case["params"])
    optimizer = sgd(model, momentum=case["momentum"], weight_decay=case["weight_decay"])
    state = "shared" if case["optimizer_state"] == "either" else "per_depth"
    sooner.boost(model, optimizer, "O0", methods=[GradientFreezing(3, 0, 0.5, 8, state)])
    for update, step in enumerate(case["steps"]):
        optimizer.param_groups[0]["lr"] = rate_at(case, update)
        loss = F.mse_loss(model(torch.tensor(step["x"])), torch.tensor(step["y"]))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        assert_matches(loss, step["loss"])
        assert_values(model, step["params_after"])


def test_groups_follow_execution_order():
    model = Hybrid()
    frozen = frozen_by_depth(model, lambda: model(torch.randn(4, 3, 8, 8)).sum(), 4)
    assert frozen[0] == set()
    assert "stem.weight" in frozen[1]
    assert frozen[1] < frozen[2] < frozen[3]
    assert not any(name.startswith("head") for name in frozen[3])


def test_attention_output_projection_is_ordered_though_never_called():
    layers = [nn.TransformerEncoderLayer(8, 2, 16, batch_first=True) for _ in range(2)]
    model = nn.Sequential(*layers)
    frozen = frozen_by_depth(model, lambda: model(torch.randn(2, 3, 8)).square().sum(), 4)
    attention = {"in_proj_weight", "in_proj_bias", "out_proj.weight", "out_proj.bias"}
    assert frozen[1] == {f"0.self_attn.{name}" for name in attention} | {
        "0.norm1.weight",
        "0.norm1.bias",
    }


def test_less_bn_does_not_move_the_group_boundaries():
    whole, reduced = small_resnet(), small_resnet()
    x = torch.randn(4, 3, 8, 8)
    expected = frozen_by_depth(whole, lambda: whole(x).sum(), 5)
    actual = frozen_by_depth(reduced, lambda: reduced(x).square().sum(), 5, level="O1")
    remaining = set(dict(reduced.named_parameters()))
    assert actual == [names & remaining for names in expected]


@pytest.mark.parametrize("set_to_none", [True, False])
def test_frozen_weights_and_state_stay_bit_identical_and_all_layers_move(set_to_none):
    model = small_resnet()
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1)
    sooner.boost(model, optimizer, "O0", methods=[in_turn(5)])
    start = copy.deepcopy(model)
    for depth in range(5):
        stem, state = model.conv1.weight.clone(), copy.deepcopy(optimizer.state[model.conv1.weight])
        statistics = model.bn1.running_mean.clone()
        model(torch.randn(4, 3, 8, 8)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=set_to_none)
        assert torch.equal(model.conv1.weight, stem) == (depth > 0)
        assert not torch.equal(model.bn1.running_mean, statistics)
        assert all(p.requires_grad for p in model.parameters())
        if depth:
            assert_same(optimizer.state[model.conv1.weight], state)
    assert not any(map(torch.equal, model.parameters(), start.parameters()))


def test_layers_that_the_user_froze_stay_frozen():
    model = mlp6()
    model.fc1.requires_grad_(False)
    frozen = frozen_by_depth(model, lambda: model(torch.randn(4, 3)).sum(), 3)
    assert all("fc1.weight" in names for names in frozen)
    assert not model.fc1.weight.requires_grad


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("with_example", [True, False])
def test_gradients_after_a_frozen_prefix_under_checkpointing(reentrant, with_example):
    model = Checkpointed()
    optimizer = sgd(model)
    example = torch.randn(2, 8) if with_example else None
    run = sooner.boost(model, optimizer, "O0", methods=[in_turn(5)], example=example)
    model.reentrant = reentrant  # trainers turn checkpointing on late
    for depth in range(5):
        x, reference = torch.randn(4, 8), copy.deepcopy(model)
        reference.reentrant = None
        for network in (model, reference):
            network(x).square().sum().backward()
        optimizer.step()
        pairs = list(zip(model.parameters(), reference.parameters(), strict=True))
        assert all(ours.grad is None for ours, _ in pairs[: 4 * depth])
        for ours, expected in pairs[4 * depth :]:
            torch.testing.assert_close(ours.grad, expected.grad)
        optimizer.zero_grad()
    assert ("use_reentrant=False" in run.report()) == reentrant


@pytest.mark.parametrize("name", ["resnet", "gpt2"])
def test_backward_flops_and_activations_are_those_of_the_trained_layers(name):
    images, tokens = torch.randn(4, 3, 16, 16), torch.randint(256, (2, 32))
    if name == "resnet":
        rows = costs_by_depth(ResNet(), lambda model: model(images).sum(), 10)
    else:
        model = tied_gpt2()
        assert model.lm_head.weight is model.transformer.wte.weight
        rows = costs_by_depth(model, lambda model: model(tokens, labels=tokens).loss, 6)
    assert rows[-1]["flops"] < 0.3
    for row in rows:
        assert row["flops"] <= 1.05 * row["flops_alone"]
        assert row["memory"] <= 1.05 * row["memory_alone"]


def test_hugging_face_checkpointing_does_not_walk_the_frozen_blocks():
    model, tokens = tied_gpt2(), torch.randint(256, (2, 16))
    model.gradient_checkpointing_enable()
    optimizer, calls = sgd(model), []
    sooner.boost(model, optimizer, "O0", methods=[in_turn(3)])
    model.transformer.h[0].ln_1.register_forward_hook(lambda *_: calls.append(1))
    for expected_repeats in (1, 0, 0):
        loss = model(tokens, labels=tokens).loss
        calls.clear()
        loss.backward()
        assert len(calls) == expected_repeats
        assert model.transformer.h[-1].mlp.c_fc.weight.grad is not None
        optimizer.step()
        optimizer.zero_grad()


def test_a_copy_made_during_a_frozen_pass_is_trainable():
    model = mlp6()
    sooner.boost(model, sgd(model), "O0", methods=[GradientFreezing(3, 0, 0.0)])
    output = model(torch.randn(4, 3))
    assert all(p.requires_grad for p in copy.deepcopy(model).parameters())
    output.sum().backward()
    assert model.fc0.weight.grad is None


def test_a_pass_through_frozen_layers_alone_still_has_a_backward_pass():
    class EarlyExit(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = mlp6()

        def forward(self, x, depth):
            return self.layers[:depth](x)

    model = EarlyExit()
    optimizer = sgd(model)
    run = sooner.boost(model, optimizer, "O0", methods=[in_turn(3)])
    for depth in (11, 1, 1):
        model(torch.randn(4, 3), depth).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert run.updates == 3


def test_fewer_units_than_groups_warns_and_still_freezes():
    model = mlp6()
    with pytest.warns(SoonerWarning, match="only 3 units"):
        run = sooner.boost(model, sgd(model), "O0", methods=[GradientFreezing(10, 0, 0.0)])
    model(torch.randn(4, 3)).sum().backward()
    assert model.fc0.weight.grad is None
    assert "3 depths" in run.report()


def test_a_single_unit_says_that_there_is_nothing_to_freeze():
    model = nn.Linear(3, 3)
    with pytest.warns(SoonerWarning, match="grad_freeze does nothing"):
        run = sooner.boost(model, sgd(model), "O0", methods=[GradientFreezing()])
    assert run.applied == []
