"""Decides what a failure leads to: a recovery and a replay, or a last-moment checkpoint."""

import signal
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

from sooner.distributed.collectives import gathered
from sooner.errors import summarize, warn
from sooner.ft.checkpoints import Checkpoints, Layout
from sooner.ft.cluster import Cluster, Interrupted, Unrecoverable, is_communication_error
from sooner.ft.connection import Connection
from sooner.ft.progress import Progress
from sooner.ft.recovery import Recovery
from sooner.optim.optimizers import parameters_of
from sooner.shards import local

_MOST_RECOVERIES_IN_ONE_STEP = 20


class LastingNaN(FloatingPointError):
    """Gradients were not finite on the replay either. Every rank has seen that."""


class Supervisor:
    def __init__(
        self,
        cluster: Cluster,
        connection: Connection,
        progress: Progress,
        folder: Path | None,
        keep: int,
    ) -> None:
        self.cluster, self.connection, self.progress = cluster, connection, progress
        self._folder, self._keep = folder, keep
        self._checkpoints: Checkpoints | None = None
        # Whether the ranks must regroup, and whether they have compared states since the update.
        self.is_broken, self.is_verified = False, True
        # "final" or "SIGTERM" while the loop ends. A replacement learns that from the others.
        self.ending: str | None = None
        self.step_began = time.monotonic()
        # What has gone wrong on this rank since the last recovery, and how long that hid.
        vitals = cluster.vitals
        self._cause, self._unnoticed = vitals.cause.decode() or None, vitals.seconds_unnoticed
        vitals.cause, vitals.is_replaceable = b"", True
        # Counted until the job gets further than ever, so that going back cannot loop.
        self._furthest = self._recoveries = self.nan_replays = 0
        self._last_error: tuple[int, str] | None = None

    def note_commit(self, step: int) -> None:
        self.is_verified, self.nan_replays = False, 0
        self.cluster.vitals.commits += 1
        if step > self._furthest:
            self._furthest, self._recoveries, self._last_error = step, 0, None

    def fail(self, cause: str | None = None) -> None:
        self.is_broken, self._cause = True, cause or self._cause

    def note_failure(self, error: BaseException, step: int) -> None:
        """The step is replayed, unless this rank's own code has now failed in it twice."""
        if is_communication_error(error):
            return self.fail()
        recurs = self._last_error is not None and self._last_error[0] == step
        if recurs or isinstance(error, LastingNaN) or not self.cluster.can_regroup:
            self._stop_for_good(error)
            raise error
        self._last_error = (step, "".join(traceback.format_exception(error)))
        self.progress.journal.log("error", step=step, traceback=self._last_error[1])
        self.fail(f"raised {summarize(error)}")

    def save(self, kind: str, *, in_background: bool = False) -> None:
        progress = self.progress
        if self._checkpoints is not None and progress.step:
            self._checkpoints.save(progress.step, progress.state, kind, in_background=in_background)

    def wait_for_all(self) -> bool:
        """False if a worker has failed instead."""
        try:
            gathered(self.connection.collectives, None)
        except (RuntimeError, Interrupted):
            self.fail()
        return not self.is_broken

    def pause(self) -> None:
        """Ends the loader's workers, which hold this rank's sockets too, and a running save."""
        self.progress.own.batches.close()
        if self._checkpoints is not None:
            self._checkpoints.wait()

    def _stop_for_good(self, error: BaseException) -> None:
        progress = self.progress
        self.cluster.give_up()
        progress.journal.log("stopped", step=progress.step, cause=summarize(error))
        if progress.step is None:
            progress.go_back()
        if progress.checksum_after_update in (None, progress.replica.checksum()):
            with suppress(OSError):  # it is in the log, and the first error matters more
                progress.own.restore_buffers(progress.own_start)
                self.save("last-moment")

    def recover(self) -> None:
        """Returns once all ranks are at one step, with states that they have compared."""
        try:
            while not self._try_to_recover():
                self.fail()
        except Unrecoverable as error:
            self._stop_for_good(error)
            if self.cluster.stop_requested_at is not None:
                raise SystemExit(128 + signal.SIGTERM) from None
            if self._last_error is not None:
                error.add_note(f"Before that, this rank had this error:\n{self._last_error[1]}")
            raise

    def _regroup(self) -> None:
        self._recoveries += 1
        if self._recoveries > _MOST_RECOVERIES_IN_ONE_STEP:
            raise Unrecoverable(
                f"Step {self._furthest} has failed {_MOST_RECOVERIES_IN_ONE_STEP} times. If the "
                "ranks keep differing, your loop changes weights differently on each."
            )
        self.pause()
        self.connection.close()
        self.cluster.regroup()

    def _try_to_recover(self) -> bool:
        progress, connection, times = self.progress, self.connection, [time.monotonic()]
        if self.is_broken:
            self._regroup()
        times.append(time.monotonic())
        try:
            if not connection.is_open:
                connection.open(progress.replica.signature())
                self._set_up_checkpoints()
            times.append(time.monotonic())
            recovery = Recovery(progress, connection.parts[progress.rank], self._checkpoints)
            recovery.run(connection.collectives)
            connection.restart_methods()
            progress.own.restore(progress.own_start)
            now = time.monotonic()
            seconds = {
                "noticing": self._unnoticed,
                "regrouping": times[1] - times[0],
                "rebuilding": times[2] - times[1],
                "healing": now - times[2],
            }
            lost = now - self.step_began if self.is_broken else 0.0
            reports = gathered(
                connection.collectives, (self._cause, seconds, lost, self.nan_replays, self.ending)
            )
        except (RuntimeError, Interrupted) as error:
            if isinstance(error, Unrecoverable) or not is_communication_error(error):
                raise
            return False
        self._note_recovery(recovery, reports)
        return True

    def _set_up_checkpoints(self) -> None:
        progress, parts = self.progress, self.connection.parts
        if self._checkpoints is not None or self._folder is None:
            return
        layout = Layout(
            len(parts), progress.replica.signature(), parts[progress.rank], len(set(parts))
        )
        self._checkpoints = Checkpoints(self._folder, layout, self._keep, progress.journal.log)
        if progress.rank == 0:
            weights = sum(
                local(p.detach()).nbytes for p in parameters_of(progress.replica.optimizer)
            )
            self._checkpoints.warn_if_too_large(3 * weights)  # with two slots of optimizer state

    def _note_recovery(self, recovery: Recovery, reports: list[Any]) -> None:
        journal, step = self.progress.journal, self.progress.step or 0
        causes, phases, losses, replays, endings = zip(*reports, strict=True)
        faults = {rank: cause for rank, cause in enumerate(causes) if cause}
        faults |= dict.fromkeys(recovery.corrupted, "had corrupted weights or optimizer state")
        if faults or any(losses):
            journal.tally["lost"] += max(losses)
            journal.note_recovery(
                step,
                [{"rank": rank, "cause": cause} for rank, cause in sorted(faults.items())],
                {name: max(seconds[name] for seconds in phases) for name in phases[0]},
            )
        if recovery.source != "replicas":
            journal.log_once("resume" if step else "start", step=step)
            if self.connection.replicas == 1 < self.cluster.size and self.cluster.rank == 0:
                warn(
                    "no two workers hold the same state, so one that fails cannot be healed from "
                    "another. The job then goes back to its last checkpoint."
                )
        self.ending = "SIGTERM" if "SIGTERM" in endings else next(filter(None, endings), None)
        self.nan_replays, self._furthest = max(replays), max(self._furthest, step)
        self.is_broken, self.is_verified, self._cause, self._unnoticed = False, True, None, 0.0
