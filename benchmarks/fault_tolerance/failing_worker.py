"""One worker of the suites `failures` and `lost_node`: under sooner, DDP with restarts, or torchft.

It appends its process id to FOLDER/pid-RANK, and each committed step to FOLDER/commits-RANK.
"""

import os
import sys
import time
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from sooner import ft
from sooner.demo.resnet import ResNet
from sooner.demo.training import make_optimizer, to_inputs

WORKERS, BATCH_SIZE, CHECKPOINT_EVERY = int(os.environ.get("NODES", 4)), 8, 20
# After which both sooner and torchft give a node up. Their defaults are 2 s and 5 s.
SILENCE_SECONDS = 0.5
_ENDLESS = 10**9


def build(images: Path, rank: int) -> tuple[nn.Module, torch.optim.Optimizer, DataLoader[Any]]:
    data = TensorDataset(*torch.load(images, weights_only=True, mmap=True)["train"])
    torch.manual_seed(0)
    model = ResNet()
    size = dist.get_world_size() if dist.is_initialized() else WORKERS
    loader = DataLoader(data, BATCH_SIZE, sampler=DistributedSampler(data, size, rank))
    return model, make_optimizer(model, 0.02), loader


def backward(model: nn.Module, batch: Any) -> None:
    F.cross_entropy(model(to_inputs(batch[0])), batch[1]).backward()


def _cycle(loader: DataLoader[Any]) -> Iterator[Any]:
    while True:
        yield from loader


def _append(path: Path, *fields: Any) -> None:
    with path.open("a") as file:
        file.write(" ".join(map(str, fields)) + "\n")


def _with_sooner(folder: Path, images: Path, rank: int) -> None:
    def main() -> None:
        _append(folder / f"pid-{rank}", os.getpid())
        job = ft.Job(*build(images, dist.get_rank()), dir=folder / "checkpoints")
        for step in job.steps(_ENDLESS):
            with step:
                for batch in step.batches:
                    backward(job.model, batch)
                if step.commit():
                    _append(folder / f"commits-{rank}", step.index, time.time())

    ft.launch(main, node_timeout=SILENCE_SECONDS)


def _with_restarts(folder: Path, images: Path, rank: int) -> None:
    _append(folder / f"pid-{rank}", os.getpid())
    # torchrun's store keeps the dead workers' addresses, so each attempt needs keys of its own.
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    attempt = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=attempt, rank=rank, world_size=WORKERS)
    model, optimizer, loader = build(images, rank)
    first, path = 0, folder / "checkpoint.pt"
    if path.exists():
        first, weights, state = torch.load(path, weights_only=True)
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
    wrapper = DistributedDataParallel(model)
    for index, batch in enumerate(_cycle(loader), first):
        optimizer.zero_grad()
        backward(wrapper, batch)
        optimizer.step()
        _append(folder / f"commits-{rank}", index, time.time())
        if rank == 0 and (index + 1) % CHECKPOINT_EVERY == 0:
            torch.save((index + 1, model.state_dict(), optimizer.state_dict()), folder / "partial")
            os.replace(folder / "partial", path)


def _with_torchft(folder: Path, images: Path, rank: int) -> None:
    import torchft
    from torchft.checkpointing.pg_transport import PGTransport

    _append(folder / f"pid-{rank}", os.getpid())
    model, optimizer, loader = build(images, rank)

    def load(state: dict[str, Any]) -> None:
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    timeout = timedelta(seconds=2)
    store = dist.TCPStore("localhost", 0, is_master=True, wait_for_workers=False)
    group = torchft.ProcessGroupGloo(timeout)
    manager = torchft.Manager(
        *(group, load, lambda: {"model": model.state_dict(), "optimizer": optimizer.state_dict()}),
        min_replica_size=1,
        timeout=timeout,
        rank=0,
        world_size=1,
        store_addr="localhost",
        store_port=store.port,
        replica_id=str(rank),
        hostname="localhost",
        checkpoint_transport=PGTransport(group, timeout, torch.device("cpu")),
    )
    for batch in _cycle(loader):
        manager.start_quorum()
        optimizer.zero_grad()
        backward(model, batch)
        # Not through torchft's DDP, whose hook asserts that the all-reduce has succeeded.
        gradients = [p.grad for p in model.parameters()]
        flat = parameters_to_vector(gradients)
        manager.allreduce(flat).wait()
        vector_to_parameters(flat, gradients)
        if manager.should_commit():
            optimizer.step()
            if manager.is_participating():
                _append(folder / f"commits-{rank}", manager.current_step() - 1, time.time())


ARMS = {"sooner": _with_sooner, "restarts": _with_restarts, "torchft": _with_torchft}

if __name__ == "__main__":
    ARMS[sys.argv[1]](
        Path(sys.argv[2]), Path(sys.argv[3]), int(os.environ.get("NODE") or os.environ["RANK"])
    )
