"""The suites of `python -m benchmarks`, by subject."""

import importlib

from benchmarks.harness import Options, Results

_SUBJECTS = {
    "quality": ("safe_short", "safe", "headline"),
    "costs": ("freezing", "overhead"),
    "scaling": ("traffic", "merge", "large_batch", "dim_reduce"),
    "fault_tolerance": ("failures", "lost_node", "commit"),
}
# Each one's module. The last two are subjects of their own.
SUITES = {name: f"{subject}.{name}" for subject, names in _SUBJECTS.items() for name in names}
SUITES |= {"autotuning": "autotuning", "zoo": "zoo"}


def run_suite(name: str, results: Results, options: Options) -> str:
    """Returns its tables."""
    return importlib.import_module(f"benchmarks.{SUITES[name]}").run(results, options)
