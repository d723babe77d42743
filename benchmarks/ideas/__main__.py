"""Tries ideas for level "fast" on small models, with one thread for each trial."""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.harness import Results, describe_machine
from benchmarks.ideas import tables, trials


def _trial(text: str) -> str:
    try:
        trials.parse(text)
    except (KeyError, ValueError) as error:
        remedy = f"write it as in gpt:200:0.012:head=3, on one of {', '.join(trials.PROBLEMS)}"
        raise argparse.ArgumentTypeError(f"{text!r} is no trial ({error}); {remedy}") from None
    return text


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.ideas", description=__doc__)
    parser.add_argument("trials", nargs="*", type=_trial, help="(default: those in the manual)")
    parser.add_argument("--out", type=Path, default=Path("benchmarks/scratch/ideas.json"))
    arguments = parser.parse_args()
    results = Results(arguments.out, {**describe_machine("cpu"), "threads": 1})
    wanted = arguments.trials or tables.TRIALS
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as processes:
        runs = {t: processes.submit(trials.run, t) for t in wanted if t not in results.measurements}
        for trial, run in runs.items():
            results.measure(trial, run.result)
    for trial in wanted:
        print("{loss:.3f} in {seconds:3.0f} s:".format(**results.measurements[trial]), trial)


if __name__ == "__main__":
    main()
