"""The results as tables, with their ratios over the expert."""

from typing import Any

from benchmarks.gpu.measurements import ARMS
from benchmarks.harness import table


def failures(measurements: dict[str, Any]) -> list[str]:
    return [f"{key}: {found['error']}" for key, found in measurements.items() if "error" in found]


def _under(measurements: dict[str, Any], prefix: str) -> dict[tuple[str, ...], Any]:
    return {
        tuple(key.split("/")[1:]): found
        for key, found in measurements.items()
        if key.startswith(prefix) and "error" not in found
    }


def step_table(measurements: dict[str, Any]) -> str:
    steps, rows = _under(measurements, "step/"), []
    for name in dict.fromkeys(name for name, _ in steps):
        arms = {arm: steps.get((name, arm)) for arm in ARMS}
        cells = [
            f"{found['seconds'] * 1e3:.1f} ms, {found['peak_mib']:.0f} MiB" if found else ""
            for found in arms.values()
        ]
        expert = arms["expert"]
        ratios = [
            f"{expert['seconds'] / found['seconds']:.2f}×" if expert and found else ""
            for found in (arms["safe"], arms["graphs"])
        ]
        rows.append([name, *cells, *ratios])
    return table(["Workload", *ARMS, "safe over expert", "graphs over expert"], rows)


def quality_table(measurements: dict[str, Any]) -> str:
    runs = _under(measurements, "quality/")
    last = {arm: found for (arm, _), found in runs.items()}
    plain, expert, rows = last.get("plain"), last.get("expert"), []
    for (arm, _), found in runs.items():
        counts = arm == "fast" and plain and expert and found["accuracy"] >= plain["accuracy"]
        ratio = f"{expert['seconds'] / found['seconds']:.2f}×" if counts else ""
        rows.append(
            [arm, found["steps"], f"{found['seconds']:.1f}", f"{found['accuracy']:.2%}", ratio]
        )
    return table(["Arm", "Steps", "Seconds", "Test accuracy", "Sooner than the expert"], rows)
