"""What a user could wire in by hand, on top of the tuned arm."""

import copy
import sys
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.arms import Trainer
from benchmarks.peers import import_peer
from sooner.demo import training


class Composer(Trainer):
    """Composer's mild recipe through its functional API, with the settings that it publishes.

    Its average has a half-life of 100 steps in a run of 22,500. That is scaled to this run.
    """

    def __init__(self, *arguments: Any) -> None:
        sys.modules.setdefault("mcli", ModuleType("mcli"))  # its cloud client, which is not used
        self.functional = import_peer("composer.functional")
        super().__init__(*arguments)

    def prepare(self, steps: int) -> None:
        self.functional.apply_blurpool(self.model, optimizers=self.optimizer)
        self.functional.apply_channels_last(self.model)
        self.average, self.steps, self.done = copy.deepcopy(self.model), steps, 0
        super().prepare(steps)

    def step(self, x: Tensor, y: Tensor) -> None:
        growth = min(max((self.done / self.steps - 0.4) / 0.4, 0), 1)
        scale = round(x.shape[-1] * (0.5 + 0.5 * growth) / 4) * 4 / x.shape[-1]
        super().step(*self.functional.resize_batch(x, y, scale))
        self.done += 1
        half_life = self.steps * 100 / 22_500
        self.functional.compute_ema(self.model, self.average, 0.5 ** (1 / half_life))

    def loss(self, logits: Any, y: Tensor) -> Tensor:
        return F.cross_entropy(logits.float(), self.functional.smooth_labels(logits, y, 0.08))

    def trained_model(self) -> torch.nn.Module:
        return self.average


class TorchMuon(Trainer):
    """`torch.optim.Muon` on the blocks' matrices, and the task's own optimizer on the rest."""

    def prepare(self, steps: int) -> None:
        matrices = {p: None for p in self.model.blocks.parameters() if p.dim() == 2}
        group = self.optimizer.param_groups[0]
        group["params"] = [p for p in group["params"] if p not in matrices]
        self.muon = torch.optim.Muon(list(matrices), self.arm.rival_rate, group["weight_decay"])
        super().prepare(steps)
        self.schedulers.append(training.make_scheduler(self.muon, steps))

    def update(self) -> None:
        self.muon.step()
        self.muon.zero_grad()
        super().update()


RIVALS: dict[str | None, type[Trainer]] = {
    None: Trainer,
    "Composer": Composer,
    "torch Muon": TorchMuon,
}
