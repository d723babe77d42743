"""The plan: when it is made, what it holds, and when it is made anew."""

import copy
import json
import threading

import pytest
import torch
from contract import batch
from networks import Checkpointed, Hybrid
from scripted import Loop, wide_mlp
from support import assert_same, on_two_ranks, sgd, weights_of
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import sooner
from benchmarks.models import TransformerBlock
from sooner import methods as m

X, ROWS = batch(0)[0], torch.randn(4096, 16, generator=torch.Generator().manual_seed(0))
CALLS = []


@pytest.fixture(autouse=True)
def _native_bfloat16(monkeypatch):
    monkeypatch.setattr("sooner.transforms.bfloat16.has_native_bfloat16", lambda _: True)


def convnet():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(144, 2))


def large_mlp():
    torch.manual_seed(0)
    return wide_mlp(width=64)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.conv, self.norm, self.function = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), function

    def forward(self, x):
        return self.function(self, self.norm(self.conv(x)))


def test_the_first_update_is_plain_and_the_plan_holds_from_the_second_on():
    plain, loop = Loop(large_mlp()), Loop(large_mlp(), level="safe", skip=["compile"])
    assert_same(weights_of(loop.train(ROWS, 1).model), weights_of(plain.train(ROWS, 1).model))
    first, *later = loop.train(ROWS, 20).history
    assert (first, later) == ({}, [later[0]] * 20)
    assert {"bfloat16": "regions", "fused_optimizer": "fused"}.items() <= later[0].items()
    plan = json.loads(json.dumps(loop.tuner.plan))
    assert (plan["bfloat16"]["places"], plan["bfloat16"]["edges"]) == (["2", "4"], {"4": "float32"})


def test_the_reports_pins_give_the_same_choices():
    loop = Loop(large_mlp(), level="safe").train(ROWS, 2)
    pins = json.loads(loop.run.report().splitlines()[-1])
    assert Loop(large_mlp(), level="safe", config=pins).train(ROWS, 1).history == loop.history[1:]


def test_emulated_bfloat16_is_not_chosen_and_pins_act_at_once(monkeypatch):
    monkeypatch.setattr("sooner.transforms.bfloat16.has_native_bfloat16", lambda _: False)
    loop = Loop(Hybrid(), m.Bfloat16(), m.ChannelsLast(True), m.Attention("untimed")).train(X, 3)
    assert "no native bfloat16" in loop.report
    assert loop.history == [
        {"channels_last": True},
        *[{"attention": "matmul", "channels_last": True}] * 2,
    ]


def test_a_new_size_of_batch_gets_the_choices_that_suit_it():
    loop = Loop(large_mlp(), m.Bfloat16()).train(ROWS[:8], 3)
    assert "too small to repay" in loop.report
    assert loop.train(ROWS, 3).train(ROWS[:8], 20).applied == []
    assert loop.train(ROWS, 36).applied == ["bfloat16"]


def test_a_stray_first_call_does_not_decide():
    loop = Loop(large_mlp(), m.Bfloat16())
    loop.model(ROWS[:2])
    assert loop.train(ROWS, 1).applied == ["bfloat16"]


@pytest.mark.parametrize(("rows", "is_planned_anew"), [(3, False), (4, True)])
def test_a_second_batch_is_recorded_again_only_if_it_is_far_larger(rows, is_planned_anew):
    loop = Loop(large_mlp(), m.Bfloat16()).train(ROWS[:1024], 1)
    profile = loop.tuner._profile
    assert (loop.train(ROWS[: 1024 * rows], 1).tuner._profile is not profile) == is_planned_anew


@pytest.mark.parametrize(("large", "use", "is_fused"), [
    (1, "auto", True), (1 << 24, "auto", None), (1, "default", None),
])  # fmt: skip
def test_a_large_models_first_step_is_fused(monkeypatch, large, use, is_fused):
    monkeypatch.setattr("sooner.transforms.fused_optimizer._LARGE_MODEL", large)
    seen, models = [], [large_mlp(), large_mlp()]
    optimizers = [torch.optim.AdamW(model.parameters()) for model in models]
    sooner.boost(models[0], optimizers[0], "O0", methods=[m.FusedOptimizer(use)])
    optimizers[0].register_step_pre_hook(lambda own, *_: seen.append(own.param_groups[0]["fused"]))
    for model, optimizer in zip(models, optimizers, strict=True):
        model(ROWS).square().mean().backward()
        optimizer.step()
    assert (seen, optimizers[0].param_groups[0]["fused"]) == ([is_fused], None)
    torch.testing.assert_close(*map(weights_of, models))


def test_a_convolution_that_is_slow_under_autocast_stays_in_float32(monkeypatch):
    def measure(device, ways, repeats):
        for way in ways.values():
            way()
        CALLS.append(1)
        return {"torch.bfloat16": 10.0, "torch.float32": 1.0}

    CALLS.clear()
    monkeypatch.setattr("sooner.hardware.timings.measure", measure)
    for _ in range(2):
        model = nn.Sequential(
            nn.Conv2d(3, 8, 1), nn.Conv2d(8, 8, 3, 2, groups=8), nn.Conv2d(8, 4, 1)
        )
        loop = Loop(model, m.Bfloat16(True), m.Float32Convolutions())
        assert loop.train(torch.randn(8, 3, 48, 48), 1).at_work["float32_convolutions"] == ["1"]
    assert CALLS == [1]


def test_a_model_that_the_user_compiles_gets_its_plan():
    torch.compiler.reset()
    loop = Loop(large_mlp(), m.Bfloat16())
    loop.forward = torch.compile(loop.model, backend="eager")
    assert loop.train(ROWS, 4).history == [{}, *[{"bfloat16": "regions"}] * 3]
    assert_same(
        weights_of(loop.model), weights_of(Loop(large_mlp(), m.Bfloat16()).train(ROWS, 4).model)
    )


@pytest.mark.parametrize("name", ["resnet50", "efficientnet_b0"])
def test_networks_with_chaotic_or_random_outputs_still_get_bfloat16(torchvision, name):
    model = getattr(torchvision.models, name)(num_classes=10)
    methods = [m.Bfloat16("untimed"), m.ChannelsLast()]
    run = sooner.boost(model, sgd(model), "O0", methods=methods, example=torch.randn(8, 3, 64, 64))
    assert run.applied == ["bfloat16", "channels_last"]


@pytest.mark.parametrize("with_example", [True, False])
def test_the_plan_acts_inside_checkpoints(with_example):
    model = Checkpointed(False, lambda: TransformerBlock(8, 2, causal=True))
    x = torch.randn(2, 5, 8)
    options = {"example": x} if with_example else {}
    loop = Loop(model, m.Bfloat16("untimed"), m.Attention(), **options)
    assert loop.applied == (["bfloat16", "attention"] if with_example else [])
    assert loop.train(x, 3).applied == ["bfloat16", "attention"]


@pytest.mark.parametrize(
    ("p", "length", "is_applied"), [(0.1, 128, True), (0.0, 128, False), (0.1, 8, False)]
)
def test_large_float32_attention_with_dropout_runs_as_products(p, length, is_applied):
    model = nn.TransformerEncoderLayer(8, 2, 8, p, batch_first=True)
    loop = Loop(model, m.Attention()).train(torch.randn(2, length, 8), 3)
    assert loop.applied == ["attention"] * is_applied


def test_a_run_in_which_nothing_applies_is_bit_identical_to_the_plain_one():
    results = []
    for boosted in (False, True):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(), nn.Linear(3, 2))
        optimizer = sgd(model)
        if boosted:
            assert sooner.boost(model, optimizer, skip=["fused_optimizer"])
        for _ in range(3):
            model(torch.randn(4, 3)).sum().backward()
            optimizer.step()
        results.append(weights_of(model))
    assert_same(*results)


def test_a_seeded_script_repeats_with_an_empty_a_filled_and_no_cache(monkeypatch, tmp_path):
    def script():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.Conv2d(16, 32, 3))
        model.extend([nn.Dropout(0.1), nn.Flatten(2), TransformerBlock(144, 2, causal=False)])
        loop = Loop(model, level="safe", total_steps=14)
        for _ in range(14):
            loop.train(torch.randn(16, 3, 16, 16), 1)
        assert {"bfloat16", "dropout", "channels_last"} <= set(loop.applied)
        loop.run.remove()
        return weights_of(model), torch.get_rng_state()

    first, second = script(), script()
    (tmp_path / "file").touch()
    monkeypatch.setenv("SOONER_CACHE_DIR", str(tmp_path / "file"))
    assert_same((second, script()), (first, first))


def test_nothing_of_torch_is_replaced_and_no_setting_outlasts_an_update():
    def everything():
        homes = (torch, torch.Tensor, torch.nn.functional, nn.Module, torch.utils.checkpoint)
        members = [{name: id(value) for name, value in vars(home).items()} for home in homes]
        return members, torch.get_float32_matmul_precision(), torch.is_autocast_cache_enabled()

    Loop(Hybrid(), level="safe").train(X, 2)  # torch imports some of its parts on first use
    before = everything()
    Loop(large_mlp(), m.OneDnn("untimed"), level="safe").train(ROWS, 3)
    assert everything() == before


def test_threads_that_train_side_by_side_end_as_they_do_alone():
    def train(loop):
        for _ in range(5):
            ready.wait()
            loop.train(ROWS, 1)

    ready, loops = (
        threading.Barrier(3, timeout=60),
        [Loop(large_mlp(), m.Bfloat16()) for _ in range(4)],
    )
    threads = [threading.Thread(target=train, args=[loop]) for loop in loops[1:]]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    expected = weights_of(loops[0].train(ROWS, 5).model)
    assert_same([weights_of(loop.model) for loop in loops[1:]], [expected] * 3)


def test_a_transform_that_fails_to_examine_the_model_is_left_out(monkeypatch):
    monkeypatch.setattr(m.ChannelsLast, "choose", lambda *_: 1 / 0)
    loop = Loop(convnet(), m.ChannelsLast()).train(X, 2)
    assert "skipped channels_last it failed (ZeroDivisionError" in loop.report


def test_ctrl_c_in_the_recorded_pass_leaves_it_to_the_next():
    def interrupt(module, args, output):
        raise KeyboardInterrupt

    loop = Loop(convnet(), m.ChannelsLast())
    with loop.model[0].register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        loop.model(X)
    assert not torch.overrides.has_torch_function((X,))
    assert loop.train(X, 1).applied == ["channels_last"]


def test_a_bad_batch_raises_its_own_error_and_changes_no_choice():
    loop = Loop(Hybrid(), m.Bfloat16("untimed"), m.ChannelsLast())
    for _ in range(4):
        with pytest.raises(RuntimeError, match="channels") as raised:
            loop.model(torch.randn(4, 7, 8, 8))
        assert raised.value.__context__ is None
        assert loop.train(X, 1).applied == ["bfloat16", "channels_last"]


def _fails_in_channels_last(self, h):
    if self.is_failing and not h.is_contiguous():
        raise RuntimeError("it needs a contiguous tensor")
    return h.mean((2, 3))


@pytest.mark.parametrize("updates", [1, 30])
def test_a_pass_that_a_transform_breaks_is_done_again_without_it(updates):
    model = Function(_fails_in_channels_last)
    model.is_failing = False
    loop = Loop(model, m.ChannelsLast()).train(X, updates)
    model.is_failing = True
    assert loop.train(X, 2).applied == []
    assert "it made a pass fail (RuntimeError: it needs a contiguous tensor)" in loop.report


@pytest.mark.parametrize("stop", [0, 1, 2, 15])
def test_a_run_that_is_resumed_at_any_update_equals_the_one_that_went_on(stop):
    first, second = (Loop(large_mlp(), level="safe", total_steps=30) for _ in range(2))
    first.train(ROWS, stop)
    second.model.load_state_dict(first.model.state_dict())
    second.optimizer.load_state_dict(copy.deepcopy(first.optimizer.state_dict()))
    assert_same(weights_of(first.train(ROWS, 4).model), weights_of(second.train(ROWS, 4).model))
    assert first.history[-4:] == second.history
    assert ("from the checkpoint" in second.report) == (stop > 0)


def test_a_checkpoint_from_other_hardware_is_planned_anew(monkeypatch):
    state = Loop(large_mlp(), m.Bfloat16()).train(ROWS, 2).optimizer.state_dict()
    monkeypatch.setattr("sooner.autotune.tuner.device_name", lambda device: "an older processor")
    monkeypatch.setattr("sooner.transforms.bfloat16.has_native_bfloat16", lambda _: False)
    loop = Loop(large_mlp(), m.Bfloat16())
    loop.optimizer.load_state_dict(state)
    assert loop.train(ROWS, 2).history == [{}, {}]


def _plan_on_ranks(rank):
    def boosted(model):
        loop = Loop(model, m.ChannelsLast(), m.FusedOptimizer(), m.Compile())
        loop.forward = DistributedDataParallel(model)
        return loop

    x, results = batch(rank)[0], {}
    model = convnet()
    if rank:
        model[0].register_forward_hook(lambda *_: None)
    results["hook"] = boosted(model).train(x, 4)
    loop = results["save"] = boosted(convnet()).train(x, 4)
    if rank == 0:
        loop.optimizer.state_dict()
    loop.train(x, 12)
    model = Function(_fails_in_channels_last)
    model.is_failing = False
    loop = results["failure"] = boosted(model).train(x, 3)
    model.is_failing = bool(rank)
    loop.train(x, 212)
    loop = results["join"] = boosted(convnet())
    with loop.forward.join():
        loop.train(x, 1 + 3 * rank)
    loop.train(x, 2)
    return {
        name: (loop.applied, loop.history, [p.detach() for p in loop.model.parameters()])
        for name, loop in results.items()
    }


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return on_two_ranks(_plan_on_ranks, tmp_path_factory.mktemp("autotuning"))


@pytest.mark.parametrize(
    ("case", "has_layout"), [("hook", False), ("save", True), ("failure", False)]
)
def test_ranks_come_to_choose_alike(ranks, case, has_layout):
    (applied, _, weights), (other_applied, _, other_weights) = (rank[case] for rank in ranks)
    assert applied == other_applied == ["channels_last"] * has_layout + ["fused_optimizer"]
    assert_same(weights, other_weights)


def test_no_rank_waits_for_one_that_has_run_out_of_batches(ranks):
    assert [len(rank["join"][1]) for rank in ranks] == [3, 6]
