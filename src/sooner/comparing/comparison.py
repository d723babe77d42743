"""The result of a comparison, and its file."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from sooner._system import write_whole
from sooner.comparing.trials import Trial
from sooner.errors import ConfigError, summarize

VERSION = 1
FILE_NAME = "comparison.json"


@dataclass(frozen=True)
class Arm:
    """One row of the table. `outcome` says in words where its figures come from."""

    name: str
    outcome: str
    steps: int | None = None
    seconds: float | None = None
    score: float | None = None
    gain: float | None = None


@dataclass
class Comparison:
    """What `sooner.compare` found."""

    task: str
    steps: int
    goal: str
    # The name of the recipe that matches plain's score soonest, if one wins beyond the noise.
    best: str | None = None
    verdict: str = "The comparison has not finished."
    # For the best: how many times sooner, the 95% interval of that, and its `boost(config=...)`.
    gain: float | None = None
    interval: tuple[float, float] | None = None
    config: dict[str, Any] | None = None
    arms: list[Arm] = field(default_factory=list)
    # What could not be settled, and what else the user should know.
    notes: list[str] = field(default_factory=list)
    runs: list[Trial] = field(default_factory=list)
    # What the runs depend on: the task, the machine, and the digests of the task's files.
    setting: dict[str, Any] = field(default_factory=dict)
    sources: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        return "\n".join([self.verdict, *self.notes])

    def save(self, path: str | os.PathLike[str]) -> None:
        write_whole(Path(path), json.dumps({"version": VERSION, **asdict(self)}, indent=1))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        try:
            fields = json.loads(Path(path).read_bytes())
            if (version := fields.pop("version")) > VERSION:
                raise ConfigError(
                    f"{str(path)!r} has format version {version}, newer than the version {VERSION} "
                    "that this release reads. Upgrade sooner."
                )
            fields["arms"] = [Arm(**arm) for arm in fields["arms"]]
            fields["runs"] = [Trial(**run) for run in fields["runs"]]
            fields["interval"] = fields["interval"] and tuple(fields["interval"])
            return cls(**fields)
        except ConfigError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ConfigError(
                f"{str(path)!r} is no comparison ({summarize(error)}). Move it away, or choose "
                "another folder."
            ) from None
