"""The probe: what it decides, what it rejects, and that it leaves no trace.

Times are scripted, so that no test depends on how fast the machine is.
"""

import copy
import random

import numpy as np
import pytest
import torch
from contract import batch, use_cheap_compiler
from networks import Checkpointed, Hybrid, mlp6
from support import assert_same, random_states, sgd, weights_of
from torch import nn

import sooner
from benchmarks.models import GPT, TransformerBlock
from sooner import methods as m
from sooner.autotune.probe import Probe
from sooner.autotune.tuning import Tuner
from sooner.demo.resnet import BasicBlock


@pytest.fixture
def script(monkeypatch):
    """Sets a pass's time as a function of the choices in force. Returns the passes timed."""
    monkeypatch.setattr(
        "sooner.methods.same_maths.bfloat16.has_native_bfloat16", lambda device: True
    )
    timed = []

    def install(seconds):
        def time(probe, methods):
            timed.append({method.name: method.choice for method in methods if method.is_on})
            probe.timings.append((1.0, 0))
            return seconds(timed[-1])

        monkeypatch.setattr(Probe, "time", time)
        monkeypatch.setattr(Tuner, "_out_of_time", lambda self: False)
        return timed

    return install


def probed(model, x, *methods, **arguments):
    run = sooner.boost(model, sgd(model), "O0", methods=methods, **arguments)
    model(x)
    return run


def reason(run):
    return " ".join(run.report().split())


def test_only_what_pays_is_kept(script):
    script(lambda on: 0.5 ** ("bfloat16" in on) * 1.5 ** ("channels_last" in on))
    run = probed(Hybrid(), batch(0)[0], m.Bfloat16(), m.ChannelsLast(), m.Attention())
    assert run.applied == ["bfloat16"]
    assert "channels_last no gain, 750 ms a pass, against 500 ms" in reason(run)


def test_a_precision_is_judged_with_its_best_kernel(script):
    times = {(False, None): 1.0, (False, "matmul"): 1.2, (True, None): 1.5, (True, "float32"): 0.9}
    script(lambda on: times.get(("bfloat16" in on, on.get("attention")), 0.7))
    run = probed(Hybrid(), batch(0)[0], m.Bfloat16(), m.Attention())
    assert run.applied == ["bfloat16", "attention"]
    assert '"attention": {"use": "matmul"}' in run.report()


def test_a_precision_must_also_beat_tuned_float32(script):
    script(lambda on: 0.8 if "bfloat16" in on else 0.6 if "channels_last" in on else 1.0)
    run = probed(Hybrid(), batch(0)[0], m.Bfloat16(), m.ChannelsLast())
    assert run.applied == ["channels_last"]


def test_a_short_run_gets_a_short_probe_with_the_same_verdict(script):
    timed = script(lambda on: 0.7 ** ("bfloat16" in on) * 0.85 ** ("channels_last" in on))
    counts = []
    for steps in (200, 20_000):
        timed.clear()
        run = probed(Hybrid(), batch(0)[0], m.Bfloat16(), m.ChannelsLast(), total_steps=steps)
        assert run.applied == ["bfloat16", "channels_last"]
        counts.append(len(timed))
    assert counts[0] < 0.6 * counts[1]


def test_emulated_bfloat16_is_not_tried(script, monkeypatch):
    timed = script(lambda on: 0.5 if on else 1.0)
    monkeypatch.setattr(
        "sooner.methods.same_maths.bfloat16.has_native_bfloat16", lambda device: False
    )
    assert "no native bfloat16" in probed(Hybrid(), batch(0)[0], m.Bfloat16()).report()
    assert timed == []


def test_pinned_choices_are_not_timed(script):
    timed = script(lambda on: 1.0)
    run = probed(Hybrid(), batch(0)[0], m.Bfloat16(True), m.ChannelsLast(False))
    assert (run.applied, timed) == (["bfloat16"], [])


def test_a_convolution_that_is_slow_in_bfloat16_stays_in_float32(script, monkeypatch):
    script(lambda on: 0.3 if "float32_convolutions" in on else 1.0)

    def layer_seconds(probe, op, channels_last, in_float32):
        return 10.0 if op.module.groups > 1 and not in_float32 else 1.0

    monkeypatch.setattr("sooner.methods.same_maths.float32_convolutions._time_layer", layer_seconds)
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 3, 2, groups=4), nn.Conv2d(4, 4, 1))
    run = probed(model, batch(0)[0], m.Bfloat16(True), m.Float32Convolutions())
    assert '"float32_convolutions": {"use": ["1"]}' in run.report()


@pytest.mark.parametrize(
    ("total_steps", "compiled_seconds", "outcome"),
    [
        (None, 0.5, "without total_steps"),
        (100, 0.5, "would not repay in a run of 100 s"),
        (10_000, 1.0, "skipped compile no gain"),
        (10_000, 0.5, "applied compile 500 ms"),
    ],
)
def test_compilation_must_be_able_to_repay(
    script, monkeypatch, total_steps, compiled_seconds, outcome
):
    use_cheap_compiler(monkeypatch.setattr)
    timed = script(lambda on: compiled_seconds if on else 1.0)
    assert outcome in reason(
        probed(_compilable(), batch(0)[0], m.Compile(), total_steps=total_steps)
    )
    assert any(timed) == (total_steps == 10_000)


def test_the_probes_compilation_serves_the_run_and_other_shapes_run_eagerly(script, monkeypatch):
    script(lambda on: 0.5 if "compile" in on else 1.0)
    real, graphs, calls = torch.compile, [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return lambda *args: (calls.append(1), graph.forward(*args))[1]

    monkeypatch.setattr(torch, "compile", lambda f, **options: real(f, backend=backend, **options))
    model = _compilable()
    tuned = [m.Bfloat16(True), m.ChannelsLast(True), m.Attention("matmul"), m.Compile()]
    assert "compile" in probed(model, batch(0)[0], *tuned, total_steps=10_000).applied
    calls.clear()
    for size in (4, 3, 4):
        model(batch(0, size)[0]).sum().backward()
    assert (len(graphs), len(calls)) == (1, 2)


def test_a_compiler_that_fails_is_dropped_with_the_reason(script, monkeypatch):
    script(lambda on: 0.5 if on else 1.0)

    def broken(*args, **kwargs):
        raise RuntimeError("no C++ compiler")

    monkeypatch.setattr(torch, "compile", broken)
    run = probed(_compilable(), batch(0)[0], m.Compile(), total_steps=10_000)
    assert "skipped compile it failed (RuntimeError: no C++ compiler)" in reason(run)


def _compilable():
    """Without the narrow, strided shortcut that rules compilation out on a CPU."""
    model = Hybrid()
    model.blocks[1] = BasicBlock(4, 8, 1)
    return model


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.first, self.second, self.function = nn.Linear(16, 16), nn.Linear(16, 4), function

    def forward(self, x):
        return self.function(self, x)


class _WrongInLowPrecision(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient if gradient.dtype == torch.bfloat16 else gradient


@pytest.mark.parametrize(
    ("function", "objection"),
    [
        (lambda s, x: s.second(s.first(x) + 1000 - 1000), "error in outputs"),
        (lambda s, x: s.second(s.first(x + 3000)), "variation over the batch"),
        (lambda s, x: s.second(_WrongInLowPrecision.apply(s.first(x))), "error in gradients"),
        (lambda s, x: s.second(s.first(x) + s.first(x).detach().numpy().item(0)), "it failed"),
        (lambda s, x: (s.second(x), torch.distributions.Normal(s.first(x), 1.0)), "dtype"),
        (lambda s, x: s.second(s.first(x)).bfloat16(), "dtype"),
    ],
)
def test_bfloat16_that_changes_the_result_is_dropped_however_fast(script, function, objection):
    script(lambda on: 0.1 if on else 1.0)
    run = probed(Function(function), torch.randn(32, 16), m.Bfloat16())
    assert run.applied == []
    assert objection in reason(run)


@pytest.mark.parametrize("name", ["resnet50", "efficientnet_b0"])
def test_networks_with_chaotic_or_random_gradients_still_get_bfloat16(script, torchvision, name):
    script(lambda on: 0.1 ** len(on))
    model = getattr(torchvision.models, name)(num_classes=10)
    run = probed(model, torch.randn(8, 3, 64, 64), m.Bfloat16(), m.ChannelsLast())
    assert run.applied == ["bfloat16", "channels_last"]


@pytest.mark.parametrize("with_example", [True, False])
def test_kernels_are_probed_inside_checkpoints(script, with_example):
    script(lambda on: 0.1 ** len(on))
    model = Checkpointed(False, lambda: TransformerBlock(8, 2, causal=True))
    x = torch.randn(2, 5, 8)
    run = probed(model, x, m.Bfloat16(), m.Attention(), example=x if with_example else None)
    assert run.applied == ["bfloat16", "attention"]


def test_a_kernel_that_needs_much_more_memory_is_dropped(script):
    script(lambda on: 0.1 if on else 1.0)

    def attend(self, x):
        q = self.first(x)
        return nn.functional.scaled_dot_product_attention(q, q, q)

    with torch.autocast("cpu"):
        run = probed(Function(attend), torch.randn(128, 4, 128, 16), m.Attention())
    assert "matmul: it holds" in reason(run)
    assert '"matmul"' not in run.report()


class Stateful(nn.Module):
    """Changes everything that a forward pass can."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(10, 8, max_norm=0.5)
        self.body = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2))
        self.teacher = nn.Parameter(torch.ones(8), requires_grad=False)
        self.register_buffer("total", torch.zeros(()))
        self.calls, self.log, self.generator = 0, [], torch.Generator().manual_seed(1)

    def forward(self, x, tokens):
        self.calls += 1
        self.log.append(random.random() + np.random.rand())
        self.total = self.total + torch.rand((), generator=self.generator)
        self.teacher.data.mul_(0.5)
        x += 1
        return self.body(x * self.teacher + self.embedding(tokens))


def test_probing_leaves_no_trace():
    model = Stateful()
    inputs = (torch.randn(16, 8), torch.arange(16) % 10)
    model.body[0].weight.grad = gradient = torch.ones(8, 8)
    hook_calls = []
    model.body[0].weight.register_hook(hook_calls.append)
    weights, states, given = weights_of(model), random_states(), copy.deepcopy(inputs)
    own_state = model.generator.get_state()
    run = sooner.boost(model, sgd(model), methods=[m.GradientFreezing(2)], example=inputs)
    assert "could not be probed" not in reason(run)
    assert "pending" not in reason(run)
    assert_same((weights_of(model), inputs), (weights, given))
    assert_same(model.generator.get_state(), own_state)
    assert random_states() == states
    assert (model.calls, model.log, hook_calls) == (0, [], [])
    assert all(module.training for module in model.modules())
    assert model.body[0].weight.grad is gradient
    assert gradient.eq(1).all()
    assert sum(p.grad is not None for p in model.parameters()) == 1


def test_probing_spares_input_objects_and_graphs_outside_the_model():
    class Graph:
        def __init__(self):
            self.features, self.visits = torch.ones(4, 16), []

    def forward(self, graph):
        graph.visits.append(1)
        graph.features = self.first(graph.features) * self.gain
        return self.second(graph.features)

    model, graph, source = Function(forward), Graph(), torch.ones((), requires_grad=True)
    model.gain = source.exp()
    run = sooner.boost(model, sgd(model))
    output = model(graph)
    assert (graph.visits, source.grad) == ([1], None)
    assert "could not be probed" not in reason(run)
    output.sum().backward()
    assert source.grad != 0


def test_a_run_in_which_nothing_pays_is_bit_identical_to_the_plain_one(script):
    script(lambda on: 2.0 if on else 1.0)
    results = []
    for boosted in (False, True):
        torch.manual_seed(0)
        model = Hybrid()
        optimizer = sgd(model)
        if boosted:
            assert sooner.boost(model, optimizer, skip=["fused_optimizer", "allocator"])
        for _ in range(3):
            model(torch.randn(4, 3, 8, 8)).sum().backward()
            optimizer.step()
        results.append(weights_of(model))
    assert_same(*results)


def test_ctrl_c_during_the_probe_leaves_it_to_the_next_pass(script):
    def interrupt(on):
        if "channels_last" in on:
            raise KeyboardInterrupt
        return 1.0

    script(interrupt)
    model, x = Hybrid(), batch(0)[0]
    weights = weights_of(model)
    run = sooner.boost(model, sgd(model), "O0", methods=[m.Bfloat16(), m.ChannelsLast()])
    with pytest.raises(KeyboardInterrupt):
        model(x)
    assert_same(weights_of(model), weights)
    assert run.applied == []
    script(lambda on: 0.4 ** len(on))
    model(x)
    assert run.applied == ["bfloat16", "channels_last"]


def test_a_bad_first_batch_raises_its_own_error_and_a_later_one_is_probed(script):
    script(lambda on: 0.4 if on else 1.0)
    model = Hybrid()
    run = sooner.boost(model, sgd(model), "O0", methods=[m.Bfloat16()])
    with pytest.raises(RuntimeError, match="channels"):
        model(torch.randn(4, 7, 8, 8))
    model(batch(0)[0])
    assert run.applied == ["bfloat16"]


def test_a_model_that_cannot_be_rehearsed_trains_plainly_and_is_told():
    model = Function(lambda s, x: torch.func.grad(lambda v: s.second(s.first(v)).sum())(x))
    optimizer = sgd(model)
    run = sooner.boost(model, optimizer)
    model(torch.randn(4, 16)).square().sum().backward()
    optimizer.step()
    assert "skipped bfloat16 the model could not be probed" in reason(run)
    assert "pending" not in reason(run)
    assert run.updates == 1


def test_no_new_race_starts_once_the_time_is_used_up(monkeypatch):
    monkeypatch.setattr("sooner.autotune.tuning._BUDGET_PASSES", 1)
    monkeypatch.setattr("sooner.autotune.tuning._BUDGET_FLOOR_SECONDS", 0)
    run = probed(Hybrid(), batch(0)[0], m.Bfloat16(True), m.ChannelsLast(), m.Attention())
    assert "matmul: not tried" in reason(run)


def test_the_report_names_every_method_before_and_after_the_probe():
    model = mlp6()
    run = sooner.boost(model, sgd(model), skip=["compile"])
    assert "pending bfloat16" in reason(run)
    model(torch.randn(4, 3))
    assert "skipped compile named in skip" in reason(run)
    assert "skipped channels_last the model has no 2-D or 3-D convolution" in reason(run)
    assert "skipped tf32 it needs a CUDA device" in reason(run)


@pytest.mark.parametrize("steps", [99, 100])
def test_attention_kernels_do_not_race_for_a_very_short_run(steps):
    model = GPT(16, 1, 2)
    run = sooner.boost(model, sgd(model), total_steps=steps, example=torch.zeros(2, 8).long())
    assert ("would not repay" in run.as_dict()["methods"]["attention"]["detail"]) == (steps < 100)
