"""What became of a script's models."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from sooner._system import write_whole


@dataclass
class Outcome:
    name: str
    updates: int = 0
    # The methods at work, and those of them that change the result.
    applied: list[str] = field(default_factory=list)
    changing: list[str] = field(default_factory=list)
    # The summary with what was applied, and the whole report.
    brief: str = ""
    report: str = ""


@dataclass
class Record:
    """What one process of a script leaves for a comparison."""

    outcomes: list[Outcome]
    notes: list[str]
    # From the first training pass to the end of the script.
    seconds: float
    # The script's own files.
    files: list[str]

    @property
    def updates(self) -> int:
        return max((outcome.updates for outcome in self.outcomes), default=0)

    def save(self, path: Path) -> None:
        write_whole(path, json.dumps(asdict(self)))

    @classmethod
    def load(cls, path: Path) -> "Record":
        fields = json.loads(path.read_bytes())
        return cls(**fields | {"outcomes": [Outcome(**entry) for entry in fields["outcomes"]]})
