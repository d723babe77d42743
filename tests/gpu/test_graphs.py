"""A loop whose passes are CUDA graphs ends where the plain loop does."""

import copy
import random

import pytest
import torch
from contract import batch
from networks import Hybrid
from support import random_states, sgd, weights_of
from torch import nn

import sooner
from benchmarks.gpu.workloads import gpt2
from sooner import methods as m


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout(0.2))
        self.policy, self.value, self.temperature = nn.Linear(16, 3), nn.Linear(16, 1), 1.0

    def forward(self, x, shift=0.0):
        hidden = self.body(x) + shift
        logits = self.policy(hidden) / self.temperature
        return {"logits": logits, "value": self.value(hidden), "action": logits.argmax(1)}


def loss_of(output):
    return output["logits"].square().mean() + output["value"].sin().mean()


def usual(model, x, index):
    loss_of(output := model(x)).backward()
    return output


def two_passes(model, x, index):
    (loss_of(model(x)) * loss_of(model(x + 1))).backward()


def retained(model, x, index):
    (first := model(x))["logits"].sum().backward(retain_graph=True)
    loss_of(model(x * 2)).backward()
    first["value"].sum().backward()


def one_output(model, x, index):
    model(x)["logits" if index > 4 else "value"].sum().backward()


def other_calls(model, x, index):
    loss_of(model(x[: 5 if index == 6 else 8], shift=float(index == 9))).backward()


def edited_model(model, x, index):
    edits = {
        4: lambda: setattr(model, "temperature", 2.0),
        6: lambda: setattr(model.policy.bias, "data", model.policy.bias.data + 1),
        8: lambda: model.body[1].eval(),
        10: lambda: model.value.bias.register_hook(torch.neg),
    }
    edits.get(index, int)()
    return usual(model, x, index)


def own_autocast(model, x, index):
    with torch.autocast("cuda", torch.bfloat16):
        loss = loss_of(model(x))
    loss.backward()


def trained(model, step, *, has_graphs):
    """All that the loop can see, and the run. Gradients add up over two steps."""
    torch.manual_seed(0), random.seed(0)
    model, seen = copy.deepcopy(model).cuda(), []
    optimizer = sgd(model, weight_decay=0.1)
    run = has_graphs and sooner.boost(model, optimizer, "O0", methods=[m.CudaGraphs("untimed")])
    for index, x in enumerate(torch.randn(12, 8, 8, device="cuda")):
        seen.append(step(model, x, index))
        if index % 2:
            optimizer.step()
            optimizer.zero_grad()
    return [seen, weights_of(model), torch.rand(3, device="cuda")], random_states()[:2], run


def assert_like_plain(model, step):
    (*expected, _), (*actual, run) = (trained(model, step, has_graphs=on) for on in (False, True))
    torch.testing.assert_close(actual[0], expected[0], atol=1e-4, rtol=1e-3)
    assert actual[1] == expected[1]
    return run


@pytest.fixture
def replays(monkeypatch):
    found, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: found.append(replay(graph)))
    return found


@pytest.mark.parametrize(
    "step", [usual, two_passes, retained, one_output, other_calls, edited_model, own_autocast]
)
def test_whatever_the_loop_does(step, replays):
    assert assert_like_plain(Agent(), step).applied == ["cuda_graphs"]
    assert len(replays) >= 14


class Awkward(Agent):
    def __init__(self, habit):
        super().__init__()
        self.habit, self.calls = habit, 0

    def forward(self, x):
        output = super().forward(x)
        return output | {"value": output["value"] * self.habit(self, x)}


@pytest.mark.parametrize(
    ("habit", "reason"),
    [
        (lambda model, x: x.sum().item(), "the capture failed"),
        (lambda model, x: random.random(), "random numbers on the host"),
        (lambda model, x: float(torch.rand(())), "random numbers on the host"),
        (lambda model, x: vars(model).update(calls=model.calls + 1) or model.calls, "attribute"),
        (lambda model, x: x.new_ones(()).requires_grad_(), "neither an input nor a weight"),
    ],
    ids=["waits", "random", "rand", "counts", "leaf"],
)
def test_a_capture_that_fails_leaves_model_buffers_and_generators_as_they_were(habit, reason):
    run = assert_like_plain(Awkward(habit), usual)
    assert (run.applied, reason in run.report()) == ([], True)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_a_step_of_safe_is_a_few_launches(simulation, precision):
    def train(**asked):
        torch.manual_seed(0)
        model, (x, y) = Hybrid(16).cuda(), batch(0)
        config = {name: {"use": "untimed"} for name in (precision, *asked)}
        run = sooner.boost(model, optimizer := sgd(model), config=config)
        for _ in range(14):
            with simulation.watching() as seen:
                nn.functional.cross_entropy(model(x), y).backward()
                optimizer.step()
                optimizer.zero_grad()
        assert config.keys() <= set(run.applied)
        return weights_of(model), seen

    (expected, eager), (actual, graphed) = train(), train(cuda_graphs=True)
    torch.testing.assert_close(actual, expected)
    assert (graphed.launches["graph"], graphed.waits) == (2, {})
    assert graphed.launches.total() < 25 < eager.launches.total() / 5


def test_a_hugging_face_model(replays):
    workload = gpt2(toy=True)
    tokens = workload.batches[0][0]["input_ids"].cuda()

    def step(model, x, index):
        (output := model(input_ids=tokens, labels=tokens)).loss.backward()
        return output.logits

    assert "applied  cuda_graphs" in assert_like_plain(workload.model, step).report()
    assert replays
