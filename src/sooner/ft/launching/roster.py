"""The keepers of an elastic job, and which of them are alive, as the rendezvous store has them."""

import contextlib
import itertools
import json
import os
import threading
import time
from collections import defaultdict
from typing import NamedTuple

from torch.distributed import Store  # type: ignore[attr-defined]

_GONE = b"gone"
_SIGNS_PER_TIMEOUT = 10


class Member(NamedTuple):
    name: str
    node: str
    local_rank: int
    node_size: int


def own_member(node: str, keeper: int) -> Member:
    local_rank, size = (int(os.environ[key]) for key in ("LOCAL_RANK", "LOCAL_WORLD_SIZE"))
    return Member(f"{node}/{local_rank}/{keeper}", node, local_rank, size)


class Roster:
    def __init__(self, store: Store, node_timeout: float) -> None:
        self._store, self._timeout = store, node_timeout
        # Each keeper's latest sign of life, and when this process first saw it.
        self._signs: dict[str, tuple[bytes, float]] = {}
        self._has_left = threading.Event()

    def enter(self, member: Member) -> None:
        """From now on, this process gives signs of life."""
        self._store.set(f"signs/{member.name}", "0")
        self._store.append("roster", json.dumps(member) + "\n")  # type: ignore[attr-defined]
        threading.Thread(target=self._show_life, args=(member.name,), daemon=True).start()

    def _show_life(self, name: str) -> None:
        with contextlib.suppress(RuntimeError):
            for count in itertools.count(1):
                if self._has_left.wait(self._timeout / _SIGNS_PER_TIMEOUT):
                    return
                self._store.set(f"signs/{name}", str(count))

    def leave(self, member: Member) -> None:
        self._has_left.set()
        with contextlib.suppress(RuntimeError):
            self._store.set(f"signs/{member.name}", _GONE.decode())

    def living(self, names: list[str]) -> set[str]:
        """One that is found silent is marked, so that nobody waits for it a second time."""
        now, alive = time.monotonic(), set()
        signs = self._store.multi_get([f"signs/{name}" for name in names])
        for name, sign in zip(names, signs, strict=True):
            if self._signs.get(name, (None,))[0] != sign:
                self._signs[name] = (sign, now)
            if sign != _GONE and now - self._signs[name][1] > self._timeout:
                self._store.compare_set(f"signs/{name}", sign.decode(), _GONE.decode())
            elif sign != _GONE:
                alive.add(name)
        return alive

    def whole_nodes(self) -> list[list[str]]:
        """The names on each node whose keepers are all alive, the oldest node first."""
        members = [Member(*json.loads(line)) for line in self._store.get("roster").splitlines()]
        alive = self.living([member.name for member in members])
        nodes: dict[tuple[str, int], dict[int, str]] = defaultdict(dict)
        for member in members:
            if member.name in alive:
                nodes[member.node, member.node_size][member.local_rank] = member.name
        return [
            [names[rank] for rank in sorted(names)]
            for (_, size), names in nodes.items()
            if len(names) == size
        ]
