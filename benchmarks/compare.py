"""Whether the verdicts of `sooner compare` hold, and what it costs."""

import itertools
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

import sooner
from benchmarks import models
from benchmarks.harness import Options, Results, table
from benchmarks.workloads import adamw, library_text, load_images, text_windows
from examples.task import task as digits_task
from sooner.comparing.api import CONFIG_NAME
from sooner.comparing.measuring import measure
from sooner.comparing.processes import Processes
from sooner.comparing.recipes import PLAIN_RECIPE
from sooner.comparing.tasks import TaskSource
from sooner.demo import training
from sooner.demo.resnet import ResNet

_NEW_SEEDS = (100, 101, 102)
_COMPARISONS = 20
_HALF_THE_WAIT = {"level": "O0", "clip_norm": 1e9}


def _train(model: torch.nn.Module, optimizer: Any, batches: Any, boost: Any, steps: int) -> None:
    scheduler = training.make_scheduler(optimizer, steps)
    boost(model, optimizer)
    for x, y in itertools.islice(batches, steps):
        models.loss_of(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()


def image_task(options: Options, boost: Any, steps: int, seed: int) -> float:
    train, held = load_images(options, "train"), load_images(options, "validation")[:2000]
    model = ResNet((1, 1, 1), channels=train.images.shape[1])
    batches = training.batches(train, 64, seed, flip=True)
    _train(model, training.make_optimizer(model, 0.2), batches, boost, steps)
    with torch.no_grad():
        logits = [model.eval()(training.to_inputs(x)) for x in held.images.split(250)]
    return F.cross_entropy(torch.cat(logits), held.labels).item()


def text_task(boost: Any, steps: int, seed: int) -> float:
    train, held = (
        torch.frombuffer(bytearray(library_text(split)), dtype=torch.uint8)
        for split in ("train", "validation")
    )
    model = models.GPT(width=64, layers=2, heads=2)
    _train(model, adamw(model, 0.012), text_windows(train, 16, 64, seed), boost, steps)
    x, y = next(text_windows(held, 256, 64, seed=0))
    with torch.no_grad():
        return models.loss_of(model.eval()(x), y).item()


def _waiting_task(world: int, boost: Any, steps: int, seed: int) -> float:
    """A regression whose steps mostly wait: half as long with clipping, which never acts.

    Each run has batches of its own, so that equal recipes get unequal scores.
    """
    torch.manual_seed(1000 * world + seed)
    model, truth = torch.nn.Linear(16, 1), torch.randn(16, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.015)
    pause = 0.005 if "clip_norm" in boost(model, optimizer).applied else 0.01
    torch.seed()
    for _ in range(steps):
        end, x = time.perf_counter() + pause, torch.randn(64, 16)
        F.mse_loss(model(x), x @ truth).backward()
        optimizer.step()
        optimizer.zero_grad()
        time.sleep(max(0, end - time.perf_counter()))
    return F.mse_loss(model.weight, truth.T).log().item()


def _known_gain(world: int, recipes: dict[str, Any]) -> dict[str, Any]:
    result = sooner.compare(partial(_waiting_task, world), steps=40, goal="min", recipes=recipes)
    return {"best": result.best, "interval": result.interval}


def _delivery(task: Callable[..., float], steps: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        result = sooner.compare(task, steps=steps, goal="min", out=folder)
        seconds = time.perf_counter() - start
        figures = {"verdict": result.verdict, "gain": result.gain, "seconds": seconds}
        figures["overhead"] = 1 - sum(run.wall_seconds for run in result.runs) / seconds
        figures["plain_runs"] = seconds / result.arms[0].seconds
        if result.config is None:
            return figures
        arms = {
            "plain": (PLAIN_RECIPE, steps),
            "best": ({"config": Path(folder, CONFIG_NAME)}, result.config["recipe"]["total_steps"]),
        }
        with Processes(TaskSource.from_function(task)) as processes:
            for seed, (label, arm) in itertools.product(_NEW_SEEDS, arms.items()):
                run = processes.call(measure, *arm, seed, timeout=None)
                figures.setdefault(label, []).append([run["seconds"], run["score"]])
    return figures


def _delivered(figures: dict[str, Any]) -> list[str]:
    if "best" not in figures:
        return ["", ""]
    gains = (
        plain[0] / best[0] for plain, best in zip(figures["plain"], figures["best"], strict=True)
    )
    best, plain = (statistics.fmean(run[1] for run in figures[arm]) for arm in ("best", "plain"))
    return [", ".join(f"{gain:.2f}×" for gain in gains), f"{best:.3f} against {plain:.3f}"]


def run(results: Results, options: Options) -> str:
    rows = []
    tasks = {
        "digits": (digits_task, 300),
        "images": (partial(image_task, options), 500),
        "text": (text_task, 600),
    }
    for name, (task, steps) in list(tasks.items())[options.quick :]:
        figures = results.measure(f"compare/{name}", _delivery, task, 8 if options.quick else steps)
        cost = f"{figures['plain_runs']:.0f}", f"{figures['overhead']:.1%}"
        rows.append([name, figures["verdict"], *_delivered(figures), *cost])
    headings = ["Task", "Verdict", "On new seeds", "Their loss", "In plain runs", "Overhead"]
    return (
        f"{table(headings, rows)}\n\n{known_gains(results, 1 if options.quick else _COMPARISONS)}"
    )


def known_gains(results: Results, count: int) -> str:
    equal = dict.fromkeys("abc", PLAIN_RECIPE)
    null, planted = (
        [results.measure(f"compare/{key}/{i}", _known_gain, i, recipes) for i in range(count)]
        for key, recipes in (("equal", equal), ("planted", {"a": equal["a"], "b": _HALF_THE_WAIT}))
    )
    found = [result["interval"] for result in planted if result["best"] == "b"]
    named = sum(result["best"] is not None for result in null)
    covered = sum(low < 2 < high for low, high in found)
    return (
        f"Of {count} comparisons of equal recipes, {named} named a winner. A planted 2× was found "
        f"in {len(found)}, and lay inside the interval in {covered}."
    )
