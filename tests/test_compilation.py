"""Compiling by block, and the search for when that repays."""

import copy

import pytest
import torch
from functorch.compile import make_boxed_func
from networks import Checkpointed, Hybrid, bn_mlp
from scripted import Loop, wide_mlp
from support import assert_same, pinned, sgd, weights_of
from torch._dynamo.backends.common import aot_autograd

import sooner
from benchmarks.costs.freezing import tied_gpt2
from benchmarks.models import TransformerBlock
from sooner import methods as m
from sooner.demo.resnet import ResNet
from sooner.errors import SoonerWarning
from sooner.profile.repeats import repeated_blocks
from sooner.profile.sandbox import Inputs, trace_forward

REAL_COMPILE = torch.compile


class Compiler:
    """Counts graphs and their forward calls."""

    def __init__(self):
        self.graphs = self.calls = 0
        self._real = torch.compile

    def __call__(self, function, options=None, **others):
        backend = aot_autograd(
            fw_compiler=self._counted, bw_compiler=lambda graph, _: make_boxed_func(graph)
        )
        return self._real(function, backend=backend, **others)

    def _counted(self, graph, _):
        self.graphs += 1

        def run(*inputs):
            self.calls += 1
            return graph(*inputs)

        return make_boxed_func(run)


@pytest.fixture(autouse=True)
def compiler(monkeypatch):
    monkeypatch.setattr(torch, "compile", compiler := Compiler())
    return compiler


def same_as_plain(model, loop, *methods, **arguments):
    """Runs `loop(model, optimizer)` plain and boosted. What it returns must agree too."""
    plain, optimizer = copy.deepcopy(model), sgd(model)
    run = sooner.boost(model, optimizer, "O0", methods=methods, **arguments)
    torch.testing.assert_close(loop(model, optimizer), loop(plain, sgd(plain)))
    torch.testing.assert_close(weights_of(model), weights_of(plain))
    return run


def steps_on(batches):
    def loop(model, optimizer):
        outputs = []
        for x in batches:
            outputs.append(model(x))
            outputs[-1].square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return outputs

    return loop


def test_the_outermost_blocks_that_are_built_alike_are_found():
    def groups(model, x):
        names = {module: name for name, module in model.named_modules()}
        found = repeated_blocks(model, trace_forward(model, model.forward, Inputs((x,))))
        return [[names[block] for block in repeats.blocks] for repeats in found]

    images = torch.randn(2, 3, 8, 8)
    assert groups(Checkpointed(), torch.randn(2, 8)) == [[f"blocks.{i}" for i in range(4)]]
    assert [len(group) for group in groups(ResNet((3, 3), width=4), images)] == [3, 2]
    assert groups(Hybrid(), images) == groups(wide_mlp(), torch.randn(2, 16)) == []


def test_one_compilation_serves_every_block_and_a_last_small_batch_costs_none(compiler):
    batches = [*torch.randn(5, 4, 8), torch.randn(3, 8), torch.randn(4, 8)]
    run = same_as_plain(Checkpointed(), steps_on(batches), m.Compile("blocks"))
    assert (compiler.graphs, compiler.calls) == (1, 4 * 6)
    assert "4 blocks with" in run.report()


def test_blocks_share_their_compilation_beside_other_methods(compiler):
    model = Checkpointed(make_block=lambda: TransformerBlock(8, 2, causal=True))
    choices = {"compile": "blocks", "bfloat16": "regions", "attention": "matmul"}
    run = sooner.boost(model, sgd(model), config=pinned(**choices))
    model(torch.randn(2, 5, 8))
    assert (set(run.applied), compiler.graphs, compiler.calls) == (set(choices), 1, 4)


def test_shapes_that_keep_changing_cost_one_more_compilation(compiler):
    batches = [torch.randn(size, 8) for size in range(9, 19)]
    same_as_plain(Checkpointed(), steps_on(batches), m.Compile("blocks"))
    assert (compiler.graphs, compiler.calls) == (2, 4 * 9)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_each_block_as_its_own_pass_ran_it(reentrant, compiler):
    usual, other = torch.randn(4, 8), torch.randn(3, 8)

    def loop(model, optimizer):
        (model(usual).square().mean() + model(other).square().mean()).backward()
        optimizer.step()

    same_as_plain(Checkpointed(reentrant), loop, m.Compile("blocks"))
    assert compiler.calls == 2 * 4


def test_blocks_are_compiled_beside_freezing(compiler):
    weights = []
    for compiles in (False, "blocks"):
        torch.manual_seed(0)
        model = Checkpointed()
        methods = [m.ProgressiveFreezing(start=0.1), m.Compile(compiles)]
        sooner.boost(model, optimizer := sgd(model), "O0", methods=methods, total_steps=20)
        steps_on(torch.randn(20, 4, 8))(model, optimizer)
        weights.append(weights_of(model))
    torch.testing.assert_close(*weights)
    assert 1 < compiler.graphs <= 3
    assert compiler.calls > 3 * 20


def test_a_hook_that_comes_later_is_called():
    model, x, seen = Checkpointed(), torch.randn(4, 8), []
    sooner.boost(model, sgd(model), config=pinned(compile="blocks"))
    model(x)
    model.blocks[2][0].register_forward_hook(lambda *_: seen.append(1))
    model(x)
    assert seen == [1]


def test_a_layer_that_is_unfrozen_later_gets_its_gradient():
    model = bn_mlp()
    first, optimizer = next(model.parameters()), sgd(model)
    sooner.boost(model, optimizer, "O0", methods=[m.Compile(True)])
    for is_trained in (False, False, False, True):
        first.requires_grad_(is_trained)
        model(torch.randn(4, first.shape[1])).square().sum().backward()
        optimizer.step()
    assert first.grad is not None


def test_blocks_that_share_a_cache_train_as_plain_ones_do(compiler):
    model = tied_gpt2(2, **dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0))
    tokens = torch.randint(256, (2, 2, 6))

    def loop(model, optimizer):
        for ids in tokens:
            model(ids, labels=ids, use_cache=True).loss.backward()
            optimizer.step()

    same_as_plain(model, loop, m.Compile("blocks"))
    assert compiler.calls == 2 * 2


def test_a_pin_says_so_if_there_are_no_blocks():
    model = wide_mlp()
    sooner.boost(model, sgd(model), config=pinned(compile="blocks"))
    with pytest.warns(SoonerWarning, match="repeats no block"):
        model(torch.randn(2, 16))


def searching(monkeypatch, compiled=0.5, model=None, **arguments):
    torch.manual_seed(0)
    loop = Loop(model or Checkpointed(), m.Compile(), **arguments)
    return loop.script(monkeypatch.setattr, lambda on: compiled if on else 1.0)


X = torch.randn(4, 8, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("total_steps", "compiled", "kept", "outcome"),
    [
        (100, 0.5, None, "s of compiling would not repay"),
        (10_000, 0.5, True, "the whole pass; an update takes 500 ms, against 1,000; this first"),
        (10_000, 0.99, None, "skipped compile no gain"),
    ],
)
def test_compilation_must_be_able_to_repay(monkeypatch, total_steps, compiled, kept, outcome):
    loop = searching(monkeypatch, compiled, total_steps=total_steps).settle(X)
    assert outcome in loop.report
    assert loop.at_work.get("compile") == kept
    assert any(loop.history) == (total_steps > 100)


@pytest.mark.parametrize(("total_steps", "kept"), [(300, None), (450, "blocks"), (700, True)])
def test_blocks_save_less_than_the_whole_pass_and_so_may_cost_less(monkeypatch, total_steps, kept):
    monkeypatch.setattr(m.Compile, "_ways", lambda _: {True: 60.0, "blocks": 21.0})
    loop = searching(monkeypatch, 0.5, total_steps=total_steps).settle(X)
    assert loop.at_work.get("compile") == kept


def test_without_a_length_it_waits_until_the_run_has_lasted_ten_times_its_cost(monkeypatch):
    loop = searching(monkeypatch).train(X, 260)
    assert 200 < next(index for index, on in enumerate(loop.history) if on) < 240
    assert loop.applied == ["compile"]


@pytest.mark.parametrize("compiled", [0.5, 0.99])
def test_a_second_run_tries_nothing_and_repeats(monkeypatch, compiled):
    searching(monkeypatch, compiled, total_steps=10_000).settle(X)
    second, third = (searching(monkeypatch, 9.0, total_steps=10_000).train(X, 20) for _ in "23")
    assert second.history == [{}] + [{"compile": True} if compiled < 0.9 else {}] * 19
    assert "tried" not in second.report
    assert_same(weights_of(second.model), weights_of(third.model))


def test_retuning_ignores_the_stored_timings_and_replaces_them(monkeypatch):
    searching(monkeypatch, total_steps=10_000).settle(X)
    with monkeypatch.context() as patch:
        patch.setenv("SOONER_RETUNE", "1")
        patch.setattr("sooner.hardware.timings._renewed", set())
        assert (
            "this first run tried it" in searching(patch, 2.0, total_steps=10_000).settle(X).report
        )
    assert not any(searching(monkeypatch, total_steps=10_000).train(X, 20).history)


def test_nothing_is_tried_under_deterministic_algorithms(monkeypatch):
    torch.use_deterministic_algorithms(True)
    try:
        loop = searching(monkeypatch, total_steps=10_000).train(X, 20)
    finally:
        torch.use_deterministic_algorithms(False)
    assert not any(loop.history)
    assert "deterministic algorithms" in loop.report


def test_a_compiler_that_fails_is_dropped_with_the_reason(monkeypatch):
    def broken(graph, inputs):
        raise RuntimeError("no C++ compiler")

    monkeypatch.setattr(torch, "compile", lambda f, **options: REAL_COMPILE(f, backend=broken))
    loop = searching(monkeypatch, total_steps=10_000).train(X, 30)
    assert "skipped compile it made a pass fail (BackendCompilerFailed" in loop.report
    assert (loop.run.updates, loop.tuner.is_settled) == (30, True)
