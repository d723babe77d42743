"""Models on several devices, and loops with choices of their own."""

import copy

import pytest
import simulated
import torch
import torch.nn.functional as F
from contract import Loop, batch, use_cheap_compiler
from scripted import Loop as Scripted
from scripted import wide_mlp
from support import assert_same, pinned, sgd, weights_of
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.data import DataLoader, TensorDataset

import sooner
from sooner import methods as m
from sooner._versions import cuda_matmul_precision, torch_is_at_least
from sooner.errors import SoonerWarning

UNTIMED = {"use": "untimed"}


def train(model, optimizer, x, steps):
    for _ in range(steps):
        (loss := model(x).sin().square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return loss.item()


class Split(nn.Module):
    def __init__(self, first, second):
        super().__init__()
        self.body, self.head, self.second = wide_mlp(16, 32), wide_mlp(32), second
        self.body.to(first), self.head.to(second)

    def forward(self, x):
        return self.head(self.body(x).to(self.second))


@pytest.mark.parametrize("level", ["safe", "fast"])
@pytest.mark.parametrize("devices", [("cuda", "cpu"), ("cpu", "cuda"), ("cuda", "cuda:1")], ids=str)
def test_a_model_on_two_devices(request, devices, level):
    if "cuda:1" in devices and torch.cuda.device_count() < 2:
        request.getfixturevalue("simulation")
    model, x = Split(*devices), torch.randn(8, 16, device=devices[0])
    plain, optimizer = copy.deepcopy(model), torch.optim.AdamW(model.parameters())
    config = {"bfloat16": UNTIMED, "cuda_graphs": UNTIMED}
    run = sooner.boost(model, optimizer, level, total_steps=30, config=config)
    train(model, optimizer, x, 6)
    optimizer.load_state_dict(optimizer.state_dict())
    assert train(model, optimizer, x, 6) < train(plain, sgd(plain), x, 1)
    assert "fused_optimizer" in run.applied
    assert "fail" not in run.report()
    run.remove()
    train(model, optimizer, x, 1)


def test_data_parallel_on_one_gpu_is_looked_through():
    model = wide_mlp().cuda()
    wrapper, optimizer = nn.DataParallel(model, [0]), sgd(model)
    run = sooner.boost(wrapper, optimizer, config={"bfloat16": UNTIMED})
    train(wrapper, optimizer, torch.randn(8, 16, device="cuda"), 3)
    assert "bfloat16" in run.applied


def test_a_replica_for_data_parallel_runs_on_its_own_weights():
    model, x = wide_mlp().cuda(), torch.randn(8, 16, device="cuda")
    sooner.boost(model, optimizer := sgd(model), config={"bfloat16": UNTIMED})
    train(model, optimizer, x, 3)
    (replica,) = nn.parallel.replicate(model, [0], detach=True)
    for layer in replica.modules():
        if isinstance(layer, nn.Linear):
            layer.weight = nn.Parameter(layer.weight * 0)
    assert_same(replica(x), replica[-1].bias.expand(8, -1))


def test_an_optimizer_whose_load_runs_no_hooks_resumes():
    class LikeBitsandbytes(torch.optim.SGD):
        def load_state_dict(self, saved):
            for group, loaded in zip(self.param_groups, saved["param_groups"], strict=True):
                group.update({**loaded, "params": group["params"]})

    def boosted():
        optimizer = LikeBitsandbytes((model := wide_mlp().cuda()).parameters(), 0.01)
        return model, optimizer, sooner.boost(model, optimizer, total_steps=9)

    model, optimizer, _ = boosted()
    train(model, optimizer, torch.randn(8, 16, device="cuda"), 3)
    _, fresh, run = boosted()
    fresh.load_state_dict(optimizer.state_dict())
    assert (run.updates, "sooner" in fresh.param_groups[0]) == (3, False)


@pytest.mark.parametrize("use", ["auto", "untimed", "flash"])
def test_the_models_own_choice_of_attention_kernel_holds(use):
    allowed = set()

    class Noting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is F.scaled_dot_product_attention:
                allowed.add(torch.backends.cuda.flash_sdp_enabled())
            return func(*args, **(kwargs or {}))

    class Careful(nn.Linear):
        def forward(self, x):
            with sdpa_kernel(SDPBackend.MATH):
                return F.scaled_dot_product_attention(*[super().forward(x)] * 3)

    model = Careful(16, 16).cuda()
    sooner.boost(model, optimizer := sgd(model), config={"attention": {"use": use}})
    with Noting():
        train(model, optimizer, torch.randn(2, 2, 4, 16, device="cuda"), 3)
    assert allowed == {False}


@pytest.mark.parametrize("copies_ahead", [False, True])
def test_the_loops_edit_of_a_batch_arrives(copies_ahead):
    loader, model = DataLoader(TensorDataset(torch.ones(32, 16)), 8), wide_mlp().cuda()
    config = {"loader": {"copy_ahead": True}} if copies_ahead else None
    sooner.boost(model, optimizer := sgd(model), loader=loader, config=config)
    for (x,) in loader:
        assert x.is_cuda == copies_ahead
        (x.data if copies_ahead else x.numpy())[:] = 2
        assert x.cuda().mean() == 2
        train(model, optimizer, x.cuda(), 1)


@pytest.mark.parametrize("warm_up", [3, 14])
def test_a_loop_that_captures_its_own_graph(warm_up):
    def trained(is_boosted):
        torch.manual_seed(0)
        model, x = wide_mlp().cuda(), torch.randn(8, 16, device="cuda")
        optimizer, graph = sgd(model), torch.cuda.CUDAGraph()
        is_boosted and sooner.boost(model, optimizer)
        with torch.cuda.stream(torch.cuda.Stream()):
            train(model, optimizer, x, warm_up)
        with torch.cuda.graph(graph):
            model(x).sin().square().mean().backward()
            optimizer.step()
        for _ in range(3):
            graph.replay()
        return weights_of(model)

    with pytest.warns(SoonerWarning, match="captures a CUDA graph of its own"):
        torch.testing.assert_close(trained(True), trained(False))


def test_cudnn_searches_in_updates_and_not_in_evaluation():
    loop, searches = Loop("none"), []
    loop.model.stem.register_forward_hook(
        lambda *_: searches.append(torch.backends.cudnn.benchmark)
    )
    loop.run = sooner.boost(loop.model, loop.optimizer)
    loop.train(range(3))
    with torch.no_grad():
        loop.model.eval()(batch(0, size=3)[0])
    assert searches[-2:] == [True, False]


@pytest.mark.skipif(not torch_is_at_least("2.9"), reason='2.8 has no "ieee" to ask for')
@pytest.mark.parametrize("when", [0, 3])
def test_tf32_gives_way_to_a_user_who_asks_for_ieee(when):
    loop, seen = Loop("none"), []
    loop.model.head.register_forward_hook(lambda *_: seen.append(cuda_matmul_precision()))
    loop.run = sooner.boost(loop.model, loop.optimizer, "O0", methods=[m.TF32("untimed")])
    loop.train(range(when))
    torch.backends.cuda.matmul.fp32_precision = "ieee"
    loop.train(range(3))
    assert ("tf32" in seen[:when], seen[when:]) == (bool(when), ["ieee"] * 3)
    assert "you have asked torch for full float32" in loop.run.report()


def test_by_default_none_of_our_own_code_for_cuda_is_on(simulation):
    simulation.settings.capability = (7, 5)
    loop = Loop("none")
    loop.run = sooner.boost(loop.model, loop.optimizer, total_steps=100_000)
    assert set(loop.train(range(3)).run.applied) == {"cudnn_autotune", "fused_optimizer"}


@pytest.mark.skipif(bool(simulated.KIND), reason="the simulated device has no recurrent layers")
@pytest.mark.parametrize("choice", [True, "untimed"])
def test_an_rnn_never_runs_in_float16(choice):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.before, self.rnn, self.after = wide_mlp(16, 32), nn.LSTM(32, 32), wide_mlp(32)

        def forward(self, x):
            states = self.rnn(self.before(x))[0]
            seen.append(states.dtype)
            return self.after(states)

    model, seen = Recurrent().cuda(), []
    run = sooner.boost(model, optimizer := sgd(model), config=pinned(bfloat16=choice))
    train(model, optimizer, torch.randn(5, 4, 16, device="cuda"), 3)
    assert (run.applied, seen[-1]) == (["bfloat16"], torch.float32)


@pytest.mark.parametrize(
    "build", [sgd, lambda model: torch.optim.RMSprop(model.parameters(), 1e-4)]
)
def test_an_overflow_in_float16_never_reaches_the_weights(build):
    model = nn.Sequential(*(layer for layer in wide_mlp() if isinstance(layer, nn.Linear))).cuda()
    x = torch.randn(8, 16, device="cuda")
    run = sooner.boost(model, optimizer := build(model), config={"float16": UNTIMED})
    train(model, optimizer, x, 3)
    assert "float16" in run.applied
    train(model, optimizer, x * 1e7, 1)
    train(model, optimizer, x, 2)
    assert all(weight.isfinite().all() for weight in model.parameters())
    assert "a number left its range" in run.report()


@pytest.mark.parametrize(("length", "start"), [(200, 13), (None, 88)])
def test_compilation_is_tried_once_it_can_repay_and_in_the_chosen_precision(
    monkeypatch, length, start
):
    """About 22 s of compiling, and updates of 1 s. A CPU would ask for 220 of them."""
    use_cheap_compiler(monkeypatch.setattr)
    loop = Scripted(wide_mlp().cuda(), m.Bfloat16("untimed"), m.Compile(), total_steps=length)
    loop.script(monkeypatch.setattr, lambda on: 0.5 if "compile" in on else 1.0)
    history = loop.train(torch.randn(8, 16, device="cuda"), start + 5).history
    compiled = [index for index, on in enumerate(history) if "compile" in on]
    assert compiled[0] == pytest.approx(start, abs=4)
    assert all("bfloat16" in history[index] for index in compiled)


def test_a_device_without_events_is_timed_by_the_hosts_clock(monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("cuda backend doesn't support events.")

    monkeypatch.setattr(torch, "Event", refuse)
    model = wide_mlp().cuda()
    run = sooner.boost(model, optimizer := sgd(model), config={"bfloat16": UNTIMED})
    train(model, optimizer, torch.randn(8, 16, device="cuda"), 34)
    assert "bfloat16" in run.applied
