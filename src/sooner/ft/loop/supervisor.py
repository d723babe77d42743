"""Decides what a failure leads to: a recovery and a replay, or a last-moment checkpoint."""

import time
import traceback
from collections.abc import Callable
from typing import Any

from sooner.distributed.collectives import encode, gathered
from sooner.errors import summarize, warn
from sooner.ft.checkpoints.packing import copied
from sooner.ft.cluster import (
    Cluster,
    Interrupted,
    Unrecoverable,
    is_communication_error,
    is_device_error,
)
from sooner.ft.loop.connection import Connection
from sooner.ft.loop.progress import Progress
from sooner.ft.loop.recovery import Recovery
from sooner.ft.loop.saver import Saver

_MOST_RECOVERIES_IN_ONE_STEP = 20


class LastingNaN(FloatingPointError):
    """Gradients were not finite on the replay either. Every rank has seen that."""


class Supervisor:
    def __init__(
        self, cluster: Cluster, connection: Connection, progress: Progress, saver: Saver
    ) -> None:
        self.cluster, self.connection, self.progress = cluster, connection, progress
        self.saver = saver
        # Whether the ranks must regroup, and whether they have compared states since the update.
        self.is_broken, self.is_verified = False, True
        # "final" or a signal's name while the loop ends. A replacement learns that from the others.
        self.ending: str | None = None
        self.step_began = time.monotonic()
        # The calls of `Job.steps` so far, and what closes the latest if the user still holds it.
        self.loops = 0
        self.close_loop: Callable[[], None] = lambda: None
        # Whether a signal may cut the running code short.
        self.is_in_users_code = False
        # What has gone wrong on this rank since the last recovery, and how long that hid.
        health = cluster.health
        self._cause, self._unnoticed = health.cause.decode() or None, health.seconds_unnoticed
        health.cause, health.is_replaceable = b"", True
        # Counted until the job gets further than ever, so that going back cannot loop.
        self._furthest = self._recoveries = self.nan_replays = 0
        self._last_error: tuple[int, str] | None = None
        self._cut_by, self._is_agreed = "", False
        # The seconds that a second call of `main` has taken to get here.
        self._in_main = 0.0
        if (inherited := cluster.inheritance) is not None:
            cluster.inheritance = None
            self._furthest, self._recoveries, self._cause, self.step_began, cut, state = inherited
            self._in_main = time.monotonic() - cut
            if state is not None:
                progress.load(state)

    def note_commit(self, step: int) -> None:
        self.is_verified, self.nan_replays = False, 0
        self.cluster.health.commits += 1
        if step > self._furthest:
            self._furthest, self._recoveries, self._last_error = step, 0, None

    def fail(self, cause: str | None = None, *, is_agreed: bool = False) -> None:
        """With `is_agreed`, every rank has found the fault in the same exchange."""
        self.is_broken, self._cause, self._is_agreed = True, cause or self._cause, is_agreed

    def note_failure(self, error: BaseException, step: int) -> None:
        """The step is replayed, unless this rank's own code has now failed in it twice."""
        if is_device_error(error):
            self.cluster.retire(error)
        if is_communication_error(error):
            return self.fail()
        recurs = self._last_error is not None and self._last_error[0] == step
        if recurs or isinstance(error, LastingNaN) or not self.cluster.can_regroup:
            self._stop_for_good(error)
            raise error
        self._last_error = (step, "".join(traceback.format_exception(error)))
        self.progress.journal.log("error", step=step, traceback=self._last_error[1])
        self.fail(f"raised {summarize(error)}")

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
        self.saver.wait()

    def _stop_for_good(self, error: BaseException) -> None:
        self.cluster.give_up()
        self.progress.journal.log("stopped", step=self.progress.step, cause=summarize(error))
        self.progress.own.restore_buffers(self.progress.own_start)
        self.saver.save_last_moment()

    def recover(self) -> None:
        """Returns once all ranks are at one step, with states that they have compared."""
        if self.is_broken:
            self.progress.bookmarks.roll_back()
        self._or_stop(self._recover)

    def note_cut(self, error: BaseException) -> None:
        """The user's code may be at fault, so the error is shown if the job has to stop."""
        self._cut_by = "".join(traceback.format_exception(error))

    def hand_over(self) -> None:
        """A failure has ended `main`. Leaves the state for the `Job` of its next call."""
        progress, cut, self._is_agreed = self.progress, time.monotonic(), False
        progress.bookmarks.roll_back()
        self._or_stop(self._regroup)
        if progress.step is None:
            progress.go_back()
        state = None if progress.step is None else copied(progress.state(), "cpu")
        counts = (self._furthest, self._recoveries)
        self.cluster.inheritance = (*counts, self._cause, self.step_began, cut, state)

    def _or_stop(self, action: Callable[[], None]) -> None:
        try:
            action()
        except Unrecoverable as error:
            self._stop_for_good(error)
            if self.cluster.stop.number:
                raise self.cluster.stop.honour() from None
            if earlier := self._last_error[1] if self._last_error else self._cut_by:
                error.add_note(f"Before that, this rank had this error:\n{earlier}")
            raise

    def _recover(self) -> None:
        while not self._try_to_recover():
            self.fail()

    def _regroup(self) -> None:
        self._recoveries += 1
        if self._recoveries > _MOST_RECOVERIES_IN_ONE_STEP:
            raise Unrecoverable(
                f"Step {self._furthest} has failed {_MOST_RECOVERIES_IN_ONE_STEP} times. If the "
                "ranks keep differing, your loop changes weights differently on each."
            )
        self.pause()
        if self._is_agreed and not self.cluster.can_regroup:
            return
        self.connection.close()
        self.cluster.regroup()
        self.progress.journal.rank = self.cluster.rank

    def _try_to_recover(self) -> bool:
        progress, connection, times = self.progress, self.connection, [time.monotonic()]
        if self.is_broken:
            self._regroup()
        times.append(time.monotonic())
        try:
            if not connection.is_open:
                connection.open(progress.replica.signature)
                self.saver.set_layout(connection.parts)
            times.append(time.monotonic())
            recovery = Recovery(progress, connection.parts[progress.rank], self.saver.checkpoints)
            recovery.run(connection.collectives)
            connection.restart_methods()
            progress.own.restore(progress.own_start)
            now = time.monotonic()
            seconds = {
                "noticing": self._unnoticed,
                "regrouping": times[1] - times[0],
                "rebuilding": times[2] - times[1] + self._in_main,
                "healing": now - times[2],
            }
            report = {
                "cause": self._cause,
                "seconds": seconds,
                "lost": now - self.step_began if self.is_broken or self._recoveries else 0.0,
                "NaN replays": self.nan_replays,
                "ending": self.ending,
                "loops": self.loops,
                "needs rerun": progress.bookmarks.needs_rerun,
                "own": encode(progress.own_start),
            }
            reports = gathered(connection.collectives, report)
        except (RuntimeError, Interrupted) as error:
            if isinstance(error, Unrecoverable) or not is_communication_error(error):
                raise
            return False
        self._settle(recovery, {key: [each[key] for each in reports] for key in report})
        return True

    def _settle(self, recovery: Recovery, reports: dict[str, list[Any]]) -> None:
        progress, cluster = self.progress, self.cluster
        size_before, progress.table, progress.members = (
            len(progress.table),
            reports["own"],
            cluster.members,
        )
        batches = progress.own.batches
        batches.follow(batches.plan, cluster.rank, cluster.size)
        cluster.allow_resizing(self.connection.can_resize and batches.can_resize)
        if not all(reports["needs rerun"]):
            progress.bookmarks.forgo_rerun()
        self._tell(recovery, reports, size_before)
        endings = sorted(filter(None, reports["ending"]), key=lambda ending: ending == "final")
        self.ending = endings[0] if endings else None
        self.nan_replays = max(reports["NaN replays"])
        self._furthest = max(self._furthest, progress.step or 0)
        self.is_broken, self.is_verified, self._cause, self._unnoticed = False, True, None, 0.0
        self._in_main = 0.0
        if min(reports["loops"]) == 0 and max(reports["loops"]) > 1:
            # A new worker passes the code between the earlier loops, and must not do so alone.
            raise Interrupted("Every rank has to call main again.")

    def _tell(self, recovery: Recovery, reports: dict[str, list[Any]], size_before: int) -> None:
        journal, step, size = self.progress.journal, self.progress.step or 0, self.cluster.size
        faults = {rank: cause for rank, cause in enumerate(reports["cause"]) if cause}
        faults |= dict.fromkeys(recovery.corrupted, "had corrupted weights or optimizer state")
        if faults or any(reports["lost"]):
            phases = reports["seconds"]
            journal.tally["lost"] += max(reports["lost"])
            journal.note_recovery(
                step,
                [{"rank": rank, "cause": cause} for rank, cause in sorted(faults.items())],
                {name: max(seconds[name] for seconds in phases) for name in phases[0]},
                (size_before, size),
            )
        if recovery.source != "replicas":
            journal.log_once("resume" if step else "start", step=step)
            if self.connection.replicas == 1 < size and self.cluster.rank == 0:
                warn(
                    "no two workers hold the same state, so one that fails cannot be healed from "
                    "another. The job then goes back to its last checkpoint."
                )
        if size_before != size:
            journal.note_resize(
                step, size_before, size, self.progress.own.batches.describe_shares()
            )
