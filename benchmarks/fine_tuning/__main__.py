"""Measures fine-tuning: its steps, its whole runs, and its exactness without dead rows."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.fine_tuning import exactness, quality, steps
from benchmarks.fine_tuning.workloads import FILES, WORKLOADS
from benchmarks.harness import Options, Results, describe_machine, in_new_process
from benchmarks.workloads import save_images
from sooner.cli.values import count
from sooner.demo.data import load


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.fine_tuning", description=__doc__)
    parser.add_argument("suite", choices=("steps", "quality", "idle", "exactness"))
    parser.add_argument("--data", type=Path, help=f"a folder with {' and '.join(FILES.values())}")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--arms", nargs="+", choices=(*steps.ARMS, "fast"))
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--out", type=Path, default=Path("benchmarks/scratch/fine-tuning.json"))
    whole_runs = parser.add_argument_group("quality")
    whole_runs.add_argument("--steps", type=count, default=400)
    whole_runs.add_argument("--learning-rate", type=float, default=6e-4)
    whole_runs.add_argument("--head-learning-rate", type=float)
    whole_runs.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    for name in {"steps": arguments.workloads, "quality": ["minilm"]}.get(arguments.suite, ()):
        if arguments.data is None or not (arguments.data / FILES[name]).is_file():
            parser.error(f"--data must be a folder with {FILES[name]}, got {arguments.data}")
    known = quality.ARMS if arguments.suite == "quality" else steps.ARMS
    if unknown := set(arms := arguments.arms or known) - set(known):
        parser.error(f"this suite has no arm {unknown.pop()!r}; choose from {', '.join(known)}")
    results = Results(arguments.out, describe_machine(arguments.device))
    if arguments.suite == "idle":
        print(results.measure("idle", steps.idle_cost))
    elif arguments.suite == "exactness":
        with tempfile.TemporaryDirectory() as folder:
            save_images(load(None), images := Path(folder) / "images.pt")  # for Whisper
            print(exactness.run(results, Options(True, False, "cpu", images)))
    elif arguments.suite == "quality":
        learning_rates = arguments.learning_rate, arguments.head_learning_rate
        for seed in arguments.seeds:
            recipe = steps.Recipe(arguments.steps, *learning_rates, seed)
            for arm in arms:
                job = (quality.measure, arm, recipe, arguments.data, arguments.device)
                results.measure(quality.key(arm, recipe), in_new_process, *job)
        print(quality.summary(results.measurements))
    else:
        for name in arguments.workloads:
            # In an encoder, the examples of a flattened batch would attend to each other.
            for arm in (arm for arm in arms if (name, arm) != ("minilm", "flattened")):
                job = (steps.measure, name, arm, arguments.data, arguments.device)
                results.measure(f"steps/{name}/{arm}", in_new_process, *job)
        print(steps.summary(results.measurements))


if __name__ == "__main__":
    main()
