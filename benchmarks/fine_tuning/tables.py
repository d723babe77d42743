"""The manual's tables, made of a record's measurements."""

from typing import Any

from benchmarks.fine_tuning.trainer import Recipe
from benchmarks.fine_tuning.workloads import WORKLOADS
from benchmarks.harness import table
from benchmarks.whole_runs import NOT_REACHED, mean_of, reaches, spread

TUNED, EXPERT, EQUAL_TIME, SAFE, FAST = "Tuned", "Expert", "Equal time", '"safe"', '**"fast"**'
_HEAD = (3e-4, 6e-2)
# By a table's name: its workload, and the run of each row.
RACES = {
    "minilm": (
        "minilm",
        {
            TUNED: Recipe("tuned", 400, 6e-4),
            SAFE: Recipe("safe", 400, 6e-4),
            EXPERT: Recipe("grouped", 140, *_HEAD),
            FAST: Recipe("fast", 80, 6e-4),
            EQUAL_TIME: Recipe("grouped", 85, *_HEAD),
        },
    ),
    "lora": (
        "lora",
        {
            TUNED: Recipe("tuned", 30, 4e-3),
            SAFE: Recipe("safe", 30, 4e-3),
            EXPERT: Recipe("flattened", 30, 4e-3),
            "Expert, with LoRA+": Recipe("flattened", 24, 1.5e-3, 1.2e-2),
            FAST: Recipe("fast", 24, 4e-3),
            EQUAL_TIME: Recipe("flattened", 32, 4e-3),
        },
    ),
}
_LONG_REFERENCE, _LONG_EXPERT = Recipe("tuned", 1500, 3e-4), Recipe("grouped", 450, *_HEAD)
_LONG_FAST = Recipe("fast", 300, 3e-4)
_LONG_RUNS = [
    (EXPERT, _LONG_EXPERT),
    (EXPERT, Recipe("grouped", 330, *_HEAD)),
    (FAST, _LONG_FAST),
    (FAST, Recipe("fast", 220, 3e-4)),
]
# The steps, the learning rate, and the expert's steps in the time of "fast".
_HELD_OUT = {"tagging": (80, 1e-4, 117), "t5": (60, 3e-4, 92), "contrastive": (80, 5e-5, 138)}
_STEP_ROWS = {"tuned": TUNED, "grouped": EXPERT, "flattened": "TRL's `padding_free`"}
_STEP_ROWS |= {"unsloth": "Unsloth", "safe, pinned": '"safe", with dead rows pinned on'}


def _runs(measurements: dict[str, Any], workload: str, recipe: Recipe) -> list[dict[str, Any]]:
    prefix = "/".join(map(str, ("quality", workload, *recipe, "")))
    return [run for key, run in measurements.items() if key.startswith(prefix)]


def _learning_rates(recipe: Recipe) -> str:
    return " and ".join(f"{value:g}" for value in recipe[2:] if value)


def _reaches(workload: str, runs: list[dict[str, Any]], reference: list[dict[str, Any]]) -> bool:
    return reaches(runs, reference, "validation", WORKLOADS[workload].has_accuracy)


def beside_expert(measurements: dict[str, Any]) -> dict[str, tuple[dict[str, Any], bool, bool]]:
    """By title: each arm's runs, whether the score is an accuracy, and whether both reach it."""
    long = {TUNED: _LONG_REFERENCE, EXPERT: _LONG_EXPERT, FAST: _LONG_FAST}
    races = {
        "Fine-tuning MiniLM on Banking77": RACES["minilm"],
        "The same, to a higher score": ("minilm", long),
        "LoRA on SmolLM2-135M": RACES["lora"],
    }
    rows = {}
    for title, (workload, recipes) in races.items():
        runs = {label: _runs(measurements, workload, recipe) for label, recipe in recipes.items()}
        labels = {EXPERT: "expert", FAST: "fast", SAFE: "safe"}
        arms = {arm: runs[label] for label, arm in labels.items() if label in runs}
        is_reached = all(_reaches(workload, runs[label], runs[TUNED]) for label in (EXPERT, FAST))
        rows[title] = (arms, WORKLOADS[workload].has_accuracy, is_reached)
    return rows


def time_to_quality(name: str, measurements: dict[str, Any]) -> str:
    workload, recipes = RACES[name]
    tuned, expert = (_runs(measurements, workload, recipes[label]) for label in (TUNED, EXPERT))
    rows = []
    unit, digits = ("(%)", 1) if WORKLOADS[workload].has_accuracy else ("loss", 3)
    for label, recipe in recipes.items():
        runs = _runs(measurements, workload, recipe)
        gain = f"{mean_of(expert, 'seconds') / mean_of(runs, 'seconds'):.2f}×"
        if not _reaches(workload, expert, tuned):
            gain = "Not known"
        if not _reaches(workload, runs, tuned):
            gain = NOT_REACHED
        if label == EQUAL_TIME:
            gain = ""
        seconds = spread([run["seconds"] for run in runs], 0)
        scores = [spread([run[split] for run in runs], digits) for split in ("validation", "test")]
        rows.append(
            [label, _learning_rates(recipe), recipe.steps, len(runs), seconds, gain, *scores]
        )
    headings = ["Arm", "Learning rate", "Steps", "Seeds", "Seconds", "Sooner than expert"]
    return table([*headings, f"Validation {unit}", f"Test {unit}"], rows)


def long_run(measurements: dict[str, Any]) -> str:
    """The reference ran on another processor, so it gives its scores and no time."""
    (expert,), rows = _runs(measurements, "minilm", _LONG_EXPERT), []
    for label, recipe in [(TUNED, _LONG_REFERENCE), *_LONG_RUNS]:
        (run,) = _runs(measurements, "minilm", recipe)
        times = [f"{run['seconds']:.0f}", f"{expert['seconds'] / run['seconds']:.1f}×"]
        scores = [f"{run[split]:.1f}" for split in ("validation", "test")]
        cells = [label, _learning_rates(recipe), recipe.steps]
        rows.append([*cells, *(["", ""] if label == TUNED else times), *scores])
    headings = ["Arm", "Learning rate", "Steps", "Seconds", "Sooner than the expert's 450 steps"]
    return table([*headings, "Validation (%)", "Test (%)"], rows)


def step_times(measurements: dict[str, Any]) -> str:
    tuned, rows = measurements["steps/lora/tuned"], []
    for arm, label in _STEP_ROWS.items():
        own = measurements[f"steps/lora/{arm}"]
        speed, memory = tuned["seconds"] / own["seconds"], own["peak_mib"] / tuned["peak_mib"]
        cells = [f"{own['seconds']:.1f}", f"{speed:.2f}×", f"{own['peak_mib']:,.0f}"]
        rows.append([label, *cells, f"{memory:.2f}×"])
    return table(["Arm", "Step (s)", "Speed over tuned", "Peak memory (MiB)", "Over tuned"], rows)


def held_out(measurements: dict[str, Any]) -> str:
    rows = []
    for workload, (steps, learning_rate, equal_steps) in _HELD_OUT.items():
        arms = {EXPERT: ("grouped", steps), FAST: ("fast", steps)}
        for label, (arm, length) in {**arms, EQUAL_TIME: ("grouped", equal_steps)}.items():
            (run,) = _runs(measurements, workload, Recipe(arm, length, learning_rate))
            cells = [f"{learning_rate:g}", length, f"{run['seconds']:.0f}", f"{run['test']:.3f}"]
            rows.append([f"`{workload}`" if label == EXPERT else "", label, *cells])
    return table(["Workload", "Arm", "Learning rate", "Steps", "Seconds", "Test loss"], rows)
