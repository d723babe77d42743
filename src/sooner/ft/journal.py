"""The event log, in JSON Lines, and the tally behind the closing summary."""

import json
import logging
import time
from pathlib import Path
from typing import Any

from sooner.errors import printable

VERSION = 1
_REMEMBERED_RECOVERIES = 20

logger = logging.getLogger("sooner.ft")


class Journal:
    def __init__(self, folder: Path | None, rank: int) -> None:
        self._path, self._rank = folder and folder / "events.jsonl", rank
        # It travels with the shared state, so that it outlives any one worker.
        self.tally: dict[str, Any] = {"useful": 0.0, "lost": 0.0, "recoveries": 0, "latest": []}

    def log(self, event: str, **facts: Any) -> None:
        entry = {"version": VERSION, "time": time.time(), "rank": self._rank, "event": event}
        line = json.dumps({**entry, **facts})
        logger.info("%s", line)
        try:
            if self._path is not None:
                with self._path.open("a", encoding="utf-8") as file:
                    file.write(line + "\n")
        except OSError as error:
            logger.warning("sooner: %s cannot be written (%s): %s", self._path, error, line)

    def log_once(self, event: str, **facts: Any) -> None:
        """For what every rank knows."""
        if self._rank == 0:
            self.log(event, **facts)

    def note_recovery(
        self, step: int, faults: list[dict[str, Any]], seconds: dict[str, float]
    ) -> None:
        recovery = {"step": step, "faults": faults, "seconds": seconds}
        self.tally["recoveries"] += 1
        self.tally["latest"] = [*self.tally["latest"], recovery][-_REMEMBERED_RECOVERIES:]
        self.log_once("recovery", **recovery)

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
            line = f"  step {recovery['step']}: {faults or 'a collective failed'} ({phases})"
            lines.append(printable(line))
        return "\n".join(lines)
