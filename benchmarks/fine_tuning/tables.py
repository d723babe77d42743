"""The manual's tables, made of a record's measurements."""

import statistics
from collections import defaultdict
from typing import Any

from benchmarks.fine_tuning.arms import EXPERTS, Recipe
from benchmarks.fine_tuning.workloads import WORKLOADS
from benchmarks.harness import table
from benchmarks.quality.whole_runs import NOT_REACHED, NOT_RUN, mean_of, reaches, spread

Run = dict[str, Any]
# After these steps, the plan is made and every block has been examined.
_START = 3
_TITLES = {
    "minilm": "MiniLM on Banking77",
    "lora": "LoRA on SmolLM2-135M",
    "dpo": "TRL's `DPOTrainer`",
    "groups": "Groups of eight answers",
    "multilingual": "A multilingual encoder",
    "recommender": "A recommender",
    "tagging": "Tagging",
    "t5": "T5",
    "contrastive": "Contrastive",
}


def key(name: str, recipe: Recipe, seed: int | str) -> str:
    return "/".join(map(str, ("runs", name, *recipe, seed)))


def _step(runs: list[Run]) -> float:
    return statistics.fmean(own for run in runs for own in run["step_seconds"][_START:])


def summary(measurements: dict[str, Any]) -> str:
    groups, rows = defaultdict(list), []
    for name, run in measurements.items():
        if name.startswith("runs/"):
            groups[tuple(name.replace("None", "").split("/")[1:-1])].append(run)
    figures = {"seconds": 1, "peak_mib": 0, "last_loss": 3, "validation": 3, "test": 3}
    for settings, runs in groups.items():
        cells = [
            spread([run[figure] for run in runs], digits) if figure in runs[0] else ""
            for figure, digits in figures.items()
        ]
        rows.append([*settings, len(runs), f"{_step(runs):.3f}", *cells])
    headings = ["Workload", "Arm", "Steps", "Learning rate", "The second", "Seeds", "A later step"]
    return table([*headings, *figures], rows)


def _races(measurements: dict[str, Any], name: str, arm: str) -> dict[int, list[list[Run]]]:
    """By their steps: the arm's runs, and the expert's that took turns with them."""
    races: dict[int, list[list[Run]]] = {}
    for own, run in measurements.items():
        if own.startswith(f"runs/{name}/{arm}/"):
            for other in run["in_turns_with"]:
                if other.split("/")[2] in EXPERTS:
                    ours, experts = races.setdefault(len(run["step_seconds"]), [[], []])
                    ours.append(run)
                    experts.append(measurements[other])
    return races


def _gain(ours: list[Run], experts: list[Run]) -> str:
    gains = [b["seconds"] / a["seconds"] for a, b in zip(ours, experts, strict=True)]
    return f"{spread(gains, 2)}×"


def _score(name: str, runs: list[Run], split: str = "test") -> str:
    values = [run.get(split, run["last_loss"]) for run in runs]
    return f"{spread(values, 1)}%" if WORKLOADS[name].has_accuracy else spread(values, 3)


def _reaches(name: str, ours: list[Run], experts: list[Run]) -> bool:
    return reaches(ours, experts, "validation", WORKLOADS[name].has_accuracy)


def safe(measurements: dict[str, Any]) -> str:
    rows = []
    for name, title in _TITLES.items():
        for steps, (ours, experts) in _races(measurements, name, "safe").items():
            memory = mean_of(ours, "peak_mib") / mean_of(experts, "peak_mib")
            cells = [title, steps, len(ours), f"{mean_of(experts, 'seconds'):.0f} s"]
            cells += [f"**{_gain(ours, experts)}**", f"{_step(experts) / _step(ours):.2f}×"]
            rows.append([*cells, f"{memory:.2f}×", _score(name, experts), _score(name, ours)])
    headings = ["Workload", "Steps", "Seeds", "Expert", "Gain", "Gain of later steps"]
    return table([*headings, "Peak memory", "Expert's score", 'Score of "safe"'], rows)


def fast(measurements: dict[str, Any]) -> str:
    rows = []
    for name, title in _TITLES.items():
        for _, (ours, experts) in sorted(_races(measurements, name, "fast").items()):
            gain = f"**{_gain(ours, experts)}**" if _reaches(name, ours, experts) else NOT_REACHED
            arms = (title, "Expert", experts, ""), ("", '"fast"', ours, gain)
            for first, arm, runs, last in arms[any(row[0] == title for row in rows) :]:
                length = len(runs[0]["step_seconds"])
                seconds = spread([run["seconds"] for run in runs], 1)
                scores = [_score(name, runs, split) for split in ("validation", "test")]
                rows.append([first, arm, length, len(runs), seconds, *scores, last])
    return table(
        ["Workload", "Arm", "Steps", "Seeds", "Seconds", "Validation", "Test", "Gain"], rows
    )


def headline_rows(measurements: dict[str, Any]) -> list[list[Any]]:
    """For the README, with the shortest run of "fast" that reaches the expert's score."""

    def gain(ours: list[Run], experts: list[Run]) -> float:
        return mean_of(experts, "seconds") / mean_of(ours, "seconds")

    rows = []
    for name in ("minilm", "lora"):
        if not (races := _races(measurements, name, "safe")):
            continue
        ((safe, experts),) = races.values()
        gain_of_safe = f"{gain(safe, experts):.2f}×"
        plain = next(iter(_races(measurements, name, "plain").values()), None)
        fast = over_plain = score = NOT_RUN
        for _, (ours, experts) in sorted(_races(measurements, name, "fast").items()):
            fast, score = NOT_REACHED, _score(name, ours)
            if _reaches(name, ours, experts):
                fast = f"**{gain(ours, experts):.2f}×**"
                over_plain = f"{gain(ours, experts) / gain(*plain):.1f}×" if plain else NOT_RUN
                break
        gains = [fast, over_plain, gain_of_safe]
        rows.append([_TITLES[name], len(experts), *gains, _score(name, experts), score])
    return rows
