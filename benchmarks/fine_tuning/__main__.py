"""Measures fine-tuning: whole runs, what a steady step consists of, and folding's exactness."""

import argparse
import math
import multiprocessing
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.fine_tuning import exactness, runs, steps, tables
from benchmarks.fine_tuning.arms import ARMS, PEERS, Recipe
from benchmarks.fine_tuning.examples import FILES
from benchmarks.fine_tuning.workloads import WORKLOADS
from benchmarks.harness import Options, Results, describe_machine
from benchmarks.turns import in_turns
from benchmarks.workloads import save_images
from sooner.cli.values import count
from sooner.demo.data import load


def _recipe(text: str) -> Recipe:
    arm, *numbers = text.split(":")
    if arm in ARMS and 2 <= len(numbers) <= 3:
        learning_rates = [float(number) for number in numbers[1:]]
        if all(0 < value < math.inf for value in learning_rates):
            return Recipe(arm, count(numbers[0]), *learning_rates)
    raise argparse.ArgumentTypeError(
        f"{text!r} is not an arm, its steps and one or two learning rates, as in fast:90:2e-4"
    )


def _in_own_process(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The processes are forked from one that has imported the libraries and run nothing."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["__main__", "benchmarks.fine_tuning.libraries"])
    if "recipe" in kwargs and kwargs["recipe"].arm == "unsloth":  # it has to be imported first
        context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context) as process:
        return process.submit(function, *args, **kwargs).result()


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.fine_tuning", description=__doc__)
    parser.add_argument("suite", choices=("runs", "steps", "idle", "exactness"))
    parser.add_argument("recipes", nargs="*", type=_recipe, help="for runs and steps")
    parser.add_argument("--data", type=Path, help=f"a folder with {', '.join(FILES)}")
    parser.add_argument("--workload", choices=WORKLOADS, default="minilm")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--out", type=Path, default=Path("benchmarks/scratch/fine-tuning.json"))
    arguments = parser.parse_intermixed_args()
    suite, name = arguments.suite, arguments.workload
    for file in FILES if suite in ("runs", "steps") else ():
        if arguments.data is None or not (arguments.data / file).is_file():
            parser.error(f"--data must be a folder with {file}, got {arguments.data}")
    if bool(arguments.recipes) != (suite in ("runs", "steps")):
        parser.error("runs and steps, and no other suite, take recipes such as fast:90:2e-4")
    if suite == "steps" and (arguments.device != "cpu" or WORKLOADS[name].loss is None):
        parser.error("steps profiles a bare loop on a CPU")
    for recipe in arguments.recipes:
        if recipe.second_learning_rate and WORKLOADS[name].second_group is None:
            parser.error(f"{name} has no use for a second learning rate; leave it out")
        if recipe.arm in ("flattened", *PEERS) and name != "lora":
            parser.error(f"the arm {recipe.arm!r} needs --workload lora")
        if recipe.arm == "grouped" and name in ("dpo", "groups", "recommender"):
            parser.error(f"the examples of {name} have one length; use the arm 'padded'")
    return arguments


def main() -> None:
    arguments = _parse()
    suite, name, folder = arguments.suite, arguments.workload, arguments.data
    results = Results(arguments.out, describe_machine(arguments.device))
    if suite == "idle":
        print(results.measure("idle", steps.idle_cost))
    elif suite == "exactness":
        with tempfile.TemporaryDirectory() as scratch:
            save_images(load(None), images := Path(scratch) / "images.pt")  # for Whisper
            print(exactness.run(results, Options(True, False, "cpu", images)))
    elif suite == "steps":
        for recipe in arguments.recipes:
            job = _in_own_process, steps.anatomy, name, recipe, folder
            print(recipe.arm, results.measure(f"steps/{name}/{recipe.arm}", *job))
    else:
        for seed in arguments.seeds:
            where = {"name": name, "seed": seed, "folder": folder, "device": arguments.device}
            jobs = {
                key: partial(_in_own_process, runs.train, recipe=recipe, **where)
                for recipe in arguments.recipes
                if (key := tables.key(name, recipe, seed)) not in results.measurements
            }
            for key, result in (in_turns(runs.TURNS, jobs) if jobs else {}).items():
                results.measure(key, dict, result | {"in_turns_with": sorted(jobs.keys() - {key})})
        print(tables.summary(results.measurements))


if __name__ == "__main__":
    main()
