"""Remembers how the loop was set up, so that the user's code around a step can run a second time.

A step that fails goes back to where it was handed out. If a peer dies while the code after a commit
runs, the setup goes back to the commit, and the step comes again without an update: a rerun.
"""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Iterator
from typing import Any

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from sooner.errors import warn
from sooner.ft.loop.loop_setup import Setup, Snapshot

# Every scheduler that was built or has stepped since the first job began.
_active: weakref.WeakValueDictionary[int, LRScheduler] = weakref.WeakValueDictionary()


@functools.cache
def _note_active_schedulers() -> None:
    """An optimizer does not know its schedulers, and their classes share no `step`."""

    def noting(scheduler: LRScheduler, name: str, value: Any) -> None:
        _active[id(scheduler)] = scheduler
        super(LRScheduler, scheduler).__setattr__(name, value)

    LRScheduler.__setattr__ = noting  # type: ignore[method-assign, assignment]


class Bookmarks:
    def __init__(self, setup: Setup) -> None:
        _note_active_schedulers()
        self._setup = setup
        # Until the first loop.
        self._as_built: Snapshot | None = setup.snapshot(schedulers_only=True)
        # From the start of the present step, and from its commit until the loop asks for the next.
        self._before: Snapshot | None = None
        self._after: Snapshot | None = None
        # What was loaded, while `main` is still on its way to the loop that saved it.
        self._loaded: Snapshot | None = None
        # The total that the latest loop was given.
        self.loop = 0
        self.needs_rerun = False
        # The schedulers that have stepped after every commit so far.
        self._unfailing: set[str] | None = None

    def state(self) -> dict[str, Any]:
        rerun = self._before.outline if self._before and self.needs_rerun else None
        unfailing = None if self._unfailing is None else sorted(self._unfailing)
        return {"loop": self.loop, "rerun": rerun, "unfailing": unfailing}

    def load(self, state: dict[str, Any]) -> None:
        """Follows the load of the setup itself."""
        self.loop, self.needs_rerun = state["loop"], state["rerun"] is not None
        self._unfailing = None if state["unfailing"] is None else set(state["unfailing"])
        self._before = Snapshot(state["rerun"]) if self.needs_rerun else None
        self._after = self._anonymous() if self.needs_rerun else None
        self._loaded = self._anonymous() if self._setup.awaited else None

    def _anonymous(self) -> Snapshot:
        """For whichever objects the script has built by the time that it is restored."""
        return dataclasses.replace(self._setup.snapshot(), instances={})

    def enter_loop(self, total: int, step: int) -> bool:
        """False for a loop that an earlier run has gone past."""
        if total <= step and total < self.loop and (self._as_built or self._loaded):
            # The code that follows it finds what it found the first time.
            self._loaded = self._loaded or self._anonymous()
            if self._as_built and self._setup.outline() != self._as_built.outline:
                self._setup.restore(self._as_built)
            self._as_built = None
            return False
        if self._loaded is not None:
            self._setup.restore(self._loaded)
        self.loop, self._loaded, self._as_built = total, None, None
        if not self.needs_rerun:
            self._before = self._after = None
        return True

    def leave_loop(self) -> None:
        self._before = self._setup.snapshot()

    def open_step(self) -> None:
        self._setup.require_all_objects()
        if self.needs_rerun:
            assert self._before is not None
            self._setup.arrange(self._before.outline)
        else:
            self._before = self._setup.snapshot(schedulers_only=True)

    def note_commit(self) -> None:
        if self.needs_rerun:
            self.roll_back()
        else:
            self._after = self._setup.snapshot()
        self.needs_rerun = False

    def close_step(self) -> None:
        """The code after the commit has run to its end."""
        stepped = {name for name, has_stepped in self._schedulers().items() if has_stepped}
        for name in (self._unfailing or set()) - stepped:
            self._adopt_successor(name)
        self._unfailing = stepped if self._unfailing is None else self._unfailing & stepped
        self._before = self._after = None

    def roll_back(self) -> None:
        if snapshot := self._loaded or self._after or self._before:
            self._setup.restore(snapshot)
        self.needs_rerun = self._after is not None
        if not self.needs_rerun:
            self._before = None

    def forgo_rerun(self) -> None:
        if self.needs_rerun:
            self._catch_up()
            self._before, self._after, self.needs_rerun = None, None, False

    @contextlib.contextmanager
    def between_steps(self) -> Iterator[None]:
        """For a save in the middle of things. Afterwards all is as it was."""
        present = self._setup.snapshot(schedulers_only=not (self._loaded or self.needs_rerun))
        try:
            if self._after is not None and not self.needs_rerun:
                self._catch_up()
            elif snapshot := self._loaded or self._after or self._before:
                self._setup.restore(snapshot)
            yield
        finally:
            self._setup.restore(present)

    def _schedulers(self) -> dict[str, bool]:
        """Whether each has stepped, or was replaced, since the commit."""
        states = self._after.states if self._after else {}
        return {
            name: item.last_epoch != states[name].get("last_epoch")
            for name, item in self._setup.objects.items()
            if isinstance(item, LRScheduler) and not isinstance(item, ReduceLROnPlateau)
            if name in states and hasattr(item, "last_epoch")
        }

    def _catch_up(self) -> None:
        """The loop was left between a commit and the scheduler's step."""
        for name, has_stepped in self._schedulers().items():
            if name in (self._unfailing or ()) and not has_stepped:
                self._setup.state[name].step()

    def _adopt_successor(self, name: str) -> None:
        """A scheduler that stands still has often been replaced in a variable of the loop alone."""
        if (old := self._setup.objects.get(name)) is None:
            return
        rates = [group["lr"] for group in old.optimizer.param_groups]
        successors = [
            item
            for item in list(_active.values())
            if item not in self._setup.objects.values()
            if vars(item).get("optimizer") is old.optimizer and vars(item).get("last_epoch", 0) > 0
            if item.get_last_lr() == rates != old.get_last_lr()
        ]
        if len(successors) == 1:
            self._setup.state[name] = successors[0]
            warn(
                f"the loop steps a new {type(successors[0]).__name__}, so the job saves it in "
                f"place of state[{name!r}]. Assign it to job.state[{name!r}] when you build it."
            )
