"""Measures fine-tuning: its steps, its whole runs, and its exactness without dead rows."""

import argparse
import math
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.fine_tuning import exactness, quality, steps
from benchmarks.fine_tuning.examples import FILES
from benchmarks.fine_tuning.trainer import ARMS, Recipe
from benchmarks.fine_tuning.workloads import WORKLOADS
from benchmarks.harness import Options, Results, describe_machine, in_new_process
from benchmarks.turns import in_turns
from benchmarks.workloads import save_images
from sooner.cli.values import count
from sooner.demo.data import load

_STEP_ARMS = ("plain", "tuned", "grouped", "flattened", "safe", "safe, pinned")


def _recipe(text: str) -> Recipe:
    arm, *numbers = text.split(":")
    if arm in ARMS and 2 <= len(numbers) <= 3:
        learning_rates = [float(number) for number in numbers[1:]]
        if all(0 < value < math.inf for value in learning_rates):
            return Recipe(arm, count(numbers[0]), *learning_rates)
    raise argparse.ArgumentTypeError(
        f"{text!r} is not an arm, its steps and one or two learning rates, as in fast:90:2e-4"
    )


def _measure(results: Results, turns: int, function: Callable[..., Any], jobs: dict) -> None:
    """Those of `jobs`, given as arguments by key, that the file lacks."""
    missing = {
        key: lambda slot, args=args: in_new_process(function, slot, *args)
        for key, args in jobs.items()
        if key not in results.measurements
    }
    for key, result in (in_turns(turns, missing) if missing else {}).items():
        results.measure(key, dict, {**result, "in_turns_with": sorted(missing.keys() - {key})})


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.fine_tuning", description=__doc__)
    parser.add_argument("suite", choices=("steps", "search", "quality", "idle", "exactness"))
    parser.add_argument("runs", nargs="*", type=_recipe, help="for search and quality")
    parser.add_argument("--data", type=Path, help=f"a folder with {', '.join(FILES)}")
    parser.add_argument("--workload", choices=WORKLOADS, default="minilm")
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=_STEP_ARMS, help="for steps")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--out", type=Path, default=Path("benchmarks/scratch/fine-tuning.json"))
    arguments = parser.parse_intermixed_args()
    suite, name, where = arguments.suite, arguments.workload, (arguments.data, arguments.device)
    for file in FILES if suite in ("steps", "search", "quality") else ():
        if arguments.data is None or not (arguments.data / file).is_file():
            parser.error(f"--data must be a folder with {file}, got {arguments.data}")
    if bool(arguments.runs) != (suite in ("search", "quality")):
        parser.error("search and quality, and no other suite, take runs such as fast:90:2e-4")
    if suite == "steps" and name not in steps.LENGTHS:
        parser.error(f"steps has no workload {name!r}; choose from {', '.join(steps.LENGTHS)}")
    if name != "lora" and "unsloth" in (*arguments.arms, *(run.arm for run in arguments.runs)):
        parser.error(f"the arm 'unsloth' has no model for {name}; pass --workload lora")
    for run in arguments.runs:
        if run.second_learning_rate and WORKLOADS[name].second_group is None:
            parser.error(f"{name} has no use for a second learning rate; leave it out")
        if run.arm == "flattened" and name != "lora":
            parser.error(f"in {name}, flattened examples would attend to each other; use grouped")
    results = Results(arguments.out, describe_machine(arguments.device))
    if suite == "idle":
        print(results.measure("idle", steps.idle_cost))
    elif suite == "exactness":
        with tempfile.TemporaryDirectory() as folder:
            save_images(load(None), images := Path(folder) / "images.pt")  # for Whisper
            print(exactness.run(results, Options(True, False, "cpu", images)))
    elif suite == "steps":
        arms = [arm for arm in arguments.arms if arm != "flattened" or name == "lora"]
        jobs = {f"steps/{name}/{arm}": (name, arm, *where) for arm in arms}
        _measure(results, steps.TURNS, steps.measure, jobs)
        print(steps.summary(results.measurements))
    else:
        splits = ["validation"] if suite == "search" else ["validation", "test"]
        # A search's times do not count, so its runs come one by one, and each is saved at once.
        heats = [[run] for run in arguments.runs] if suite == "search" else [arguments.runs]
        for seed in arguments.seeds:
            for runs in heats:
                keyed = {quality.key(suite, name, run, seed): run for run in runs}
                jobs = {key: (name, run, seed, splits, *where) for key, run in keyed.items()}
                _measure(results, quality.TURNS, quality.train, jobs)
        print(quality.summary(results.measurements, suite))


if __name__ == "__main__":
    main()
