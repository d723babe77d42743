"""Level "fast": its budget, and its smaller methods."""

import contextlib
import copy
import itertools

import pytest
import torch
from contract import batch
from networks import Hybrid, mlp6, small_resnet
from support import assert_same, on_two_ranks, pinned, sgd, weights_of
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import swa_utils

import sooner
from benchmarks.models import GPT
from sooner import methods as m
from sooner.errors import ConfigError, SoonerWarning

IMAGES, TOKENS = torch.randn(16, 3, 32, 32), torch.arange(512).view(8, 64) % 256


def fast(model, config=None, **options):
    optimizer = sgd(model)
    options = {"total_steps": 50, "config": {**pinned(), **(config or {})}, **options}
    return optimizer, sooner.boost(model, optimizer, "fast", **options)


def only(method, model, **options):
    optimizer = sgd(model)
    return optimizer, sooner.boost(model, optimizer, "O0", methods=[method], **options)


def step(model, optimizer, x):
    scores = model(x)
    nn.functional.cross_entropy(scores, torch.zeros(len(scores), dtype=torch.long)).backward()
    optimizer.step()
    optimizer.zero_grad()


def report_of(run):
    return " ".join(run.report().split())


@pytest.mark.parametrize("said", [None, True, False])
@pytest.mark.parametrize("example", [None, IMAGES])
def test_trained_weights_are_never_initialised_again(said, example):
    trained = small_resnet()
    with torch.no_grad():
        trained.bn1.weight.uniform_()  # all other scales are still 1
    model = small_resnet()
    optimizer, run = fast(model, pretrained=said, example=example)
    model.load_state_dict(trained.state_dict())
    optimizer.param_groups[0]["lr"] = 0.0
    step(model, optimizer, IMAGES)
    assert_same(dict(model.named_parameters()), dict(trained.named_parameters()))
    if example is None:
        assert ("muon" in run.applied) == (said is False)


@pytest.mark.parametrize(("rate", "factor"), [(1e-4, 20), (0.01, 3), (0.1, 1)])
def test_norm_tuning_speeds_norms_up_to_a_limit_and_rests_early_convolutions(rate, factor):
    model = small_resnet()
    optimizer = torch.optim.Adam(model.parameters(), rate, eps=1e-20)
    torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 900)
    options = {"total_steps": 900, "pretrained": True, "skip": ["schedule", "solved_head"]}
    run = sooner.boost(model, optimizer, "fast", config=pinned(), **options)
    history = [weights_of(model)]
    for _ in range(5):
        step(model, optimizer, IMAGES)
        history.append(weights_of(model))

    def moves(name):
        return [float((b[name] - a[name]).abs().max()) for a, b in itertools.pairwise(history)]

    assert run.applied == ["norm_tuning"]
    # Adam's first step moves every weight by exactly its rate.
    assert moves("bn1.bias")[0] == pytest.approx(factor * rate, rel=1e-3)
    assert moves("fc.weight")[0] == pytest.approx(rate, rel=1e-3)
    assert [move > 0 for move in moves("conv1.weight")] == [True, False, False, False, True]
    assert all(moves("layer3.1.conv2.weight"))


@pytest.mark.parametrize(
    ("steps", "own", "used"), [(9, 0.9, 0.5), (200, 0.9, 0.75), (200, 0.6, 0.6), (500, 0.9, 0.9)]
)
def test_short_momentum_is_adam_with_a_lower_beta(steps, own, used):
    model = mlp6()
    twin, x = copy.deepcopy(model), torch.randn(3, 4, next(model.parameters()).shape[1])
    optimizer = torch.optim.Adam(model.parameters(), betas=(own, 0.99))
    options = {"config": {"short_momentum": {}}, "total_steps": steps}
    with contextlib.nullcontext() if used < own else pytest.warns(SoonerWarning, match="suits"):
        run = sooner.boost(model, optimizer, "O0", **options)
    reference = torch.optim.Adam(twin.parameters(), betas=(used, 0.99))
    for inputs in x:
        step(model, optimizer, inputs)
        step(twin, reference, inputs)
    assert_same(weights_of(model), weights_of(twin))
    assert run.applied == ["short_momentum"] * (used < own)
    assert optimizer.param_groups[0]["betas"] == (own, 0.99)


def test_initialisation_lets_a_first_pass_fail_or_create_lazy_weights():
    model = small_resnet()
    only(m.Initialisation(), model)
    with pytest.raises(RuntimeError, match="channels"):
        model(IMAGES[:, :2])
    model(IMAGES), model(IMAGES)
    assert model.layer1[0].bn2.weight[0].item() == pytest.approx(0.2)

    model = nn.Sequential(small_resnet(), nn.LazyLinear(2))
    only(m.Initialisation(), model)
    model(IMAGES), model(IMAGES)
    assert model[0].layer1[0].bn2.weight[0].item() == pytest.approx(0.2)


def test_initialisation_shrinks_branches_and_not_shortcuts():
    model = small_resnet()
    only(m.Initialisation(), model)
    model(IMAGES), model(IMAGES)
    scales = {n: round(p[0].item(), 3) for n, p in model.named_parameters() if p.dim() == 1}
    assert {n for n, scale in scales.items() if scale == 0.2} == {
        n for n in scales if n.endswith("bn2.weight")
    }


def test_embeddings_beside_a_fixed_position_table_keep_their_size():
    class Sinusoidal(nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens, self.norm = nn.Embedding(256, 8), nn.LayerNorm(8)
            self.register_buffer("table", torch.arange(8.0).sin())

        def forward(self, x):
            return self.norm(self.tokens(x) + self.table)

    model = Sinusoidal()
    only(m.Initialisation(), model)
    with pytest.warns(SoonerWarning, match="initialisation does nothing"):
        model(TOKENS)
    assert model.tokens.weight.std() > 0.9


def test_a_table_of_positions_keeps_its_row_for_padding():
    model = GPT(16, 1, 2)
    model.positions = nn.Embedding(128, 16, padding_idx=0)
    optimizer, run = fast(model)
    nn.functional.cross_entropy(model(TOKENS).flatten(0, 1), TOKENS.flatten()).backward()
    optimizer.step()
    assert "starts as sinusoids" in report_of(run)
    assert not model.positions.weight[0].any()


def test_the_prefix_grows_and_each_layer_slows_before_it_stops():
    model = mlp6()
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    run = sooner.boost(model, optimizer, "O0", methods=[m.ProgressiveFreezing()], total_steps=40)
    weights, rates = [p for p in model.parameters() if p.dim() == 2], []
    for index in range(40):
        model(torch.ones(1, weights[0].shape[1]))
        before = [weight.clone() for weight in weights]
        for weight in weights:
            weight.grad = torch.ones_like(weight)
        optimizer.step()
        rates.append([(b - w).mean().item() for b, w in zip(before, weights, strict=True)])
        assert ("frozen prefix" in report_of(run)) == (
            index < 39 and run._runtime.pipeline.frozen_parameters() != []
        )
    rates = torch.tensor(rates)
    assert (rates[1:] <= rates[:-1] + 1e-5).all()
    assert (rates[:-1] - rates[1:]).max() < 0.2
    assert (rates[:, :-1] <= rates[:, 1:] + 1e-5).all()
    assert rates[-1, 0] == 0
    assert rates[-1, -1] == pytest.approx(1)


def test_a_frozen_prefix_runs_as_in_inference_and_thaws_past_the_end():
    model = small_resnet()
    for norm in model.modules():
        norm.momentum = 1.0
    optimizer, _ = only(m.ProgressiveFreezing(start=0.2), model, total_steps=5)
    for _ in range(4):
        step(model, optimizer, IMAGES)
    before, outputs = weights_of(model), []
    with model.layer1.register_forward_hook(lambda _, args, output: outputs.append(output)):
        step(model, optimizer, IMAGES)
        assert model.bn1.training
        model.eval()(IMAGES)
    assert not outputs[0].requires_grad
    assert_same(outputs[0], outputs[1])
    assert_same(model.bn1.running_mean, before["bn1.running_mean"])
    with pytest.warns(SoonerWarning, match="runs past"):
        step(model.train(), optimizer, IMAGES)
    assert not model.conv1.weight.equal(before["conv1.weight"])


@pytest.mark.parametrize(("momentum", "settles"), [(0.9, True), (0.1, False), (None, False)])
def test_a_frozen_norm_keeps_to_the_batch_until_its_statistics_can_settle(momentum, settles):
    model = small_resnet()
    model.bn1.momentum = momentum
    optimizer, _ = only(m.ProgressiveFreezing(start=0.2), model, total_steps=10)
    for _ in range(4):
        step(model, optimizer, IMAGES)
    assert model.bn1.num_batches_tracked == (2 if settles else 4)


def rates_under(schedule, **budget):
    model = nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    run, rates = sooner.boost(model, optimizer, "O0", methods=[schedule], **budget), []
    while not run.finished:
        before = model.weight.item()
        model(torch.ones(1)).backward()
        optimizer.step()
        optimizer.zero_grad()
        rates.append(round(before - model.weight.item(), 2))
        assert optimizer.param_groups[0]["lr"] == 1
    return rates


def test_the_schedule_fits_a_budget_in_updates():
    expected = [0.02, 0.52, 1, 1, 1, 1, 0.8, 0.6, 0.4, 0.2]
    assert rates_under(m.Schedule(0.2, 0.5), total_steps=10) == expected


def test_the_schedule_fits_a_budget_in_seconds(monkeypatch):
    monkeypatch.setattr("sooner.runtime.budget.perf_counter", itertools.count(0, 60).__next__)
    assert rates_under(m.Schedule(0, 1), total_seconds=300) == [1, 0.8, 0.6, 0.4, 0.2]


def test_seconds_already_spent_survive_a_resume(monkeypatch):
    monkeypatch.setattr("sooner.runtime.budget.perf_counter", itertools.count(0, 1).__next__)
    model, resumed = nn.Linear(2, 2), nn.Linear(2, 2)
    optimizer, _ = only(m.Schedule(), model, total_seconds=5)
    for _ in range(3):
        step(model, optimizer, torch.ones(1, 2))
    other, run = only(m.Schedule(), resumed, total_seconds=5)
    other.load_state_dict(optimizer.state_dict())
    while not run.finished:
        step(resumed, other, torch.ones(1, 2))
    assert run.updates == 5


def _train_against_unequal_clocks(rank):
    from sooner.runtime import budget

    budget.perf_counter = itertools.count(0, 1 + 2 * rank).__next__
    torch.manual_seed(0)
    model = small_resnet()
    optimizer, run = fast(model, total_steps=None, total_seconds=12)
    wrapped = DistributedDataParallel(model)
    torch.manual_seed(rank)
    while not run.finished:
        step(wrapped, optimizer, torch.randn(8, 3, 32, 32))
    return run.updates, [p.detach() for p in model.parameters()]


def test_workers_follow_the_first_ranks_clock(tmp_path):
    first, second = on_two_ranks(_train_against_unequal_clocks, tmp_path)
    assert first[0] == 12
    assert_same(first, second)


def test_the_average_matches_swa_utils_and_gets_its_own_statistics():
    model = Hybrid()
    optimizer, run = only(m.Averaging(0.5), model)
    reference = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.5))
    batches = [batch(index) for index in range(5)]
    for x, _ in batches:
        step(model, optimizer, x)
        reference.update_parameters(model)
    swa_utils.update_bn(batches, reference)
    before, random_state = weights_of(model), torch.get_rng_state()
    for averaged in (
        run.averaged(),
        run.averaged(batches),
        run.averaged({"x": x} for x, _ in batches),
    ):
        assert type(averaged) is Hybrid
        assert not averaged.training
        torch.testing.assert_close(weights_of(averaged), weights_of(reference.module))
    assert_same(weights_of(model), before)
    assert_same(torch.get_rng_state(), random_state)

    resumed = copy.deepcopy(model)
    other, second = only(m.Averaging(0.5), resumed)
    other.load_state_dict(optimizer.state_dict())
    assert_same(weights_of(second.averaged(batches)), weights_of(run.averaged(batches)))
    with pytest.raises(ValueError, match=r"run.averaged\(loader\)"):
        second.averaged()


def test_config_turns_methods_off_and_sets_them():
    model = small_resnet()
    config = {"muon": {"use": False}, "resizing": {"smallest": 0.75}}
    optimizer, run = fast(model, config, skip=["schedule"], total_steps=500)
    step(model, optimizer, IMAGES)
    assert run.applied == ["resizing", "progressive_freezing"]
    assert "muon turned off in the config" in report_of(run)
    assert "24×24, then 28×28" in report_of(run)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"total_steps": None, "config": {"schedule": {}}}, "total_steps.*or total_seconds"),
        ({"total_seconds": 0}, "total_seconds must be finite and above zero"),
        ({"pretrained": "yes"}, "pretrained must be True, False or None"),
        ({"config": {"muon": {"momentum": 1}}}, "muon.momentum"),
        ({"config": {"resizing": {"smalest": 0.5}}}, "Did you mean 'smallest'"),
        ({"config": {"schedule": {"warm_up": 0.5}}}, "add up to more than 1"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(options, message):
    model = small_resnet()
    before = weights_of(model)
    with pytest.raises(ConfigError, match=message):
        fast(model, **options)
    assert_same(weights_of(model), before)
    assert not any("forward" in vars(module) for module in model.modules())


def test_asking_a_run_for_what_it_lacks():
    _, run = only(m.Centralization(), mlp6())
    with pytest.raises(ConfigError, match="keeps no average"):
        run.averaged()
    with pytest.raises(ConfigError, match="total_steps"):
        _ = run.finished
