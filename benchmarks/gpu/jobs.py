"""Runs each job in a process of its own, so that a crash or a hang costs only that job."""

import contextlib
import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import torch

from sooner._system import die_with_parent

Result = dict[str, Any]
# It yields a result for each of its stages, and goes on only when it is asked for the next.
Job = Callable[[], Iterator[Result]]
OUT_OF_TIME = "it did not end in time"
_CONTEXT = multiprocessing.get_context("forkserver")


def import_once() -> None:
    """Where torch has CUDA, an import may touch it, and a forked process cannot then use it."""
    modules = ["torch._dynamo", "benchmarks.gpu.measurements", "benchmarks.gpu.peers"]
    _CONTEXT.set_forkserver_preload([] if torch.version.cuda or torch.version.hip else modules)


def _answer(job: Job, pipe: Connection) -> None:
    os.setpgid(0, 0)  # so that its compilers and test workers can be ended with it
    die_with_parent()
    try:
        for result in job():
            pipe.send(result)
            pipe.recv()
    except Exception as error:
        pipe.send({"error": f"{type(error).__name__}: {error}", "trace": traceback.format_exc()})


class Worker(contextlib.AbstractContextManager["Worker"]):
    """It begins the job's first stage at once."""

    def __init__(self, job: Job) -> None:
        self._pipe, theirs = _CONTEXT.Pipe()
        self._process = _CONTEXT.Process(target=_answer, args=(job, theirs))
        self._process.start()
        theirs.close()
        self._has_answered = self._is_stopped = False

    def next_result(self, deadline: float) -> Result:
        """That of a failure has an "error"."""
        try:
            if self._has_answered:
                self._pipe.send(None)
            self._has_answered = True
            if self._pipe.poll(max(0, deadline - time.monotonic())):
                return self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            return {"error": f"its process ended with status {self._process.exitcode}"}
        return {"error": OUT_OF_TIME}

    def stop(self) -> None:
        if not self._is_stopped:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()
            self._process.join()
        self._is_stopped = True

    def __exit__(self, *error: object) -> None:
        self.stop()
