"""The process that torchrun watches. It forks the trainer, and another when that one fails."""

import atexit
import contextlib
import gc
import math
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from sooner._system import die_with_parent
from sooner.ft.health import Health, shared_health

_POLL_SECONDS = 0.01
# A longer pause of the keeper itself, as when the whole machine sleeps, is not held against anyone.
_LONGEST_POLL_SECONDS = 0.25
_MOST_DEATHS_IN_ONE_STEP = 5
# After a signal. torchrun allows 30 s, but may be gone itself.
_SECONDS_TO_SAVE = 600


@contextlib.contextmanager
def passed_signals(handler: Callable[[int, Any], None]) -> Iterator[dict[Any, Any]]:
    """Yields the earlier handlers. What nohup ignores stays ignored."""
    numbers = [signal.SIGTERM, signal.SIGINT, signal.SIGQUIT]
    numbers += [signal.SIGHUP] * (signal.getsignal(signal.SIGHUP) != signal.SIG_IGN)
    handlers = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield handlers
    finally:
        for number, earlier in handlers.items():
            signal.signal(number, earlier)


def hold_status(status: int, handlers: dict[Any, Any]) -> int:
    """Call it within `passed_signals`, whose `handlers` it changes.

    A launcher answers one worker's failure with SIGTERM to all, also to those that are just
    exiting. That must not replace the status, which tells a saved job from a killed one.
    """

    def leave(number: int, frame: Any) -> None:
        with contextlib.suppress(OSError, ValueError, RuntimeError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(status)

    if status and handlers[signal.SIGTERM] == signal.SIG_DFL:
        handlers[signal.SIGTERM] = leave
        # Python drops its handlers while it shuts down, which takes long with torch.
        atexit.register(signal.signal, signal.SIGTERM, signal.SIG_IGN)
    return status


class Keeper:
    def __init__(
        self, heartbeat_timeout: float, step_timeout: float, is_abandoned: Callable[[], bool]
    ) -> None:
        """`is_abandoned` tells whether torchrun has died, which counts as SIGTERM."""
        self._heartbeat_timeout, self._step_timeout = heartbeat_timeout, step_timeout
        self._health, self._trainer, self._is_abandoned = shared_health(), 0, is_abandoned
        self._signal, self._deadline = 0, math.inf

    def run(self, train: Callable[[Health], None]) -> int:
        """Returns the exit status of the last trainer."""
        with passed_signals(self._pass_on) as handlers:
            return hold_status(self._keep(train, handlers), handlers)

    def _keep(self, train: Callable[[Health], None], handlers: dict[Any, Any]) -> int:
        health, deaths, commits = self._health, 0, 0
        while True:
            health.is_stepping, health.is_replaceable, health.ends_on_purpose = False, True, False
            sys.stdout.flush()
            sys.stderr.flush()
            keeper = os.getpid()
            if not (trainer := os.fork()):
                self._become_trainer(train, handlers, keeper)
            self._trainer = trainer
            status, cause = self._watch()
            deaths, commits = deaths + 1 if health.commits == commits else 1, health.commits
            if health.ends_on_purpose or status == 0:
                return status
            if self._signal:
                return 128 + self._signal
            if deaths >= _MOST_DEATHS_IN_ONE_STEP or not health.is_replaceable:
                why = (
                    f"{deaths} times in one step"
                    if health.is_replaceable
                    else "and no other holds its state"
                )
                print(f"sooner: the trainer {cause}, {why}. It is not replaced.", file=sys.stderr)
                return status
            health.cause = health.cause or cause.encode()

    def _pass_on(self, number: int, frame: Any) -> None:
        """The trainer saves and ends. SIGQUIT ends it at once."""
        self._signal = number
        self._deadline = min(self._deadline, time.monotonic() + _SECONDS_TO_SAVE)
        if self._trainer:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._trainer, signal.SIGKILL if number == signal.SIGQUIT else number)

    def _watch(self) -> tuple[int, str]:
        health, trainer, cause = self._health, self._trainer, ""
        seen, quiet, last = (0, 0), [0.0, 0.0], time.monotonic()
        unnoticed = 0.0
        while not (ended := os.waitpid(trainer, os.WNOHANG))[0]:
            time.sleep(_POLL_SECONDS)
            if not self._signal and self._is_abandoned():
                self._pass_on(signal.SIGTERM, None)
            now, counts = time.monotonic(), (health.heartbeats, health.progress)
            passed, last = min(now - last, _LONGEST_POLL_SECONDS), now
            quiet = [(q + passed) * (a == b) for q, a, b in zip(quiet, seen, counts, strict=True)]
            quiet[1] *= health.is_stepping
            seen = counts
            if quiet[0] > self._heartbeat_timeout:
                cause, unnoticed = f"froze for {self._heartbeat_timeout:g} s", quiet[0]
            elif quiet[1] > self._step_timeout:
                cause, unnoticed = f"hung for {self._step_timeout:g} s", quiet[1]
            if cause or now > self._deadline:
                os.kill(trainer, signal.SIGKILL)
        # Its loader workers hold its sockets open, and the peers must see those close.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(trainer, signal.SIGKILL)
        self._trainer, health.seconds_unnoticed = 0, unnoticed
        status = os.waitstatus_to_exitcode(ended[1])
        if status >= 0:
            return status, cause or f"exited with status {status}"
        return 128 - status, cause or f"was killed by {signal.Signals(-status).name}"

    def _become_trainer(
        self, train: Callable[[Health], None], handlers: dict[Any, Any], keeper: int
    ) -> NoReturn:
        status = 1
        try:
            os.setpgid(0, 0)
            # A collection would otherwise walk, and so copy, all that the keeper has imported.
            gc.freeze()
            for number, handler in handlers.items():
                signal.signal(number, handler)
            die_with_parent()
            threading.Thread(target=self._beat, args=(keeper,), daemon=True).start()
            train(self._health)
            status = 0
        except SystemExit as request:
            status = request.code if isinstance(request.code, int) else int(bool(request.code))
            if isinstance(request.code, str):
                print(request.code, file=sys.stderr)
        except KeyboardInterrupt:
            status = 128 + signal.SIGINT
        except BaseException:
            traceback.print_exc()
        finally:
            self._health.ends_on_purpose = True
            with contextlib.suppress(OSError, ValueError):
                sys.stdout.flush()
                sys.stderr.flush()
            # The code after `launch` is the keeper's, and a broken group could block a clean exit.
            os._exit(status)

    def _beat(self, keeper: int) -> None:
        while os.getppid() == keeper:
            self._health.heartbeats += 1
            time.sleep(min(1.0, self._heartbeat_timeout / 10))
        os.killpg(0, signal.SIGKILL)
