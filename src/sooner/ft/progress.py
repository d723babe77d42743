"""Where a rank stands between two steps."""

from typing import Any

from torch import Tensor

from sooner.distributed.collectives import decode
from sooner.ft.journal import Journal
from sooner.ft.own_state import OwnState
from sooner.ft.packing import join, split
from sooner.ft.replica import Replica

# Room for a rank's own state to grow: its counters, and the digits of its generators.
_SLACK_BYTES = 2048


class Progress:
    """A rank's state between two steps, and all that it needs to go back there."""

    def __init__(self, replica: Replica, own: OwnState, journal: Journal, rank: int) -> None:
        self.replica, self.own, self.journal, self.rank = replica, own, journal, rank
        # The steps that are committed, or None if this rank's state is of no use.
        self.step: int | None = None
        # Whether the model is still as the user built it.
        self.is_new = True
        # Every rank's own state at that step, encoded, and this rank's as it was captured.
        self.table: list[Tensor] = []
        self.own_start = own.capture()
        self.checksum_after_update: int | None = None
        self._previous: tuple[Any, list[Tensor]] | None = None

    @property
    def record_bytes(self) -> int:
        """The same on every rank, since the table is."""
        return max(map(len, self.table)) + _SLACK_BYTES

    def state(self) -> dict[str, Any]:
        shared = {"step": self.step, "ranks": self.table, "tally": self.journal.tally}
        return {**self.replica.state(), **shared}

    def load(self, state: dict[str, Any]) -> None:
        self.step, self.is_new = None, False
        self.replica.load(state)
        self.table, self.journal.tally = state["ranks"], state["tally"]
        self.own_start, self.step = decode(self.table[self.rank]), state["step"]
        self.checksum_after_update, self._previous = self.replica.checksum(), None

    def keep_copy(self) -> None:
        """For an update with collectives inside, which a failure elsewhere can cut in half."""
        self._previous = None
        skeleton, tensors = split(self.state())
        self._previous = skeleton, [tensor.clone() for tensor in tensors.values()]

    def go_back(self) -> None:
        if self._previous is not None:
            self.load(join(*self._previous))
