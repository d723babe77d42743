"""Accuracy and whole-run time of ResNet-20: plain, tuned, boosted, and tuned at equal time."""

from functools import partial
from typing import Any

from benchmarks import whole_runs
from benchmarks.arms import SAFE_O1, Arm, best_eager_mix
from benchmarks.harness import Options, Results, table
from benchmarks.whole_runs import best_rate, spread

_WORKLOAD = "ResNet-20"
# Arguments of `boost`, and the share of the plain run's steps.
_BOOSTED = {"safe": ({}, 1), "safe + O1": (SAFE_O1, 1), "fast": ({"level": "fast"}, 0.65)}
_CONTROL = "tuned, in the time of"
ARMS = ("plain", "tuned", *_BOOSTED)


def train(
    arms: dict[str, tuple[Arm, int]], options: Options, rate: float, seed: int, split: str = "test"
) -> dict[str, dict[str, Any]]:
    """This suite stores accuracies as shares of one."""
    runs = whole_runs.train("resnet", arms, options, rate, seed, split)
    return {label: {**run, split: run[split] / 100} for label, run in runs.items()}


def run(results: Results, options: Options) -> str:
    steps = 20 if options.quick else 1000
    native = results.setting["native_bfloat16"]
    # Compilation is left out of this tuned arm: it takes longer than it could save in such a run.
    mix = results.measure(f"mix/{_WORKLOAD}", best_eager_mix, _WORKLOAD, options, native)
    tuned = Arm(tuple(mix["best"]))
    rate, origin = _best_rate(results, options, tuned, steps)

    arms = {"plain": (Arm(), steps), "tuned": (tuned, steps)}
    for label, (arguments, share) in _BOOSTED.items():
        arms[label] = (Arm(boost=arguments), round(share * steps))
    wanted = [label for label in arms if label in options.arms or label == "tuned"]

    def train_missing(labels: list[str], seed: int) -> dict[str, Any]:
        return train({label: arms[label] for label in labels}, options, rate, seed)

    for seed in options.seeds:
        results.extend(f"quality/seed {seed}", wanted, partial(train_missing, seed=seed))
    for label in reversed([label for label in _BOOSTED if label in wanted]):
        for seed in options.seeds:
            full = results.measurements[f"quality/seed {seed}"]
            share = full[label]["seconds"] / full["tuned"]["seconds"]
            short = {f"{_CONTROL} {label}": (tuned, max(1, round(share * steps)))}
            key = f"quality/{_CONTROL} {label}/seed {seed}"
            results.measure(key, train, short, options, rate, seed)
    note = f"Tuned is {' + '.join(tuned.mix)}. The rate is {rate:g}, {origin}."
    return f"{summary(results.measurements)}\n\n{note}"


def _best_rate(results: Results, options: Options, tuned: Arm, steps: int) -> tuple[float, str]:
    if options.rate is not None or options.quick:
        return options.rate or 0.2, "without a search"

    def validation(rate: float) -> float:
        arms = {"tuned": (tuned, steps)}
        searched = results.measure(
            f"quality/search/rate {rate:g}", train, arms, options, rate, 0, "validation"
        )
        return searched["tuned"]["validation"]

    return best_rate(validation, 0.2), "the best on the validation split"


def summary(measurements: dict[str, Any], left_out: str | None = None) -> str:
    """Everything that the file holds, also from earlier invocations."""
    runs: dict[str, dict[str, dict[str, Any]]] = {}
    for key, group in measurements.items():
        if key.startswith("quality/") and "/seed " in key:
            for label, result in group.items():
                if left_out is None or left_out not in label:
                    runs.setdefault(label, {})[key.rpartition(" ")[2]] = result
    seeds = sorted({seed for group in runs.values() for seed in group})
    rows = [
        [
            label,
            *(_cell(label, group[seed]) if seed in group else "" for seed in seeds),
            spread([100 * result["test"] for result in group.values()], 1),
        ]
        for label, group in runs.items()
    ]
    return table(["Arm", *(f"Seed {seed}" for seed in seeds), "Test accuracy (%)"], rows)


def _cell(label: str, run: dict[str, Any]) -> str:
    # A control runs later, on its own, so its seconds are not comparable.
    length = f"{run['steps']} steps" if _CONTROL in label else f"{run['seconds']:.0f} s"
    return f"{run['test']:.1%} in {length}"
