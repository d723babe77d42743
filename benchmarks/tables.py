"""Rebuilds the manual's marked tables from the stored records: python -m benchmarks.tables"""

import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.convergence import KINDS
from benchmarks.convergence import tables as convergence
from benchmarks.costs import compilation
from benchmarks.fault_tolerance import failures
from benchmarks.fine_tuning import tables as fine_tuning
from benchmarks.harness import Options, Results
from benchmarks.quality import headline_tables
from benchmarks.scripts import advice, costs, jpegs, public
from benchmarks.suites import run_suite

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
_MARKED = re.compile(r"(<!-- table: (.+?) -->\n\n)(?:\|.*\n)*\n?")


class _Stored(Results):
    """Answers a suite from a record, and never measures."""

    def __init__(self, measurements: dict[str, Any]) -> None:
        self.measurements, self.setting = measurements, {"native_bfloat16": None}

    def measure(self, key: str, function: Callable[..., Any], *args: Any) -> Any:
        return self.measurements[key]


def _printed_by(suite: str, measurements: dict[str, Any]) -> str:
    options = Options(quick=False, compile=True, device="cpu", images=Path())
    text = run_suite(suite, _Stored(measurements), options)
    return text.split("\n\n")[0]


_SUITES = {
    "epyc-bfloat16": ("merge", "large_batch", "dim_reduce"),
    "autotuning": ("autotuning",),
    "fault-tolerance": ("lost_node",),
    "overhead": ("overhead",),
}
_TUNED_ON = [name for name in KINDS if name not in convergence.HELD_OUT]
# By a table's name: what makes it, and the records whose measurements that gets. A later one wins.
TABLES: dict[str, tuple[Any, ...]] = {
    **{
        suite: (partial(_printed_by, suite), record)
        for record, suites in _SUITES.items()
        for suite in suites
    },
    "gains": (headline_tables.gains, "headline-avx2", "fine-tuning-avx2"),
    "headline": (headline_tables.all_arms, "headline-avx2"),
    "gains in bfloat16": (headline_tables.gains, "headline"),
    "compilation": (compilation.summary, "compilation-epyc"),
    "loader": (jpegs.summary, "loader"),
    "public scripts": (public.summary, "public-scripts"),
    "costs of sooner run": (costs.summary, "script-costs"),
    "measured advice": (advice.summary, "script-advice"),
    "soak": (failures.soak_summary, "chaos-soak"),
    "failures": (failures.summary, "fault-tolerance"),
    "convergence": (partial(convergence.at_equal_steps, _TUNED_ON), "convergence"),
    "held-out convergence": (
        partial(convergence.at_equal_steps, convergence.HELD_OUT),
        "convergence",
    ),
    "advised steps": (
        partial(convergence.at_advised_steps, KINDS),
        "convergence",
        "convergence-avx2",
    ),
    "fine-tuning, safe": (fine_tuning.safe, "fine-tuning-avx2"),
    "fine-tuning, fast": (fine_tuning.fast, "fine-tuning-avx2"),
}


def rebuilt(page: str) -> str:
    def fill(match: re.Match[str]) -> str:
        make, *records = TABLES[match[2]]
        measurements = {}
        for record in records:
            path = ROOT / "benchmarks" / "results" / f"{record}.json"
            measurements |= json.loads(path.read_bytes())["measurements"]
        return f"{match[1]}{make(measurements)}\n\n"

    return _MARKED.sub(fill, page).rstrip("\n") + "\n"


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(rebuilt(path.read_text("utf-8")), "utf-8")
