"""Gradients under DDP when the runtime averages them: what is sent, and that the mean is right."""

import copy
import io
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from networks import Checkpointed
from support import accumulating, assert_same, error_of, manual, on_ranks, parameters_in, sgd
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import sooner
from sooner import methods as m
from sooner.errors import SoonerWarning

_WRITTEN = Path("/proc/self/io")
_WIDTH, _LAYERS = 256, 12


def _bytes_written():
    """By this process, to files and sockets, whichever part of torch sent them."""
    return int(_WRITTEN.read_text().split("wchar:")[1].split()[0])


def _measure_traffic(rank):
    def calls(count, **options):
        model = nn.Sequential(*(nn.Linear(_WIDTH, _WIDTH) for _ in range(_LAYERS)))
        optimizer, wrapper, seen = sgd(model), DistributedDataParallel(model), []
        sooner.boost(model, optimizer, "O0", **options)
        for _ in range(count):
            before, start = parameters_in(model), _bytes_written()
            wrapper(torch.randn(2, _WIDTH)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            dist.barrier()
            moved = [not p.equal(before[name]) for name, p in model.named_parameters()]
            sizes = [p.numel() for p in model.parameters()]
            share = sum(size * is_moved for size, is_moved in zip(sizes, moved, strict=True)) / sum(
                sizes
            )
            seen.append((share, _bytes_written() - start))
        return seen

    return {
        "plain": calls(3),
        "freezing": calls(7, methods=[m.GradientFreezing(3, 0, 0.3)]),
        "accumulation": calls(9, config=accumulating(3)),
    }


@pytest.mark.skipif(not _WRITTEN.exists(), reason="the kernel does not count written bytes")
def test_only_trained_gradients_are_sent_and_only_once_an_update(tmp_path):
    traffic = on_ranks(_measure_traffic, 2, tmp_path)[0]
    full = traffic["plain"][-1][1]
    assert full > 4 * _LAYERS * _WIDTH**2
    assert len({share for share, _ in traffic["freezing"]}) == 3
    assert [share for share, _ in traffic["accumulation"]] == [0, 0, 1] * 3
    for share, sent in traffic["freezing"][1:] + traffic["accumulation"][1:]:
        assert sent / full == pytest.approx(share, abs=0.01)


class Awkward(nn.Module):
    """Has a layer that only one rank uses, one that none uses, and one used in two checkpoints."""

    def __init__(self):
        super().__init__()
        self.first, self.rare, self.never, self.shared = (nn.Linear(8, 8) for _ in range(4))

    def forward(self, x, rank):
        x = self.rare(self.first(x)) if rank else self.first(x)
        for _ in range(2):
            x = checkpoint(self.shared, x.tanh(), use_reentrant=True)
        return {"output": x}


def _inputs(index, rank):
    return torch.randn(4, 8, generator=torch.Generator().manual_seed(10 * index + rank))


def _awkward_loss(network, index, rank):
    """Two passes, and a gradient that does not reach the weights, before one backward pass."""
    outputs = [network(_inputs(index + shift, rank), rank)["output"] for shift in (0, 50)]
    return (outputs[0] * outputs[1]).mean()


def _odd_loops(rank):
    results = {}
    for name, config in (
        ("split", {"common": {"gradient_split_groups": [2, 6]}}),
        ("window", accumulating(4)),
    ):
        torch.manual_seed(0)
        model = Awkward()
        optimizer, wrapper = sgd(model, weight_decay=0.1), DistributedDataParallel(model)
        run = sooner.boost(wrapper, optimizer, "O0", config=config)
        real, sizes = dist.all_reduce, []
        dist.all_reduce = lambda t, real=real, sizes=sizes, **o: (
            sizes.append(len(t)) or real(t, **o)
        )
        for index in range(3):
            if rank == 0:  # a look at the bare model, on one rank
                model(_inputs(0, 0), 0)["output"].sum().backward()
                optimizer.zero_grad()
            with wrapper.no_sync():
                _awkward_loss(wrapper, index + 5, rank).backward()
            _awkward_loss(wrapper, index, rank).backward()
            optimizer.step()
            optimizer.zero_grad()
        saved = [copy.deepcopy(optimizer.state_dict())]
        run.flush()
        dist.all_reduce = real
        results[name] = parameters_in(model), sorted(set(sizes))
    dist.broadcast_object_list(saved)
    if rank:
        with pytest.warns(SoonerWarning, match="mid-window on rank 0"):
            optimizer.load_state_dict(saved[0])

    file = io.BytesIO()
    torch.save(wrapper, file)
    assert b"sooner" not in file.getvalue()
    file.seek(0)
    for duplicate in (copy.deepcopy(wrapper), torch.load(file, weights_only=False)):
        assert duplicate._post_forward.__self__ is duplicate

    for name in ("hook", "removed", "compiled", "penalty"):
        torch.manual_seed(0)
        model = Checkpointed()
        optimizer, wrapper = sgd(model), DistributedDataParallel(model)
        run = sooner.boost(model, optimizer, "O0", methods=[m.GradientFreezing(2, 0, 0.5)])
        if name == "hook":
            wrapper.register_comm_hook(None, allreduce_hook)
        network = torch.compile(wrapper, backend="eager") if name == "compiled" else wrapper
        for index in range(4):
            if name == "removed" and index == 2:
                run.remove()
            x = _inputs(index, rank).requires_grad_(name == "penalty")
            loss = network(x).square().mean()
            if name == "penalty":
                loss = loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        results[name] = parameters_in(model), run.report()
    model = nn.Linear(2, 2)
    wrapper = DistributedDataParallel(model)
    wrapper.register_comm_hook(None, allreduce_hook)
    run = sooner.boost(model, sgd(model), "O0", config=manual(adasum={"device_number": 1}))
    results["adasum"] = error_of(run.attach, wrapper)
    return results


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return on_ranks(_odd_loops, 2, tmp_path_factory.mktemp("exchange"))


@pytest.mark.parametrize("name", ["split", "window"])
def test_unused_shared_and_unsynced_gradients_get_the_true_mean(ranks, name):
    model = Awkward()
    optimizer = sgd(model, weight_decay=0.1)
    for index in range(3):
        losses = [_awkward_loss(model, i, rank) for i in (index, index + 5) for rank in range(2)]
        (sum(losses) / (2 if name == "split" else 6)).backward()
        if name == "split" or index == 2:
            optimizer.step()
            optimizer.zero_grad()
    assert_same(ranks[0][name][0], ranks[1][name][0])
    torch.testing.assert_close(ranks[0][name][0], parameters_in(model))


def test_gradient_split_groups_cut_the_buckets(ranks):
    layer = 8 * 8 + 8 + 2  # with a flag for each of its tensors
    assert ranks[0]["split"][1] == [layer, 2 * layer]


@pytest.mark.parametrize("name", ["hook", "removed", "compiled", "penalty"])
def test_ranks_stay_identical(ranks, name):
    assert_same(ranks[0][name][0], ranks[1][name][0])


def test_a_communication_hook_keeps_ddp_in_charge_and_the_report_says_so(ranks):
    torch.testing.assert_close(ranks[0]["hook"][0], ranks[0]["compiled"][0])
    assert "since DDP has a communication hook" in ranks[0]["hook"][1]
    assert "DDP sends" not in ranks[0]["compiled"][1]
    assert "AdaSum must average gradients in DDP's place" in ranks[1]["adasum"]
