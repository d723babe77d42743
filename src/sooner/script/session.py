"""One process's boosted models, and what is said of them when it ends.

The core is imported on use: this module loads while torch does, perhaps from inside the core.
"""

import contextlib
import multiprocessing.util
import os
import sys
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import Optimizer

from sooner._system import die_with_parent, imported_files
from sooner.data.live import newest_iterator
from sooner.errors import ConfigError, printable, summarize
from sooner.script.models import name_of
from sooner.script.outcomes import Outcome, Record
from sooner.script.settings import Settings
from sooner.script.tracebacks import has_crashed

if TYPE_CHECKING:
    from sooner.run import Run
    from sooner.script.reporter import Reporter

_SHOWN_MODELS, _WRONG_USAGE = 4, 2
# Each model costs a little to set up, which a script with a new one for every task never repays.
_FREE_MODELS, _SECONDS_FOR_ANOTHER = 8, 10


class Session:
    def __init__(self, settings: Settings) -> None:
        self._settings, self.options = settings, dict(settings.options)
        # A trainer knows its own length, so it gets the options without this.
        self._epochs = self.options.pop("epochs", None)
        self.find_length: Callable[[], float] | None = None
        self._outcomes: list[Outcome] = []
        self._reporters: weakref.WeakSet[Reporter] = weakref.WeakSet()
        self._boosted: weakref.WeakValueDictionary[int, nn.Parameter] = (
            weakref.WeakValueDictionary()
        )
        self._notes: dict[str, None] = {}
        self._files: set[str] = set()
        self._process: int | None = None
        self._started, self._rank, self._is_checked = 0.0, 0, False

    def check_options(self) -> None:
        """A wrong config ends the script, before it trains."""
        if self._is_checked:
            return
        self._is_checked = True
        from sooner.integrations.staged import StagedBoost

        options = dict(self.options)
        try:
            StagedBoost(options.pop("level", "safe"), options)
        except (ConfigError, OSError) as error:
            self._begin()
            _say([f"sooner: {error}"])
            raise SystemExit(_WRONG_USAGE) from None

    def boost(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        from sooner._boost import boost
        from sooner.runtime.core import runtime_of

        self._begin()
        name, weights = name_of(model), list(model.parameters())
        if any(id(weight) in self._boosted for weight in weights):
            if not all(id(weight) in self._boosted for weight in weights):
                self.leave_alone(name, "it shares weights with a model that is boosted already")
        elif any(map(runtime_of, optimizers)) or any(map(runtime_of, model.modules())):
            self.leave_alone(name, "the script calls boost itself")
        elif "sooner.ft.job" in sys.modules:
            self.leave_alone(name, "a job of sooner.ft has to call boost itself")
        elif len(self._outcomes) >= _FREE_MODELS + self._seconds() / _SECONDS_FOR_ANOTHER:
            self.leave_alone(name, "the script makes new models too often for boosting to pay")
        else:
            with self.boosting(name):
                self.follow(name, boost(model, list(optimizers), **self._length() | self.options))

    def _length(self) -> dict[str, Any]:
        if self.find_length and 0 < (length := self.find_length()) < float("inf"):
            return {"total_steps": int(length)}
        if self._epochs is None:
            return {}
        loader, _ = newest_iterator() or (None, None)
        with contextlib.suppress(TypeError):
            if len(loader):  # type: ignore[arg-type]
                return {"epochs": self._epochs, "loader": loader}
        self._notes[
            "--epochs is ignored without a DataLoader that has a length; use --total-steps"
        ] = None
        return {}

    @contextlib.contextmanager
    def boosting(self, name: str) -> Iterator[None]:
        """A model that cannot be boosted trains as it is."""
        self._begin()
        try:
            yield
        except Exception as error:
            reason = str(error) if isinstance(error, ConfigError) else summarize(error)
            self.leave_alone(name, reason)

    def follow(self, name: str, run: "Run") -> None:
        from sooner.script.reporter import Reporter

        if not self._outcomes:
            self._started = time.perf_counter()
        self._outcomes.append(outcome := Outcome(name))
        self._reporters.add(reporter := Reporter(run, outcome))
        self._boosted.update({id(weight): weight for weight in reporter.model.parameters()})

    def leave_alone(self, name: str, reason: str) -> None:
        self._begin()
        self._notes[f"{name} is left as it is: {reason.removesuffix('.')}"] = None

    def _begin(self) -> None:
        is_grouped = torch.distributed.is_available() and torch.distributed.is_initialized()
        self._rank = torch.distributed.get_rank() if is_grouped else int(os.environ.get("RANK", 0))
        if self._process == os.getpid():
            return
        self._process, self._started = os.getpid(), time.perf_counter()
        with contextlib.suppress(OSError):
            os.mkdir(self._settings.folder, 0o700)
        if self._settings.first_process is None:
            die_with_parent()
            self._files = _own_files()  # at exit, `__main__` no longer knows its file
        # Unlike `atexit`, this also runs in a process that multiprocessing has forked.
        multiprocessing.util.Finalize(None, self._end, exitpriority=100)

    def _seconds(self) -> float:
        return time.perf_counter() - self._started

    def _end(self) -> None:
        seconds = self._seconds()
        for reporter in list(self._reporters):
            reporter.finish()
        if self._settings.first_process is None:
            files = sorted(self._files | _own_files())
            record = Record(self._outcomes, list(self._notes), seconds, files)
            record.save(Path(self._settings.folder, f"{os.getpid()}.json"))
        elif self._rank <= 0 and not has_crashed():
            _say(self._lines())

    def _lines(self) -> list[str]:
        trained = [outcome for outcome in self._outcomes if outcome.updates]
        shown = sorted(trained, key=lambda outcome: -outcome.updates)[:_SHOWN_MODELS]
        lines = []
        for outcome in shown:
            text = outcome.report if self._settings.full_report else outcome.brief
            lines += [f"sooner boosted {outcome.name}:", *(f"  {x}" for x in text.splitlines())]
        if len(trained) > len(shown):
            lines.append(f"sooner also boosted {len(trained) - len(shown)} more.")
        if self._outcomes and not trained and not self._notes:
            lines.append("sooner: the script trained no model, since no optimizer made a step.")
        return [*lines, *(f"sooner: {note}." for note in self._notes)]


def _own_files() -> set[str]:
    folders = Path(sys.argv[0]).absolute().parent, Path.cwd()
    return {str(file) for folder in folders for file in imported_files(folder)}


def _say(lines: list[str]) -> None:
    with contextlib.suppress(OSError, ValueError):  # the script may have closed either stream
        sys.stdout.flush()
    with contextlib.suppress(OSError, ValueError):
        sys.stderr.write("".join(f"{printable(line)}\n" for line in lines))
