"""Dry runs leave no trace, in the model or around it."""

import collections
import copy
import random
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import assert_same, random_states, sgd, weights_of
from torch import nn

import sooner
from sooner import methods as m

COLLECTED, WORK = [], []
# A pin must act in the first pass, so a copy of the model is run before it.
PINS = {"fused_optimizer": {"use": "fused"}}


def reason(run):
    return " ".join(run.report().split())


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.first, self.second, self.function = nn.Linear(16, 16), nn.Linear(16, 4), function

    def forward(self, x):
        return self.function(self, x)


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


def test_dry_runs_leave_no_trace():
    model = Stateful()
    inputs = (torch.randn(16, 8), torch.arange(16) % 10)
    model.body[0].weight.grad = gradient = torch.ones(8, 8)
    hook_calls = []
    model.body[0].weight.register_hook(hook_calls.append)
    weights, states, given = weights_of(model), random_states(), copy.deepcopy(inputs)
    own_state = model.generator.get_state()
    run = sooner.boost(model, sgd(model), methods=[m.GradientFreezing(2)], example=inputs)
    assert "dry run of the model failed" not in reason(run)
    assert "pending" not in reason(run)
    assert_same((weights_of(model), inputs), (weights, given))
    assert_same(model.generator.get_state(), own_state)
    assert random_states() == states
    assert (model.calls, model.log, hook_calls) == (0, [], [])
    assert all(module.training for module in model.modules())
    assert model.body[0].weight.grad is gradient
    assert gradient.eq(1).all()
    assert sum(p.grad is not None for p in model.parameters()) == 1


def test_dry_runs_spare_input_objects_and_graphs_outside_the_model():
    class Graph:
        def __init__(self):
            self.features, self.visits = torch.ones(4, 16), []

    def forward(self, graph):
        graph.visits.append(1)
        graph.features = self.first(graph.features) * self.gain
        return self.second(graph.features)

    model, graph, source = Function(forward), Graph(), torch.ones((), requires_grad=True)
    model.gain = source.exp()
    run = sooner.boost(model, sgd(model), config=PINS)
    output = model(graph)
    assert (graph.visits, source.grad) == ([1], None)
    assert "dry run of the model failed" not in reason(run)
    output.sum().backward()
    assert source.grad != 0


@pytest.mark.parametrize("config", [None, PINS])
def test_containers_objects_and_hooks_see_real_passes_alone(config):
    COLLECTED.clear()

    def forward(self, x):
        self.bank.append(x)
        self.counts["seen"] += len(x)
        self.tally.update(["pass"])
        self.names.add(len(self.bank))
        self.nested["inner"][0].append(1)
        self.meter.count += 1
        assert sys.stdout is stream
        return self.second(self.first(x))

    model, in_closure, stream = Function(forward), {}, sys.stdout
    model.bank, model.counts = collections.deque(maxlen=9), collections.defaultdict(int)
    model.tally, model.names = collections.Counter(["pass"]), set()
    model.nested, model.meter = {"inner": ([],)}, types.SimpleNamespace(count=0)
    model.first.register_forward_hook(lambda *_: COLLECTED.append(1))
    model.first.register_forward_hook(lambda *_: in_closure.update({len(in_closure): 1}))
    sooner.boost(model, sgd(model), config=config)
    model(torch.randn(4, 16))
    assert (len(model.bank), model.counts, model.tally) == (1, {"seen": 4}, {"pass": 2})
    assert (model.names, model.nested, model.meter.count) == ({1}, {"inner": ([1],)}, 1)
    assert (COLLECTED, in_closure) == ([1], {0: 1})


def test_what_another_thread_does_during_a_dry_run_stays_done():
    drawn, shared = [], []

    def elsewhere():
        drawn.append((torch.rand(()).item(), random.random()))
        shared.append(1)

    def forward(self, x):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(WORK[0]).result()
        return self.second(self.first(x))

    model, WORK[:] = Function(forward), [elsewhere]
    model.shared = shared
    sooner.boost(model, sgd(model), config=PINS)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(model, torch.ones(4, 16)).result()
    assert shared == [1, 1]
    assert len({number for pair in drawn for number in pair}) == 4
