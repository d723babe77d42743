"""What `ft.Job` costs while nothing fails, beside DDP, and its healing beside a bare broadcast."""

import itertools
import statistics

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from benchmarks.fault_tolerance.failing_worker import WORKERS, backward, build
from benchmarks.harness import Options, Results
from benchmarks.ranks import on_ranks, timed
from sooner import ft
from sooner.demo.training import make_optimizer
from sooner.ft.checkpoints.packing import broadcast_state
from sooner.ft.cluster import Cluster
from sooner.ft.loop.replica import Replica

_ROUNDS, _STEPS_A_ROUND = 50, 2
# With momentum, 500 MB.
_LAYERS, _WIDTH = 60, 1021


def _overhead(options: Options) -> dict[str, float]:
    model, optimizer, loader = build(options.images, dist.get_rank())
    wrapper, batches = DistributedDataParallel(model), iter(loader)
    job = ft.Job(*build(options.images, dist.get_rank()))
    steps = job.steps(10**6)

    def with_ddp() -> None:
        for batch in itertools.islice(batches, _STEPS_A_ROUND):
            optimizer.zero_grad()
            backward(wrapper, batch)
            optimizer.step()

    def with_job() -> None:
        for step in itertools.islice(steps, _STEPS_A_ROUND):
            with step:
                backward(job.model, step.batches[0])
                step.commit()

    rounds = [
        (timed(with_ddp), timed(with_job)) for _ in range(2 if options.quick else 1 + _ROUNDS)
    ][1:]
    ddp, own = (statistics.median(times) / _STEPS_A_ROUND for times in zip(*rounds, strict=True))
    return {"ddp_seconds": ddp, "job_seconds": own}


def _healing(quick: bool) -> dict[str, float]:
    model = nn.Sequential(*(nn.Linear(_WIDTH, _WIDTH) for _ in range(2 if quick else _LAYERS)))
    optimizer = make_optimizer(model, 0.01)
    model(torch.ones(1, _WIDTH)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    replica, collectives = Replica(model, optimizer, {}), Cluster().collectives()
    flat = torch.ones(2 * sum(p.numel() for p in model.parameters()))

    def heal() -> None:
        """With the checksums that a recovery takes before and after."""
        replica.checksum()
        state = replica.state() if collectives.rank == 0 else None
        if state := broadcast_state(collectives, 0, state, keeps=collectives.rank == 1):
            replica.load(state)
            replica.checksum()

    rounds = [(timed(heal), timed(lambda: dist.broadcast(flat, 0))) for _ in range(3)]
    healing, bare = map(statistics.median, zip(*rounds, strict=True))
    return {"bytes": flat.nbytes, "healing_seconds": healing, "broadcast_seconds": bare}


def _measure(options: Options) -> dict[str, float]:
    return _overhead(options) | _healing(options.quick)


def run(results: Results, options: Options) -> str:
    found = results.measure("commit", on_ranks, WORKERS, _measure, options)[0]
    ddp, job = found["ddp_seconds"], found["job_seconds"]
    healing, bare = found["healing_seconds"], found["broadcast_seconds"]
    return (
        f"A step takes {job * 1e3:.0f} ms, and {ddp * 1e3:.0f} in DDP ({job / ddp - 1:+.1%}).\n"
        f"Healing {found['bytes'] / 1e6:.0f} MB takes {healing:.2f} s, and a bare broadcast "
        f"{bare:.2f} s ({healing / bare:.1f}×)."
    )
