"""Bytes that workers send, as Linux counts them, beside a model that also covers larger jobs."""

import math
import statistics
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import sooner
from benchmarks.harness import Options, Results, table
from benchmarks.ranks import on_ranks
from sooner import methods as m
from sooner.demo.resnet import ResNet
from sooner.demo.training import make_optimizer

_WORKERS, _DEPTHS, _WINDOW = 4, 10, 4
# The calculated cluster: ResNet-50 in float32, on nodes of eight GPUs.
_WEIGHT_BYTES, _COMPUTE_SECONDS, _NODE_SIZE = 102e6, 0.1, 8
_LINK_BYTES_PER_SECOND, _NETWORK_BYTES_PER_SECOND, _LATENCY_SECONDS = 100e9, 12.5e9, 25e-6


def copies_sent(workers: int, node_size: int | None = None) -> float:
    """What a worker sends for an update, in copies of the trained weights.

    With `node_size`, under AdaSum: a node's all-reduce, the halving, and the node's all-gather.
    """
    if node_size is None:
        return 2 * (workers - 1) / workers
    return 3 * (node_size - 1) / node_size + copies_sent(workers // node_size) / node_size


def seconds_of_traffic(workers: int, has_adasum: bool) -> float:
    """With nothing hidden behind the backward pass, and an all-reduce that is a tree of nodes."""
    nodes = workers // _NODE_SIZE
    has_adasum &= nodes > 1
    inside = (3 if has_adasum else 2) * (_NODE_SIZE - 1) / _NODE_SIZE / _LINK_BYTES_PER_SECOND
    across = copies_sent(nodes) / _NETWORK_BYTES_PER_SECOND
    hops, bucket_bytes = 2 * math.log2(nodes), 25 * 2**20
    if has_adasum:  # each level of the halving also sums its dot products over all nodes
        hops, bucket_bytes = hops * (1 + math.log2(nodes)), 2**28
    waiting = math.ceil(_WEIGHT_BYTES / bucket_bytes) * hops * _LATENCY_SECONDS
    return _WEIGHT_BYTES * (inside + across) + waiting


def _bytes_written() -> int:
    return int(Path("/proc/self/io").read_text().split("wchar:")[1].split()[0])


def _updates(methods: list[m.Method], count: int, **options: Any) -> list[dict[str, float]]:
    """For each update after the first two: its bytes, and the share of weights that it trained."""
    model = ResNet()
    optimizer = make_optimizer(model, 0.1)
    run = sooner.boost(model, optimizer, "O0", methods=methods)
    wrapper, updates = DistributedDataParallel(model, **options), []
    total = sum(p.nbytes for p in model.parameters())
    for _ in range(count + 2):
        start, is_done = _bytes_written(), False
        while not is_done:
            optimizer.zero_grad()
            wrapper(torch.randn(2, 3, 32, 32)).square().mean().backward()
            optimizer.step()
            is_done = run.updated
        dist.barrier()
        trained = sum(p.nbytes for p in model.parameters() if p.grad is not None)
        updates.append(
            {"bytes": _bytes_written() - start, "share": trained / total, "weights": total}
        )
    return updates[2:]


def _measure() -> dict[str, Any]:
    return {
        "DDP alone": _updates([], 1),
        f"accumulation over {_WINDOW} calls": _updates([m.Accumulation(_WINDOW)], 1),
        "AdaSum, 4 nodes of 1": _updates([m.AdaSum(1)], 1),
        "AdaSum, 2 nodes of 2": _updates([m.AdaSum(2)], 1),
        "freezing": _updates([m.GradientFreezing(_DEPTHS, 0, 0.2)], _DEPTHS - 1),
    }


def run(results: Results, options: Options) -> str:
    ranks = results.measure("traffic", on_ranks, _WORKERS, _measure)
    rows, full = [], None
    for label, updates in ranks[0].items():
        for index, update in enumerate(updates):
            sent = statistics.fmean(rank[label][index]["bytes"] for rank in ranks)
            node_size = int(label[-1]) if label.startswith("AdaSum") else None
            model = copies_sent(_WORKERS, node_size) * update["share"] * update["weights"]
            full = full or sent
            name = f"{label}, depth {index + 1}" if len(updates) > 1 else label
            ratios = (update["share"], sent / full / update["share"], sent / model)
            rows.append([name, f"{sent / 1e3:,.0f}", *(f"{ratio:.3f}" for ratio in ratios)])
    headings = [
        "Update",
        "kB a worker",
        "Trained share",
        "Over that share of DDP's",
        "Over the model",
    ]
    return f"{table(headings, rows)}\n\nCalculated:\n\n{_calculated()}"


def _calculated() -> str:
    rows = []
    for workers in (8, 64, 1024):
        node_size = _NODE_SIZE if workers > _NODE_SIZE else None
        cases = {
            "averaging": (copies_sent(workers), seconds_of_traffic(workers, False)),
            "AdaSum": (copies_sent(workers, node_size), seconds_of_traffic(workers, True)),
        }
        row: list[Any] = [f"{workers:,}"]
        for copies, seconds in cases.values():
            row += [
                f"{copies * _WEIGHT_BYTES / 1e6:.0f}",
                f"{(_COMPUTE_SECONDS + seconds) * 1e3:.0f}",
            ]
        rows.append(row)
    return table(
        ["Workers", "Averaging: MB a worker", "ms a step", "AdaSum: MB a worker", "ms a step"], rows
    )
