"""Four workers of which one is killed every 15 s: sooner beside torchrun's restarts and torchft."""

import contextlib
import itertools
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.fault_tolerance.failing_worker import ARMS, SILENCE_SECONDS, WORKERS
from benchmarks.harness import Options, Results, in_new_process, table

_SECONDS_BETWEEN_KILLS, _KILLS, _CALM_SECONDS = 15, 3, 6
# For sooner's spread, more kills follow in quick succession.
_MORE_KILLS = 20
SETTINGS = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}


@contextlib.contextmanager
def lighthouse() -> Iterator[str]:
    """Yields the address of torchft's coordinator."""
    from torchft.coordination import LighthouseServer

    server = LighthouseServer(
        "127.0.0.1:0", 1, 100, 20, heartbeat_timeout_ms=int(1000 * SILENCE_SECONDS)
    )
    try:
        yield f"http://127.0.0.1:{server.address().rpartition(':')[2]}"
    finally:
        server.shutdown()


@contextlib.contextmanager
def _workers(arm: str, folder: Path, images: Path) -> Iterator[Callable[[int], None]]:
    """Yields what brings a killed worker back, where its launcher does not."""
    module = ["-m", "benchmarks.fault_tolerance.failing_worker", arm, str(folder), str(images)]
    with contextlib.ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("w"))

        def start(command: list[str], **settings: str) -> None:
            environment = os.environ | SETTINGS | settings
            process = subprocess.Popen(
                [sys.executable, *command], env=environment, stdout=log, stderr=log
            )
            stack.callback(process.wait)
            stack.callback(process.terminate)

        if arm != "torchft":
            options = (
                f"--standalone --local-addr 127.0.0.1 --nproc-per-node {WORKERS} --max-restarts 99"
            )
            start(["-m", "torch.distributed.run", *options.split(), *module])
            yield lambda rank: None
            return
        address = stack.enter_context(lighthouse())

        def revive(rank: int) -> None:
            start(module, RANK=str(rank), TORCHFT_LIGHTHOUSE=address)

        for rank in range(WORKERS):
            revive(rank)
        yield revive


def commits_in(folder: Path) -> list[tuple[float, int, int]]:
    """The time, step and rank of each committed batch."""
    return sorted(
        (float(fields[1]), int(fields[0]), rank)
        for rank in range(WORKERS)
        if (path := folder / f"commits-{rank}").exists()
        for fields in map(str.split, path.read_text().splitlines())
        if len(fields) == 2
    )


def _wait_for_all(folder: Path, since: float) -> float:
    """Returns when the last worker was back."""
    while time.time() < since + 120:
        first = {rank: when for when, _, rank in reversed(commits_in(folder)) if when > since}
        if len(first) == WORKERS:
            return max(first.values())
        time.sleep(0.2)
    raise TimeoutError(f"The workers do not commit:\n{(folder / 'log').read_text()[-3000:]}")


def _batches_a_second(commits: list[tuple[float, int, int]], start: float, stop: float) -> float:
    """A batch that is trained again after a restart counts once."""
    before = {(step, rank) for when, step, rank in commits if when <= start}
    return len({(step, rank) for when, step, rank in commits if when <= stop} - before) / (
        stop - start
    )


def _measure(arm: str, options: Options) -> dict[str, Any]:
    chance, kills, ranks = random.Random(0), [], itertools.cycle(range(WORKERS))
    with tempfile.TemporaryDirectory() as name, _workers(arm, Path(name), options.images) as revive:
        folder = Path(name)

        def kill() -> None:
            rank = next(ranks)
            os.kill(int((folder / f"pid-{rank}").read_text().split()[-1]), signal.SIGKILL)
            kills.append(time.time())
            revive(rank)

        _wait_for_all(folder, time.time())
        time.sleep(1)
        calm = time.time()
        time.sleep(1 if options.quick else _CALM_SECONDS)
        for _ in range(1 if options.quick else _KILLS):
            kill()
            time.sleep(_SECONDS_BETWEEN_KILLS)
        end = time.time()
        for _ in range(_MORE_KILLS if arm == "sooner" and not options.quick else 0):
            time.sleep(chance.uniform(0.1, 0.3))
            kill()
            _wait_for_all(folder, kills[-1])
        commits = commits_in(folder)
    return {
        "calm_batches_a_second": _batches_a_second(commits, calm, kills[0]),
        "batches_a_second": _batches_a_second(commits, kills[0], end),
        "seconds_to_commit": [seconds_to_commit(commits, when) for when in kills],
    }


def seconds_to_commit(commits: list[tuple[float, int, int]], killed: float) -> float | None:
    """A step that was as good as agreed at the kill does not count, so the longer gap is taken."""
    times = [when for when, _, _ in commits if when > killed]
    gaps = list(itertools.pairwise([killed, *times[: WORKERS + 1]]))
    return max(gaps, key=lambda gap: gap[1] - gap[0])[1] - killed if gaps else None


def run(results: Results, options: Options) -> str:
    for arm in list(ARMS)[: 1 if options.quick else None]:
        results.measure(f"failures/{arm}", in_new_process, _measure, arm, options)
    return summary(results.measurements)


def summary(measurements: dict[str, Any]) -> str:
    rows = []
    for arm in (arm for arm in ARMS if f"failures/{arm}" in measurements):
        found = measurements[f"failures/{arm}"]
        seconds = [s for s in found["seconds_to_commit"] if s is not None]
        calm, broken = found["calm_batches_a_second"], found["batches_a_second"]
        times = (f"{statistics.median(seconds):.2f}", f"{max(seconds):.2f}")
        rows.append(
            [arm, len(seconds), *times, f"{calm:.1f}", f"{broken:.1f}", f"{broken / calm:.0%}"]
        )
    headings = [
        "Arm",
        "Kills",
        "Median to next commit (s)",
        "Longest (s)",
        "Batches a second, calm",
    ]
    return table([*headings, "With kills", "Share"], rows)


def soak_summary(measurements: dict[str, Any]) -> str:
    """Of a record that tests/soak.py wrote."""
    kinds: dict[str, list[dict[str, Any]]] = {}
    for job in measurements["jobs"]:
        kinds.setdefault(job["kind"], []).append(job)
    rows = [
        [
            kind,
            sum(sum(job["faults"].values()) for job in jobs),
            *(sum(job[count] for job in jobs) for count in ("restarts", "changes of size")),
            f"{max(job['largest difference'] for job in jobs):.1g}",
        ]
        for kind, jobs in kinds.items()
    ]
    counts = ["Faults", "Restarts", "Changes of size"]
    return table(["Jobs", *counts, "Largest difference of a weight"], rows)
