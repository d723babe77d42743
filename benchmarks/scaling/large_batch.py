"""Steps to a target accuracy on Fashion-MNIST as the global batch grows.

One process plays all nodes, with `functional.adasum`, which the tests hold the real workers to.
"""

import dataclasses
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import sooner
from benchmarks.harness import Options, Results, in_new_process, table
from benchmarks.quality.whole_runs import best_rate, spread
from benchmarks.workloads import load_images
from sooner.functional import adasum

_NODE_BATCH, _TARGET, _SCORED = 32, 0.87, 3000
# The most steps that a run gets, by the number of nodes.
_MOST_STEPS = {1: 8000, 8: 2000, 32: 800}
_FIRST_RATES = {"averaging": 0.05, "LARS": 1.6, "AdaSum": 0.025}
_WARM_UP_STEPS, _STEPS_BETWEEN_SCORES = 30, {1: 100, 8: 20, 32: 10}


def _network() -> nn.Module:
    """Without BatchNorm, so that averaging over nodes is exactly one larger batch."""
    features = [nn.Conv2d(1, 8, 4, 2, 1), nn.ReLU(), nn.Conv2d(8, 16, 4, 2, 1), nn.ReLU()]
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(1024, 64), nn.ReLU(), nn.Linear(64, 10))


def _stepper(method: str, model: nn.Module, nodes: int) -> Callable[[Tensor, Tensor, float], None]:
    weights = list(model.parameters())
    optimizers: list[torch.optim.Optimizer] = [
        torch.optim.SGD(weights, 0.1, momentum=0.9, fused=True)
        for _ in range(nodes if method == "AdaSum" else 1)
    ]
    if method == "LARS":
        optimizers = [sooner.LARS(optimizers[0], lars_filter=lambda *_: True, model=model)]

    def step(x: Tensor, y: Tensor, rate: float) -> None:
        before, changes = [w.detach().clone() for w in weights], []
        batches = zip(x.chunk(len(optimizers)), y.chunk(len(optimizers)), strict=True)
        for optimizer, (inputs, labels) in zip(optimizers, batches, strict=True):
            optimizer.param_groups[0]["lr"] = rate
            optimizer.zero_grad()
            F.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
            if len(optimizers) == 1:
                return
            with torch.no_grad():
                changes.append(torch._foreach_sub(before, weights))
                torch._foreach_copy_(weights, before)
        with torch.no_grad():
            torch._foreach_sub_(weights, [adasum(each) for each in zip(*changes, strict=True)])

    return step


def steps_to_target(
    method: str, nodes: int, rate: float, seed: int, most_steps: int, options: Options
) -> dict[str, float | None]:
    """At a constant rate after a warm-up. `steps` is None if the run does not get there."""
    fashion = dataclasses.replace(options, images=options.fashion)
    train, held = load_images(fashion, "train"), load_images(fashion, "validation")[:_SCORED]

    def inputs(images: Tensor) -> Tensor:
        return (images[:, :1].float() - 73) / 90

    torch.manual_seed(seed)
    model, best = _network().to(memory_format=torch.channels_last), 0.0
    step, scored, images = _stepper(method, model, nodes), inputs(held.images), train.images[:, :1]
    for done in range(1, most_steps + 1):
        chosen = torch.randint(len(train), (nodes * _NODE_BATCH,))
        step(inputs(images[chosen]), train.labels[chosen], rate * min(1, done / _WARM_UP_STEPS))
        if done % _STEPS_BETWEEN_SCORES[nodes] == 0:
            with torch.no_grad():
                logits = torch.cat([model(part) for part in scored.split(500)])
            best = max(best, (logits.argmax(1) == held.labels).float().mean().item())
            if best >= _TARGET:
                return {"steps": done, "best": best}
            if not logits.isfinite().all():
                break
    return {"steps": None, "best": best}


def _search(method: str, nodes: int, options: Options) -> dict[str, object]:
    """The first seed chooses the rate. A trial ends once it is behind the best one so far."""
    most_steps, trials = 20 if options.quick else _MOST_STEPS[nodes], {}

    def merit(rate: float) -> float:
        if rate not in trials:
            limit = min([most_steps, *(t["steps"] for t in trials.values() if t["steps"])])
            trials[rate] = steps_to_target(method, nodes, rate, 0, limit, options)
        return -(trials[rate]["steps"] or 2 * most_steps) + trials[rate]["best"]

    rate = _FIRST_RATES[method] * (2 ** round(math.log2(nodes) / 3))
    if not options.quick:
        merit(rate)
        rate = best_rate(merit, rate)
    runs = [steps_to_target(method, nodes, rate, 1 + s, most_steps, options) for s in options.seeds]
    return {
        "rate": rate,
        "search": {f"{rate:g}": trials[rate] for rate in sorted(trials)},
        "runs": runs,
    }


def run(results: Results, options: Options) -> str:
    rows = []
    for nodes in _MOST_STEPS:
        row = [f"{nodes}× ({nodes * _NODE_BATCH:,})"]
        for method in _FIRST_RATES:
            played = "averaging" if (method, nodes) == ("AdaSum", 1) else method
            key = f"large_batch/{played}/{nodes}"
            found = results.measure(key, in_new_process, _search, played, nodes, options)
            steps = [run["steps"] for run in found["runs"]]
            text = spread(steps, 0) if all(steps) else f"{steps.count(None)} of {len(steps)} fail"
            row.append(f"{text} (rate {found['rate']:g})")
        rows.append(row)
    return table(["Global batch", *_FIRST_RATES], rows)
