"""A steady step costs the host no more than an expert's does."""

import torch
import torch.nn.functional as F

import sooner
from sooner import methods as m
from sooner.demo.resnet import ResNet
from sooner.demo.training import make_optimizer


def test_muon_adds_at_most_100_launches_to_resnet20(simulation):
    def launches(methods):
        model = ResNet().to("cuda", memory_format=torch.channels_last)
        optimizer = make_optimizer(model, 0.05, True)
        run = sooner.boost(model, optimizer, "O0", methods=methods, total_steps=1000)
        x, y = torch.randn(2, 3, 8, 8, device="cuda"), torch.arange(2, device="cuda")
        for _ in range(3):
            with simulation.watching() as seen:
                F.cross_entropy(model(x), y).backward()
                optimizer.step()
                optimizer.zero_grad()
        assert (len(run.applied), seen.waits) == (len(methods), {})
        return seen.launches.total()

    assert launches([m.Muon()]) - launches([]) <= 100
