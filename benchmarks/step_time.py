"""Step time and peak memory of level "safe", beside plain and tuned PyTorch."""

import statistics
from typing import Any

from benchmarks.arms import Arm, best_eager_mix, time_in_turns
from benchmarks.harness import Options, Results, table
from benchmarks.workloads import WORKLOADS

# Long enough for "safe" to try compilation on every workload.
_LONG_RUN = 1_000_000


def run(results: Results, options: Options) -> str:
    native = results.setting["native_bfloat16"]
    figures: dict[str, dict[str, Any]] = {}
    for name in WORKLOADS:
        if options.quick:
            mix = ("channels_last", *(["autocast"] if native else []), "fused")
        else:
            mix = tuple(
                results.measure(f"mix/{name}", best_eager_mix, name, options, native)["best"]
            )
        arms = {"plain": Arm(), "eager": Arm(mix), "safe": Arm(boost={})}
        if options.compile:
            arms["compiled"] = Arm((*mix, "compile"))
            arms["safe, long run"] = Arm(boost={"total_steps": _LONG_RUN})
        rounds = 1 if options.quick else 10
        key = f"step_time/{name}" if options.compile else f"step_time/{name}, eager"
        measured = results.measure(key, time_in_turns, name, arms, options, rounds, 3)
        figures[name] = _figures(measured, mix)

    formats = {
        "Plain (ms)": ".0f",
        "Tuned (ms)": ".0f",
        "Safe (ms)": ".0f",
        "Over plain": ".2f",
        "Over tuned": ".2f",
        "Peak memory over plain": ".2f",
        "Long run: over tuned": ".2f",
        "Long run: peak memory": ".2f",
    }
    headings = [heading for heading in formats if heading in figures["GPT"]]
    rows = [
        [name, *(format(row[h], formats[h]) for h in headings), row["mix"]]
        for name, row in figures.items()
    ]
    means = [
        f"{statistics.geometric_mean(row[h] for row in figures.values()):.2f}"
        if "over" in h.lower() and "memory" not in h
        else ""
        for h in headings
    ]
    return table(["Workload", *headings, "Tuned is"], [*rows, ["Geometric mean", *means, ""]])


def _figures(measured: dict[str, Any], mix: tuple[str, ...]) -> dict[str, Any]:
    seconds = {label: result["median_seconds"] for label, result in measured.items()}
    plain, safe = measured["plain"], measured["safe"]
    tuned = min(seconds["eager"], seconds.get("compiled", float("inf")))
    figures = {
        "Plain (ms)": 1e3 * seconds["plain"],
        "Tuned (ms)": 1e3 * tuned,
        "Safe (ms)": 1e3 * seconds["safe"],
        "Over plain": seconds["plain"] / seconds["safe"],
        "Over tuned": tuned / seconds["safe"],
        "Peak memory over plain": safe["peak_mib"] / plain["peak_mib"],
        "mix": " + ".join(mix if tuned == seconds["eager"] else (*mix, "compile")) or "plain",
    }
    if long_run := measured.get("safe, long run"):
        figures["Long run: over tuned"] = tuned / long_run["median_seconds"]
        figures["Long run: peak memory"] = long_run["peak_mib"] / plain["peak_mib"]
    return figures
