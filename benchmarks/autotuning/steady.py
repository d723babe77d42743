"""A step once the choices have settled: the library's own work, and what runs in bfloat16."""

import statistics
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

import sooner
from benchmarks.harness import Options, clock
from benchmarks.models import loss_of
from benchmarks.workloads import WORKLOADS
from sooner.optim.optimizers import override
from sooner.runtime.passes import IDLE_UPDATES

# A block, and the shape of its input. The layers are tiny, so that a small cost shows.
NETWORKS = {
    "dense": (lambda: (nn.Linear(8, 8), nn.Tanh()), (4, 8)),
    "convolutional": (lambda: (nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU()), (2, 4, 4, 4)),
}
_BLOCK = IDLE_UPDATES + 1


@contextmanager
def _by_hand(model: nn.Module, optimizer: torch.optim.Optimizer, is_fused: bool) -> Iterator[None]:
    """Takes the library's wrappers off for one step."""
    with ExitStack() as scope:
        for owner, name in [(optimizer, "step"), *((m, "forward") for m in model.modules())]:
            if name in vars(owner):
                scope.callback(setattr, owner, name, vars(owner).pop(name))
        override(scope, optimizer.param_groups[0], fused=is_fused)
        yield


def own_work(name: str, options: Options) -> dict[str, Any]:
    """Beside the same choices by hand. One model serves both, since a copy differs by more."""
    torch.set_num_threads(1)
    block, shape = NETWORKS[name]
    layers = [layer for _ in range(500 // len(block()) + 1) for layer in block()]
    model = nn.Sequential(*layers[:499]).to(options.device)
    x = torch.randn(shape, device=options.device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6)

    def step() -> float:
        start = clock(options.device)
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        return clock(options.device) - start

    run = sooner.boost(model, optimizer, total_steps=1000)
    while not run._runtime.tuner.is_settled:
        step()
    if "channels_last" in run.applied:
        x = x.contiguous(memory_format=torch.channels_last)
    pairs = []
    for _ in range(_BLOCK * (1 if options.quick else 15)):
        with _by_hand(model, optimizer, "fused_optimizer" in run.applied):
            without = step()
        with _by_hand(model, optimizer, False):
            pass  # so that both arms find the caches in the same state
        pairs.append((without, step()))
    added = [with_it - without for without, with_it in pairs]
    # Updates differ by their place in the runtime's cycle, so each place gets its own median.
    by_place = [statistics.median(added[place::_BLOCK]) for place in range(_BLOCK)]
    return {
        "modules": len(list(model.modules())),
        "applied": run.applied,
        "step": statistics.median(without for without, _ in pairs),
        "added": statistics.fmean(by_place),
    }


class _Arithmetic(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.lowered = self.total = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if count := flop_registry.get(func.overloadpacket):
            flops = count(*args, **(kwargs or {}), out_val=output)
            self.total += flops
            self.lowered += flops * (args[0].dtype == torch.bfloat16)
        return output


def lowered_share(name: str, options: Options) -> float:
    """Counted over the forward and the backward pass, with attention as matrix products."""
    workload = WORKLOADS[name]
    model, (x, y) = workload.model(), next(workload.source(options, 2, workload.extent))
    config = {"bfloat16": {"use": "untimed"}, "attention": {"use": "untimed"}}
    optimizer = workload.optimizer(model, workload.rate, None)
    sooner.boost(model, optimizer, "O0", config=config)
    loss_of(model(x), y).backward()
    optimizer.step()
    with _Arithmetic() as counted:
        loss_of(model(x), y).backward()
    return counted.lowered / counted.total
