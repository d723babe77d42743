"""Lets a keeper and its trainer live through the restart with which torchrun admits a node.

torchrun stops and starts all its workers whenever a node joins. So an elastic worker is only a
stand-in: it passes signals to a keeper in a session of its own, and ends with that keeper's status.
Stopped for a restart, it ends alone, and the next stand-in finds the keeper still training.
"""

import contextlib
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from torch.distributed import PrefixStore, Store  # type: ignore[attr-defined]

from sooner._torch_private import excuse_from_exit_barrier, publish_address_for_next_rounds
from sooner.ft.launching.keeper import hold_status, passed_signals
from sooner.ft.launching.rendezvous import Agent, is_running
from sooner.ft.launching.roster import Member, Roster, own_member

_POLL_SECONDS = 0.02


class StandIn:
    def __init__(self, agent: Agent, timeout: float, node_timeout: float) -> None:
        self._agent, self._timeout, self._node_timeout = agent, timeout, node_timeout
        self._rendezvous = agent.connect(timeout)
        self._store = self._within(self._rendezvous)
        self._key = f"keeper/{agent.node}/{os.environ['LOCAL_RANK']}"
        self._signals: list[int] = []

    def _within(self, store: Store) -> Store:
        return PrefixStore(f"sooner/{self._agent.run_id}", store)

    def connect(self) -> Store:
        return self._within(self._agent.connect(self._timeout))

    @property
    def has_keeper(self) -> bool:
        return bool(self._store.check([self._key]))

    def run(self, keep: Callable[[Member], int]) -> int:
        """Calls `keep` in a new process, unless an earlier stand-in has."""
        publish_address_for_next_rounds(self._rendezvous, self._agent.run_id)
        if self.has_keeper:
            keeper = int(self._store.get(self._key))
        else:
            sys.stdout.flush()
            sys.stderr.flush()
            keeper = os.fork() or self._become_keeper(keep)
            self._store.set(self._key, str(keeper))
        name = own_member(self._agent.node, keeper).name
        with passed_signals(self._note) as handlers:
            while is_running(keeper):
                time.sleep(_POLL_SECONDS)
                while self._signals:
                    number = self._signals.pop()
                    if number == signal.SIGTERM and self._is_restart(name):
                        return 128 + number
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(keeper, number)
            status = 1
            with contextlib.suppress(RuntimeError):  # without the store, the job has failed
                status = self._conclude(name)
            return hold_status(status, handlers)

    def _note(self, number: int, frame: Any) -> None:
        self._signals.append(number)

    def _is_restart(self, name: str) -> bool:
        with contextlib.suppress(Exception):  # a rendezvous that is gone restarts nothing
            resizes = self._store.add(f"resizes/{name}", 0)
            return bool(resizes) and self._agent.sees_waiting_node(self._rendezvous)
        return False

    def _conclude(self, name: str) -> int:
        store = self._store
        store.delete_key(self._key)
        if not store.check([f"end/{name}"]):
            return 1
        status, nodes = int(store.get(f"end/{name}")), store.add(f"nodes/{name}", 0)
        if status == 0 and 0 < nodes < (launched := int(os.environ["GROUP_WORLD_SIZE"])):
            excuse_from_exit_barrier(self._rendezvous, self._agent.run_id, launched - nodes)
        return status

    def _become_keeper(self, keep: Callable[[Member], int]) -> NoReturn:
        try:
            os.setsid()
            member = own_member(self._agent.node, os.getpid())
            roster, store = Roster(self.connect(), self._node_timeout), self.connect()
            roster.enter(member)
            status = keep(member)
            roster.leave(member)
            store.set(f"end/{member.name}", str(status))
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(0)
