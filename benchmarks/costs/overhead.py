"""The library's own costs: the idle runtime, LARS beside timm's, set-up, imports, memory."""

import functools
import statistics
import subprocess
import sys
import time
import tracemalloc
from collections.abc import Callable

import torch
from torch import nn

import sooner
from benchmarks.harness import Options, Results, clock, in_new_process, table
from benchmarks.peers import import_peer
from benchmarks.workloads import WORKLOADS
from sooner.demo.resnet import ResNet


def _alternate(actions: dict[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """The median of the seconds that each action returns, with the actions taking turns."""
    samples = [{label: action() for label, action in actions.items()} for _ in range(rounds + 2)]
    return {label: statistics.median(row[label] for row in samples[2:]) for label in actions}


def _idle_runtime(options: Options) -> dict[str, float]:
    """One model, so that both arms touch the same memory. The runtime comes and goes."""
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(24))).to(options.device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
    x = torch.randn(256, 256, device=options.device)

    def step(boosted: bool) -> float:
        run = sooner.boost(model, optimizer, "O0") if boosted else None
        start = clock(options.device)
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds = clock(options.device) - start
        if run:
            run.remove()
        return seconds

    arms = {"plain": lambda: step(False), "boosted": lambda: step(True)}
    return _alternate(arms, 10 if options.quick else 500)


def _lars(name: str, options: Options) -> dict[str, float]:
    """Both scale every tensor with two or more axes, and give the others plain momentum."""
    timm_lars = import_peer("timm.optim").Lars

    def timed(build: Callable[[list[dict]], torch.optim.Optimizer]) -> Callable[[], float]:
        parameters = list(WORKLOADS[name].model().to(options.device).parameters())
        gradients = [torch.randn_like(p) for p in parameters]
        optimizer = build(
            [
                {"params": [p for p in parameters if p.dim() > 1], "weight_decay": 1e-4},
                {"params": [p for p in parameters if p.dim() <= 1], "weight_decay": 0.0},
            ]
        )

        def step() -> float:
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient.clone()
            start = clock(options.device)
            optimizer.step()
            return clock(options.device) - start

        return step

    arms = {
        "sooner": timed(lambda groups: sooner.LARS(torch.optim.SGD(groups, 0.1, momentum=0.9))),
        "timm": timed(lambda groups: timm_lars(groups, 0.1, momentum=0.9)),
    }
    return _alternate(arms, 3 if options.quick else 60)


def _set_up_seconds(level: str, options: Options) -> dict[str, float]:
    """`boost` with an example, so with its checks, on narrow ResNets of about so many layers."""

    def timed(layers: int) -> float:
        model = ResNet([layers // 6] * 3, width=4).to(options.device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        start = time.perf_counter()
        run = sooner.boost(model, optimizer, level, example=torch.randn(2, 3, 8, 8))
        seconds = time.perf_counter() - start
        run.remove()
        return seconds

    sizes = (100, 300) if options.quick else (100, 300, 1000)
    return _alternate({str(n): lambda n=n: timed(n) for n in sizes}, 1 if options.quick else 3)


def _schedule_bytes() -> dict[str, int]:
    peaks = {}
    for total_steps in (10, 10**3, 10**9):  # the first only warms the imports
        model = ResNet()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        freezing = sooner.methods.GradientFreezing()
        tracemalloc.start()
        sooner.boost(model, optimizer, "O0", methods=[freezing], total_steps=total_steps)
        peaks[f"{total_steps:,}"] = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return dict(list(peaks.items())[1:])


def _import_seconds(options: Options) -> dict[str, float]:
    """After `import torch`, and after an optimizer, whose own imports any training loop pays."""
    scripts = {
        "import sooner": ("import torch", "import sooner"),
        "from sooner import boost": (
            "import torch; torch.optim.SGD([torch.zeros(1)])",
            "from sooner import boost",
        ),
    }

    def timed(before: str, statement: str) -> float:
        code = f"import timeit; {before}; print(timeit.timeit({statement!r}, number=1))"
        return float(subprocess.check_output([sys.executable, "-c", code]))

    actions = {label: functools.partial(timed, *lines) for label, lines in scripts.items()}
    return _alternate(actions, 1 if options.quick else 5)


def run(results: Results, options: Options) -> str:
    idle = results.measure("overhead/runtime", in_new_process, _idle_runtime, options)
    added = f"{idle['boosted'] / idle['plain'] - 1:+.2%} on a step of {1e3 * idle['plain']:.1f} ms"
    rows = [["Runtime with no method", added]]
    for name in ("ResNet-20", "ResNet-50"):
        lars = results.measure(f"overhead/LARS/{name}", in_new_process, _lars, name, options)
        times = f"{1e3 * lars['sooner']:.2f} ms; timm's takes {1e3 * lars['timm']:.2f} ms"
        rows.append([f"LARS step, {name}", times])
    for level in ("O1", "safe"):
        key = f"overhead/set-up/{level}"
        seconds = results.measure(key, in_new_process, _set_up_seconds, level, options)
        times = ", ".join(f"{value:.2f} s for {layers}" for layers, value in seconds.items())
        rows.append([f"Set-up of {level}, by layers", times])
    imports = results.measure("overhead/import", _import_seconds, options)
    rows += [[f"`{line}`", f"{1e3 * seconds:.0f} ms"] for line, seconds in imports.items()]
    peaks = results.measure("overhead/schedule", in_new_process, _schedule_bytes)
    sizes = ", ".join(f"{peak / 1024:.0f} KiB for {steps} steps" for steps, peak in peaks.items())
    return table(["Cost", "Measured"], [*rows, ["Peak memory of `boost` with freezing", sizes]])
