"""Whole runs of level "safe" beside the expert, from the call on and with empty caches."""

import itertools
import statistics
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.arms import Arm, Trainer, usual_expert
from benchmarks.harness import Options, Results, in_new_process, table
from benchmarks.quality.headline_tables import TITLES
from benchmarks.quality.whole_runs import spread, train, use_caches
from benchmarks.tasks import TASKS

ROWS = ("resnet", "gpt", "dense", "fine-tune", "pinn")
# The run that is long enough to compile is made twice with one cache, on the first seed alone.
REPEATED, _REPEATED_STEPS, _TUNING_STEPS = "gpt-long", 3200, 130


def _pair(name: str, steps: int, seed: int, options: Options) -> dict[str, Any]:
    arms = {"expert": (usual_expert(name, options), steps), "safe": (Arm(boost={}), steps)}
    if name != REPEATED:
        return train(name, arms, options, TASKS[name].rate, seed)
    with tempfile.TemporaryDirectory() as folder:
        first = in_new_process(_fill_caches, name, steps, options, Path(folder) / "safe")
        runs = train(name, arms, options, TASKS[name].rate, seed, caches=Path(folder))
        return {**runs, "first": first}


def _fill_caches(name: str, steps: int, options: Options, folder: Path) -> dict[str, Any]:
    """A first run, as far as it tunes anything."""
    use_caches(folder)
    trainer = Trainer(name, Arm(boost={"total_steps": steps}), options)
    trainer.prepare(steps)
    for batch in itertools.islice(TASKS[name].batches(options), min(steps, _TUNING_STEPS)):
        trainer.step(*batch)
    return {"report": trainer.run.report()}


def run(results: Results, options: Options, share: float = 1.0) -> str:
    share, names = 0.01 if options.quick else share, [*ROWS, *[REPEATED] * (share == 1)]
    for name in (name for name in names if name in options.tasks):
        steps = max(4, round(share * (_REPEATED_STEPS if name == REPEATED else TASKS[name].steps)))
        for seed in options.seeds[: 1 if share < 1 or name == REPEATED else None]:
            results.measure(f"safe/{name}/{steps}/seed {seed}", _pair, name, steps, seed, options)
    return summary(results.measurements)


def _training(run: dict[str, Any]) -> float:
    return run["seconds"] - run["validation_seconds"]


def summary(measurements: dict[str, Any]) -> str:
    """The speeds leave validation out."""
    groups: dict[tuple[str, int], list[dict[str, Any]]] = {}
    for key, pair in measurements.items():
        if key.startswith("safe/"):
            groups.setdefault((key.split("/")[1], pair["safe"]["steps"]), []).append(pair)
    rows = []
    for (name, steps), pairs in groups.items():

        def mean(arm: str, figure: str, pairs: list[dict[str, Any]] = pairs) -> float:
            return statistics.fmean(pair[arm][figure] for pair in pairs)

        speeds = [_training(pair["expert"]) / _training(pair["safe"]) for pair in pairs]
        title = "The GPT, run a second time" if "first" in pairs[0] else TITLES[name]
        rows.append(
            [
                *(title, f"{steps:,}"),
                *(len(pairs), f"{mean('expert', 'seconds'):.1f}", f"**{spread(speeds, 2)}**"),
                f"{mean('safe', 'peak_mib') / mean('expert', 'peak_mib'):.2f}",
                *(f"{mean(arm, 'test'):.4g}" for arm in ("expert", "safe")),
            ]
        )
    headings = ["Task", "Steps", "Seeds", "Expert's seconds", "Speed over the expert"]
    return table([*headings, "Peak memory over it", "Its score", 'Score of "safe"'], rows)
