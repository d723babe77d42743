"""Whether autotuning finds a choice whose worth is known: a tenth of the passes' work."""

from contextlib import ExitStack
from typing import Any

import torch
from sooner.autotune.method import Conditions, Transform
from torch import Tensor, nn

import sooner
from benchmarks.autotuning.neighbour import noisy_neighbour
from benchmarks.harness import Options

_WIDTH, _BLOCKS, _STEPS = 384, 10, 1000


class Network(nn.Module):
    """Its last block adds nothing to the output, and may be left out."""

    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(_WIDTH, _WIDTH) for _ in range(_BLOCKS))
        self.is_short = False

    def forward(self, x: Tensor) -> Tensor:
        for index, block in enumerate(self.blocks[: _BLOCKS - self.is_short]):
            x = x + block(x).tanh() * (0.1 if index < _BLOCKS - 1 else 0.0)
        return x


class Flip(Transform):
    """The run starts with the slower of the two networks, so only the timing can get it right."""

    name = "flip"

    def __init__(self, saves: bool) -> None:
        super().__init__()
        self.saves = saves

    def usually_wins(self, conditions: Conditions) -> bool:
        return not self.saves

    def install(self, undo: ExitStack) -> None:
        self.context.model.is_short = self.saves
        undo.callback(setattr, self.context.model, "is_short", not self.saves)


def _trial(saves: bool, device: str) -> dict[str, Any]:
    model = Network().to(device)
    model.is_short = not saves
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    run = sooner.boost(model, optimizer, "O0", methods=[Flip(saves)], total_steps=_STEPS)
    while not run._runtime.tuner.is_settled:
        model(
            torch.randn(256, _WIDTH, device=device, requires_grad=True)
        ).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return {"is_right": model.is_short, "updates": run.updates}


def trials(saves: bool, options: Options) -> list[dict[str, Any]]:
    with noisy_neighbour():
        return [_trial(saves, options.device) for _ in range(2 if options.quick else 20)]
