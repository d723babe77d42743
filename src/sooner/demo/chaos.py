"""Trains one job twice under torchrun. In the second run, workers kill themselves."""

import hashlib
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from sooner import ft
from sooner.demo import training
from sooner.demo.data import load
from sooner.demo.resnet import ResNet

_WORKERS, _BATCH_SIZE, _MOST_IMAGES, _KILLS = 3, 16, 10_000, 4


def run_chaos(data_path: Path | None, steps: int) -> int:
    data, outcomes = load(data_path, _MOST_IMAGES), []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        torch.save((data.train.images, data.train.labels, data.classes), folder / "data.pt")
        for label, kills in (("unbroken", 0), ("with kills", _KILLS)):
            print(f"{label}: {steps} steps on {_WORKERS} workers", flush=True)
            if _torchrun(folder, steps, kills):
                print(f"sooner: the run {label} failed; its error is above.", file=sys.stderr)
                return 1
            model = _network(data.train.images.shape[1], data.classes)
            model.load_state_dict(weights := torch.load(folder / "weights.pt", weights_only=True))
            bits = b"".join(tensor.numpy().tobytes() for tensor in weights.values())
            outcomes.append(hashlib.sha256(bits).hexdigest()[:16])
            print(
                f"  test accuracy {training.accuracy(model, data.test):.1%}, weights {outcomes[-1]}"
            )
    is_same = outcomes[0] == outcomes[1]
    print(f"The final weights are {'the same, bit for bit' if is_same else 'NOT the same'}.")
    return int(not is_same)


def _torchrun(folder: Path, steps: int, kills: int) -> int:
    options = f"--standalone --local-addr 127.0.0.1 --nproc-per-node {_WORKERS} -m {__name__}"
    command = [sys.executable, "-m", "torch.distributed.run", *options.split()]
    loopback = "lo" if sys.platform == "linux" else "lo0"
    settings = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": loopback}
    with subprocess.Popen(
        [*command, str(folder), str(steps), str(kills)], env=os.environ | settings
    ) as agent:
        try:
            return agent.wait()
        finally:
            agent.terminate()


def _network(channels: int, classes: int) -> nn.Module:
    return nn.Sequential(
        nn.Dropout(0.05), ResNet((1, 1), width=8, channels=channels, classes=classes)
    )


def _train(folder: Path, steps: int, kills: int) -> None:
    rank = dist.get_rank()
    images, labels, classes = torch.load(folder / "data.pt", weights_only=True)
    torch.manual_seed(rank)
    model, data = _network(images.shape[1], classes), TensorDataset(images, labels)
    optimizer = training.make_optimizer(model, 0.2)
    scheduler = training.make_scheduler(optimizer, steps)
    loader = DataLoader(data, _BATCH_SIZE, sampler=DistributedSampler(data))
    victims = {steps * (kill + 1) // (kills + 1): kill % _WORKERS for kill in range(kills)}
    job = ft.Job(model, optimizer, loader, state={"scheduler": scheduler})
    for step in job.steps(steps):
        with step:
            for x, y in step.batches:
                F.cross_entropy(job.model(training.to_inputs(x)), y).backward()
            mark = folder / f"killed-at-{step.index}"
            if victims.get(step.index) == rank and not mark.exists():
                mark.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            if step.commit():
                scheduler.step()
    if rank == 0:
        torch.save(model.state_dict(), folder / "weights.pt")


if __name__ == "__main__":
    ft.launch(lambda: _train(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])))
