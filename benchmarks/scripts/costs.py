"""What `sooner run` costs a sweep of tiny models, what recording costs, and `sooner history`."""

import argparse
import functools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import torch

from benchmarks.harness import Results, describe_machine, table
from benchmarks.scripts.runs import side_by_side, whole_run
from sooner.records import store
from sooner.records.record import Point, Record
from sooner.script.journal import Journal
from sooner.script.settings import Settings

_SWEEP = str(Path(__file__).with_name("tiny_sweep.py"))
_UPDATES = 20_000


def _sweep(seed: int, boosted: bool, core: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        return whole_run([_SWEEP], Path(folder), seed, boosted=boosted, core=core)[0]


def _recording() -> dict[str, float]:
    """Of the calls that record a real loop, timed where they happen. Writing is part of them."""
    record = Record("train.py", [], "safe", time.time()).as_json()
    journal = Journal(Settings({}, first_process=os.getpid(), record=record))
    meter = journal.meter
    model = torch.nn.Sequential(torch.nn.Linear(784, 128), torch.nn.ReLU(), torch.nn.Linear(128, 9))
    optimizer, x = torch.optim.Adam(model.parameters()), torch.randn(128, 784)
    spent, began = 0.0, time.perf_counter()
    for _ in range(_UPDATES):
        optimizer.zero_grad()
        (loss := (model(x) - 1).square().mean()).backward()
        optimizer.step()
        start = time.perf_counter()
        meter.note_loss(loss)
        meter.note_step(optimizer)
        spent += time.perf_counter() - start
    whole = time.perf_counter() - began
    journal.conclude("finished")
    return {"step_seconds": whole / _UPDATES, "seconds": spent / _UPDATES}


def _history() -> dict[str, float]:
    curve = [Point(update, update / 10, 1 / update, 0.1) for update in range(1, 300)]
    record = Record("/train.py", [], "safe", time.time(), updates=299, seconds=30, curve=curve)
    for _ in range(store.MOST_RECORDS):
        store.write_privately(store.new_path(record.script), record.as_json())
    seconds = []
    for _ in range(5):
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "sooner", "history"], check=True, capture_output=True)
        seconds.append(time.perf_counter() - start)
    return {"seconds": median(seconds)}


def summary(measurements: dict[str, Any]) -> str:
    pairs = [pair for key, pair in measurements.items() if key.startswith("sweep")]
    seconds, memory = (
        median(pair["boosted"][key] / pair["plain"][key] for pair in pairs)
        for key in ("seconds", "peak_mebibytes")
    )
    own, step = (measurements["recording"][key] for key in ("seconds", "step_seconds"))
    rows = [
        ["A sweep of 200 tiny models", f"{seconds:.2f}× plain's time, {memory:.2f}× its memory"],
        ["Recording", f"{own * 1e6:.1f} µs an update, {own / step:.2%} of {step * 1e3:.2f} ms"],
        ["`sooner history` with 1,000 records", f"{measurements['history']['seconds']:.2f} s"],
    ]
    return table(["What", "Cost"], rows)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.scripts.costs", description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="resumed if it exists")
    torch.set_num_threads(1)
    results = Results(parser.parse_args().out, describe_machine("cpu"))
    for seed in range(3):
        results.measure(f"sweep/{seed}", side_by_side, functools.partial(_sweep, seed), seed)
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, SOONER_CACHE_DIR=cache),
    ):
        results.measure("history", _history)
        results.measure("recording", _recording)
    print(summary(results.measurements))


if __name__ == "__main__":
    main()
