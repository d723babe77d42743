"""Lets processes work one at a time, in turns, so that the machine's drift hits all alike."""

import contextlib
import socket
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

_TOKEN = b"."


@dataclass(frozen=True)
class Slot:
    address: tuple[str, int]
    turns: int

    @contextlib.contextmanager
    def taken(self) -> Iterator[Callable[[], None]]:
        """The first turn begins at once. What this yields ends a turn, and waits for the next."""
        with socket.create_connection(self.address) as connection:

            def next_turn() -> None:
                connection.sendall(_TOKEN)
                if not connection.recv(1):
                    raise ConnectionError("the benchmark has stopped")

            yield next_turn


class Conductor(contextlib.ExitStack):
    def __init__(self, turns: int) -> None:
        super().__init__()
        self._server = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        self._server.settimeout(0.2)
        self.slot = Slot(self._server.getsockname(), turns)
        self._admitted: dict[socket.socket, Future[Any]] = {}

    def admit(self, run: Future[Any]) -> None:
        """Waits until the process behind `run` has ended its first turn."""
        while not run.done():
            with contextlib.suppress(TimeoutError):
                connection = self.enter_context(self._server.accept()[0])
                self._admitted[connection] = run
                return self._await_end_of_turn(connection)
        run.result()

    def conduct(self) -> None:
        """Until every process has left its slot."""
        while self._admitted:
            for connection in list(self._admitted):
                self._give_turn(connection)

    def _give_turn(self, connection: socket.socket) -> None:
        connection.sendall(_TOKEN)
        self._await_end_of_turn(connection)

    def _await_end_of_turn(self, connection: socket.socket) -> None:
        if not connection.recv(1):
            self._admitted.pop(connection).result()  # raises, if it has failed


def in_turns(turns: int, jobs: Mapping[str, Callable[[Slot], Any]]) -> dict[str, Any]:
    """Each job is called in a thread, and takes its slot in a process of its own."""
    with ThreadPoolExecutor(len(jobs)) as threads, Conductor(turns) as conductor:
        runs = {}
        for label, job in jobs.items():
            runs[label] = threads.submit(job, conductor.slot)
            conductor.admit(runs[label])
        conductor.conduct()
    return {label: run.result() for label, run in runs.items()}
