"""One step of a job: a transaction that is committed by all ranks or replayed by all."""

import contextlib
from collections.abc import Iterator
from types import TracebackType
from typing import Any, Self

from sooner.errors import real_number
from sooner.ft.cluster import Interrupted, is_communication_error
from sooner.ft.data.batches import Batches
from sooner.ft.loop.commit import Committer


class Step:
    """Get these from `Job.steps`. Inside `with step:`, a failure makes the step come again."""

    def __init__(self, index: int, source: Batches, committer: Committer) -> None:
        self._source, self._committer = source, committer
        # How many steps were committed before it.
        self.index = index
        # Whether it was committed without an update, since its gradients were not finite.
        self.skipped = False
        # None while it is open.
        self.committed: bool | None = None
        self._batches: list[Any] | None = None
        self._is_entered = False
        # Whether `commit` has raised an error that ends the job.
        self._is_hopeless = False

    @property
    def batches(self) -> list[Any]:
        """This rank's micro-batches. How many there are changes with the number of workers."""
        if self._batches is None:
            self._batches = self._source.take()
        return self._batches

    def __enter__(self) -> Self:
        self._is_entered = True
        self._committer.begin()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> bool:
        self._is_entered = False
        if not isinstance(error, Exception | Interrupted) or self._is_hopeless:
            return False
        # After the commit the update is made, so the user's own error cannot be replayed away.
        if self.committed and not is_communication_error(error):
            return False
        self.committed = False
        with self._undisturbed():
            self._committer.supervisor.note_failure(error, self.index)
        return True

    @contextlib.contextmanager
    def _undisturbed(self) -> Iterator[None]:
        supervisor = self._committer.supervisor
        supervisor.is_in_users_code = False
        try:
            yield
        finally:
            supervisor.is_in_users_code = True

    def commit(self, clip_norm: float | None = None) -> bool:
        """Agree with all ranks, average over them and the micro-batches, clip, and update.

        Returns False if the step is to be replayed.
        """
        if not self._is_entered or self.committed is not None:
            raise RuntimeError("Call step.commit() once, inside `with step:`.")
        limit = None if clip_norm is None else real_number("clip_norm", clip_norm)
        self.committed = False
        with self._undisturbed():
            try:
                self.committed, self.skipped = self._committer.commit(limit)
            except (Exception, Interrupted) as error:
                self._is_hopeless = True
                self._committer.supervisor.note_failure(error, self.index)
                self._is_hopeless = False
        return self.committed
