"""Trains arms to the end, side by side, with the runs and the search of `sooner compare`."""

import itertools
import math
import os
import statistics
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.arms import Arm, Trainer
from benchmarks.harness import Options, clock, peak_mebibytes
from benchmarks.tasks import TASKS
from benchmarks.turns import Slot, in_turns
from sooner.comparing.measuring import Booster, measure
from sooner.comparing.processes import Processes
from sooner.comparing.recipes import PLAIN, PLAIN_RECIPE, Recipe
from sooner.comparing.study import Study
from sooner.comparing.tasks import TaskSource
from sooner.comparing.trials import Trial
from sooner.errors import TaskError

_STEPS_PER_TURN = 20
# Every run validates so many times, on so many batches.
_VALIDATIONS, _VALIDATION_BATCHES = 10, 4
_OWN_FIGURES = ("peak_mib", "validation_seconds")
NOT_REACHED, NOT_RUN = "Score not reached", "Not run"


def use_caches(folder: Path) -> None:
    for name in ("SOONER_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"):
        os.environ[name] = str(folder / name)


@dataclass
class _Training:
    """A task in the sense of `sooner.compare`, which waits for its turns."""

    name: str
    arm: Arm
    options: Options
    rate: float
    split: str
    slot: Slot
    caches: Path
    peak_mib: float = math.nan
    validation_seconds: float = 0.0

    def __call__(self, boost: Booster, steps: int, seed: int) -> float:
        task, turns = TASKS[self.name], self.slot.turns
        use_caches(self.caches)
        with self.slot.taken() as next_turn:
            batches = task.batches(self.options, seed)
            others = task.batches(self.options, seed + 100)
            held_out = list(itertools.islice(others, _VALIDATION_BATCHES))
            trainer = Trainer(self.name, self.arm, self.options, seed, self.rate, boost)
            trainer.prepare(steps)
            numbers = itertools.count()
            for turn in range(turns):
                with boost.paused():
                    next_turn()
                count = (turn + 1) * steps // turns - turn * steps // turns
                for batch in itertools.islice(batches, count):
                    trainer.step(*batch)
                    done = next(numbers)
                    if (done + 1) * _VALIDATIONS // steps > done * _VALIDATIONS // steps:
                        start = clock(self.options.device)
                        trainer.validate(held_out)
                        self.validation_seconds += clock(self.options.device) - start
            self.peak_mib = peak_mebibytes(self.options.device)
            with boost.paused(), torch.no_grad():
                next_turn()
                return task.data.score(trainer.model.eval(), self.options, self.split)


def _measure_with_memory(training: _Training, *arguments: Any) -> dict[str, Any]:
    answer = measure(training, *arguments)
    return {**answer, **{key: getattr(training, key) for key in _OWN_FIGURES}}


def _run(training: _Training, steps: int, seed: int) -> dict[str, Any]:
    recipe = PLAIN_RECIPE if training.arm.boost is None else training.arm.boost
    with Processes(TaskSource.from_function(training)) as processes:
        answer = processes.call(_measure_with_memory, recipe, steps, seed, timeout=None)
    if "error" in answer:
        raise TaskError(f"{training.name} failed: {answer['error']}\n{answer.get('traceback', '')}")
    kept = {key: answer[key] for key in ("seconds", *_OWN_FIGURES, "applied", "report")}
    return {"steps": steps, "rate": training.rate, training.split: answer["score"], **kept}


def train(
    name: str,
    arms: dict[str, tuple[Arm, int]],
    options: Options,
    rate: float,
    seed: int,
    split: str = "test",
    caches: Path | None = None,
) -> dict[str, dict[str, Any]]:
    """Whole runs of the given lengths. They take turns, so that drift hits all alike.

    Each starts with empty caches, unless `caches` has a folder with its label.
    """
    turns = math.ceil(max(steps for _, steps in arms.values()) / _STEPS_PER_TURN)

    def job(label: str, arm: Arm, steps: int, slot: Slot) -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as empty:
            folder = (caches or Path(empty)) / label
            return _run(_Training(name, arm, options, rate, split, slot, folder), steps, seed)

    return in_turns(turns, {label: partial(job, label, *own) for label, own in arms.items()})


@dataclass(frozen=True)
class _Stored:
    """Answers a study from the benchmark's own results, with the reference in plain's place."""

    reference: dict[str, Any]
    contender: Callable[[int], dict[str, Any]]

    def run(self, name: str, recipe: Recipe, steps: int, seed: int, reserve: float) -> Trial:
        result = self.reference if name == PLAIN else self.contender(steps)
        return Trial(name, steps, seed, result["validation"], result["seconds"])


def matching_length(
    reference: dict[str, Any], contender: Callable[[int], dict[str, Any]], start: int, goal: str
) -> int:
    """At which the contender reaches the reference's validation score."""
    study = Study(_Stored(reference, contender), {"contender": {}}, reference["steps"], goal, 1)
    (candidate,) = study.candidates
    candidate.first_steps = start
    study.search()
    return study.length_for(candidate)


def best_rate(merit: Callable[[float], float], start: float) -> float:
    """The best of at least three rates, a factor of two apart, that is at neither end."""
    rates = [start / 2, start, start * 2]
    while (rate := max(rates, key=merit)) in (min(rates), max(rates)):
        rates.append(rate / 2 if rate == min(rates) else rate * 2)
    return rate


def mean_of(runs: list[dict[str, Any]], figure: str) -> float:
    return statistics.fmean(run[figure] for run in runs)


def reaches(
    runs: list[dict[str, Any]], reference: list[dict[str, Any]], split: str, is_accuracy: bool
) -> bool:
    sign = 1 if is_accuracy else -1
    return sign * mean_of(runs, split) >= sign * mean_of(reference, split)


def spread(values: list[float], digits: int) -> str:
    deviation = f" ± {statistics.stdev(values):.{digits}f}" if len(values) > 1 else ""
    return f"{statistics.fmean(values):.{digits}f}{deviation}"
