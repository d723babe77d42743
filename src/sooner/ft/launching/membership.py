"""Forms the process group anew after each failure, through the launcher's store.

The store counts generations. Every new trainer raises the count, and so does a rank that sees a
failure; all then meet under the highest. The count outlives torchrun's restarts, so keys of an
earlier attempt cannot be mistaken for this one's, whatever each agent's restart count is.
"""

import contextlib
import itertools
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore, Store  # type: ignore[attr-defined]

from sooner._torch_private import abort_together, all_process_groups, forget_failed_group
from sooner._versions import set_group_timeout
from sooner.distributed.collectives import Collectives, is_distributed
from sooner.errors import summarize
from sooner.ft.cluster import Cluster, Interrupted, Unrecoverable
from sooner.ft.health import Health
from sooner.ft.launching.sockets import Socket, open_sockets, shut_down

_BARRIER_POLL_SECONDS, _WAIT_POLL_SECONDS, _NCCL_POLL_SECONDS = 0.004, 0.05, 0.0002
_WATCH_SECONDS = 0.2
# All ranks are present before they connect, so this is generous. It doubles after each failure.
_CONNECT_SECONDS, _CONNECT_SECONDS_PER_RANK = 1.0, 0.05
# torchrun sends SIGKILL 30 s after SIGTERM. A step gets this much of that, and the save the rest.
_STOP_GRACE_SECONDS = 10


class Membership(Cluster):
    def __init__(
        self,
        connect: Callable[[], Store],
        *,
        backend: str,
        health: Health,
        timeout: float,
        silence_limit: float,
    ) -> None:
        super().__init__()
        self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self.members = [str(rank) for rank in range(self.size)]
        self.health, self.can_regroup = health, True
        self._backend, self.timeout, self._silence_limit = backend, timeout, silence_limit
        self._store = connect()
        self._store.set_timeout(timedelta(seconds=silence_limit))
        self._store.add("given up", 0)
        self.generation = self._first_generation = self._store.add("generation", 1)
        # The next rank's count of signs of life, and when it last changed.
        self._neighbour = (-1, 0.0)
        # What the watcher's thread has found: the latest generation, and a host that is gone.
        self._newest, self._loss = 0, ""
        self._is_formed = self._was_member = self._was_aborted = False
        self._groups_lock, self._sockets = threading.Lock(), set[Socket]()
        if health.cause:
            self._declare_broken(self._store, self.generation - 1)
        self.connect_seconds = _CONNECT_SECONDS + _CONNECT_SECONDS_PER_RANK * self.size
        threading.Thread(target=self._watch, args=(connect(),), daemon=True).start()

    @property
    def is_outdated(self) -> bool:
        return self._newest > self.generation

    def _watch(self, store: Store) -> None:
        with contextlib.suppress(RuntimeError):
            while True:
                self._watch_neighbour(store)
                self._newest = store.add("generation", 0)
                with self._groups_lock:
                    if self._is_formed and (
                        self._loss or store.check([f"{self.generation}/broken"])
                    ):
                        # FSDP2 and the user wait where nothing else can reach them.
                        self._abort()
                time.sleep(_WATCH_SECONDS)

    def _watch_neighbour(self, store: Store) -> None:
        store.add(f"alive/{self.rank}", 1)
        rank, now, (count, since) = (self.rank + 1) % self.size, time.monotonic(), self._neighbour
        if (latest := store.add(f"alive/{rank}", 0)) != count or not latest:
            self._neighbour, self._loss = (latest, now), ""
        elif now - since > self._silence_limit:
            self._loss = f"Rank {rank} and its keeper are gone, perhaps with their host."

    @staticmethod
    def _declare_broken(store: Store, generation: int) -> None:
        """A new generation alone does not say so: a node may only wish to join."""
        store.set(f"{generation}/broken", "")

    def _abort(self) -> None:
        shut_down(self._sockets)
        self._sockets = set()
        if "nccl" in self._backend and not self._was_aborted:
            self._was_aborted = True
            abort_together(all_process_groups())

    def require_intact(self) -> None:
        if self._was_aborted:
            raise Interrupted("NCCL was aborted, since a worker has failed.")

    def retire(self, error: BaseException) -> None:
        traceback.print_exception(error)
        self.health.cause = f"had a device error ({summarize(error)[:90]})".encode(
            "ascii", "replace"
        )
        os._exit(1)

    def collectives(self) -> Collectives | None:
        plain = super().collectives()
        return plain and _WatchedCollectives(plain.group, plain.device, self)

    def regroup(self) -> None:
        if not self.can_regroup:
            raise Unrecoverable("A worker failed, and no other holds a copy of its shards.")
        with self._store_errors():
            self._declare_broken(self._store, self.generation)
            self._raise_generation()
        self.form()

    def _raise_generation(self) -> None:
        self._store.compare_set("generation", str(self.generation), str(self.generation + 1))

    def give_up(self) -> None:
        with contextlib.suppress(RuntimeError):
            self._store.set("given up", self._store.get("generation").decode())

    def depart(self) -> None:
        """Unlike `give_up`, this lets the others finish the collective that they are in."""
        with contextlib.suppress(RuntimeError):
            self._store.set("departed", str(self.generation))

    def form(self) -> None:
        for failures in itertools.count():
            self._drop_groups()
            with self._store_errors():
                self._wait_for_all()
                if self._connect(min(self.connect_seconds * 2**failures, self.timeout)):
                    self._is_formed = self._was_member = True
                    return
                self._raise_generation()

    def _drop_groups(self) -> None:
        """In the background: a gloo group ends only once its peers have closed their sockets."""
        with self._groups_lock:
            if is_distributed():
                groups = all_process_groups()
                self._abort()
                dist.destroy_process_group()
                threading.Thread(target=groups.clear, daemon=True).start()
            self._is_formed = self._was_aborted = False

    def _wait_for_all(self) -> None:
        start, joined = time.monotonic(), None
        while True:
            self.generation, waited = self.latest_generation(), time.monotonic() - start
            if self._have_all_come(joined != self.generation, waited):
                return
            joined = self.generation
            if self.stop.number:
                raise Unrecoverable("The job was told to stop while a worker was missing.")
            if waited > self.timeout:
                raise Unrecoverable(f"Not all {self.size} ranks came in {waited:.0f} s.")
            time.sleep(min(max(_BARRIER_POLL_SECONDS, waited / 20), 0.5))

    def _have_all_come(self, is_first_try: bool, waited: float) -> bool:
        if self._store.add(f"{self.generation}/arrived", int(is_first_try)) >= self.size:
            return True
        if self._store.add("departed", 0) >= self._first_generation:
            raise Unrecoverable("Another rank has left main, so the job cannot go on.")
        return False

    def _connect(self, seconds: float) -> bool:
        store, hook = PrefixStore(str(self.generation), self._store), sys.excepthook
        earlier = open_sockets()
        try:
            dist.init_process_group(
                self._backend, None, timedelta(seconds=seconds), self.size, self.rank, store
            )
        except RuntimeError:
            forget_failed_group()
            return False
        finally:
            sys.excepthook = hook  # each call wraps it once more
        self._sockets = open_sockets() - earlier
        set_group_timeout(dist.group.WORLD, timedelta(seconds=self.timeout))
        return True

    def latest_generation(self) -> int:
        """Called all through a wait. Raises if the wait is in vain."""
        self.health.progress += 1
        with self._store_errors():
            generation, given_up = map(int, self._store.multi_get(["generation", "given up"]))
            if given_up >= self._first_generation:
                raise Unrecoverable("Another rank has stopped the job. Its error says why.")
        if self._loss and self._was_member:
            raise Unrecoverable(self._loss)
        if self.stop.seconds > _STOP_GRACE_SECONDS:
            raise Unrecoverable("The job was told to stop, and the step did not end in time.")
        return generation

    @contextlib.contextmanager
    def _store_errors(self) -> Any:
        try:
            yield
        except dist.DistError as error:
            raise Unrecoverable("The launcher's store is gone, perhaps with its host.") from error


class _WatchedCollectives(Collectives):
    """Its waits end when any rank reports a failure. Torch's would last the whole timeout."""

    def __init__(self, group: Any, device: torch.device, membership: Membership) -> None:
        super().__init__(group, device)
        self._membership = membership

    def node(self, size: int) -> Collectives:
        membership = self._membership
        if size == self.size:
            return self
        first = self.rank // size * size
        group = dist.new_group(
            list(range(first, first + size)),
            timedelta(seconds=5 * membership.connect_seconds),
            use_local_synchronization=True,
        )
        set_group_timeout(group, timedelta(seconds=membership.timeout))
        return _WatchedCollectives(group, self.device, membership)

    def wait(self, work: Any) -> None:
        done, membership = threading.Event(), self._membership
        try:
            work.get_future().add_done_callback(lambda _: done.set())
            checked = time.monotonic()
            while not work.is_completed():
                # NCCL's future is done as soon as the kernel is queued.
                if done.wait(_WAIT_POLL_SECONDS):
                    time.sleep(_NCCL_POLL_SECONDS if torch.cuda.is_initialized() else 0)
                if time.monotonic() - checked >= _WAIT_POLL_SECONDS:
                    checked = time.monotonic()
                    if membership.latest_generation() != membership.generation:
                        raise Interrupted
            work.wait()
        except RuntimeError as error:
            raise Interrupted(str(error)) from None
        membership.require_intact()
