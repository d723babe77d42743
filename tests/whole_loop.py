"""A job with all that real loops have around a step, and nodes that come and go. Also a script.

It validates with an all-reduce, unfreezes a layer, adds a group and replaces its scheduler.
"""

import contextlib
import json
import os
import signal
import sys
import time
from collections import defaultdict
from pathlib import Path

import chaos
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import parameters_in
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.optim.lr_scheduler import CosineAnnealingLR, ReduceLROnPlateau, StepLR
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from sooner import ft
from sooner.ft import cluster
from sooner.ft.launching import rendezvous
from sooner.ft.loop import records, recovery

SAMPLES, GLOBAL_BATCH = 96, 24
STEPS_AN_EPOCH = SAMPLES // GLOBAL_BATCH


class Table(Dataset):
    def __init__(self, noise):
        self.rows = torch.randn(SAMPLES, 11, generator=torch.Generator().manual_seed(0))
        self.noise = noise

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return self.rows[index, :8] + self.noise * torch.randn(()), self.rows[index, 8:], index


class Shard(IterableDataset):
    def __init__(self, table, rank, size):
        self.table, self.indices, self.taken = table, range(rank, SAMPLES, size), 0

    def __iter__(self):
        while self.taken < len(self.indices):
            self.taken += 1
            yield self.table[self.indices[self.taken - 1]]
        self.taken = 0

    def state_dict(self):
        return {"taken": self.taken}

    def load_state_dict(self, state):
        self.taken = state["taken"]


class Saboteur(chaos.Saboteur):
    wants_out = False

    def break_out(self):
        self.wants_out = True

    def long_sigterm(self):
        self.sigterm()
        self.hang()

    def lose_node(self):
        for pid in (int(os.environ["NODE"]), os.getppid(), os.getpid()):
            os.kill(pid, signal.SIGKILL)

    def silence_node(self):
        """As when its cable is pulled: no socket closes. `run_on_nodes` ends it later."""
        pids = (int(os.environ["NODE"]), os.getppid(), os.getpid())
        (self.folder / f"silent-{os.getpid()}").write_text(" ".join(map(str, pids)))
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)

    def drain_node(self):
        os.kill(int(os.environ["NODE"]), signal.SIGTERM)
        while not cluster.current.stop.number:
            time.sleep(0.01)

    def add_node(self):
        """`run_on_nodes` starts it. The wait ties its coming to this step."""
        while not cluster.current.is_outdated:
            time.sleep(0.01)


def _note(folder, **facts):
    with (folder / "trace").open("a") as file:
        file.write(json.dumps(facts) + "\n")


def _build(plan, rank, size):
    noisy = plan.get("noisy", False)
    torch.manual_seed(0)
    middle = [nn.BatchNorm1d(16), nn.Dropout(0.2)] if noisy else []
    model = nn.Sequential(nn.Linear(8, 16), *middle, nn.Tanh(), nn.Linear(16, 13), nn.Linear(13, 3))
    if replicas := plan.get("mesh_replicas"):
        shape, names = (replicas, size // replicas), ("replicate", "shard")
        fully_shard(model, mesh=init_device_mesh("cpu", shape, mesh_dim_names=names))
    torch.manual_seed(rank)
    model[0].requires_grad_("unfreeze" not in plan)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.01)
    table, batch = Table(0.1 * noisy), plan.get("batch", GLOBAL_BATCH // size)
    if plan.get("stream"):
        return model, optimizer, DataLoader(Shard(table, rank, size), batch)
    return model, optimizer, DataLoader(table, batch, sampler=DistributedSampler(table))


def train(folder, plan):
    torch.set_num_threads(1)
    saboteur = Saboteur(folder, plan.get("faults", []), dist.get_rank())
    model, optimizer, loader = _build(plan, dist.get_rank(), dist.get_world_size())
    saboteur.model, saboteur.optimizer = model, optimizer
    with (folder / f"pids-{dist.get_rank()}").open("a") as file:
        print(os.getpid(), file=file)
    state = {"scheduler": CosineAnnealingLR(optimizer, 200)}
    if "plateau" in plan:
        state = {"plateau": ReduceLROnPlateau(optimizer, "max", 0.8, patience=0)}
    for owner, name, phase in (
        (records.Record, "exchange", "commit"),
        (recovery.Recovery, "run", "recovery"),
    ):
        saboteur.before(owner, name, phase)
    optimizer.register_step_post_hook(lambda *_: saboteur.at("update") and None)
    job = ft.Job(
        model, optimizer, loader, state=state, dir=folder / "checkpoints", **plan.get("job", {})
    )
    unfreeze_step, unfreeze_place = plan.get("unfreeze", (None, None))

    def rearrange(place):
        if (step.index, place) == (unfreeze_step, unfreeze_place):
            model[0].requires_grad_(True)
            optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.003})
            job.state["scheduler"] = StepLR(optimizer, 3, 0.9)

    def validate(place):
        if place == plan.get("validation", "outside"):
            saboteur.at("validation")
            dist.all_reduce(score := torch.tensor([job.step % 3.0]))
            saboteur.at("validated")
            if "plateau" in plan:
                job.state["plateau"].step(score.item() / job.world_size)

    for step in job.steps(plan.get("steps", 12)):
        saboteur.step, saboteur.rank = step.index, job.rank
        rearrange("top")
        with step:
            for x, y, _ in step.batches:
                factor, output = saboteur.at("forward"), model(x)
                output.register_hook(lambda _: saboteur.at("backward") and None)
                (F.mse_loss(output, y) * factor).backward()
            _note(
                folder,
                step=step.index,
                group=[plan.get("launch_number"), cluster.current.generation, job.world_size],
                samples=[int(index) for batch in step.batches for index in batch[2]],
            )
            time.sleep(plan.get("pause", 0))
            if step.commit(clip_norm=1.0):
                _note(folder, committed=job.step, size=job.world_size, time=time.time())
                saboteur.at("tail")
                if "scheduler" in job.state:
                    job.state["scheduler"].step()
                rearrange("tail")
                validate("inside")
        if step.committed:
            validate("outside")
        if saboteur.wants_out:
            return
    result = {"weights": parameters_in(model), "buffers": dict(model.named_buffers())}
    rates = [group["lr"] for group in optimizer.param_groups]
    torch.save({**result, "rates": rates}, folder / f"result-{job.rank}.pt")


def run(folder, size=3, **plan):
    return chaos.run(folder, size, main=train, **plan)


def trace(folder, key):
    path = folder / "trace"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [entry for entry in map(json.loads, lines) if key in entry]


def highest_commit(folder):
    return max((entry["committed"] for entry in trace(folder, "committed")), default=0)


def assert_each_sample_once_an_epoch(folder, steps):
    attempts = defaultdict(set)
    for entry in trace(folder, "samples"):
        attempts[entry["step"], *entry["group"]].add(tuple(entry["samples"]))
    batches = defaultdict(set)
    for (step, *_, size), shares in attempts.items():
        if len(shares) == size:
            batches[step].add(tuple(sorted(sample for share in shares for sample in share)))
    for first in range(0, steps - STEPS_AN_EPOCH + 1, STEPS_AN_EPOCH):
        epoch = [batch for step in range(first, first + STEPS_AN_EPOCH) for batch in batches[step]]
        assert sorted(sample for batch in epoch for sample in batch) == list(range(SAMPLES))


def _node(folder, plan, number, size, port):
    """One worker, which stands for its torchrun too."""
    chaos.become_worker(folder, number, size, port)
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", GROUP_WORLD_SIZE=str(size))
    os.environ["NODE"] = str(os.getpid())
    agent = rendezvous.Agent(os.getpid(), plan.get("least", 1), 9, ("127.0.0.1", port), "job")
    rendezvous.elastic_agent = lambda: agent
    chaos.launch(folder, plan, train)


def _silent(folder):
    return [int(pid) for path in folder.glob("silent-*") for pid in path.read_text().split()]


def run_on_nodes(folder, size, **plan):
    """As under `--nnodes MIN:MAX`. Each fault "add_node" starts one more."""
    folder.mkdir(exist_ok=True)
    store, nodes = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False), []
    additions = [i for i, f in enumerate(plan.get("faults", [])) if f["kind"] == "add_node"]
    deadline = time.monotonic() + plan.get("patience", 90)
    try:
        while not nodes or any(n.is_alive() and n.pid not in _silent(folder) for n in nodes):
            assert time.monotonic() < deadline, chaos.Outcome(folder, size).stderr()
            if len(nodes) < size + sum((folder / f"fault-{i}-0").exists() for i in additions):
                arguments = (folder, plan, len(nodes), size, store.port)
                nodes.append(chaos.quick_processes().Process(target=_node, args=arguments))
                nodes[-1].start()
            time.sleep(0.02)
    finally:
        for pid in _silent(folder):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for node in nodes:
            node.kill()
            node.join()
    stayed = [node.exitcode for node in nodes if node.exitcode not in (-9, 143)]
    return chaos.Outcome(folder, len(stayed), stayed)


if __name__ == "__main__":
    chaos.launch(Path(sys.argv[1]), json.loads(sys.argv[2]), train)
