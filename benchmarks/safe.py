"""Whole runs of level "safe" beside the expert, from the call on and with empty caches."""

import statistics
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.arms import Arm, usual_expert
from benchmarks.harness import Options, Results, table
from benchmarks.headline_tables import TITLES
from benchmarks.tasks import TASKS
from benchmarks.whole_runs import spread, train

ROWS = ("resnet", "gpt", "dense", "fine-tune", "pinn")
# The run that is long enough to compile is made twice with one cache, on the first seed alone.
REPEATED = "gpt-long"


def _pair(name: str, steps: int, seed: int, options: Options) -> dict[str, Any]:
    arms = {"expert": (usual_expert(name, options), steps), "safe": (Arm(boost={}), steps)}
    if name != REPEATED:
        return train(name, arms, options, TASKS[name].rate, seed)
    with tempfile.TemporaryDirectory() as folder:
        settings = {"rate": TASKS[name].rate, "seed": seed, "caches": Path(folder)}
        first = train(name, {"safe": arms["safe"]}, options, **settings)
        return {**train(name, arms, options, **settings), "first": first["safe"]}


def run(results: Results, options: Options, share: float = 1.0) -> str:
    share, names = 0.01 if options.quick else share, [*ROWS, *[REPEATED] * (share == 1)]
    for name in (name for name in names if name in options.tasks):
        steps = max(4, round(share * TASKS[name].steps))
        for seed in options.seeds[: 1 if share < 1 or name == REPEATED else None]:
            results.measure(f"safe/{name}/{steps}/seed {seed}", _pair, name, steps, seed, options)
    return summary(results.measurements)


def _training(run: dict[str, Any]) -> float:
    return run["seconds"] - run["validation_seconds"]


def summary(measurements: dict[str, Any]) -> str:
    """Also of the headline suite's runs. The speeds leave validation out."""
    groups: dict[tuple[str, int], list[dict[str, Any]]] = {}
    for key, pair in measurements.items():
        if key.startswith(("safe/", "headline/")) and {"expert", "safe"} <= pair.keys():
            groups.setdefault((key.split("/")[1], pair["safe"]["steps"]), []).append(pair)
    rows = []
    for (name, steps), pairs in groups.items():

        def mean(arm: str, figure: str, pairs: list[dict[str, Any]] = pairs) -> float:
            return statistics.fmean(pair[arm][figure] for pair in pairs)

        speeds = [_training(pair["expert"]) / _training(pair["safe"]) for pair in pairs]
        rows.append(
            [
                *(TITLES[name] + ", run a second time" * (name == REPEATED), f"{steps:,}"),
                *(len(pairs), f"{mean('expert', 'seconds'):.1f}", f"**{spread(speeds, 2)}**"),
                f"{mean('safe', 'peak_mib') / mean('expert', 'peak_mib'):.2f}",
                *(f"{mean(arm, 'test'):.4g}" for arm in ("expert", "safe")),
            ]
        )
    headings = ["Task", "Steps", "Seeds", "Expert's seconds", "Speed over the expert"]
    return table([*headings, "Peak memory over it", "Its score", 'Score of "safe"'], rows)
