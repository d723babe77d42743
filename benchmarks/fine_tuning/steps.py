"""What a steady step consists of, and what it costs to look for something to fold in vain."""

import statistics
import time
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

import sooner
from benchmarks.fine_tuning import arms
from benchmarks.fine_tuning.arms import Recipe
from benchmarks.fine_tuning.counts import PRODUCTS, python_calls
from benchmarks.fine_tuning.runs import autocast_of, batches_of, take_step
from benchmarks.fine_tuning.workloads import WORKLOADS


def anatomy(name: str, recipe: Recipe, folder: Path) -> dict[str, float]:
    """Of a short run's last two steps: the Python calls, and the products' share of the time."""
    workload, autocast = WORKLOADS[name], autocast_of(recipe.arm, "cpu")
    model, optimizer = arms.set_up(workload, recipe, "cpu")
    if recipe.arm in arms.LEVELS:
        sooner.boost(model, optimizer, arms.LEVELS[recipe.arm], total_steps=recipe.steps)
    batches = batches_of(workload, workload.examples(folder, "train"), recipe, 0)

    def step() -> None:
        take_step(workload, model, optimizer, next(batches), autocast)

    for _ in range(recipe.steps - 2):
        step()
    calls = python_calls(step)
    with profile(activities=[ProfilerActivity.CPU]) as seen:
        start = time.perf_counter()
        step()
        seconds = time.perf_counter() - start
    products = sum(own.self_cpu_time_total for own in seen.key_averages() if own.key in PRODUCTS)
    return {"python_calls": calls, "share_of_products": products / 1e6 / seconds}


def idle_cost(steps: int = 80) -> dict[str, float]:
    """MiniLM on batches without padding, where `dead_rows` is on and finds nothing."""
    workload, loops = WORKLOADS["minilm"], []
    for use in (False, "auto"):
        model = workload.model().train()
        optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
        sooner.boost(model, optimizer, config={"dead_rows": {"use": use}}, total_steps=steps)
        loops.append((model, optimizer, []))
    for index in range(steps):
        tokens = torch.randint(1000, 3000, (32, 16))
        batch = {"input_ids": tokens, "attention_mask": tokens > 0, "labels": tokens[:, 0] % 77}
        for model, optimizer, seconds in loops[:: (-1) ** index]:
            start = time.process_time()
            take_step(workload, model, optimizer, batch, autocast_of("safe", "cpu"))
            seconds.append(time.process_time() - start)
    without, ours = (seconds[4:] for *_, seconds in loops)
    extra = [a - b for a, b in zip(ours, without, strict=True)]
    return {
        "step_seconds": statistics.fmean(without),
        "extra_seconds": statistics.fmean(extra),
        "standard_error": statistics.stdev(extra) / len(extra) ** 0.5,
    }
