"""A job that uses only released names. Commit 041dc92 ran it for 6 steps on two ranks, which made
the samples `job-v1-two-ranks` and, with shards, `job-v1-two-shards`. Commit 8560e97 made
`job-v2-two-ranks` in the same way.
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

from sooner import ft


def train(folder, plan):
    torch.manual_seed(0)
    model, rows = nn.Linear(4, 3), torch.randn(48, 7)
    if plan["shards"]:
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    loader = DataLoader(rows, 6, sampler=DistributedSampler(rows))
    job = ft.Job(model, optimizer, loader, dir=f"{folder}/checkpoints")
    for step in job.steps(plan["steps"]):
        with step:
            for batch in step.batches:
                nn.functional.mse_loss(model(batch[:, :4]), batch[:, 4:]).backward()
            step.commit()
    weight = model.weight.full_tensor() if plan["shards"] else model.weight
    torch.save(weight.detach(), f"{folder}/result-{dist.get_rank()}.pt")


if __name__ == "__main__":
    ft.launch(lambda: train(sys.argv[1], {"shards": "shards" in sys.argv[1], "steps": 6}))
