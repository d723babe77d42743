"""Runs the device's tests, then times steps, then trains to a quality. It needs no network."""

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
# What one workload's arms need to compile side by side.
_CORES_EACH, _DEVICE_BYTES_EACH = 3, 15 * 2**30


def _workloads_at_once(setting: Setting) -> int:
    if setting.device == "cpu":
        return 1
    memory = torch.cuda.get_device_properties(0).total_memory
    return max(1, min((os.cpu_count() or 1) // _CORES_EACH, memory // _DEVICE_BYTES_EACH))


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
    import_once(setting.device)
    session.test()
    with tempfile.TemporaryDirectory() as folder:
        session.time_steps(arguments.workloads, _workloads_at_once(setting), Path(folder) / "lock")
        save_images(data, images := Path(folder) / "images.pt")
        session.train_to_quality(images, 8 if setting.toy else 4000)

    found = results.measurements
    print(results.setting, tables.step_table(found), tables.quality_table(found), sep="\n\n")
    print(f"\nTests: {found['tests'].get('summary', 'failed')}. Saved in {results.path}")
    if failures := tables.failures(found):
        print("\nRun it again to retry these:", *failures, sep="\n  ", file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
