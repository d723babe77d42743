"""The manual's tables of time to quality, made of the headline suite's measurements."""

import statistics
from typing import Any

from benchmarks.fine_tuning import tables as fine_tuning
from benchmarks.harness import table
from benchmarks.quality.whole_runs import NOT_REACHED, NOT_RUN, mean_of, reaches, spread
from benchmarks.tasks import TASKS
from sooner.comparing.recipes import EQUAL_TIME

Runs = dict[str, list[dict[str, Any]]]

ADVISED = "advised"
TITLES = {
    "resnet": "ResNet-20 on CIFAR-10",
    "resnet-long": "ResNet-20, eight times as long",
    "gpt": "A small GPT",
    "gpt-long": "The GPT, eight times as long",
    "dense": "A multilayer perceptron",
    "fine-tune": "Fine-tuning ResNet-18",
    "pinn": "A physics-informed network",
    "field": "A neural field",
    "densenet": "A small DenseNet",
    "vit": "A ViT of four layers",
    "resnet50": "Fine-tuning `microsoft/resnet-50`",
    "distilgpt2": "Fine-tuning distilgpt2",
    "smollm2": "Fine-tuning SmolLM2-135M-Instruct",
}
_LABELS = {"plain": "Plain", "tuned": "Tuned", "expert": "Expert", "safe": '"safe"'}
_LABELS |= {"fast": '**"fast"**', EQUAL_TIME: "Equal time", "O1": '"safe" with O1'}


def baseline_seconds(runs: dict[str, Any]) -> float:
    """The seconds of the faster of tuned and expert."""
    return min((runs[arm]["seconds"] for arm in ("tuned", "expert") if arm in runs), default=0.0)


def runs_of(name: str, measurements: dict[str, Any]) -> Runs:
    """Each arm's final runs. Those that ran beside a baseline get their `gain` over it."""
    runs: Runs = {}
    for key, group in measurements.items():
        if key.startswith(f"headline/{name}/") and "/seed " in key:
            for label, result in group.items():
                gain = baseline_seconds(group) / result["seconds"]
                runs.setdefault(label, []).append({**result, "gain": gain})
    return {label: runs[label] for label in {**_LABELS, **runs} if label in runs}


def _measured(measurements: dict[str, Any]) -> dict[str, Runs]:
    return {name: runs for name in TITLES if (runs := runs_of(name, measurements))}


def _spread(runs: list[dict[str, Any]], figure: str, digits: int) -> str:
    return spread([run[figure] for run in runs], digits)


def _score(runs: list[dict[str, Any]], is_accuracy: bool) -> str:
    return _spread(runs, "test", 1) + "%" if is_accuracy else _spread(runs, "test", 3)


def _title(name: str) -> str:
    return TITLES[name] + " (held out)" * TASKS[name].is_held_out


def _reference(arms: Runs) -> list[dict[str, Any]]:
    """The runs whose score is to be reached: plain's, or the expert's where plain was not run."""
    return arms.get("plain", arms["expert"])


def _fast_reaches(name: str, arms: Runs, label: str = "fast") -> bool:
    return reaches(arms[label], _reference(arms), "test", TASKS[name].takes_images)


def _gain(name: str, arms: Runs, label: str) -> str:
    if label in ("fast", "O1") and not _fast_reaches(name, arms, label):
        return NOT_REACHED
    return "" if label == EQUAL_TIME else _spread(arms[label], "gain", 2)


def all_arms(measurements: dict[str, Any]) -> str:
    rows = [
        [
            _title(name) if label == next(iter(arms)) else "",
            *(_LABELS.get(label, label), len(runs), f"{runs[0]['steps']:,}"),
            _spread(runs, "seconds", 0),
            _gain(name, arms, label),
            _score(runs, TASKS[name].takes_images),
            round(mean_of(runs, "peak_mib")),
        ]
        for name, arms in _measured(measurements).items()
        for label, runs in arms.items()
        if label != ADVISED
    ]
    headings = ["Task", "Arm", "Seeds", "Steps", "Seconds", "Sooner than expert", "Test score"]
    return table([*headings, "Peak MiB"], rows)


def _verdict(name: str, arms: Runs, label: str) -> str:
    if _fast_reaches(name, arms, label):
        return "Reached"
    scores = [run["test"] for run in arms["expert"]]
    noise = statistics.stdev(scores) if len(scores) > 1 else 0.0
    shortfall = abs(mean_of(arms[label], "test") - mean_of(_reference(arms), "test"))
    return "Within the noise" if shortfall <= noise else "**Missed**"


def at_advised_steps(measurements: dict[str, Any]) -> str:
    rows = []
    for name, arms in _measured(measurements).items():
        label = ADVISED if ADVISED in arms else "fast"
        if (advised := arms[label][0]["steps"]) == measurements.get(f"advice/{name}"):
            scores = [
                _score(arms[arm], TASKS[name].takes_images) if arm in arms else NOT_RUN
                for arm in ("plain", "expert", label)
            ]
            lengths = f"{arms['expert'][0]['steps']:,}", f"{advised:,}"
            rows.append([_title(name), *lengths, *scores, _verdict(name, arms, label)])
    headings = ["Task", "Usual steps", "Advised steps", "Plain", "Expert", '"fast", as advised']
    return table([*headings, "The score is"], rows)


def gains(measurements: dict[str, Any]) -> str:
    """A row for each task, with the fine-tuning benchmark's below."""
    rows = []
    for name, arms in _measured(measurements).items():
        fast, over_plain = NOT_REACHED, ""
        if _fast_reaches(name, arms):
            fast, over_plain = f"**{mean_of(arms['fast'], 'gain'):.2f}×**", NOT_RUN
            if "plain" in arms:
                over_plain = (
                    f"{mean_of(arms['fast'], 'gain') / mean_of(arms['plain'], 'gain'):.1f}×"
                )
        safe = f"{mean_of(arms['safe'], 'gain'):.2f}×" if "safe" in arms else NOT_RUN
        scores = [_score(arms[label], TASKS[name].takes_images) for label in ("expert", "fast")]
        rows.append([_title(name), len(arms["fast"]), fast, over_plain, safe, *scores])
    rows += fine_tuning.headline_rows(measurements)
    headings = ["Task", "Seeds", '"fast" over the expert', "Over plain", '"safe" over the expert']
    return table([*headings, "Expert's score", 'Score of "fast"'], rows)
