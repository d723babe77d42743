"""A group of whichever nodes are alive, under `torchrun --nnodes MIN:MAX`."""

import contextlib
import json
import os
from collections.abc import Callable
from typing import Any

from torch.distributed import Store  # type: ignore[attr-defined]

from sooner.ft.cluster import Unrecoverable
from sooner.ft.launching.membership import Membership
from sooner.ft.launching.roster import Member, Roster

# For the other nodes that torchrun has started with this one to get as far as `launch`.
_START_SECONDS = 60


class ElasticMembership(Membership):
    def __init__(
        self,
        connect: Callable[[], Store],
        member: Member,
        min_nodes: int,
        node_timeout: float,
        **options: Any,
    ) -> None:
        self._name, self._min_nodes = member.name, min_nodes
        # A client each, since the watcher's thread has one.
        self._roster, self._watched = (Roster(connect(), node_timeout) for _ in range(2))
        super().__init__(connect, **options)

    def allow_resizing(self, is_allowed: bool) -> None:
        self.can_resize = is_allowed
        with self._store_errors():
            self._store.set(f"resizes/{self._name}", str(int(is_allowed)))

    def regroup(self) -> None:
        before = self.rank, self.size
        super().regroup()
        if (self.rank, self.size) != before and not self.can_resize:
            raise Unrecoverable(
                f"The world size went from {before[1]} to {self.size}. This job needs new "
                "processes for that, which torchrun starts if it has --max-restarts left."
            )

    def give_up(self) -> None:
        if not (self.can_resize and self.stop.number):
            super().give_up()

    def depart(self) -> None:
        """Leaves for its stand-in the number of nodes that the job has ended with."""
        if self.rank == 0:
            nodes = {name.partition("/")[0] for name in self.members}
            with contextlib.suppress(RuntimeError):
                self._store.set(f"nodes/{self._name}", str(len(nodes)))

    def _watch_neighbour(self, store: Store) -> None:
        generation, members = self.generation, self.members
        neighbour = members[(self.rank + 1) % len(members)]
        if self._is_formed and not self._watched.living([neighbour]):
            self._declare_broken(store, generation)
            store.compare_set("generation", str(generation), str(generation + 1))

    def _have_all_come(self, is_first_try: bool, waited: float) -> bool:
        store, key = self._store, f"{self.generation}/members"
        if is_first_try:
            store.append(f"{self.generation}/arrived", f"{self._name}\n")  # type: ignore[attr-defined]
        nodes = self._roster.whole_nodes()
        living = [name for node in nodes for name in node]
        if not store.check([key]):
            arrived = store.get(f"{self.generation}/arrived").decode().splitlines()
            if not set(living) <= set(arrived) or not self._are_enough(nodes, living, waited):
                return False
            # The first rank to decide does so for all.
            store.compare_set(key, "", json.dumps(living))
        members = json.loads(store.get(key))
        if self._name not in members:
            if self._name in living:
                self._raise_generation()
            return False
        store.set(f"has trained/{self._name}", "")
        self.members, self.rank, self.size = members, members.index(self._name), len(members)
        os.environ.update(RANK=str(self.rank), WORLD_SIZE=str(self.size))
        return True

    def _are_enough(self, nodes: list[list[str]], living: list[str], waited: float) -> bool:
        if len(nodes) < self._min_nodes:
            if self._was_member:
                raise Unrecoverable(
                    f"Only {len(nodes)} nodes are left, and torchrun's --nnodes asks for "
                    f"{self._min_nodes}."
                )
            return False
        if len(living) >= self.size or waited > _START_SECONDS:
            return True
        return any(self._store.check([f"has trained/{name}"]) for name in living)
