"""Rebuilds the manual's marked tables from the stored records: python -m benchmarks.tables"""

import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.fine_tuning import tables as fine_tuning

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
_MARKED = re.compile(r"(<!-- table: (.+?) -->\n\n)(?:\|.*\n)*\n?")

# By a table's name: its record, and what makes the table of that record's measurements.
TABLES: dict[str, tuple[str, Callable[[dict[str, Any]], str]]] = {
    **{
        name: ("fine-tuning-xeon", partial(fine_tuning.time_to_quality, name))
        for name in fine_tuning.RACES
    },
    "fine-tuning steps": ("fine-tuning-xeon", fine_tuning.step_times),
    "held-out fine-tuning": ("fine-tuning-xeon", fine_tuning.held_out),
}


def rebuilt(page: str) -> str:
    def fill(match: re.Match[str]) -> str:
        record, make = TABLES[match[2]]
        content = json.loads((ROOT / "benchmarks" / "results" / f"{record}.json").read_bytes())
        return f"{match[1]}{make(content['measurements'])}\n\n"

    return _MARKED.sub(fill, page)


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(rebuilt(path.read_text("utf-8")), "utf-8")
