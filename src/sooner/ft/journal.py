"""The event log, in JSON Lines, and the tally behind the closing summary."""

import errno
import json
import logging
import os
import time
from pathlib import Path
from typing import Any

import filelock

from sooner.errors import printable

VERSION = 1
_REMEMBERED_RECOVERIES = 20

logger = logging.getLogger("sooner.ft")


def _append(path: Path, line: str) -> None:
    """The whole line or nothing. A torn one, as a power cut leaves, is removed first."""
    with filelock.FileLock(path.with_name(".lock-events")), path.open("a+b", buffering=0) as file:
        end = file.seek(0, os.SEEK_END)
        file.seek(max(end - 1, 0))
        if file.read(1) not in (b"", b"\n"):
            end = file.truncate(path.read_bytes().rfind(b"\n") + 1)
        data = f"{line}\n".encode()
        if file.write(data) < len(data):
            file.truncate(end)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


class Journal:
    def __init__(self, folder: Path | None, rank: int) -> None:
        self._path, self.rank = folder and folder / "events.jsonl", rank
        # It travels with the shared state, so that it outlives any one worker.
        self.tally: dict[str, Any] = {"useful": 0.0, "lost": 0.0, "recoveries": 0, "latest": []}

    def log(self, event: str, **facts: Any) -> None:
        entry = {"version": VERSION, "time": time.time(), "rank": self.rank, "event": event}
        line = json.dumps({**entry, **facts})
        logger.info("%s", line)
        try:
            if self._path is not None:
                _append(self._path, line)
        except OSError as error:
            logger.warning("sooner: %s cannot be written (%s): %s", self._path, error, line)

    def log_once(self, event: str, **facts: Any) -> None:
        """For what every rank knows."""
        if self.rank == 0:
            self.log(event, **facts)

    def note_recovery(
        self,
        step: int,
        faults: list[dict[str, Any]],
        seconds: dict[str, float],
        sizes: tuple[int, int],
    ) -> None:
        recovery = {"step": step, "faults": faults, "seconds": seconds}
        if sizes[0] != sizes[1]:
            recovery["change"] = f"the world size went from {sizes[0]} to {sizes[1]}"
        self.tally["recoveries"] += 1
        self.tally["latest"] = [*self.tally["latest"], recovery][-_REMEMBERED_RECOVERIES:]
        self.log_once("recovery", **recovery)

    def note_resize(self, step: int, before: int, after: int, shares: str) -> None:
        self.log_once("resize", step=step, before=before, after=after, shares=shares)
        if self.rank == 0:
            text = "sooner: at step %d the world size goes from %d to %d; %s."
            logger.warning(text, step, before, after, shares)

    @property
    def useful_share(self) -> float:
        total = self.tally["useful"] + self.tally["lost"]
        return float(self.tally["useful"] / total) if total else 1.0

    def summary(self, steps: int) -> str:
        count, latest = self.tally["recoveries"], self.tally["latest"]
        lines = [
            f"sooner.ft: {steps:,} steps, {count} {'recovery' if count == 1 else 'recoveries'}; "
            f"{self.useful_share:.1%} of the time went into useful steps"
        ]
        if count > len(latest):
            lines.append(f"  The event log has the first {count - len(latest)}.")
        for recovery in latest:
            faults = "; ".join(f"rank {f['rank']} {f['cause']}" for f in recovery["faults"])
            phases = ", ".join(f"{name} {s:.2f} s" for name, s in recovery["seconds"].items())
            cause = faults or recovery.get("change", "a collective failed")
            lines.append(printable(f"  step {recovery['step']}: {cause} ({phases})"))
        return "\n".join(lines)
