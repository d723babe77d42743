"""Whole runs of level "safe" beside the expert, from the call on and with empty caches."""

import contextlib
import os
import statistics
import tempfile
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from benchmarks.arms import Arm
from benchmarks.harness import Options, Results, table
from benchmarks.headline_tables import TITLES
from benchmarks.tasks import TASKS
from benchmarks.whole_runs import spread, train
from sooner.hardware.devices import has_native_bfloat16

ROWS = ("resnet", "gpt", "dense", "fine-tune", "pinn")
# The run that is long enough to compile is made twice with one cache, on the first seed alone.
REPEATED = "gpt-long"


def expert_of(name: str, options: Options) -> Arm:
    """The settings that the headline suite's search finds on these tasks."""
    task, on_cpu = TASKS[name], options.device == "cpu"
    is_lowered = has_native_bfloat16(torch.device(options.device)) and not task.needs_float32
    mix = ("fused", *["autocast"] * is_lowered, *["channels_last"] * task.takes_images)
    config: dict[str, Any] = {"allocator": {"use": on_cpu}}
    if on_cpu and is_lowered and name.startswith("gpt"):
        config["attention"] = {"use": "matmul"}
    return Arm(mix, {"level": "O0", "config": config})


@contextlib.contextmanager
def empty_caches() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder:
        names = ("SOONER_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
        with mock.patch.dict(os.environ, {name: f"{folder}/{name}" for name in names}):
            yield


def _pair(name: str, steps: int, seed: int, options: Options) -> dict[str, Any]:
    arms = {"expert": (expert_of(name, options), steps), "safe": (Arm(boost={}), steps)}
    with empty_caches():
        if name != REPEATED:
            return train(name, arms, options, TASKS[name].rate, seed)
        first = train(name, {"safe": arms["safe"]}, options, TASKS[name].rate, seed)
        return {**train(name, arms, options, TASKS[name].rate, seed), "first": first["safe"]}


def run(results: Results, options: Options, share: float = 1.0) -> str:
    share, names = 0.01 if options.quick else share, [*ROWS, *[REPEATED] * (share == 1)]
    for name in (name for name in names if name in options.tasks):
        steps = max(4, round(share * TASKS[name].steps))
        for seed in options.seeds[: 1 if share < 1 or name == REPEATED else None]:
            results.measure(f"safe/{name}/{steps}/seed {seed}", _pair, name, steps, seed, options)
    return summary(results.measurements)


def summary(measurements: dict[str, Any]) -> str:
    groups: dict[tuple[str, ...], list[dict[str, Any]]] = {}
    for key, pair in measurements.items():
        if key.startswith("safe/"):
            groups.setdefault(tuple(key.split("/")[1:3]), []).append(pair)
    rows = []
    for (name, steps), pairs in groups.items():

        def mean(arm: str, figure: str, pairs: list[dict[str, Any]] = pairs) -> float:
            return statistics.fmean(pair[arm][figure] for pair in pairs)

        speeds = [pair["expert"]["seconds"] / pair["safe"]["seconds"] for pair in pairs]
        rows.append(
            [
                *(TITLES[name] + ", run a second time" * (name == REPEATED), f"{int(steps):,}"),
                *(len(pairs), f"{mean('expert', 'seconds'):.1f}", f"**{spread(speeds, 2)}**"),
                f"{mean('safe', 'peak_mib') / mean('expert', 'peak_mib'):.2f}",
                *(f"{mean(arm, 'test'):.4g}" for arm in ("expert", "safe")),
            ]
        )
    headings = ["Task", "Steps", "Seeds", "Expert's seconds", "Speed over the expert"]
    return table([*headings, "Peak memory over it", "Its score", 'Score of "safe"'], rows)
