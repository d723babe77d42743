"""The barrier before each update: all ranks tell their state, and then all update or none does."""

import signal
from collections.abc import Callable
from typing import Any

from sooner.distributed.collectives import encode
from sooner.ft.loop.records import Record
from sooner.ft.loop.supervisor import LastingNaN, Supervisor
from sooner.ft.loop.update import Updater

# A tie needs a rank's own earlier checksum. With more replicas it takes three faults at once.
_FEW_REPLICAS = 3


class Committer:
    def __init__(
        self, supervisor: Supervisor, updater: Updater, every: int, *, skips_nan: bool
    ) -> None:
        self.supervisor, self._updater = supervisor, updater
        self._progress, self._connection = supervisor.progress, supervisor.connection
        self._every, self._skips_nan = every, skips_nan

    def begin(self) -> None:
        self._progress.replica.optimizer.zero_grad()

    def commit(self, clip_norm: float | None) -> tuple[bool, bool]:
        """Whether the step is committed, and whether that was without an update."""
        progress, updater, connection = self._progress, self._updater, self._connection
        if progress.bookmarks.needs_rerun:
            return self._commit_rerun()
        is_finite = updater.is_finite()
        checksum = progress.replica.checksum() if connection.replicas > 1 else 0
        own, records = self._exchange(
            is_finite,
            checksum,
            lambda: updater.average(connection.averagers, progress.own.batches.weight),
        )
        pairs = zip(connection.parts, records, strict=True)
        if len({(part, r.step, r.checksum) for part, r in pairs}) > len(set(connection.parts)):
            self.supervisor.fail(is_agreed=True)
            return False, False
        if connection.replicas > 1 and progress.checksum_after_update not in (None, checksum):
            progress.edits_weights = True
        if not all(record.is_finite for record in records):
            if not updater.scales_loss:
                return self._handle_nan(records)
            updater.show_overflow()
        self._save_if_due()
        if connection.update_has_collectives:
            progress.keep_copy()
        progress.step = None  # if the update raises, this rank's state is half old and half new
        updater.update(clip_norm)
        if connection.update_has_collectives:
            self.supervisor.cluster.require_intact()
        self._advance(own, records)
        return True, False

    def _commit_rerun(self) -> tuple[bool, bool]:
        """Its update was made before the failure, so this pass leaves no trace."""
        progress = self._progress
        self.begin()
        self._connection.restart_methods()
        progress.own.restore(progress.own_start)
        progress.bookmarks.note_commit()
        return True, False

    def _exchange(
        self, is_finite: bool, checksum: int, meanwhile: Callable[[], None] = lambda: None
    ) -> tuple[dict[str, Any], list[Record]]:
        progress, supervisor = self._progress, self.supervisor
        own, cluster = progress.own.capture(), supervisor.cluster
        # Where the others can go on without it, a rank that is told to stop just leaves.
        stop = 0 if cluster.can_resize else cluster.stop.number
        record = Record(
            progress.step or 0, is_finite, stop, checksum, supervisor.nan_replays, encode(own)
        )
        return own, record.exchange(self._connection.collectives, progress.record_bytes, meanwhile)

    def _advance(self, own: dict[str, Any], records: list[Record]) -> None:
        progress = self._progress
        progress.step, progress.own_start = records[0].step + 1, own
        progress.table = [record.own_state for record in records]
        progress.note_update(
            is_tie_likely=1 < self._connection.replicas <= _FEW_REPLICAS,
            is_saved=self.supervisor.saver.checkpoints is not None,
        )
        if number := max(record.stop_signal for record in records):
            self.supervisor.ending = signal.Signals(number).name
        progress.bookmarks.note_commit()
        self.supervisor.note_commit(progress.step)

    def _save_if_due(self) -> None:
        """Just before the next update: by now the ranks have vouched for this state."""
        if (self._progress.step or 0) % self._every == 0:
            self.supervisor.saver.save("periodic", in_background=True)

    def _handle_nan(self, records: list[Record]) -> tuple[bool, bool]:
        progress, supervisor = self._progress, self.supervisor
        ranks = [rank for rank, record in enumerate(records) if not record.is_finite]
        supervisor.nan_replays = max(record.nan_replays for record in records) + 1
        if supervisor.nan_replays == 1:
            cause = "had gradients that were not finite" if progress.rank in ranks else None
            supervisor.fail(cause, is_agreed=True)
            return False, False
        if not self._skips_nan:
            raise LastingNaN(
                f"Step {progress.step}'s gradients are not finite on rank {ranks[0]}, twice in a "
                'row. Mend the model or the data, or pass Job on_nan="skip".'
            )
        self.begin()
        progress.own.restore_buffers(progress.own_start)
        own, records = self._exchange(True, 0)
        progress.journal.log_once("skipped", step=progress.step, ranks=ranks)
        self._save_if_due()
        self._advance(own, records)
        return True, True
