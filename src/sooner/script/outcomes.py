"""What became of a script's models."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from sooner._system import write_whole
from sooner.figures import Figures


@dataclass
class Outcome:
    name: str
    updates: int = 0
    # The methods at work, and those of them that change the result.
    applied: list[str] = field(default_factory=list)
    changing: list[str] = field(default_factory=list)
    level: str = ""
    plan: dict[str, Any] = field(default_factory=dict)
    parameters: int = 0
    is_resumed: bool = False
    # What the report says of each method at work.
    details: dict[str, str] = field(default_factory=dict)
    figures: Figures | None = None
    # The report without its summary, where it was asked for.
    report: str = ""
    # False for a tiny model that ended before it could have repaid one.
    has_plan: bool = True


@dataclass
class Handover:
    """What one process of a script leaves for `sooner compare` or `sooner explain`."""

    outcomes: list[Outcome]
    notes: list[str]
    # From the first training pass to the end of the script.
    seconds: float
    # The script's own files.
    files: list[str]
    # As in a record, so that one of the same script and machine can be found.
    source: str = ""
    machine: str = ""
    # Each score that the script printed, after its update and its second.
    scores: list[list[float]] = field(default_factory=list)

    @property
    def updates(self) -> int:
        return max((outcome.updates for outcome in self.outcomes), default=0)

    def save(self, path: Path) -> None:
        write_whole(path, json.dumps(asdict(self)))

    @classmethod
    def load(cls, path: Path) -> "Handover":
        fields = json.loads(path.read_bytes())
        outcomes = [Outcome(**entry) for entry in fields["outcomes"]]
        for entry, outcome in zip(fields["outcomes"], outcomes, strict=True):
            outcome.figures = Figures(**entry["figures"]) if entry.get("figures") else None
        return cls(**fields | {"outcomes": outcomes})
