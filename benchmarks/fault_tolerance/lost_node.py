"""Two torchrun agents, of which one is killed and brought back later: sooner beside torchft."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil

from benchmarks.fault_tolerance.failures import SETTINGS, commits_in, lighthouse, seconds_to_commit
from benchmarks.harness import Options, Results, in_new_process, table

_NODES, _CALM_SECONDS, _SECONDS_AWAY, _SECONDS_BACK = 2, 6, 15, 25


def _kill(agent: subprocess.Popen[bytes]) -> None:
    """With all that it has started, as when its machine fails."""
    with contextlib.suppress(psutil.NoSuchProcess):
        root = psutil.Process(agent.pid)
        for process in (root, *root.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
    agent.wait()


@contextlib.contextmanager
def _agents(arm: str, folder: Path, images: Path) -> Iterator[Callable[[int], Any]]:
    """Yields what starts a node."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with contextlib.ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("w"))
        settings = os.environ | SETTINGS | {"NODES": str(_NODES)}
        if arm == "torchft":
            settings["TORCHFT_LIGHTHOUSE"] = stack.enter_context(lighthouse())

        def start(node: int) -> Any:
            options = "--standalone"
            if arm == "sooner":
                options = f"--nnodes 1:{_NODES} --max-restarts 9 --rdzv-backend c10d"
                options += f" --rdzv-endpoint 127.0.0.1:{port} --rdzv-conf is_host={int(not node)}"
            command = ["torch.distributed.run", *options.split(), "--local-addr", "127.0.0.1"]
            command += [
                "-m",
                "benchmarks.fault_tolerance.failing_worker",
                arm,
                str(folder),
                str(images),
            ]
            agent = subprocess.Popen(
                [sys.executable, "-m", *command],
                env=settings | {"NODE": str(node)},
                stdout=log,
                stderr=log,
            )
            stack.callback(_end, agent, node)
            return agent

        def _end(agent: Any, node: int) -> None:
            # A keeper that has outlived one of torchrun's restarts is no longer its descendant.
            with contextlib.suppress(OSError, psutil.NoSuchProcess):
                if agent.poll() is None:
                    trainer = psutil.Process(int((folder / f"pid-{node}").read_text().split()[-1]))
                    trainer.parent().kill()
                    trainer.kill()
            _kill(agent)

        yield start


def _batches(arm: str, commits: list[tuple[float, int, int]], start: float, stop: float) -> int:
    """A step of sooner's has the whole global batch, however many nodes there are."""
    done = {(step, node) for when, step, node in commits if start < when <= stop}
    return _NODES * len({step for step, _ in done}) if arm == "sooner" else len(done)


def _measure(arm: str, options: Options) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as name, _agents(arm, Path(name), options.images) as start:
        folder, deadline = Path(name), time.time() + 120
        _, victim = map(start, range(_NODES))
        while len({node for *_, node in commits_in(folder)}) < _NODES:
            if time.time() > deadline:
                raise TimeoutError(f"No commits:\n{(folder / 'log').read_text()[-3000:]}")
            time.sleep(0.2)
        time.sleep(1)
        calm = time.time()
        time.sleep(_CALM_SECONDS)
        killed = time.time()
        _kill(victim)
        time.sleep(_SECONDS_AWAY)
        started = time.time()
        start(1)
        time.sleep(_SECONDS_BACK)
        end, commits = time.time(), commits_in(folder)
    back = next((when for when, _, node in commits if node == 1 and when > started), None)
    return {
        "calm_batches_a_second": _batches(arm, commits, calm, killed) / (killed - calm),
        "batches_a_second": _batches(arm, commits, killed, end) / (end - killed),
        "seconds_to_commit": seconds_to_commit(commits, killed),
        "seconds_to_rejoin": back and back - started,
        "batches_in_each_second": [
            _batches(arm, commits, killed + n, killed + n + 1) for n in range(int(end - killed))
        ],
    }


def run(results: Results, options: Options) -> str:
    rows = []
    for arm in ("sooner", "torchft")[: 1 if options.quick else None]:
        for trial in options.seeds:
            key = f"lost_node/{arm}/{trial}"
            found = results.measure(key, in_new_process, _measure, arm, options)
            calm, broken = found["calm_batches_a_second"], found["batches_a_second"]
            figures = (found["seconds_to_commit"], found["seconds_to_rejoin"], calm, broken)
            cells = ("never" if figure is None else f"{figure:.1f}" for figure in figures)
            rows.append([arm, *cells, f"{broken / calm:.0%}"])
    headings = ["Arm", "Loss to next commit (s)", "Start to rejoining (s)"]
    return table([*headings, "Batches a second, calm", "From the loss on", "Share"], rows)
