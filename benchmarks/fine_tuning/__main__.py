"""Times steps of fine-tuning, or checks that leaving out dead rows changes no result."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.fine_tuning import exactness, steps
from benchmarks.fine_tuning.workloads import FILES, WORKLOADS
from benchmarks.harness import Options, Results, describe_machine, in_new_process
from benchmarks.workloads import save_images
from sooner.demo.data import load


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.fine_tuning", description=__doc__)
    parser.add_argument("suite", choices=("steps", "idle", "exactness"))
    parser.add_argument("--data", type=Path, help=f"a folder with {' and '.join(FILES.values())}")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--arms", nargs="+", choices=steps.ARMS, default=steps.ARMS)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--out", type=Path, default=Path("benchmarks/scratch/fine-tuning.json"))
    arguments = parser.parse_args()
    for name in arguments.workloads if arguments.suite == "steps" else ():
        if arguments.data is None or not (arguments.data / FILES[name]).is_file():
            parser.error(f"--data must be a folder with {FILES[name]}, got {arguments.data}")
    results = Results(arguments.out, describe_machine(arguments.device))
    if arguments.suite == "idle":
        print(results.measure("idle", steps.idle_cost))
    elif arguments.suite == "exactness":
        with tempfile.TemporaryDirectory() as folder:
            save_images(load(None), images := Path(folder) / "images.pt")  # for Whisper
            print(exactness.run(results, Options(True, False, "cpu", images)))
    else:
        for name in arguments.workloads:
            # In an encoder, the examples of a flattened batch would attend to each other.
            for arm in (arm for arm in arguments.arms if (name, arm) != ("minilm", "flattened")):
                job = (steps.measure, name, arm, arguments.data, arguments.device)
                results.measure(f"steps/{name}/{arm}", in_new_process, *job)
        print(steps.summary(results.measurements))


if __name__ == "__main__":
    main()
