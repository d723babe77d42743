"""Makes the runs that a study asks for: within the budget, and never one that it has on file."""

import math
import platform
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any, Protocol

from sooner.comparing.comparison import FILE_NAME, Comparison
from sooner.comparing.recipes import PLAIN, Recipe, as_config
from sooner.comparing.study import OutOfTime
from sooner.comparing.tasks import digest_of
from sooner.comparing.trials import Trial
from sooner.errors import ConfigError

# Without a timeout, a run counts as hung after this many plain runs and seconds.
_HUNG_AFTER_RUNS, _HUNG_AFTER_SECONDS, _COMPILATION_SECONDS = 10, 20, 600


class Subject(Protocol):
    """A task or a script, and the way to run it."""

    label: str
    # What must stay the same for earlier runs to count: a digest, and the files known so far.
    identity: str
    files: list[Path]

    def measure(
        self, recipe: Recipe, steps: int, seed: int, timeout: float | None
    ) -> dict[str, Any]:
        """The fields of a `Trial`, and perhaps "sources" and "timed_out"."""

    def remembers(self, recipe: Recipe, steps: int) -> bool:
        """Whether the run of seed 0 would come from the history."""


def open_comparison(source: Subject, steps: int, goal: str, folder: Path | None) -> Comparison:
    """With the runs that `folder` holds, unless what they measured has changed since."""
    setting = {"task": source.identity, "machine": platform.node()}
    setting |= {name: version(name) for name in ("torch", "sooner")}
    comparison = Comparison(source.label, steps, goal, setting=setting)
    comparison.sources = {str(file): digest_of(file) for file in source.files}
    if folder is None or not (path := folder / FILE_NAME).exists():
        return comparison
    earlier = Comparison.load(path)
    changes = [f"the {key}" for key in setting if earlier.setting.get(key) != setting[key]]
    changes += [
        Path(file).name for file, digest in earlier.sources.items() if digest_of(file) != digest
    ]
    if not changes:
        comparison.sources |= earlier.sources
        comparison.setting = earlier.setting
        # A failure may have been the machine's, so such a run is made again.
        comparison.runs = [run for run in earlier.runs if run.error is None]
    elif earlier.runs:
        kept = path.rename(path.with_name(f"comparison-before-{time.time_ns()}.json"))
        comparison.notes.append(
            f"The earlier runs are void, as {changes[0]} has changed. They are in {kept.name}."
        )
    return comparison


class Ledger:
    def __init__(
        self,
        comparison: Comparison,
        subject: Subject,
        folder: Path | None,
        budget: float | None,
        timeout: float | None,
    ) -> None:
        self._comparison, self._subject, self._folder = comparison, subject, folder
        self._deadline, self._timeout = time.monotonic() + (budget or math.inf), timeout
        self.announce: Callable[[str], None] = lambda text: None

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def remembers(self, recipe: Recipe, steps: int) -> bool:
        """A comparison that is resumed takes the way that it took before."""
        config = as_config(recipe)
        own = (run for run in self._comparison.runs if (run.seed, run.config) == (0, config))
        first = next(own, None)
        return first.steps == steps if first else self._subject.remembers(recipe, steps)

    def run(self, name: str, recipe: Recipe, steps: int, seed: int, reserve: float) -> Trial:
        comparison, config = self._comparison, as_config(recipe)
        for run in comparison.runs:
            if (run.recipe, run.steps, run.seed, run.config) == (name, steps, seed, config):
                return run
        if self._expected_seconds(name, steps) + reserve > self.seconds_left:
            raise OutOfTime
        self._require_same_sources()
        self.announce(f"{name}, {steps:,} steps, seed {seed}")
        limit, start = self._limit(name, steps, config), time.monotonic()
        timeout = min(limit, self.seconds_left)
        answer = self._subject.measure(
            recipe, steps, seed, None if timeout == math.inf else max(timeout, 0)
        )
        if answer.pop("timed_out", False) and timeout < limit:
            raise OutOfTime
        answer.pop("is_usage", None)
        comparison.sources = answer.pop("sources", {}) | comparison.sources
        if answer.pop("is_remembered", False):
            comparison.notes.append(f"The first run of {name} is one that sooner run has recorded.")
        answer.setdefault("wall_seconds", time.monotonic() - start)
        trial = Trial(name, steps, seed, config=config, **answer)
        comparison.runs.append(trial)
        if self._folder is not None:
            comparison.save(self._folder / FILE_NAME)
        return trial

    def _require_same_sources(self) -> None:
        for file, digest in self._comparison.sources.items():
            if digest_of(file) != digest:
                raise ConfigError(
                    f"{file} has changed during the comparison, so its runs do not fit together. "
                    "Undo the change to go on, or start it again."
                )

    def _expected_seconds(self, name: str, steps: int) -> float:
        """Going by this recipe's last run, or else by plain's."""
        for wanted in (name, PLAIN):
            for run in reversed(self._comparison.runs):
                if run.recipe == wanted and run.error is None:
                    return run.wall_seconds + run.seconds * (steps / run.steps - 1)
        return 0.0

    def _limit(self, name: str, steps: int, config: dict[str, object]) -> float:
        plain = self._expected_seconds(PLAIN, max(steps, self._comparison.steps))
        if self._timeout is not None or not plain:
            return self._timeout or math.inf
        compiles = "compile" in config or "compile" in str(config["recipe"])
        return _HUNG_AFTER_RUNS * plain + _HUNG_AFTER_SECONDS + _COMPILATION_SECONDS * compiles
