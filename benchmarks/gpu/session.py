"""The order of the jobs, and how calls of limited length get through them."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch

from benchmarks.gpu.jobs import OUT_OF_TIME, Job, Result, Worker
from benchmarks.gpu.measurements import Setting, step_time, whole_run
from benchmarks.harness import Results

# Jobs that get ready side by side, and are then timed one after another.
Stage = dict[str, Job]

_TESTS = {
    "smoke": ["tests/gpu/test_levels.py", "-k", "level_learns"],
    "device": ["tests/gpu"],
    "contract": ["tests/test_contract.py", "tests/test_backward_work.py"],
}
# The lengths that "fast" tries, as shares of the plain run's steps.
_STEPS, _TOY_STEPS, _LENGTHS = 4000, 8, (0.25, 0.5, 1.0)
# Of a call's time: the most that a stage's first try gets, and the least that any starts with.
_STAGE_SHARE, _LEAST_SHARE = 0.6, 0.1
# Of a stage's time, what is kept for the timed rounds.
_TIMED_SHARE = 0.1
# What one arm may need. Arms get ready side by side only if all of them fit.
_DEVICE_BYTES_EACH = 20 * 2**30


def run_tests(name: str, setting: Setting, log: Path) -> Iterator[Result]:
    yield {}
    command = [sys.executable, "-m", "pytest", "-v", "-p", "no:cacheprovider", *_TESTS[name]]
    if name != "smoke":
        # The tests on two ranks would need two devices, and a resume is one long fixture.
        workers = str(min(8, os.cpu_count() or 1))
        command += ["-n", workers, "--dist", "loadgroup", "-k", "not two_ranks"]
    environment = os.environ | {
        "SOONER_TEST_DEVICE": setting.device,
        "OMP_NUM_THREADS": "1",
        "CUBLAS_WORKSPACE_CONFIG": ":4096:8",  # for deterministic algorithms
    }
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("w") as file:
        root = Path(__file__).parents[2]
        done = subprocess.run(command, cwd=root, env=environment, stdout=file, stderr=file)
    summary = log.read_text().splitlines()[-1].strip("= ")
    yield {"error": f"{summary}; see {log}"} if done.returncode else {"summary": summary}


class Session:
    """One call. The next one on the same file goes on where it stopped, and retries failures last.

    A job yields once when it is ready, and then its result.
    """

    def __init__(self, results: Results, setting: Setting, seconds: float) -> None:
        self._results, self._setting, self._seconds = results, setting, seconds
        self._end = time.monotonic() + seconds

    def stages(self, names: Sequence[str], images: Path, lock: Path) -> Iterator[Stage]:
        yield self._tests("smoke")
        for name in names:
            yield from self._steps(name, ("expert", "safe"), lock)
        # At toy sizes these would only repeat what `make test` runs.
        for name in () if self._setting.toy else ("device", "contract"):
            yield self._tests(name)
        yield from self._whole_runs(images)
        for name in names:
            yield from self._steps(name, ("graphs", "plain", "fast"), lock)

    def _tests(self, name: str) -> Stage:
        log = self._results.path.with_suffix(f".{name}.log").absolute()
        return {f"tests/{name}": partial(run_tests, name, self._setting, log)}

    def _steps(self, name: str, arms: Sequence[str], lock: Path) -> Iterator[Stage]:
        jobs = [
            (f"step/{name}/{a}", partial(step_time, name, a, self._setting, lock)) for a in arms
        ]
        count = len(jobs)
        if self._setting.device == "cuda":
            count = max(1, torch.cuda.get_device_properties(0).total_memory // _DEVICE_BYTES_EACH)
        return (dict(jobs[first : first + count]) for first in range(0, len(jobs), count))

    def _whole_runs(self, images: Path) -> Iterator[Stage]:
        """Level "fast" takes ever longer runs, until one reaches the plain run's accuracy."""
        steps = _TOY_STEPS if self._setting.toy else _STEPS

        def stage(arm: str, length: int) -> Stage:
            return {
                f"quality/{arm}/{length}": partial(whole_run, arm, length, images, self._setting)
            }

        def accuracy(arm: str, length: int) -> float | None:
            return self._results.measurements.get(f"quality/{arm}/{length}", {}).get("accuracy")

        yield stage("plain", steps)
        yield stage("expert", steps)
        for length in (round(share * steps) for share in _LENGTHS):
            yield stage("fast", length)
            reached, target = accuracy("fast", length), accuracy("plain", steps)
            if reached is None or target is None or reached >= target:
                return

    def run(self, stages: Iterator[Stage]) -> list[str]:
        """Returns the jobs that the time did not suffice for."""
        found, retries, left = self._results.measurements, [], []
        for stage in stages:
            retries.append({k: job for k, job in stage.items() if "error" in found.get(k, ())})
            new = {key: job for key, job in stage.items() if key not in found}
            left += list(new) if left else self._run_stage(new, _STAGE_SHARE)
        for stage in () if left else retries:
            self._run_stage(stage, 1)
        return left

    def _run_stage(self, stage: Stage, share: float) -> list[str]:
        """A job that the call's end cuts short has not failed, and is returned."""
        start = time.monotonic()
        seconds = min(share * self._seconds, self._end - start)
        if seconds < _LEAST_SHARE * self._seconds:
            return list(stage)
        results: dict[str, Result] = {}
        with ExitStack() as running:
            workers = {key: running.enter_context(Worker(job)) for key, job in stage.items()}
            for key, worker in workers.items():
                results[key] = worker.next_result(start + (1 - _TIMED_SHARE) * seconds)
                if "error" in results[key]:
                    worker.stop()
            for key, worker in workers.items():
                if "error" not in results[key]:
                    results[key] = worker.next_result(start + seconds)
                worker.stop()
                if results[key].get("error") != OUT_OF_TIME or seconds == share * self._seconds:
                    self._results.measurements.pop(key, None)
                    self._results.measure(key, results.pop, key)
        return list(results)
