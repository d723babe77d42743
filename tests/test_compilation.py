"""Compiling by block, and CUDA graphs on a stand-in that reuses its memory as they do."""

import copy

import pytest
import torch
from functorch.compile import make_boxed_func
from networks import Checkpointed, Hybrid, bn_mlp
from scripted import Scripted, wide_mlp
from support import pinned, sgd, weights_of
from torch._dynamo.backends.common import aot_autograd

import sooner
from benchmarks.freezing import tied_gpt2
from benchmarks.models import TransformerBlock
from sooner import methods as m
from sooner.demo.resnet import ResNet
from sooner.errors import SoonerWarning
from sooner.profile.repeats import repeated_blocks
from sooner.profile.sandbox import Inputs
from sooner.profile.trace import trace_forward
from sooner.transforms import cuda_graphs


class Compiler:
    """Counts graphs and their forward calls. In the mode of CUDA graphs it keeps their outputs
    in fixed memory, all of which a forward call spoils."""

    def __init__(self):
        self.graphs = self.calls = 0
        self._real, self._memory = torch.compile, {}

    def __call__(self, function, mode=None, **options):
        backend = aot_autograd(
            fw_compiler=lambda graph, _: self._wrap(graph, mode, is_forward=True),
            bw_compiler=lambda graph, _: self._wrap(graph, mode, is_forward=False),
        )
        return self._real(function, backend=backend, **options)

    def _wrap(self, graph, mode, is_forward):
        self.graphs += is_forward

        def run(*inputs):
            self.calls += is_forward
            outputs = list(graph(*inputs))
            for fixed in self._memory.values() if mode and is_forward else ():
                fixed.fill_(torch.nan)
            for index, output in enumerate(outputs if mode else ()):
                if torch.is_tensor(output) and output.is_floating_point():
                    fixed = self._memory.setdefault((graph, index), output.detach().clone())
                    outputs[index] = fixed.copy_(output.detach()).data
            return outputs

        return make_boxed_func(run)


@pytest.fixture(autouse=True)
def compiler(monkeypatch):
    monkeypatch.setattr(torch, "compile", compiler := Compiler())
    monkeypatch.setattr(cuda_graphs, "can_capture", lambda device: True)
    monkeypatch.setattr(cuda_graphs, "has_cuda_graph_trees", lambda device: False)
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
    choices = {"compile": "blocks", "bfloat16": "products", "attention": "matmul"}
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


@pytest.mark.parametrize(("whole", "kept"), [(0.5, True), (0.9, "blocks")])
def test_blocks_are_tried_first_and_the_quicker_way_stays(whole, kept):
    seconds, method = {None: 1.0, "blocks": 0.7, True: whole}, m.Compile()
    loop = Scripted(
        Checkpointed(), lambda on: seconds[on.get("compile")], method, total_steps=10**6
    ).settle(torch.randn(4, 8))
    assert next(filter(None, loop.history)) == {"compile": "blocks"}
    assert method.kept == kept


def test_replays_spoil_neither_kept_outputs_nor_accumulated_gradients(compiler):
    batches = torch.randn(6, 4, 3)

    def loop(model, optimizer):
        outputs = []
        for index, x in enumerate(batches):
            outputs.append(model(x))
            outputs[-1].square().mean().backward()
            if index % 3 == 2:
                optimizer.step()
                optimizer.zero_grad()
        return outputs

    same_as_plain(bn_mlp(), loop, m.CudaGraphs(True))
    assert (compiler.graphs, compiler.calls) == (1, 6)


@pytest.mark.parametrize("retained", [False, True])
def test_no_replay_overwrites_what_a_backward_pass_still_needs(retained, compiler):
    pairs = torch.randn(2, 2, 4, 16)

    def loop(model, optimizer):
        for first, second in pairs:
            loss = model(first).square().mean()
            if retained:
                loss.backward(retain_graph=True)
            (loss + model(second).mean()).backward()
            optimizer.step()

    same_as_plain(wide_mlp(), loop, m.CudaGraphs(True))
    assert compiler.calls == 2


def test_the_other_methods_fit_into_one_graph(compiler):
    model = Hybrid()
    choices = {"bfloat16": "products", "channels_last": True, "cuda_graphs": "untimed"}
    run = sooner.boost(model, optimizer := sgd(model), config=pinned(**choices))
    steps_on(torch.randn(4, 2, 3, 8, 8))(model, optimizer)
    assert set(run.applied) == set(choices)
    assert compiler.calls >= 4


def test_no_graph_is_made_of_a_model_whose_hook_keeps_a_tensor(compiler):
    model, kept = wide_mlp(), []
    model[2].register_forward_hook(lambda module, args, output: kept.append(output))
    run = sooner.boost(model, sgd(model), "O0", methods=[m.CudaGraphs("untimed")])
    model(torch.randn(2, 16))
    assert "keeps a tensor" in run.report()
    assert compiler.graphs == 0


@pytest.mark.parametrize("change", ["shape", "hook"])
def test_graphs_step_back_from_a_loop_that_changes(change):
    batches = [torch.randn(4 + index * (change == "shape"), 16) for index in range(20)]

    def loop(model, optimizer):
        kept = steps_on(batches[:3])(model, optimizer)
        if change == "hook":
            model[2].register_forward_hook(lambda module, args, output: kept.append(output))
        return kept + steps_on(batches[3:])(model, optimizer)

    run = same_as_plain(wide_mlp(), loop, m.CudaGraphs("untimed"))
    assert run.applied == []
    assert "chang" in run.as_dict()["methods"]["cuda_graphs"]["detail"]


@pytest.mark.parametrize(("graphed", "kept"), [(0.4, "cuda_graphs"), (1.1, "compile")])
def test_graphs_stay_only_if_they_are_quicker_and_then_spare_a_compilation(graphed, kept):
    def seconds(on):
        return graphed if "cuda_graphs" in on else 0.8 if on else 1.0

    loop = Scripted(wide_mlp(), seconds, m.CudaGraphs(), m.Compile(), total_steps=10**6)
    assert loop.settle(torch.randn(4, 16)).applied == [kept]
    assert any("compile" in on for on in loop.history) == (kept == "compile")
