"""Forms the process group anew after each failure, through the launcher's store.

The store counts generations. Every new trainer raises the count, and so does a rank that sees a
failure; all then meet under the highest. The count outlives torchrun's restarts, so keys of an
earlier attempt cannot be mistaken for this one's, whatever each agent's restart count is.
"""

import contextlib
import itertools
import sys
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore, Store  # type: ignore[attr-defined]

from sooner._torch_private import all_process_groups, forget_failed_group
from sooner._versions import set_group_timeout
from sooner.distributed.collectives import Collectives, is_distributed
from sooner.ft.cluster import Cluster, Interrupted, Unrecoverable
from sooner.ft.vitals import Vitals

_BARRIER_POLL_SECONDS, _WAIT_POLL_SECONDS, _NCCL_POLL_SECONDS = 0.004, 0.05, 0.0002
_SIGN_OF_LIFE_SECONDS = 0.5
# All ranks are present before they connect, so this is generous. It doubles after each failure.
_CONNECT_SECONDS, _CONNECT_SECONDS_PER_RANK = 1.0, 0.05
# torchrun sends SIGKILL 30 s after SIGTERM. A step gets this much of that, and the save the rest.
_STOP_GRACE_SECONDS = 10


class Membership(Cluster):
    def __init__(
        self,
        connect: Callable[[], Store],
        rank: int,
        size: int,
        backend: str,
        vitals: Vitals,
        *,
        timeout: float,
        silence_limit: float,
    ) -> None:
        super().__init__()
        self.rank, self.size, self.vitals, self.can_regroup = rank, size, vitals, True
        self._backend, self.timeout, self._silence_limit = backend, timeout, silence_limit
        self._store, own_client = (PrefixStore("sooner", connect()) for _ in range(2))
        self._store.set_timeout(timedelta(seconds=silence_limit))
        self._store.add("given up", 0)
        self.generation = self._first_generation = self._store.add("generation", 1)
        # The next rank's count of signs of life, and when it last changed.
        self._neighbour: tuple[int, float] | None = None
        self.connect_seconds = _CONNECT_SECONDS + _CONNECT_SECONDS_PER_RANK * size
        threading.Thread(target=self._show_life, args=(own_client,), daemon=True).start()

    def _show_life(self, store: Store) -> None:
        with contextlib.suppress(RuntimeError):
            while True:
                store.add(f"alive/{self.rank}", 1)
                time.sleep(_SIGN_OF_LIFE_SECONDS)

    def collectives(self) -> Collectives | None:
        plain = super().collectives()
        return plain and _WatchedCollectives(plain.group, plain.device, self)

    def regroup(self) -> None:
        if not self.can_regroup:
            raise Unrecoverable("A worker failed, and no other holds a copy of its shards.")
        with self._store_errors():
            self._raise_generation()
        self.form()

    def _raise_generation(self) -> None:
        self._store.compare_set("generation", str(self.generation), str(self.generation + 1))

    def give_up(self) -> None:
        with contextlib.suppress(RuntimeError):
            self._store.set("given up", self._store.get("generation").decode())

    def form(self) -> None:
        for failures in itertools.count():
            _drop_groups()
            with self._store_errors():
                self._wait_for_all()
                if self._connect(min(self.connect_seconds * 2**failures, self.timeout)):
                    self._neighbour = (-1, time.monotonic())
                    return
                self._raise_generation()

    def _wait_for_all(self) -> None:
        start, joined = time.monotonic(), None
        while True:
            self.generation = self.latest_generation()
            arrived = self._store.add(f"{self.generation}/arrived", int(joined != self.generation))
            if arrived >= self.size:
                return
            joined, waited = self.generation, time.monotonic() - start
            if self.stop_requested_at is not None:
                raise Unrecoverable("The job was told to stop while a worker was missing.")
            if waited > self.timeout:
                raise Unrecoverable(f"Only {arrived} of {self.size} ranks came in {waited:.0f} s.")
            time.sleep(min(max(_BARRIER_POLL_SECONDS, waited / 20), 0.5))

    def _connect(self, seconds: float) -> bool:
        store, hook = PrefixStore(str(self.generation), self._store), sys.excepthook
        try:
            dist.init_process_group(
                self._backend, None, timedelta(seconds=seconds), self.size, self.rank, store
            )
        except RuntimeError:
            forget_failed_group()
            return False
        finally:
            sys.excepthook = hook  # each call wraps it once more
        set_group_timeout(dist.group.WORLD, timedelta(seconds=self.timeout))
        return True

    def latest_generation(self) -> int:
        """Called all through a wait. Raises if the wait is in vain."""
        self.vitals.progress += 1
        with self._store_errors():
            generation, given_up = map(int, self._store.multi_get(["generation", "given up"]))
            if given_up >= self._first_generation:
                raise Unrecoverable("Another rank has stopped the job. Its error says why.")
            if self._neighbour is not None:
                self._check_neighbour(*self._neighbour)
        stop = self.stop_requested_at
        if stop is not None and time.monotonic() - stop > _STOP_GRACE_SECONDS:
            raise Unrecoverable("The job was told to stop, and the step did not end in time.")
        return generation

    def _check_neighbour(self, count: int, since: float) -> None:
        rank, now = (self.rank + 1) % self.size, time.monotonic()
        if now - since < _SIGN_OF_LIFE_SECONDS:
            return
        if (latest := self._store.add(f"alive/{rank}", 0)) != count:
            self._neighbour = (latest, now)
        elif now - since > self._silence_limit:
            raise Unrecoverable(f"Rank {rank} and its keeper are gone, perhaps with their host.")

    @contextlib.contextmanager
    def _store_errors(self) -> Any:
        try:
            yield
        except dist.DistError as error:
            raise Unrecoverable("The launcher's store is gone, perhaps with its host.") from error


def _drop_groups() -> None:
    """In the background: a gloo group ends only once its peers have closed their sockets too."""
    if not is_distributed():
        return
    groups = all_process_groups()
    if "nccl" in dist.get_backend():
        for group in groups:
            group.abort()
    dist.destroy_process_group()
    threading.Thread(target=groups.clear, daemon=True).start()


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
