"""Where a rank stands between two steps."""

from typing import Any

from torch import Tensor

from sooner.distributed.collectives import decode, encode
from sooner.ft.checkpoints.packing import join, split
from sooner.ft.cluster import Cluster
from sooner.ft.data.loader_workers import mix
from sooner.ft.journal import Journal
from sooner.ft.loop.bookmarks import Bookmarks
from sooner.ft.loop.own_state import OwnState
from sooner.ft.loop.replica import Replica

# Room for a rank's own state to grow: its counters, and the digits of its generators.
_SLACK_BYTES = 2048
_STEPS_BETWEEN_LOOKS = 16


class Progress:
    """A rank's state between two steps, and all that it needs to go back there."""

    def __init__(self, replica: Replica, own: OwnState, journal: Journal, cluster: Cluster) -> None:
        self.replica, self.own, self.journal, self._cluster = replica, own, journal, cluster
        self.bookmarks = Bookmarks(replica.setup)
        # The steps that are committed, or None if this rank's state is of no use.
        self.step: int | None = None
        # Whether the model is still as the user built it.
        self.is_new = True
        # Every worker's own state at that step, encoded, and whose each one is.
        self.table: list[Tensor] = []
        self.members = cluster.members
        self.own_start = own.capture()
        self.checksum_after_update: int | None = None
        # Whether the loop itself changes weights between updates, as clipping them does.
        self.edits_weights = False
        # From an update until the user's code after it has run to its end.
        self._weights_after_update: int | None = None
        self._is_after_update, self._closed_steps = False, 0
        self._previous: tuple[Any, list[Tensor]] | None = None

    @property
    def rank(self) -> int:
        return self._cluster.rank

    @property
    def record_bytes(self) -> int:
        """The same on every rank, since the table is."""
        return max(map(len, self.table)) + _SLACK_BYTES

    def is_sound(self) -> bool:
        """False after corruption, and in a validation that has swapped other weights in."""
        if self.edits_weights:  # then no checksum can tell, and any validation may have swapped
            return not self._is_after_update or self._is_training()
        if self.checksum_after_update is not None:
            return self.checksum_after_update == self.replica.checksum()
        return self._weights_after_update in (None, self.replica.weights_checksum())

    def _is_training(self) -> bool:
        return self.replica.model is None or self.replica.model.training

    def note_update(self, *, is_tie_likely: bool, is_saved: bool) -> None:
        replica, self._weights_after_update = self.replica, None
        self._is_after_update = self._is_training()
        self.checksum_after_update = replica.checksum() if is_tie_likely else None
        if is_saved and not is_tie_likely and not self.edits_weights:
            self._weights_after_update = replica.weights_checksum()

    def close_step(self) -> None:
        """The code after the commit has run to its end, so what it did to the weights is meant."""
        self.bookmarks.close_step()
        noted, self._weights_after_update = self._weights_after_update, None
        if noted is not None and self._closed_steps % _STEPS_BETWEEN_LOOKS == 0:
            self.edits_weights = noted != self.replica.weights_checksum()
        self._is_after_update = False
        self._closed_steps += 1

    def state(self) -> dict[str, Any]:
        return {
            **self.replica.state(),
            **self.bookmarks.state(),
            "step": self.step,
            "ranks": self.table,
            "members": self.members,
            "data": self.own.batches.plan,
            "tally": self.journal.tally,
        }

    def fitted(self, state: dict[str, Any]) -> dict[str, Any]:
        """A checkpoint's state, in today's format and for this script's loader. Changes nothing."""
        batches = self.own.batches
        if "data" not in state:
            rows = list(map(decode, state["ranks"]))
            plan = batches.plan_of_format_1(state["step"], [row["data"] for row in rows])
            rows = [{**row, "data": [(*row["data"][1:], None)] * 2} for row in rows]
            state = {**state, "ranks": list(map(encode, rows)), "data": plan}
            state |= {"members": [], "loop": 0, "rerun": None, "unfailing": None}
        return {**state, "data": batches.fit(state["data"])}

    def load(self, state: dict[str, Any]) -> None:
        if self.is_new:
            self.own.batches.fit(state["data"])
        self.step, self.is_new = None, False
        self.replica.load(state)
        self.bookmarks.load(state)
        self.own.batches.follow(state["data"], self.rank, self._cluster.size)
        self.table, self.members, self.journal.tally = (
            state[key] for key in ("ranks", "members", "tally")
        )
        self.own_start, self.step = self._own_row(state["step"]), state["step"]
        self.checksum_after_update, self._previous = self.replica.checksum(), None
        self._weights_after_update = None

    def _own_row(self, step: int) -> dict[str, Any]:
        """A worker that is new takes the place of one that has gone, or else draws its own."""
        present, name = self._cluster.members, self._cluster.members[self.rank]
        if name in self.members:
            return dict(decode(self.table[self.members.index(name)]))
        owners = self.members or [""] * len(self.table)
        free = [row for row, owner in zip(self.table, owners, strict=True) if owner not in present]
        place = [member for member in present if member not in self.members].index(name)
        if place < len(free):
            return dict(decode(free[place]))
        self.own.generators.seed_global_ones(mix(self.own.batches.plan["seeds"], step, self.rank))
        return {**decode(self.table[0]), "random": self.own.generators.states()}

    def keep_copy(self) -> None:
        """For an update with collectives inside, which a failure elsewhere can cut in half."""
        self._previous = None
        with self.bookmarks.between_steps():
            skeleton, tensors = split(self.state())
            self._previous = skeleton, [tensor.clone() for tensor in tensors.values()]

    def go_back(self) -> None:
        if self._previous is not None:
            self.load(join(*self._previous))
