"""Runs the benchmark suites, saves every measurement as JSON and prints the tables."""

import argparse
import math
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.harness import Options, Results, describe_machine
from benchmarks.quality.headline import ARMS
from benchmarks.suites import SUITES, run_suite
from benchmarks.tasks import TASKS
from benchmarks.workloads import save_images
from sooner.demo.data import DataError, load

# These read what Linux counts for a process, or fork.
_LINUX_ONLY = ("traffic", "merge", "failures", "lost_node", "commit")
_FASHION = Path("/usr/share/datasets/fashion-mnist")


def _length(text: str) -> tuple[str, int]:
    label, _, steps = text.rpartition("=")
    if label != "fast" or not steps.isdigit() or int(steps) < 2:
        raise argparse.ArgumentTypeError(f"{text!r} is not an arm and its steps, as in fast=700")
    return label, int(steps)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)} (default: all)")
    parser.add_argument("--quick", action="store_true", help="small batches, few steps, no compile")
    parser.add_argument("--no-compile", action="store_true", help="leave out the compiled arms")
    parser.add_argument("--data", type=Path, help="CIFAR-10 as an image folder (default: digits)")
    parser.add_argument("--out", type=Path, help="resumed if it exists (default: in scratch/)")
    parser.add_argument("--device", choices=("cpu", "cuda"))
    whole_runs = parser.add_argument_group("safe and headline")
    whole_runs.add_argument("--seeds", type=int, nargs="+", help="(default: 0 1 2)")
    whole_runs.add_argument(
        "--arms", nargs="+", choices=ARMS, default=ARMS, help='beside the expert and "fast"'
    )
    whole_runs.add_argument("--rate", type=float, help="one that an earlier search has found")
    headline = parser.add_argument_group("headline")
    headline.add_argument("--tasks", nargs="+", choices=TASKS, help="(default: all; quick: resnet)")
    headline.add_argument(
        "--steps", type=_length, nargs="+", default=(), help="lengths known already, as fast=700"
    )
    headline.add_argument("--usual-expert", action="store_true", help="without a search for one")
    headline.add_argument("--fashion", type=Path, default=_FASHION, help="Fashion-MNIST's files")
    arguments = parser.parse_args()
    unfit = () if sys.platform == "linux" else _LINUX_ONLY
    if asked := set(unfit) & set(arguments.suites):
        parser.error(f"the suite {asked.pop()!r} runs on Linux only")
    suites = arguments.suites or [suite for suite in SUITES if suite not in unfit]
    # With no suite named, one that needs Fashion-MNIST must not stop a quick check.
    if arguments.quick and not arguments.suites and not arguments.fashion.exists():
        print(f"Leaving out large_batch, since {arguments.fashion} does not exist.")
        suites.remove("large_batch")
    tasks = arguments.tasks or (["resnet"] if arguments.quick else list(TASKS))
    needs_fashion = "large_batch" in suites or (
        "headline" in suites
        and any(getattr(TASKS[name].data, "is_fashion", False) for name in tasks)
    )
    if arguments.rate is not None and not 0 < arguments.rate < math.inf:
        parser.error(f"--rate must be above zero, got {arguments.rate}")
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"unknown suite {unknown.pop()!r}; choose from {', '.join(SUITES)}")
    try:
        data = load(arguments.data, limit=2000 if arguments.quick else None)
        fashion = load(arguments.fashion) if needs_fashion else None
    except DataError as error:
        parser.error(str(error))
    if data.classes > 10:
        parser.error(f"--data has {data.classes} classes; the benchmark's models have 10 at most")

    device = arguments.device or ("cuda" if torch.cuda.is_available() else "cpu")
    compiles = not (arguments.quick or arguments.no_compile)
    default_name = "quick.json" if arguments.quick else "results.json"
    results = Results(
        arguments.out or Path(__file__).parent / "scratch" / default_name,
        {**describe_machine(device), "data": data.name, "quick": arguments.quick},
    )
    print(results.setting)
    with tempfile.TemporaryDirectory() as folder:
        options = Options(
            arguments.quick,
            compiles,
            device,
            Path(folder) / "images.pt",
            tuple(arguments.seeds or ([0] if arguments.quick else [0, 1, 2])),
            tuple(arguments.arms),
            arguments.rate,
            tuple(tasks),
            tuple(arguments.steps),
            Path(folder) / "fashion.pt",
            not arguments.usual_expert,
        )
        if fashion is not None:
            save_images(fashion, options.fashion)
        save_images(data, options.images)
        for suite in suites:
            summary = run_suite(suite, results, options)
            print(f"\n## {suite}\n\n{summary}\n", flush=True)
    print(f"Saved in {results.path}")


if __name__ == "__main__":
    main()
