"""Moves a `DataLoader`'s work off the training loop's path, if the loop waits for it."""

import math
from typing import Any, Literal

from sooner._torch_private import is_intercepted
from sooner.data import live
from sooner.data.feed import Feed
from sooner.data.safety import obstacle
from sooner.data.workers import Setting, cores_of_this_rank
from sooner.errors import whole_number
from sooner.profile.sandbox import device_of
from sooner.runtime.method import AUTO, Method, Stage
from sooner.settings import Count


class Loader(Method):
    """Autotunes the workers of `boost`'s `loader`. Its batches and their order stay the same.

    Args:
        use: "auto" times the settings. True and "untimed" give each spare core a worker.
        workers: A number of workers to use without timing.
    """

    name = "loader"
    stage = Stage.RUNTIME
    levels = ("safe", "fast")
    serves_any_optimizer = True

    def __init__(self, use: Any = AUTO, workers: Count | None = None) -> None:
        self.use = use
        self.workers = None if workers is None else whole_number("workers", workers, minimum=1)

    @classmethod
    def use_type(cls) -> Any:
        return bool | Literal["auto", "untimed"]

    @property
    def is_automatic(self) -> bool:
        return self.use in (AUTO, "untimed")

    @property
    def idle_updates(self) -> float:
        return math.inf

    def shared_settings(self) -> dict[str, Any]:
        return {}

    def set_up(self) -> None:
        self.feed: Feed | None = None
        # Why the loader is left alone.
        self.obstacle: str | None = None
        self._loaded: dict[str, Any] = {}
        self._first_count: tuple[int, int] | None = None
        # The script's loader shows itself once the loop is going through it.
        given, found = live.inner_loader(self.context.loader), live.newest_iterator()
        is_running = found is not None and found[0] is given
        self.is_for_script = self._is_looking = live.is_noting() and (given is None or is_running)
        if not self.use:
            self.applied, self.detail, self._is_looking = False, "turned off", False
        elif self._is_looking:
            self.applied, self.detail = False, "the loop takes its batches from no DataLoader"
        elif given is not None:
            self._attach(given, None)
        else:
            self.stand_aside("boost was given no loader=")

    def _attach(self, loader: Any, iterator: Any) -> None:
        if reason := obstacle(loader):
            self.obstacle = reason
            return self.stand_aside(reason)
        if is_intercepted(loader) and iterator is not None:
            return self.stand_aside("it is tuned along with another model")
        workers = self.workers or (self.use != AUTO and max(1, cores_of_this_rank() - 1))
        self.feed = Feed(loader, Setting(workers) if workers else None)
        self.context.until_removal().callback(self.feed.close)
        if iterator is not None:
            self.feed.adopt(iterator, has_workers=loader.num_workers > 0)
        self.load_state_dict(self._loaded)
        self.applied, self.detail = None, "waits for the first batches"
        return None

    def after_update(self) -> None:
        if self._is_looking and (found := live.newest_iterator()):
            self._is_looking = False
            self._attach(*found)
        if (feed := self.feed) is None:
            return
        if self._first_count is None:
            self._first_count = feed.batches, self.context.updates
            feed.device = device_of(self.context.model)
        if feed.objection:
            self.obstacle = feed.objection
            self.stand_aside(feed.objection)
        elif feed.pinned:
            self.report_applied(f"{self._described(feed.pinned)}, as the config says")
        else:
            self._report(feed)

    def _report(self, feed: Feed) -> None:
        search = feed.search
        if (own := search.paces.get(None)) is None:
            return
        waited = f"{own.wait * 1e3:.2f} ms"
        if search.best is not None:
            now = f"{search.paces[search.best].wait * 1e3:.2f} ms"
            described = self._described(search.best)
            self.report_applied(f"{described}; {now} of waiting for a batch, against {waited}")
        elif not search.has_tried:
            self.stand_aside(f"no gain to be had yet: the loop waits {waited} for a batch")
        elif search.most_batches < Setting(1).prefetch:
            self.stand_aside("shared memory (/dev/shm) is too small for its batches")
        elif search.is_settled:
            self.stand_aside(f"no gain from workers, though the loop waits {waited} for a batch")

    def _described(self, setting: Setting) -> str:
        workers = f"{setting.workers} persistent worker{'s' * (setting.workers > 1)}"
        ahead = f", {setting.prefetch} batches ahead" * (setting != Setting(setting.workers))
        is_pinning = self.feed is not None and self.feed.is_pinning
        return workers + ahead + ", pinned memory and an overlapped copy" * is_pinning

    @property
    def batches_per_update(self) -> float:
        if self.feed is None or self._first_count is None:
            return 1.0
        batches, updates = self._first_count
        return (self.feed.batches - batches) / max(1, self.context.updates - updates)

    @property
    def pin(self) -> dict[str, Any]:
        """The config section that repeats the choice."""
        setting = self.feed and self.applied and (self.feed.pinned or self.feed.search.best)
        return {"workers": setting.workers} if setting else {"use": False}

    def before_save(self) -> None:
        if self.feed is not None and self.context.updates and not self.feed.pinned:
            self.feed.fix_random_numbers(self.feed.draws)

    def state_dict(self) -> dict[str, Any]:
        feed = self.feed
        has_state = feed is not None and (feed.is_fixed or feed.draws is not None)
        return {"draws": feed.draws} if feed and has_state else self._loaded

    def check_state(self, state: dict[str, Any]) -> None:
        if state and not isinstance(state["draws"], int | None):
            raise KeyError(self.name)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loaded = state
        if state and self.feed is not None:
            self.feed.fix_random_numbers(state["draws"])
