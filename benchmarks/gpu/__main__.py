"""Tests and times sooner on a GPU, the most telling jobs first. It needs no network."""

import argparse
import math
import os
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.gpu import tables
from benchmarks.gpu.jobs import import_once
from benchmarks.gpu.measurements import Setting
from benchmarks.gpu.session import Session
from benchmarks.gpu.workloads import WORKLOADS
from benchmarks.harness import Results, describe_machine
from benchmarks.workloads import save_images
from sooner.demo.data import DataError, load

# What is kept back from the time limit for starting, and for ending the last job.
_SPARE_SHARE = 0.08


def main(words: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--toy", action="store_true", help="tiny models, only to check the code")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--data", type=Path, help="CIFAR-10 as an image folder (default: digits)")
    parser.add_argument("--minutes", type=float, default=10, help="the time limit (default: 10)")
    parser.add_argument("--out", type=Path, default=Path("benchmarks/scratch/gpu.json"))
    arguments = parser.parse_args(words)
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device. To check the code, pass --device cpu --toy.")
    if not 0 < arguments.minutes < math.inf:
        parser.error(f"--minutes must be above zero, got {arguments.minutes}")
    setting = Setting(arguments.device, arguments.toy)
    machine = {**describe_machine(setting.device), "toy": setting.toy}
    results = Results(arguments.out, {**machine, "data": arguments.data and arguments.data.name})
    session = Session(results, setting, 60 * arguments.minutes * (1 - _SPARE_SHARE))
    try:
        data = load(arguments.data)
    except DataError as error:
        parser.error(str(error))
    if data.classes > 10:
        parser.error(f"--data has {data.classes} classes; ResNet-20 has 10")

    # Otherwise each of the processes would start a compiler for every core.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")
    import_once()
    with tempfile.TemporaryDirectory() as folder:
        save_images(data, images := Path(folder) / "images.pt")
        left = session.run(session.stages(arguments.workloads, images, Path(folder) / "lock"))

    found = results.measurements
    print(results.setting, tables.step_table(found), tables.quality_table(found), sep="\n\n")
    passed = [f"{key}: {job['summary']}" for key, job in found.items() if "summary" in job]
    print("", *passed, f"Saved in {results.path}", sep="\n")
    if left:
        print(f"The time is up. Run it again to go on with {', '.join(left)}.")
    if failures := tables.failures(found):
        print(
            "\nThese have failed, and are tried again last:", *failures, sep="\n  ", file=sys.stderr
        )
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
