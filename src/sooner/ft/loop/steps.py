"""Hands out a job's steps, recovers between them, and saves on every way out."""

import atexit
import signal
import time
import weakref
from collections.abc import Generator, Iterator
from contextlib import ExitStack

from sooner.ft.cluster import Interrupted
from sooner.ft.loop.commit import Committer
from sooner.ft.loop.step import Step
from sooner.ft.loop.supervisor import Supervisor
from sooner.ft.signals import STOP_SIGNALS

_FINAL = "final"


class Loop:
    def __init__(self, supervisor: Supervisor, committer: Committer) -> None:
        self._supervisor, self._committer = supervisor, committer
        self._progress, self._cluster = supervisor.progress, supervisor.cluster
        self._is_step_out = False
        # Whether a signal has ended the user's code in the middle.
        self._was_cut_short = False

    @property
    def committed(self) -> int:
        """During a rerun, as it was the first time."""
        progress = self._progress
        return (progress.step or 0) - (self._is_step_out and progress.bookmarks.needs_rerun)

    def steps(self, total: int) -> Iterator[Step]:
        self._supervisor.close_loop()
        steps = self._steps(total)
        reference = weakref.ref(steps)

        def close() -> None:
            if (unfinished := reference()) is not None:
                unfinished.close()

        self._supervisor.close_loop = close
        return steps

    def _steps(self, total: int) -> Generator[Step, None, None]:
        progress, supervisor, cluster = self._progress, self._supervisor, self._cluster
        supervisor.loops += 1
        if not progress.bookmarks.enter_loop(total, self.committed):
            return
        if not progress.step:
            # The user may have set a seed since the job was built.
            progress.own_start = progress.own.capture()
        with ExitStack() as scope:
            scope.enter_context(
                cluster.stop.listening(STOP_SIGNALS, lambda: supervisor.is_in_users_code)
            )
            # Leaving a `for` closes this generator at once, unless something else holds it.
            scope.callback(atexit.unregister, atexit.register(supervisor.close_loop))
            scope.callback(self._leave)
            cluster.health.is_stepping = True
            yield from self._until(total)
            progress.bookmarks.leave_loop()

    def _until(self, total: int) -> Iterator[Step]:
        supervisor, cluster, bookmarks = self._supervisor, self._cluster, self._progress.bookmarks
        while True:
            has_work = self.committed < total or bookmarks.needs_rerun
            if cluster.can_resize and cluster.stop.number:
                self._progress.journal.log("left", step=self.committed)
                raise cluster.stop.honour()
            if supervisor.is_broken:
                supervisor.recover()
            elif has_work and cluster.is_outdated:
                supervisor.fail()
            elif has_work and supervisor.ending in (None, _FINAL):
                yield from self._hand_out_step()
                if supervisor.ending in (None, _FINAL):
                    supervisor.ending = _FINAL if self.committed >= total else None
            elif supervisor.ending:
                self._finish(supervisor.ending)
            else:
                return

    def _hand_out_step(self) -> Iterator[Step]:
        progress, supervisor, bookmarks = self._progress, self._supervisor, self._progress.bookmarks
        # Draws between two steps are taken back: a replacement could not repeat them.
        progress.own.restore_generators(progress.own_start)
        progress.own.batches.seek(progress.own_start["data"][0 if bookmarks.needs_rerun else 1])
        bookmarks.open_step()
        self._cluster.health.progress += 1
        supervisor.step_began, self._is_step_out = time.monotonic(), True
        step = Step(self.committed, progress.own.batches, self._committer)
        try:
            supervisor.is_in_users_code = True
            yield step
        finally:
            supervisor.is_in_users_code = self._is_step_out = False
            self._was_cut_short = self._cluster.stop.is_honoured and bool(step.committed)
        if step.committed is None:
            raise RuntimeError(
                f"Step {step.index} ended without step.commit(). Call it in every step."
            )
        if step.committed:
            try:
                self._cluster.require_intact()
            except Interrupted:
                return supervisor.fail()
            progress.close_step()
            began, supervisor.step_began = supervisor.step_began, time.monotonic()
            progress.journal.tally["useful"] += supervisor.step_began - began

    def _finish(self, kind: str) -> None:
        """The last update is checked too, and a worker that dies over the last save is replaced."""
        supervisor, journal = self._supervisor, self._progress.journal
        if not supervisor.is_verified:
            return supervisor.recover()
        supervisor.saver.save(kind)
        if kind != _FINAL or supervisor.wait_for_all():
            supervisor.ending = None
            journal.log_once(
                "end",
                step=self.committed,
                kind=kind,
                recoveries=journal.tally["recoveries"],
                useful_share=journal.useful_share,
            )
        if kind != _FINAL:
            raise self._cluster.stop.honour(signal.Signals[kind])

    def _leave(self) -> None:
        self._cluster.health.is_stepping = False
        if self._was_cut_short:
            # The resumed job then runs the user's code after the commit again.
            self._progress.bookmarks.roll_back()
        self._supervisor.saver.save_last_moment()
        self._supervisor.pause()
