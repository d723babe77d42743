"""A small training job that does itself harm on request. Also a script, for torchrun."""

import contextlib
import gc
import json
import multiprocessing
import os
import random
import signal
import socket
import sys
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import SLOW_IMPORTS, parameters_in, pinned
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import sooner
from sooner import ft
from sooner.demo.resnet import ResNet
from sooner.ft.checkpoints import checkpoint_format
from sooner.ft.loop import records, recovery
from sooner.shards import local

SAMPLES, BATCH = 48, 4
# What saboteurs have wrapped. A process may call `main` many times.
_ORIGINALS = {}


class Noisy(Dataset):
    """Its augmentation draws from all three libraries' generators."""

    def __init__(self, digits=False):
        generator = torch.Generator().manual_seed(0)
        self.images = torch.randn(SAMPLES, 1, 8, 8, generator=generator)
        self.labels = torch.randint(10, (SAMPLES,), generator=generator)
        if digits:
            self.images, self.labels = torch.load(digits, weights_only=True)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        noise = torch.randn(()) + np.random.rand() + random.random()
        return self.images[index] + 0.1 * noise, self.labels[index], index


def fault(rank, step, phase, kind="kill", times=1):
    return {"rank": rank, "step": step, "phase": phase, "kind": kind, "times": times}


class Saboteur:
    def __init__(self, folder, faults, rank):
        self.folder, self.rank, self.step = folder, rank, 0
        self.faults = faults

    def at(self, phase):
        """Commits the faults that are due, once. Returns the factor for the loss."""
        for index, due in enumerate(self.faults):
            if (due["rank"], due["phase"]) == (self.rank, phase) and due["step"] in (
                self.step,
                None,
            ):
                marks = (self.folder / f"fault-{index}-{n}" for n in range(due["times"]))
                if mark := next((mark for mark in marks if not mark.exists()), None):
                    mark.write_text(str(time.time()))
                    if due["kind"] == "nan":
                        return torch.nan
                    getattr(self, due["kind"])()
        return 1.0

    def kill(self):
        os.kill(os.getpid(), signal.SIGKILL)

    def kill_soon(self):
        threading.Timer(random.Random(self.step).uniform(0, 0.02), self.kill).start()

    def kill_keeper(self):
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(60)

    def exit(self):
        os._exit(3)

    def freeze(self):
        os.kill(os.getpid(), signal.SIGSTOP)

    def hang(self):
        time.sleep(600)

    def dawdle(self):
        time.sleep(1.5)

    def sigterm(self):
        os.killpg(0, signal.SIGTERM) if os.getpgid(0) == os.getpid() else signal.raise_signal(
            signal.SIGTERM
        )

    def sigint(self):
        signal.raise_signal(signal.SIGINT)

    def quit(self):
        sys.exit(2)

    def device_error(self):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    def error(self):
        raise KeyError("the user's own mistake")

    def flip_weight(self):
        local(next(self.model.parameters()).detach()).view(-1).view(torch.int32)[0] ^= 1

    def flip_state(self):
        slots = self.optimizer.state[list(self.model.parameters())[-2]]
        local(slots["exp_avg"]).view(-1).view(torch.int32)[0] ^= 1 << 20

    def before(self, owner, name, phase):
        real = _ORIGINALS.setdefault((owner, name), getattr(owner, name))
        setattr(owner, name, lambda *a, **k: (self.at(phase), real(*a, **k))[1])


def train(folder, plan):
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    saboteur = Saboteur(folder, plan.get("faults", []), rank)
    with (folder / f"pids-{rank}").open("a") as file:
        print(os.getpid(), file=file)
    saboteur.at("build")
    torch.set_num_threads(1)
    torch.manual_seed(0 if "mesh" in plan else rank)
    model = nn.Sequential(
        ResNet((1, 1), width=plan.get("width", 4), channels=1, classes=16),
        nn.Dropout(0.2),
        nn.Linear(16, 10),
    )
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(rank)
    if "mesh" in plan:
        mesh = init_device_mesh("cpu", tuple(plan["mesh"]), mesh_dim_names=("replicate", "shard"))
        for module in (model[0], model):
            fully_shard(module, mesh=mesh)
    optimizer = saboteur.optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    steps, saboteur.model = plan.get("steps", 12), model
    if level := plan.get("level"):
        config = {**pinned(channels_last=True), **plan.get("config", {})}
        sooner.boost(model, optimizer, level, config=config, total_steps=steps, seed=rank)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
    scaler = torch.amp.GradScaler("cpu", 1024.0, growth_interval=3, enabled="scaler" in plan)
    data, own = Noisy(plan.get("digits")), np.random.default_rng(rank)
    sampler = DistributedSampler(data, size, rank)
    loader = DataLoader(data, BATCH, sampler=sampler, num_workers=plan.get("workers", 0))
    saboteur.before(records.Record, "exchange", "commit")
    saboteur.before(recovery.Recovery, "run", "recovery")
    saboteur.before(checkpoint_format, "_seal", "save")
    optimizer.register_step_post_hook(lambda *_: saboteur.at("update") and None)
    state = {"scheduler": scheduler, "scaler": scaler, "own": own}
    job = ft.Job(
        model, optimizer, loader, state=state, dir=folder / "checkpoints", **plan.get("job", {})
    )
    for step in job.steps(steps):
        saboteur.step = step.index
        with step:
            for x, y, _ in step.batches:
                factor = saboteur.at("forward") * (
                    1 + own.random() + random.random() + np.random.rand()
                )
                output = job.model(x)
                output.register_hook(lambda _: saboteur.at("backward") and None)
                scaler.scale(F.cross_entropy(output, y) * factor).backward()
            seen = [int(index) for batch in step.batches for index in batch[2]]
            with (folder / f"steps-{rank}").open("a") as file:
                print(
                    json.dumps([step.index, seen, time.time(), _resources(plan, step)]), file=file
                )
            if step.commit(clip_norm=5.0):
                saboteur.at("tail")
                scheduler.step()
                torch.rand(3)  # as a validation loader would
    if size > 1:
        dist.barrier()
    draws = (
        [torch.rand(()).item(), random.random(), np.random.rand(), own.random()]
        if "draws" in plan
        else []
    )
    result = {
        "weights": parameters_in(model),
        "buffers": dict(model.named_buffers()),
        "draws": draws,
    }
    torch.save({**result, "scale": scaler.get_scale()}, folder / f"result-{rank}.pt")


def _resources(plan, step):
    if "digits" not in plan or step.index % 20:
        return None
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return [pages * 4096, *(len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd"))]


def launch(folder, plan, main=train):
    warnings.filterwarnings("ignore", ".*(lr_scheduler|units to freeze|no two workers)")
    ft.launch(lambda: main(Path(folder), plan), **plan.get("launch", {}))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def become_worker(folder, rank, size, port):
    multiprocessing.set_start_method("fork", force=True)  # for loader workers, as in a script
    os.dup2(os.open(folder / f"stderr-{rank}", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    vars(os).pop("waitid", None)  # as on macOS
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    os.environ.update(
        RANK=str(rank), WORLD_SIZE=str(size), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port)
    )
    os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True", CUDA_VISIBLE_DEVICES="")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"


def _keeper(folder, plan, main, rank, size, port):
    become_worker(folder, rank, size, port)
    launch(folder, plan, main)


def quick_processes():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([*SLOW_IMPORTS, "sooner.ft.launching.resident"])
    return context


class Outcome:
    def __init__(self, folder, size, statuses=None):
        self.folder, self.size, self.statuses = folder, size, statuses

    def results(self):
        assert self.statuses in (None, [0] * self.size), self.stderr()
        return [
            torch.load(self.folder / f"result-{r}.pt", weights_only=True) for r in range(self.size)
        ]

    def stderr(self):
        return "".join(path.read_text() for path in sorted(self.folder.glob("stderr-*")))

    def events(self, name):
        lines = (self.folder / "checkpoints" / "events.jsonl").read_text().splitlines()
        return [entry for entry in map(json.loads, lines) if entry["event"] == name]

    def causes(self):
        return [
            (f["rank"], f["cause"]) for event in self.events("recovery") for f in event["faults"]
        ]

    def pids(self, rank):
        return (self.folder / f"pids-{rank}").read_text().split()

    def attempts(self, rank):
        return list(map(json.loads, (self.folder / f"steps-{rank}").read_text().splitlines()))

    def checkpoints(self):
        return sorted(path.name for path in (self.folder / "checkpoints").glob("step-*"))


def run(folder, size=3, interrupt=None, main=train, **plan):
    """A torchrun that starts at once: it holds the store, and stops all if one fails."""
    folder.mkdir(exist_ok=True)
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    keepers = [
        quick_processes().Process(target=_keeper, args=(folder, plan, main, r, size, store.port))
        for r in range(size)
    ]
    for keeper in keepers:
        keeper.start()
    deadline, was_told = time.monotonic() + plan.get("patience", 90), False
    try:
        while any(keeper.is_alive() for keeper in keepers):
            assert time.monotonic() < deadline, Outcome(folder, size).stderr()
            is_due = interrupt and any(folder.glob("fault-*"))
            if not was_told and (is_due or any(keeper.exitcode for keeper in keepers)):
                was_told = True
                for keeper in filter(lambda keeper: keeper.is_alive(), keepers):
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(keeper.pid, interrupt or signal.SIGTERM)
            time.sleep(0.02)
    finally:
        for keeper in keepers:
            keeper.kill()
    return Outcome(folder, size, [keeper.exitcode for keeper in keepers])


if __name__ == "__main__":
    launch(Path(sys.argv[1]), json.loads(sys.argv[2]))
