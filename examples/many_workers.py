"""Trains a small ResNet on MNIST digits at level O2, on any number of workers.

On one machine, as two nodes of two workers:

    torchrun --standalone --nproc-per-node 4 examples/many_workers.py --device-number 2

On each of two machines, where a node is a machine:

    torchrun --nnodes 2 --node-rank RANK --master-addr FIRST --nproc-per-node 8 \
        examples/many_workers.py
"""

import argparse
import hashlib
import itertools
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel

import sooner
from sooner.demo import data, training
from sooner.demo.resnet import ResNet


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument(
        "--device-number", type=int, help="workers in a node (default: a machine's)"
    )
    arguments = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, digits = dist.get_rank(), data.load(None)

    model = ResNet((1, 1, 1), width=8, channels=1).to(device)
    optimizer = training.make_optimizer(model, rate=0.1)
    config = {}
    if arguments.device_number:
        config["adasum"] = {"device_number": arguments.device_number}
    # O2 removes layers, so it comes before the wrapper.
    run = sooner.boost(model, optimizer, "O2", config=config, total_steps=arguments.steps)
    wrapper = DistributedDataParallel(model)
    run.attach(wrapper)

    scheduler = training.make_scheduler(optimizer, arguments.steps)
    batches = training.batches(digits.train[rank :: dist.get_world_size()], 32, seed=rank)
    for x, y in itertools.islice(batches, arguments.steps):
        F.cross_entropy(wrapper(x.to(device)), y.to(device)).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()

    weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach().cpu()
    print(f"rank {rank}: weights {hashlib.sha256(weights.numpy()).hexdigest()[:16]}\n", end="")
    if rank == 0:
        print(f"{run.report()}\naccuracy {training.accuracy(model, digits.test):.1%}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
