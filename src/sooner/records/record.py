"""The record of one run, and its stored format."""

import functools
import json
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from pydantic import TypeAdapter

VERSION = 1
Status = Literal["unfinished", "finished", "failed", "interrupted"]
Goal = Literal["min", "max"]


class DamagedRecord(ValueError):
    """The message says what is wrong with it."""


@dataclass
class Network:
    """All of a run's networks that have one name and plan, as the trials of a sweep may."""

    name: str
    copies: int = 1
    # Of the largest, and of the one that trained longest.
    parameters: int = 0
    updates: int = 0
    # The methods at work, those of them that change the result, and each transform's setting.
    applied: list[str] = field(default_factory=list)
    changing: list[str] = field(default_factory=list)
    plan: dict[str, Any] = field(default_factory=dict)


@dataclass
class Point:
    """The mean training loss since the last point, and the learning rate."""

    update: int
    seconds: float
    loss: float | None = None
    rate: float | None = None


@dataclass
class Score:
    update: int
    seconds: float
    value: float


@dataclass
class Record:
    script: str
    # Numbers and the names of options. Everything else is a hash.
    arguments: list[str]
    level: str
    # In seconds since 1970.
    started: float
    status: Status = "unfinished"
    # The length that sooner was told, and hashes of its other options and of `--score`.
    told: dict[str, int] = field(default_factory=dict)
    options: str = ""
    pattern: str = ""
    goal: Goal | None = None
    # Hashes of the script's own files, and of the machine with its software.
    source: str = ""
    machine: str = ""
    is_resumed: bool = False
    updates: int = 0
    # All times count from the first training pass.
    seconds: float = 0.0
    # Estimates of the speed over plain PyTorch: of the training, and of the whole script.
    gain: float | None = None
    script_gain: float | None = None
    shares: dict[str, float] = field(default_factory=dict)
    score: float | None = None
    networks: list[Network] = field(default_factory=list)
    curve: list[Point] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)

    @property
    def applied(self) -> list[str]:
        return list(dict.fromkeys(name for n in self.networks for name in n.applied))

    @property
    def changing(self) -> list[str]:
        return list(dict.fromkeys(name for n in self.networks for name in n.changing))

    def as_json(self) -> str:
        return json.dumps({"version": VERSION, **vars(self)}, default=vars, allow_nan=False)

    @staticmethod
    def from_json(text: bytes) -> "Record":
        try:
            fields = json.loads(text)
            if (version := fields.pop("version")) == VERSION:
                return _require_sense(_reader().validate_python([fields])[0])
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise DamagedRecord("it is damaged") from None
        raise DamagedRecord(f"its format is version {version!r:.20}; a newer sooner may read it")


def _require_sense(record: Record) -> Record:
    """So that no reader has to expect a time before the start, or a date beyond the calendar."""
    marks: list[Point | Score] = [*record.curve, *record.scores]
    numbers = [record.started, record.seconds, record.updates]
    numbers += [number for mark in marks for number in (mark.update, mark.seconds)]
    if not all(0 <= number < 1e11 for number in numbers):
        raise ValueError
    return record


@functools.cache
def _reader() -> "TypeAdapter[list[Record]]":
    """Of a list, since pydantic takes no config for a bare dataclass."""
    from pydantic import ConfigDict, TypeAdapter  # on use: a script's first run reads no record

    return TypeAdapter(list[Record], config=ConfigDict(allow_inf_nan=False))
