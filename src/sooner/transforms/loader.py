"""Moves a `DataLoader`'s work off the training loop's path, where that cannot change a batch."""

import math
from typing import Any, Literal

from torch.utils.data import DataLoader

from sooner._torch_private import has_own_iterator
from sooner.data import live
from sooner.data.feed import Feed, Options
from sooner.data.pace import Times, workers_that_pay
from sooner.errors import whole_number
from sooner.runtime.method import AUTO, Method, Stage
from sooner.settings import Count

_NOTICEABLE_WAIT, _REPORT_EVERY = 0.04, 16


class Loader(Method):
    """Adds workers to a loader that has none, if all its parts are known to keep no state.

    Args:
        use: "auto" adds them if the loop waits. True and "untimed" give each spare core one.
        workers: Gives any loader without workers so many, as `num_workers` would.
        copy_ahead: Batches come already on the model's device, copied during the step before.
    """

    name = "loader"
    stage = Stage.RUNTIME
    levels = ("safe", "fast")
    serves_any_optimizer = True

    def __init__(
        self, use: Any = AUTO, workers: Count | None = None, copy_ahead: bool = False
    ) -> None:
        self.use, self.copy_ahead = use, copy_ahead
        self.workers = None if workers is None else whole_number("workers", workers, minimum=1)

    @classmethod
    def use_type(cls) -> Any:
        return bool | Literal["auto", "untimed"]

    @property
    def is_automatic(self) -> bool:
        return self.use in (AUTO, "untimed") and not self.workers

    @property
    def idle_updates(self) -> float:
        return math.inf

    def shared_settings(self) -> dict[str, Any]:
        return {}

    def set_up(self) -> None:
        self.feed: Feed | None = None
        # What the user could do about time that is spent outside the model.
        self.advice: str | None = None
        self._updates = self._first_batches = 0
        self._reported: object = None
        # The script's loader shows itself once the loop is going through it.
        given = live.inner_loader(self.context.loader)
        self._given = live.reference_to(given)
        self._is_looking = live.is_noting() and bool(self.use)
        self.detail = "waits for the first batches"
        if not self.use:
            self.applied, self.detail = False, "turned off"
        elif given is not None:
            self._attach(given)
        elif not self._is_looking:
            self.advice = "if there is a DataLoader, pass it to boost as loader="
            self.stand_aside("boost was given no loader=")

    def _attach(self, loader: Any) -> None:
        if not isinstance(loader, DataLoader) or has_own_iterator(loader):
            self._is_looking = False
            self.stand_aside(f"a {type(loader).__name__} has its own way to make batches")
            return
        options = Options(self.workers, self.use == AUTO, self.copy_ahead)
        self.feed = self.context.until_removal().enter_context(Feed.of(loader, options))
        self.feed.device = next(
            (p.device for p in self.context.model.parameters()), self.feed.device
        )
        self._own_workers = loader.num_workers

    def after_update(self) -> None:
        if self._is_looking:
            self._look()
        if (feed := self.feed) is None:
            return
        if not self._updates:
            self._first_batches = feed.batches
        self._updates += 1
        state = feed.workers, feed.reason, self._updates // _REPORT_EVERY
        if state != self._reported or self._updates < _REPORT_EVERY:
            self._reported = state
            self._report(feed)

    def _look(self) -> None:
        if (found := live.newest_iterator()) is None:
            if self.feed is None:
                self.applied, self.detail = False, "the loop takes its batches from no DataLoader"
            return
        self._is_looking, (loader, iterator) = False, found
        if (given := self._given()) is None:
            self._attach(loader)
        if self.feed is not None and (given is None or given is loader):
            self.feed.adopt(iterator)

    def _report(self, feed: Feed) -> None:
        own, helped = feed.own.usual, feed.helped.usual
        self.advice = self._advice(feed, own) if own else None
        copies = "batches are copied to the device ahead" * (
            self.copy_ahead and feed.device.type != "cpu"
        )
        if feed.workers:
            detail = f"{feed.workers} worker{'s' * (feed.workers > 1)}"
            if self.workers:
                detail += ", as the config says"
            elif own and helped:
                detail += f"; {_ms(helped.wait)} of waiting for a batch, against {_ms(own.wait)}"
            self.report_applied("; ".join(filter(None, [detail, copies])))
        elif feed.refusal and self.workers:
            self.stand_aside(feed.refusal)
        elif copies:
            self.report_applied(copies)
        elif feed.reason and not self.is_automatic:
            self.stand_aside(feed.reason)
        elif feed.reason or own:
            wait = own and f"the loop waits {_ms(own.wait)} for a batch"
            parts = feed.reason or "workers would not pay", wait, self.advice
            self.applied, self.detail = False, "; ".join(filter(None, parts))

    def _advice(self, feed: Feed, own: Times) -> str | None:
        if feed.workers or not feed.reason or own.wait < _NOTICEABLE_WAIT * own.total:
            return None
        if not self._own_workers:
            count = workers_that_pay(own, feed.cores)
            return f"set num_workers={count} if the dataset keeps no state" if count else None
        count = min(feed.cores, math.ceil(self._own_workers * own.total / max(own.work, 1e-9)))
        return f"try num_workers={count}" if count > self._own_workers else None

    @property
    def _batches_per_update(self) -> float:
        if self.feed is None or self._updates < 2:
            return 1.0
        return (self.feed.batches - self._first_batches) / (self._updates - 1)

    @property
    def wait(self) -> float | None:
        """The seconds of an update that go to waiting for batches, once that is measured."""
        feed = self.feed
        times = feed and ((feed.workers and feed.helped.usual) or feed.own.usual)
        return times.wait * self._batches_per_update if times else None

    @property
    def saving(self) -> tuple[float, float] | None:
        """The seconds that its workers save an update, with their standard error, if measured."""
        if (feed := self.feed) is None or not feed.workers:
            return None
        if (own := feed.own.usual) is None or (helped := feed.helped.usual) is None:
            return None
        # Workers can only slow the loop's work. If that got quicker, another method did it.
        saved = own.wait - helped.wait - max(0.0, helped.work - own.work)
        error = math.hypot(feed.own.error, feed.helped.error)
        return saved * self._batches_per_update, error * self._batches_per_update

    @property
    def pin(self) -> dict[str, Any]:
        """The config section that gives the same batches. They do not depend on timing."""
        asked = {"workers": self.workers, "copy_ahead": self.copy_ahead}
        return {"use": self.use} | {key: value for key, value in asked.items() if value}


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:.2f} ms"
