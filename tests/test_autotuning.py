"""Autotuning: what it decides on real steps, what it rejects, and when its choices are fixed."""

import copy
import functools
import math
import random

import pytest
import torch
from contract import batch, use_cheap_compiler
from networks import Checkpointed, Hybrid, mlp6
from scripted import Scripted, wide_mlp
from support import assert_same, on_two_ranks, sgd, weights_of
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import sooner
from benchmarks.models import TransformerBlock
from sooner import methods as m
from sooner.autotune.trial import Trial
from sooner.demo.resnet import BasicBlock

X = batch(0)[0]


@pytest.fixture(autouse=True)
def _native_bfloat16(monkeypatch):
    monkeypatch.setattr("sooner.transforms.bfloat16.has_native_bfloat16", lambda _: True)


def small_convnet():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.LazyLinear(2))


def convnet():
    model = small_convnet()
    model(X)
    return model


def test_only_what_pays_is_kept_and_no_step_is_spent_on_it():
    def seconds(on):
        return 0.5 ** ("bfloat16" in on) * 1.5 ** ("channels_last" in on)

    loop = Scripted(Hybrid(), seconds, m.Bfloat16(), m.ChannelsLast()).settle(X)
    assert loop.history[0] == {"bfloat16": "products", "channels_last": True}
    assert loop.applied == ["bfloat16"]
    assert "channels_last no gain, 750 ms for an update's passes, against 500 ms" in loop.report
    passes = []
    loop.model.head.register_forward_hook(lambda *_: passes.append(1))
    assert loop.train(X, 5).history[-5:] == [{"bfloat16": "products"}] * 5
    assert len(passes) == 5


def test_each_precision_is_judged_with_its_own_kernels():
    times = {(False, None): 1.0, (False, "matmul"): 1.2, (True, None): 1.5, (True, "float32"): 0.9}

    def seconds(on):
        return times.get(("bfloat16" in on, on.get("attention")), 0.7)

    loop = Scripted(Hybrid(), seconds, m.Bfloat16(), m.Attention()).settle(X)
    assert loop.applied == ["bfloat16", "attention"]
    assert '"attention": {"use": "matmul"}' in loop.report
    times[False, None] = 0.6
    assert Scripted(Hybrid(), seconds, m.Bfloat16(), m.Attention()).settle(X).applied == []


def test_a_precision_must_win_clearly():
    loop = Scripted(wide_mlp(), lambda on: 0.98 if on else 1.0, m.Bfloat16())
    assert loop.settle(torch.randn(8, 16)).applied == []


def test_emulated_bfloat16_is_not_tried_and_pins_are_not_timed(monkeypatch):
    monkeypatch.setattr("sooner.transforms.bfloat16.has_native_bfloat16", lambda _: False)
    methods = (m.Bfloat16(), m.ChannelsLast(True), m.Attention("untimed"))
    loop = Scripted(Hybrid(), lambda on: 2.0 ** len(on), *methods).train(X, 8)
    assert "no native bfloat16" in loop.report
    assert loop.history == [{"attention": "matmul", "channels_last": True}] * 8


def test_a_run_that_is_nearly_over_keeps_the_usual_winner():
    loop = Scripted(convnet(), lambda on: 1.0, m.ChannelsLast(), total_steps=12).train(X, 12)
    assert loop.history == [{"channels_last": True}] * 12
    assert "not timed, with" in loop.report


def test_the_gain_is_that_of_all_choices_together():
    def seconds(on):
        return 0.4 if len(on.keys() - {"fused_optimizer"}) == 2 else 0.9 if on else 1.0

    methods = (m.Bfloat16(), m.ChannelsLast(), m.FusedOptimizer())
    loop = Scripted(
        Hybrid(), lambda on: seconds({k: v for k, v in on.items() if "fused" not in k}), *methods
    )
    loop.settle(X).train(X, 64)
    gain = loop.autotuner.gain(loop.run._runtime.run_state.recent_steps)
    assert (gain.ratio, gain.unmeasured) == (pytest.approx(1.1 / 0.45), [])


@pytest.mark.parametrize("needs_whole_batch", [False, True])
def test_a_large_batch_is_checked_on_a_sample_unless_that_fails(monkeypatch, needs_whole_batch):
    monkeypatch.setattr("sooner.runtime.dry_run._LARGE_PASS", 1)
    sizes = []
    note = functools.partial(list.append, sizes).__call__  # out of the reach of dry runs

    class Network(nn.Conv2d):
        def forward(self, x):
            note(len(x))
            return super().forward(x) + torch.zeros(32 if needs_whole_batch else 1, 1, 1, 1)

    loop = Scripted(nn.Sequential(Network(3, 2, 3)), lambda on: 1.0, m.ChannelsLast())
    assert loop.train(batch(0, 32)[0], 1).applied == ["channels_last"]
    # The trace and the real pass, with the two passes of the check between them.
    assert sizes == ([32, 4, 4, 32, 32, 32] if needs_whole_batch else [32, 4, 4, 32])


def _verdict(seed, true_ratio, noise, remaining):
    """On a machine that drifts and stalls, with batches of very different sizes."""
    rng, trial, pace = random.Random(seed), Trial(), 1.0
    while not trial.is_over(0.0, remaining):
        size, pace = rng.randint(20, 80), pace * math.exp(rng.gauss(0, noise / 4))
        seconds = (
            (10 + size) * pace * math.exp(rng.gauss(0, noise)) * (1 + 4 * (rng.random() < 0.03))
        )
        trial.add(seconds * (true_ratio if trial.is_challengers_turn else 1), size)
    return trial.estimate().log_ratio < 0, trial.pairs


@pytest.mark.parametrize("ratio", [0.9, 1 / 0.9])
def test_a_tenth_is_found_through_noise_and_batch_sizes(ratio):
    verdicts = [_verdict(seed, ratio, 0.1, 2000) for seed in range(100)]
    assert sum(wins == (ratio < 1) for wins, _ in verdicts) >= 97


def test_a_tenth_is_found_on_a_machine_that_is_busy_half_of_the_time():
    def is_found(seed):
        rng, trial = random.Random(seed), Trial()
        while not trial.is_over(0.0, 2000):
            slowdown = rng.uniform(1, 3) if rng.random() < 0.5 else rng.uniform(1, 1.05)
            trial.add(slowdown * (0.9 if trial.is_challengers_turn else 1), 1)
        return trial.estimate().log_ratio < 0

    assert sum(map(is_found, range(100))) >= 92  # the pairs alone find it in 86


def test_trials_end_sooner_when_the_winner_is_clear_or_the_run_is_short():
    def pairs(ratio, remaining):
        return sum(_verdict(seed, ratio, 0.1, remaining)[1] for seed in range(30)) / 30

    assert pairs(2.0, 2000) < 4 < pairs(1.1, 30) < 0.8 * pairs(1.1, 20_000) < 48


def test_it_looks_again_later_in_a_long_run():
    model, x = nn.Conv2d(3, 2, 3), X[:1]
    loop = Scripted(
        model, lambda on: 1.1 ** (len(on) * (1 if len(loop.history) < 99 else -1)), m.ChannelsLast()
    )
    assert loop.train(x, 240).applied == []
    assert loop.train(x, 40).applied == ["channels_last"]


def test_it_looks_again_when_the_batches_change_for_good():
    factor = [1.3]
    loop = Scripted(nn.Conv2d(3, 2, 3), lambda on: factor[0] ** len(on), m.ChannelsLast()).settle(X)
    factor[0] = 0.7
    assert loop.train(X[:1], 3).train(X, 20).applied == []
    assert loop.train(X[:1], 35 + 16).applied == ["channels_last"]
    assert "against" in loop.report


def test_a_convolution_that_is_slow_under_autocast_stays_in_float32(monkeypatch):
    def layer_seconds(dry_run, op, in_float32):
        return 10.0 if op.module.groups > 1 and not in_float32 else 1.0

    monkeypatch.setattr("sooner.transforms.float32_convolutions._time_layer", layer_seconds)
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 3, 2, groups=4), nn.Conv2d(4, 4, 1))
    methods = (m.Bfloat16(True), m.Float32Convolutions())
    loop = Scripted(model, lambda on: 0.3 if "float32_convolutions" in on else 1.0, *methods)
    assert '"float32_convolutions": {"use": ["1"]}' in loop.settle(X).report


def _compilable():
    """Without the narrow, strided shortcut that rules compilation out on a CPU."""
    model = Hybrid()
    model.blocks[1] = BasicBlock(4, 8, 1)
    return model


@pytest.mark.parametrize(
    ("total_steps", "compiled_seconds", "outcome"),
    [
        (None, 0.5, "without total_steps"),
        (100, 0.5, "would not repay in the 108 s left"),
        (10_000, 1.0, "skipped compile no gain"),
        (10_000, 0.5, "applied compile 500 ms"),
    ],
)
def test_compilation_must_be_able_to_repay(monkeypatch, total_steps, compiled_seconds, outcome):
    use_cheap_compiler(monkeypatch.setattr)
    loop = Scripted(
        mlp6(), lambda on: compiled_seconds if on else 1.0, m.Compile(), total_steps=total_steps
    )
    assert outcome in loop.settle(torch.randn(4, 3)).report
    assert any(loop.history) == (total_steps == 10_000)


@pytest.mark.parametrize("slowdown", [3.0, 10.0])
def test_a_slow_challenger_does_not_make_compilation_look_affordable(monkeypatch, slowdown):
    use_cheap_compiler(monkeypatch.setattr)
    tuned = (m.Bfloat16(), m.Compile())
    loop = Scripted(
        wide_mlp(), lambda on: 1.0 if "bfloat16" in on else slowdown, *tuned, total_steps=150
    )
    assert "would not repay" in loop.settle(torch.randn(8, 16)).report
    assert not any("compile" in on for on in loop.history)


def test_the_checks_compilation_serves_the_run_and_other_shapes_run_eagerly(monkeypatch):
    real, graphs, calls = torch.compile, [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return lambda *args: (calls.append(1), graph.forward(*args))[1]

    monkeypatch.setattr(torch, "compile", lambda f, **options: real(f, backend=backend, **options))
    tuned = [m.Bfloat16("products"), m.ChannelsLast(True), m.Attention("matmul"), m.Compile()]
    loop = Scripted(
        _compilable(), lambda on: 0.5 if "compile" in on else 1.0, *tuned, total_steps=10_000
    )
    assert "compile" in loop.settle(X).applied
    calls.clear()
    for size in (4, 3, 4):
        loop.train(batch(0, size)[0], 1)
    assert (len(graphs), len(calls)) == (1, 2)


def test_a_compiler_that_fails_is_dropped_with_the_reason(monkeypatch):
    def broken(*args, **kwargs):
        raise RuntimeError("no C++ compiler")

    monkeypatch.setattr(torch, "compile", broken)
    loop = Scripted(mlp6(), lambda on: 0.5 if on else 1.0, m.Compile(), total_steps=10_000)
    report = loop.settle(torch.randn(4, 3)).report
    assert "skipped compile it failed (RuntimeError: no C++ compiler)" in report


def test_a_model_that_the_user_compiles_keeps_its_first_choices():
    torch.compiler.reset()
    loop = Scripted(convnet(), lambda on: 2.0 if on else 1.0, m.ChannelsLast())
    loop.forward = torch.compile(loop.model, backend="eager")
    assert loop.train(X, 8).history == [{"channels_last": True}] * 8
    assert "your torch.compile" in loop.report


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.conv, self.function = nn.Conv2d(3, 4, 3), function

    def forward(self, x):
        return self.function(self, self.conv(x))


class _ViewsInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.contiguous().clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].view(-1)[0]


@pytest.mark.parametrize(
    ("function", "objection"),
    [
        (lambda s, h: h.as_strided((4, 144), (144, 1)), "error in outputs"),
        (lambda s, h: _ViewsInBackward.apply(h), "it failed"),
        (lambda s, h: setattr(s, "features", h) or h.mean(), "a tensor that is kept"),
    ],
)
def test_a_choice_that_changes_the_result_is_dropped_however_fast(function, objection):
    loop = Scripted(Function(function), lambda on: 0.1 if on else 1.0, m.ChannelsLast())
    assert loop.train(X, 6).history == [{}] * 6
    assert objection in loop.report


def test_features_that_a_hook_collects_keep_their_layout():
    model, features = convnet(), []
    model[0].register_forward_hook(lambda module, args, output: features.append(output))
    Scripted(model, lambda on: 0.1 if on else 1.0, m.ChannelsLast()).train(X, 3)
    assert [feature.view(4, -1).shape for feature in features] == [(4, 144)] * 3


@pytest.mark.parametrize("name", ["resnet50", "efficientnet_b0"])
def test_networks_with_chaotic_or_random_gradients_still_get_bfloat16(torchvision, name):
    model = getattr(torchvision.models, name)(num_classes=10)
    methods = [m.Bfloat16(), m.ChannelsLast()]
    run = sooner.boost(model, sgd(model), "O0", methods=methods, example=torch.randn(8, 3, 64, 64))
    assert run.applied == ["bfloat16", "channels_last"]


@pytest.mark.parametrize("with_example", [True, False])
def test_kernels_take_turns_inside_checkpoints(with_example):
    model = Checkpointed(False, lambda: TransformerBlock(8, 2, causal=True))
    x = torch.randn(2, 5, 8)
    options = {"example": x} if with_example else {}
    loop = Scripted(model, lambda on: 0.1 ** len(on), m.Bfloat16(), m.Attention(), **options)
    assert loop.applied == (["bfloat16", "attention"] if with_example else [])
    assert loop.settle(x).applied == ["bfloat16", "attention"]


@pytest.mark.parametrize(("free", "length"), [(2**40, 128), (0, 8)])
def test_a_kernel_needs_memory_to_spare(monkeypatch, free, length):
    monkeypatch.setattr("sooner.autotune.checks.free_memory", lambda device: free)
    monkeypatch.setattr("sooner.autotune.checks._LITTLE_MEMORY", 0)

    def attend(self, h):
        q = h.reshape(1, 1, -1, 4)[:, :, :length].repeat(1, 1, 1, 4)
        return nn.functional.scaled_dot_product_attention(q, q, q)

    loop = Scripted(Function(attend), lambda on: 1.0, m.Attention("untimed")).train(X, 1)
    assert "more than there is to spare" in loop.report
    assert loop.history == [{}]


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


def test_a_method_that_fails_to_examine_the_model_is_left_out(monkeypatch):
    monkeypatch.setattr(m.ChannelsLast, "obstacle", lambda *_: 1 / 0)
    loop = Scripted(convnet(), lambda on: 1.0, m.ChannelsLast()).train(X, 2)
    assert "skipped channels_last it failed (ZeroDivisionError" in loop.report


def test_ctrl_c_during_a_check_leaves_it_to_the_next_pass():
    def interrupt(module, args, output):
        if not output.is_contiguous():
            raise KeyboardInterrupt

    model = convnet()
    weights, loop = weights_of(model), Scripted(model, lambda on: 1.0, m.ChannelsLast())
    with model[0].register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(X)
    assert_same(weights_of(model), weights)
    assert loop.applied == []
    assert loop.train(X, 1).applied == ["channels_last"]


def test_a_bad_first_batch_raises_its_own_error_and_a_later_one_is_planned_on():
    loop = Scripted(Hybrid(), lambda on: 1.0, m.Bfloat16())
    with pytest.raises(RuntimeError, match="channels") as raised:
        loop.model(torch.randn(4, 7, 8, 8))
    assert raised.value.__context__ is None
    assert loop.train(X, 1).applied == ["bfloat16"]


def test_a_model_without_a_dry_run_trains_plainly_and_is_told():
    model = Function(lambda s, h: torch.func.grad(lambda v: v.sin().sum())(h))
    loop = Scripted(model, lambda on: 1.0, level="safe").train(X, 6)
    assert "skipped bfloat16 a dry run of the model failed" in loop.report
    assert "pending" not in loop.report
    assert loop.run.updates == 6


def test_the_report_names_every_method_before_and_after_the_first_pass():
    loop = Scripted(mlp6(), lambda on: 1.0, level="safe", skip=["compile"])
    assert "pending bfloat16" in loop.report
    loop.model(torch.randn(4, 3))
    assert "skipped compile named in skip" in loop.report
    assert "skipped channels_last the model has no 2-D or 3-D convolution" in loop.report
    assert "skipped tf32 it needs a CUDA device" in loop.report


def test_a_pass_that_a_choice_breaks_is_done_again_without_it():
    def late_view(self, h):
        self.calls += 1
        self.mean.lerp_(h.detach().mean(), 0.5)
        h = h + torch.rand(())
        return _fails_in_real_passes(self, h)

    def _fails_in_real_passes(self, h):
        if self.conv.weight is self.real[0] and not h.is_contiguous():
            raise ValueError("no such layout")
        return h

    results = []
    for boosted in (False, True):
        torch.manual_seed(0)
        model = Function(late_view)
        model.calls, model.real = 0, (model.conv.weight,)
        model.register_buffer("mean", torch.zeros(()))
        run = boosted and sooner.boost(model, sgd(model), "O0", methods=[m.ChannelsLast()])
        results.append((model(X), model.calls, model.mean, torch.rand(())))
    torch.testing.assert_close(*results)
    assert run.applied == []
    assert "it made a pass fail (ValueError: no such layout)" in run.report()


def test_an_error_in_the_loops_own_code_reaches_it_and_drops_the_candidate():
    loop = Scripted(Hybrid(), lambda on: 0.5 if on else 1.0, m.Bfloat16(True), m.Attention())
    (attention,) = (method for method in loop.run._runtime.methods if method.name == "attention")
    errors = 0
    for _ in range(30):
        output = loop.model(X)
        if attention.choice == "float32":  # stands for a loss that raises, and is caught
            errors += 1
            continue
        output.sum().backward()
        loop.optimizer.step()
    assert 1 <= errors <= 2
    assert "the loop gave up a pass" in loop.report


@pytest.mark.parametrize("stop", range(1, 9))
def test_a_checkpoint_fixes_the_choices_whichever_turn_it_meets(stop):
    def build():
        torch.manual_seed(0)
        methods = (m.Bfloat16(), m.FusedOptimizer())
        return Scripted(wide_mlp(), lambda on: 2.0 if "bfloat16" in on else 1.0, *methods)

    x, first, second = torch.randn(8, 16), build(), build()
    first.optimizer.state_dict()  # before the first update, this fixes nothing
    first.train(x, stop)
    second.model.load_state_dict(first.model.state_dict())
    second.optimizer.load_state_dict(copy.deepcopy(first.optimizer.state_dict()))
    assert_same(weights_of(first.train(x, 9).model), weights_of(second.train(x, 9).model))
    assert first.history[-9:] == second.history == [second.history[0]] * 9
    assert stop < 6 or len({str(on) for on in first.history}) > 1


def _tune_on_ranks(rank):
    def boosted(model, seconds):
        loop = Scripted(model, seconds, m.ChannelsLast(), m.FusedOptimizer())
        loop.forward = DistributedDataParallel(model)
        return loop

    def fails_on_rank_1(self, h):
        if rank and len(self.failing) and not h.is_contiguous():
            raise RuntimeError("it needs a contiguous tensor")
        return h

    def out_of_memory_in_dry_runs(self, h):
        if rank and self.conv.weight is not self.real[0]:
            raise torch.OutOfMemoryError("out of memory")
        return h

    x, results = batch(rank)[0], {}
    # Rank 0 alone would keep the layout, but the slowest rank sets the pace.
    results["times"] = boosted(
        convnet(), lambda on: (0.5, 2.0)[rank] if "channels_last" in on else 1.0
    ).settle(x)
    loop = results["save"] = boosted(
        convnet(), lambda on: 2.0 if "channels_last" in on else 1.0
    ).train(x, 4)
    if rank == 0:
        loop.optimizer.state_dict()
    loop.train(x, 12)
    model = Function(fails_on_rank_1)
    model.failing = []
    loop = results["failure"] = boosted(
        model, lambda on: 0.5 if "channels_last" in on else 1.0
    ).train(x, 1)
    model.failing.append(1)
    loop.settle(x)
    model = Function(out_of_memory_in_dry_runs)
    model.real = (model.conv.weight,)
    results["memory"] = boosted(model, lambda on: 1.0).train(x, 6)
    loop = results["join"] = boosted(convnet(), lambda on: 1.0)
    with loop.forward.join():
        loop.train(x, 4 + 3 * rank)
    loop.train(x, 2)
    return {
        name: (loop.applied, loop.history, [p.detach() for p in loop.model.parameters()])
        for name, loop in results.items()
    }


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return on_two_ranks(_tune_on_ranks, tmp_path_factory.mktemp("autotuning"))


@pytest.mark.parametrize(
    ("case", "has_layout"),
    [("times", False), ("save", True), ("failure", False), ("memory", False)],
)
def test_ranks_choose_alike(ranks, case, has_layout):
    (applied, history, weights), (other_applied, other_history, other_weights) = (
        r[case] for r in ranks
    )
    assert applied == other_applied == ["channels_last"] * has_layout + ["fused_optimizer"]
    assert history[2:] == other_history[2:]
    assert_same(weights, other_weights)


def test_no_rank_waits_for_one_that_has_run_out_of_batches(ranks):
    assert [len(rank["join"][1]) for rank in ranks] == [6, 9]
