"""Gives each run a process of its own, so that one that crashes or hangs takes no other along."""

import contextlib
import json
import os
import pickle
import select
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from sooner.comparing import worker
from sooner.comparing.tasks import TaskSource
from sooner.errors import ConfigError, summarize

_COMMAND = [sys.executable, "-P", "-c", f"from {worker.__name__} import main; main()"]
KEPT_OUTPUT = 4000


class Processes:
    def __init__(self, source: TaskSource) -> None:
        self._source = source
        self._server: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        if self._server is not None:
            with self._server:
                self._server.kill()
            self._server = None

    def call(
        self, function: Callable[..., Any], *arguments: Any, timeout: float | None
    ) -> dict[str, Any]:
        """What `function(task, source, *arguments)` returns, or a dict with an "error"."""
        try:
            request = pickle.dumps(self._source) + pickle.dumps((function, arguments))
        except Exception as error:
            raise ConfigError(
                f"A recipe cannot be sent to another process ({summarize(error)}). Define its "
                "methods at the top level of a file."
            ) from None
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
            folder = Path(name)
            (folder / worker.REQUEST).write_bytes(request)
            (folder / worker.LOG).touch()
            status = (self._forked if worker.CAN_FORK else self._started)(folder, timeout)
            if status is not None and (folder / worker.ANSWER).exists():
                answer: dict[str, Any] = json.loads((folder / worker.ANSWER).read_text("utf-8"))
                if answer.get("is_usage"):
                    raise ConfigError(answer["error"])
                return answer
            output = (folder / worker.LOG).read_bytes()[-KEPT_OUTPUT:].decode(errors="replace")
        return {
            "error": cause_of_end(status, timeout),
            "traceback": output,
            "timed_out": status is None,
        }

    def _started(self, folder: Path, timeout: float | None) -> int | None:
        with (
            (folder / worker.LOG).open("wb") as log,
            contextlib.suppress(subprocess.TimeoutExpired),
        ):
            command = [*_COMMAND, str(folder)]
            return subprocess.run(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, timeout=timeout
            ).returncode
        return None

    def _forked(self, folder: Path, timeout: float | None) -> int | None:
        if self._server is None:
            self._server = subprocess.Popen(
                _COMMAND, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
            )
        requests, replies = self._server.stdin, self._server.stdout
        assert requests is not None
        assert replies is not None
        requests.write(f"{json.dumps(str(folder))}\n".encode())
        if not (line := replies.readline()):
            raise RuntimeError("The process that starts the runs has failed. Its error is above.")
        has_ended = False
        try:
            has_ended = bool(select.select([replies], [], [], timeout)[0])
            if not has_ended:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(line), signal.SIGUSR1)  # it prints where it hangs
                select.select([replies], [], [], 0.3)
        finally:
            if not has_ended:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(int(line), signal.SIGKILL)
        status = int(replies.readline())
        return status if has_ended else None


def cause_of_end(status: int | None, timeout: float | None) -> str:
    if status is None:
        return f"it did not end within {timeout:.0f} s. If it only needs longer, raise the timeout"
    if status == -9:
        return "its process was killed, as happens when memory runs out"
    return f"its process ended with {f'signal {-status}' if status < 0 else f'status {status}'}"
