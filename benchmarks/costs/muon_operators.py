"""Counts the operators of one update by Muon. On a GPU each of them is at least one launch."""

import argparse
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

import sooner
from benchmarks.harness import Results, describe_machine, table
from benchmarks.models import GPT, ViT
from sooner.demo.resnet import ResNet
from sooner.methods import Muon
from sooner.methods.fewer_steps import hidden_weights

_MODELS = {
    "ResNet-20": lambda: (ResNet(), torch.randn(2, 3, 32, 32)),
    "GPT, 4 layers": lambda: (GPT(), torch.zeros(2, 8, dtype=torch.long)),
    "ViT, 6 layers": lambda: (ViT(), torch.randn(2, 3, 32, 32)),
}


class _Counter(TorchDispatchMode):
    """Leaves out views, which compute nothing."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func.namespace == "aten" and not func.is_view
        return func(*args, **(kwargs or {}))


def operators_in_step(model: nn.Module, x: Tensor) -> int:
    """In the second `step()`, with those of a fused AdamW for the other weights."""
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    sooner.boost(model, optimizer, "O0", methods=[Muon()])
    model(x).sin().mean().backward()
    optimizer.step()
    with _Counter() as counter:
        optimizer.step()
    return counter.count


def _count(name: str, as_on_gpu: bool) -> int:
    limits = {
        f"_CPU_{limit}": getattr(hidden_weights, f"_{'GPU' if as_on_gpu else 'CPU'}_{limit}")
        for limit in ("BATCH_ELEMENTS", "SPARE_FLOPS")
    }
    with mock.patch.multiple(hidden_weights, **limits):
        return operators_in_step(*_MODELS[name]())


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.costs.muon_operators", description=__doc__
    )
    default = Path(__file__).parents[1] / "scratch" / "muon-operators.json"
    parser.add_argument("--out", type=Path, default=default, help="resumed if it exists")
    results = Results(parser.parse_args().out, describe_machine("cpu"))
    groupings = {"Grouped for a CPU": False, "Grouped for a GPU": True}
    rows = [
        [name, *(results.measure(f"{name}/{k}", _count, name, v) for k, v in groupings.items())]
        for name in _MODELS
    ]
    print(table(["Model", *groupings], rows))


if __name__ == "__main__":
    main()
