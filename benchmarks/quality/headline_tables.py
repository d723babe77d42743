"""The manual's tables of time to quality, made of the headline suite's measurements."""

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
    "convmixer": "A small ConvMixer",
    "llama": "A Llama of two layers",
    "vit": "A ViT of four layers",
    "resnet50": "Fine-tuning `microsoft/resnet-50`",
    "distilgpt2": "Fine-tuning distilgpt2",
    "smollm2": "Fine-tuning SmolLM2-135M-Instruct",
}
_LABELS = {"plain": "Plain", "tuned": "Tuned", "expert": "Expert", "safe": '"safe"'}
_LABELS |= {"fast": '**"fast"**', ADVISED: '"fast", as advised', EQUAL_TIME: "Equal time"}
_LABELS |= {"O1": '"safe" with O1'}


def baseline_seconds(runs: dict[str, Any]) -> float:
    """The seconds of the faster of tuned and expert."""
    return min(runs[arm]["seconds"] for arm in ("tuned", "expert") if arm in runs)


def runs_of(name: str, measurements: dict[str, Any]) -> Runs:
    """Each arm's final runs, each with its `gain` over the baseline of the same seed."""
    runs: Runs = {}
    for key, group in measurements.items():
        if key.startswith(f"headline/{name}/") and "/seed " in key:
            seed = key.split()[-1]
            race = measurements[f"headline/{name}/seed {seed}"]
            for label, result in group.items():
                gain = baseline_seconds(race) / result["seconds"]
                runs.setdefault(label, []).append({**result, "seed": seed, "gain": gain})
    return {label: runs[label] for label in {**_LABELS, **runs} if label in runs}


def _measured(measurements: dict[str, Any]) -> dict[str, Runs]:
    return {name: runs for name in TITLES if (runs := runs_of(name, measurements))}


def _spread(runs: list[dict[str, Any]], figure: str, digits: int) -> str:
    return spread([run[figure] for run in runs], digits)


def _score(runs: list[dict[str, Any]], is_accuracy: bool) -> str:
    return _spread(runs, "test", 1) + "%" if is_accuracy else _spread(runs, "test", 3)


def _title(name: str) -> str:
    return TITLES[name] + " (held out)" * TASKS[name].is_held_out


def _reaches(name: str, arms: Runs, label: str) -> bool:
    """Whether its mean score is at least plain's on the same seeds, or else the expert's."""
    seeds = {run["seed"] for run in arms[label]}
    plain, expert = (
        [run for run in arms.get(arm, ()) if run["seed"] in seeds] for arm in ("plain", "expert")
    )
    reference = plain if len(plain) == len(seeds) else expert
    return reaches(arms[label], reference, "test", TASKS[name].takes_images)


def _gain(name: str, arms: Runs, label: str) -> str:
    if label in ("fast", ADVISED, "O1") and not _reaches(name, arms, label):
        return NOT_REACHED
    return "" if label in ("expert", EQUAL_TIME) else _spread(arms[label], "gain", 2)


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
    ]
    headings = ["Task", "Arm", "Seeds", "Steps", "Seconds", "Sooner than expert", "Test score"]
    return table([*headings, "Peak MiB"], rows)


def _gains_of(name: str, arms: Runs) -> list[Any]:
    """With the shorter run of "fast" that reaches the score."""
    reaching = [
        label for label in ("fast", ADVISED) if label in arms and _reaches(name, arms, label)
    ]
    runs, fast, over_plain = arms[[*reaching, "fast"][0]], NOT_REACHED, ""
    if reaching:
        gain = mean_of(runs, "gain")
        fast = f"**{gain:.2f}×**"
        over_plain = f"{gain / mean_of(arms['plain'], 'gain'):.1f}×" if "plain" in arms else NOT_RUN
    safe = f"{mean_of(arms['safe'], 'gain'):.2f}×" if "safe" in arms else NOT_RUN
    scores = [_score(own, TASKS[name].takes_images) for own in (arms["expert"], runs)]
    return [_title(name), len(runs), fast, over_plain, safe, *scores]


def gains(measurements: dict[str, Any]) -> str:
    """A row for each task, with any of the fine-tuning benchmark's below."""
    rows = [_gains_of(name, arms) for name, arms in _measured(measurements).items()]
    rows += fine_tuning.headline_rows(measurements)
    headings = ["Task", "Seeds", '"fast" over the expert', "Over plain", '"safe" over the expert']
    return table([*headings, "Expert's score", 'Score of "fast"'], rows)
