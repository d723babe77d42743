"""The order of the jobs, and each one's share of the time."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.gpu.jobs import Job, Result, Worker
from benchmarks.gpu.measurements import ARMS, Setting, step_time, whole_run
from benchmarks.harness import Results

_TESTS = ("tests/test_device.py", "tests/test_contract.py", "tests/test_safe.py::test_safe_on_cuda")
_TESTS += ("tests/test_frozen_weights.py", "tests/test_backward_work.py", "tests/test_varlen.py")
# Of the whole time: what the tests get at first, and when the timing of steps must be over.
_TESTS_SHARE, _STEPS_END = 0.25, 0.8
# Of the time for steps, what is kept for the timed rounds.
_TIMED_SHARE = 0.15
# The lengths that "fast" tries, as shares of the plain run's steps.
_LENGTHS = (0.25, 0.5, 1.0)


def run_tests(setting: Setting, log: Path) -> Iterator[Result]:
    command = [sys.executable, "-m", "pytest", "-v", "-p", "no:cacheprovider", *_TESTS]
    workers = str(min(8, os.cpu_count() or 1))
    # The tests on two ranks would need two devices, and a resume is one long fixture.
    everything = ["-n", workers, "--dist", "loadgroup", "-k", "not two_ranks"]
    command += ["-k", "adams_counts"] if setting.toy else everything
    environment = os.environ | {
        "SOONER_TEST_DEVICE": setting.device,
        "OMP_NUM_THREADS": "1",
        "CUBLAS_WORKSPACE_CONFIG": ":4096:8",  # for deterministic algorithms
    }
    with log.open("w") as file:
        root = Path(__file__).parents[2]
        done = subprocess.run(command, cwd=root, env=environment, stdout=file, stderr=file)
    summary = log.read_text().splitlines()[-1].strip("= ")
    yield {"error": f"{summary}; see {log}"} if done.returncode else {"summary": summary}


class Session:
    """What has failed or has found no time is tried again by the next one on the same file."""

    def __init__(self, results: Results, setting: Setting, seconds: float) -> None:
        self._results, self._setting, self._seconds = results, setting, seconds
        self._start = time.monotonic()

    def _at(self, share: float) -> float:
        return self._start + share * self._seconds

    def _is_done(self, key: str) -> bool:
        return "error" not in self._results.measurements.get(key, {"error": None})

    def _save(self, key: str, result: Result) -> None:
        self._results.measurements.pop(key, None)
        self._results.measure(key, lambda: result)

    def _measure(self, key: str, job: Job, deadline: float) -> Result:
        if not self._is_done(key):
            with Worker(job) as worker:
                self._save(key, worker.next_result(deadline))
        return self._results.measurements[key]

    def test(self) -> None:
        log = self._results.path.with_suffix(".tests.log").absolute()
        log.parent.mkdir(parents=True, exist_ok=True)
        deadline = self._at(_STEPS_END)
        if "tests" not in self._results.measurements:
            deadline = min(deadline, time.monotonic() + _TESTS_SHARE * self._seconds)
        self._measure("tests", partial(run_tests, self._setting, log), deadline)

    def time_steps(self, names: Sequence[str], at_once: int, lock: Path) -> None:
        """The arms of `at_once` workloads compile side by side. Then each is timed alone."""
        arms = [(n, arm) for n in names for arm in ARMS if not self._is_done(f"step/{n}/{arm}")]
        size, end = at_once * len(ARMS), self._at(_STEPS_END)
        for first in range(0, len(arms), size):
            with ExitStack() as running:
                workers = {
                    f"step/{name}/{arm}": running.enter_context(
                        Worker(partial(step_time, name, arm, self._setting, lock))
                    )
                    for name, arm in arms[first : first + size]
                }
                self._time_when_ready(workers, end)

    def _time_when_ready(self, workers: dict[str, Worker], end: float) -> None:
        deadline = end - _TIMED_SHARE * (end - time.monotonic())
        for key, worker in list(workers.items()):
            if "error" in (result := worker.next_result(deadline)):
                self._save(key, result)
                workers.pop(key).stop()
        for key, worker in workers.items():
            self._save(key, worker.next_result(end))
            worker.stop()

    def train_to_quality(self, images: Path, steps: int) -> None:
        """Level "fast" takes ever longer runs, until one reaches the plain run's accuracy."""

        def train(arm: str, length: int) -> Result:
            job = partial(whole_run, arm, length, images, self._setting)
            return self._measure(f"quality/{arm}/{length}", job, self._at(1))

        target = train("plain", steps).get("accuracy", 0)
        for share in _LENGTHS:
            if train("fast", round(share * steps)).get("accuracy", 1) >= target:
                break
        train("tuned", steps)
