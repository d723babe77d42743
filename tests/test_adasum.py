"""AdaSum: its maths, its recursive halving, and training with it on real workers."""

import copy
import os
import queue
import random
import threading
import warnings
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from contract import batch
from networks import small_resnet
from support import (
    accumulating,
    assert_matches,
    assert_same,
    error_of,
    manual,
    on_ranks,
    parameters_in,
    sgd,
    vectors,
    weights_of,
)
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import sooner
from sooner import methods as m
from sooner.errors import SoonerWarning
from sooner.functional import adasum
from sooner.methods.mindspore.adasum.halving import HalvingPlan

VECTORS = vectors("adasum")


@pytest.mark.parametrize("case", VECTORS["cases"], ids=lambda case: case["name"])
def test_reference_merges(case):
    for name, expected in case["combined"].items():
        assert_matches(adasum([torch.tensor(node[name]) for node in case["deltas"]]), expected)


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e25])
def test_the_merge_scales_with_its_inputs_far_beyond_float32s_squares(scale):
    deltas = torch.randn(5, 70_000) + 0.5
    torch.testing.assert_close(adasum(list(deltas * scale)) / scale, adasum(list(deltas)))


def test_unlike_shapes_are_refused():
    for deltas in ([], [torch.ones(2), torch.ones(1)]):
        with pytest.raises(ValueError, match="one shape"):
            adasum(deltas)


class _Threads:
    """Collectives between threads, for more layouts than processes would have time for."""

    def __init__(self, size):
        self.barrier, self.terms = threading.Barrier(size, timeout=30), {}
        self.mail = {(a, b): queue.Queue() for a in range(size) for b in range(size)}
        self.sent, self.local = defaultdict(int), threading.local()

    def transfer(self, sends, receives):
        for peer, tensor in sends:
            self.mail[self.local.rank, peer].put(tensor.clone())
            self.sent[self.local.rank] += len(tensor)
        for peer, tensor in receives:
            tensor.copy_(self.mail[peer, self.local.rank].get(timeout=30))

    def sum(self, tensor):
        self.terms[self.local.rank] = tensor
        self.barrier.wait()
        total = sum(self.terms[rank] for rank in sorted(self.terms))
        self.barrier.wait()
        return total


@pytest.mark.parametrize("seed", range(25))
def test_halving_equals_the_formula_for_any_number_and_size_of_nodes(seed):
    chance = random.Random(seed)
    nodes, node_size = chance.randint(2, 9), chance.randint(1, 3)
    sizes = [chance.choice([0, 1, 2, 7, 300]) for _ in range(chance.randint(1, 5))]
    deltas, workers = torch.randn(nodes, sum(sizes)) + 0.5, nodes * node_size
    collectives = _Threads(workers)

    def merge(rank):
        collectives.local.rank, flat = rank, deltas[rank // node_size].clone()
        plan = HalvingPlan(rank, workers, node_size, sizes)
        plan.reduce(collectives, flat, torch.empty(len(flat) // (2 * node_size) + 1))
        plan.spread(collectives, flat)
        return flat

    with ThreadPoolExecutor(workers) as pool:
        results = list(pool.map(merge, range(workers)))
    expected = torch.cat([adasum(list(part)) for part in deltas.split(sizes, dim=1)])
    torch.testing.assert_close(results[0], expected)
    assert all(result.equal(results[0]) for result in results)
    # Gathering all nodes' changes would send far more.
    assert sum(collectives.sent.values()) <= 3 * workers * sum(sizes)


class Given(nn.Module):
    """Its gradients are its input."""

    def __init__(self, values):
        super().__init__()
        for name, value in values.items():
            self.register_parameter(name, nn.Parameter(torch.as_tensor(value).clone()))

    def forward(self, gradients):
        return sum((p * torch.as_tensor(gradients[n])).sum() for n, p in self.named_parameters())


def _train_on_vectors(rank):
    (case,) = (
        c for c in VECTORS["training"] if c["world_size"] == torch.distributed.get_world_size()
    )
    model = Given(case["params"])
    optimizer = sgd(model, **{key: case[key] for key in ("lr", "momentum", "weight_decay")})
    wrapper = DistributedDataParallel(model)
    config = manual(adasum={"device_number": case["device_number"]})
    sooner.boost(wrapper, optimizer, "O0", config=config)
    history = []
    for gradients in case["grads"]:
        wrapper(gradients[rank]).backward()
        optimizer.step()
        optimizer.zero_grad()
        history.append(weights_of(model))
    return history


@pytest.mark.parametrize("case", VECTORS["training"], ids=lambda case: case["world_size"])
def test_reference_training(case, tmp_path):
    first, *others = on_ranks(_train_on_vectors, case["world_size"], tmp_path)
    assert_same(others, [first] * len(others))
    for weights, expected in zip(first, case["params_after"], strict=True):
        for name in expected:
            assert_matches(weights[name], expected[name])


def _three_nodes(rank):
    os.environ["LOCAL_WORLD_SIZE"] = "1"
    changes = {
        "equal": torch.tensor([1.0, 2, 3]),
        "orthogonal": torch.eye(3)[rank] * (rank + 1),
        "one_zero": torch.tensor([1.0, 2, 3]) * (rank != 1),
        "all_zero": torch.zeros(3),
        "narrow": torch.tensor([1.0, 2, 3]).bfloat16(),
        "large": torch.full((5_000_000,), 1.0 + rank),
    }
    model = Given({name: torch.zeros_like(change) for name, change in changes.items()})
    optimizer = sgd(model, lr=1.0)
    run = sooner.boost(model, optimizer, "O0", methods=[m.AdaSum()])
    model(changes).backward()
    results = {"unwrapped": error_of(optimizer.step)}
    optimizer.zero_grad()
    DistributedDataParallel(model)(changes).backward()
    optimizer.step()
    results["changes"] = {
        name: (-p.detach()).unique().tolist() for name, p in model.named_parameters()
    }
    results["report"] = run.report()

    def boost(wrapped, level="O0", **options):
        network = nn.Linear(2, 2)
        network = DistributedDataParallel(network) if wrapped else network
        run = sooner.boost(network, sgd(network), level, **options)
        (network if wrapped else DistributedDataParallel(network))(torch.ones(2))
        return run

    for wrapped in (False, True):
        results["divide", wrapped] = error_of(
            boost, wrapped, config=manual(adasum={"device_number": 2})
        )
        results["windows", wrapped] = error_of(boost, wrapped, config=accumulating(2 + rank // 2))
        results["methods", wrapped] = error_of(
            boost, wrapped, config=accumulating(2) if rank else {}
        )
    results["typo"] = error_of(boost, True, "o1" if rank == 1 else "O0")
    del os.environ["LOCAL_WORLD_SIZE"]
    with pytest.warns(SoonerWarning, match="all 3 workers form one node"):
        boost(True, methods=[m.AdaSum()])
    return results


@pytest.fixture(scope="module")
def three_nodes(tmp_path_factory):
    first, *others = on_ranks(_three_nodes, 3, tmp_path_factory.mktemp("three"))
    assert others == [first, first]
    return first


def test_three_nodes(three_nodes):
    expected = {name: [1, 2, 3] for name in ("equal", "orthogonal", "one_zero", "narrow")}
    assert three_nodes["changes"] == {**expected, "all_zero": [0], "large": [2.25]}
    assert "3 nodes of 1" in three_nodes["report"]


@pytest.mark.parametrize("wrapped", [False, True])
def test_every_rank_raises_the_same_error(three_nodes, wrapped):
    assert "world size 3 is no multiple of device_number 2" in three_nodes["divide", wrapped]
    assert "window is 2 on rank 0 and 3 on rank 2" in three_nodes["windows", wrapped]
    assert "list of methods is [] on rank 0" in three_nodes["methods", wrapped]
    assert "Did you mean 'O1'" in three_nodes["typo"]
    assert "run.attach" in three_nodes["unwrapped"]


def _everything(adasum_on, seed=0):
    """O2 with accumulation and LARS. Frozen statistics make a node equal one larger batch."""
    torch.manual_seed(0)
    model = small_resnet()
    optimizer = sooner.LARS(sgd(model, weight_decay=0.01), coefficient=0.1)
    config = manual(
        grad_freeze={"param_groups": 4, "freeze_p": 0.3},
        grad_accumulation={"grad_accumulation_step": 2},
    )
    config["common"] = {"device_number": 2}
    run = sooner.boost(model, optimizer, "O2" if adasum_on else "O1", config=config, seed=seed)
    for module in model.modules():
        module.training = not isinstance(module, nn.BatchNorm2d)
    return model, optimizer, run


def _train_everything(rank):
    model, optimizer, run = _everything(True, seed=rank)
    wrapper, scaler = DistributedDataParallel(model), torch.amp.GradScaler("cpu", 1024.0)
    run.attach(wrapper)

    def call(index, poison=1.0):
        x, y = (part.chunk(4)[rank] for part in batch(index, size=8))
        scaler.scale(F.cross_entropy(wrapper(x), y) * poison).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    for index in range(12):
        if index in (0, 3, 6):
            call(index, poison=torch.inf if rank == index % 4 else 1.0)
        if index == 8:
            saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
        call(index)
    results = {"weights": parameters_in(model), "scale": scaler.get_scale(), "updates": run.updates}
    with warnings.catch_warnings(action="error", category=SoonerWarning):
        model.load_state_dict(saved[0])
        optimizer.load_state_dict(saved[1])
    for index in range(8, 12):
        call(index)
    results["resumed"] = parameters_in(model)
    saved[1]["param_groups"][0]["sooner"]["state"][0]["methods"]["adasum"]["node"][0] ^= 1
    with pytest.warns(SoonerWarning, match="save one for each"):
        optimizer.load_state_dict(saved[1])
    return results


def test_o2_combines_with_accumulation_lars_and_a_scaler_that_overflows_on_one_rank(tmp_path):
    ranks = on_ranks(_train_everything, 4, tmp_path)
    assert_same(ranks[1:], ranks[:1] * 3)
    assert (ranks[0]["updates"], ranks[0]["scale"]) == (6, 1024 / 8)
    assert_same(ranks[0]["resumed"], ranks[0]["weights"])

    nodes = [_everything(False) for _ in range(2)]
    for window in range(6):
        before = parameters_in(nodes[0][0])
        for node, (model, optimizer, _) in enumerate(nodes):
            for index in (2 * window, 2 * window + 1):
                x, y = (part.chunk(2)[node] for part in batch(index, size=8))
                F.cross_entropy(model(x), y).backward()
                optimizer.step()
                optimizer.zero_grad()
        stepped = [parameters_in(model) for model, _, _ in nodes]
        merged = {n: w - adasum([w - after[n] for after in stepped]) for n, w in before.items()}
        for model, _, _ in nodes:
            model.load_state_dict(merged, strict=False)
    torch.testing.assert_close(ranks[0]["weights"], merged, atol=2e-5, rtol=1e-4)


def test_o2_in_a_single_process_runs_as_o1_and_says_so():
    results = []
    for level in ("O1", "O2"):
        torch.manual_seed(0)
        model = small_resnet()
        optimizer = sgd(model)
        with warnings.catch_warnings(record=True, action="always") as caught:
            run = sooner.boost(model, optimizer, level)
        for index in range(5):
            F.cross_entropy(model(batch(index)[0]), batch(index)[1]).backward()
            optimizer.step()
            optimizer.zero_grad()
        results.append(weights_of(model))
    assert_same(*results)
    assert "O2 runs as O1" in str(caught[-1].message)
    assert "O2 runs as O1" in " ".join(run.report().split())
