"""Timings that are kept between runs, so that a second run measures nothing.

Format 1 is one JSON file for each timing: {"version": 1, "seconds": {label: number}}. Its name is
a hash of the machine, the versions and what was timed. Any fault of the folder is a miss.
"""

import contextlib
import functools
import hashlib
import json
import os
import platform
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
import torch

from sooner._system import cache_folder
from sooner.hardware.devices import clock, device_name

VERSION = 1
MOST_FILES, MOST_BYTES = 2000, 4096
_REPEATS = 3
Seconds = dict[str, float]
# Under `--retune`: the files that this process has written, which are not stale.
_renewed: set[Path] = set()


class _File(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True, allow_inf_nan=False, defer_build=True)

    version: Literal[1]
    seconds: dict[str, Annotated[float, pydantic.Field(gt=1e-9, lt=1e6)]]


class Timing:
    """The place of one timing. `subject` is any JSON value that says what is timed."""

    def __init__(self, device: torch.device, subject: Any, labels: Collection[str]) -> None:
        machine = device_name(device), torch.get_num_threads(), os.getenv("ONEDNN_MAX_CPU_ISA")
        key = json.dumps([VERSION, machine, torch.__version__, platform.python_version(), subject])
        name = hashlib.sha256(key.encode()).hexdigest()[:32]
        self._path, self._labels = cache_folder() / "timings" / f"{name}.json", set(labels)

    def load(self) -> Seconds | None:
        if os.getenv("SOONER_RETUNE") == "1" and self._path not in _renewed:
            return None
        with contextlib.suppress(OSError, ValueError), self._path.open("rb") as file:
            seconds = _File.model_validate_json(file.read(MOST_BYTES)).seconds
            return seconds if seconds.keys() == self._labels else None
        return None

    def store(self, seconds: Seconds) -> Seconds | None:
        """Returns what is stored now, which another process may have put there first."""
        import filelock  # on use, since a run with stored timings needs no lock

        folder = self._path.parent
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(folder / ".lock", timeout=2):
                if self.load() is None:
                    self._write(seconds)
                    _prune(folder)
        return self.load()

    def _write(self, seconds: Seconds) -> None:
        with tempfile.TemporaryDirectory(dir=self._path.parent) as scratch:
            partial = Path(scratch, "partial")
            partial.write_text(json.dumps({"version": VERSION, "seconds": seconds}))
            os.replace(partial, self._path)
        _renewed.add(self._path)


def _prune(folder: Path) -> None:
    files = list(folder.glob("*.json"))
    if len(files) > MOST_FILES:
        for path in sorted(files, key=os.path.getmtime)[:-MOST_FILES]:
            path.unlink()


def time_operators(
    device: torch.device,
    subject: Any,
    ways: dict[str, Callable[[], object]],
    repeats: int = _REPEATS,
) -> Seconds | None:
    """The seconds of each way to do one job on scratch tensors, stored or else measured now.

    None if they cannot be stored, or under deterministic algorithms: a choice that rested on them
    might then differ from one run to the next.
    """
    if torch.are_deterministic_algorithms_enabled():
        return None
    timing = Timing(device, subject, ways)
    return timing.load() or timing.store(measure(device, ways, repeats))


def measure(
    device: torch.device, ways: dict[str, Callable[[], object]], repeats: int = _REPEATS
) -> Seconds:
    """The ways take turns, and each one's quickest run counts, since noise only ever adds."""
    once = functools.partial(_seconds_of, device)
    rounds = [list(map(once, ways.values())) for _ in range(repeats)]
    return dict(zip(ways, map(min, zip(*rounds, strict=True)), strict=True))


def _seconds_of(device: torch.device, action: Callable[[], object]) -> float:
    start = clock(device)
    action()
    return max(clock(device) - start, 1e-8)
