"""The function that users call."""

import contextlib
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sooner._system import write_whole
from sooner.comparing import tasks
from sooner.comparing.comparison import FILE_NAME, Comparison
from sooner.comparing.functions import Function
from sooner.comparing.ledger import Ledger, open_comparison
from sooner.comparing.recipes import DEFAULT_RECIPES, O1_RECIPE, checked_recipes
from sooner.comparing.scripts import Script
from sooner.comparing.study import Study
from sooner.comparing.tasks import Task, TaskSource
from sooner.comparing.verdict import conclude
from sooner.errors import ConfigError, real_number, suggest, whole_number, writable_folder

REPORT_NAME, CONFIG_NAME = "report.html", "best.json"
_GOALS = ("min", "max")


def compare(
    task: Task | str | Sequence[str],
    *,
    steps: int,
    goal: str,
    recipes: Mapping[str, Mapping[str, Any]] | None = None,
    seeds: int = 3,
    budget: float | None = None,
    timeout: float | None = None,
    out: str | os.PathLike[str] | None = None,
    progress: bool = False,
    score: str | None = None,
    short_steps: int | None = None,
) -> Comparison:
    """Find the recipe that reaches the plain run's score soonest, and confirm it on new seeds.

    Args:
        task: An importable `task(boost, steps, seed)`, or "FILE:FUNCTION". It builds a model and an
            optimizer, calls `boost(model, optimizer)`, trains for `steps` updates on a schedule
            that is fitted to them, and returns a validation score. Or the command of an unedited
            script, as a list of words in which `{steps}` and `{seed}` are filled in.
        steps: The length of the plain run. For a script it is in the unit of `{steps}`.
        goal: "max" or "min", for the score.
        recipes: Names, each with arguments of `sooner.boost`. By default "safe" and "fast".
        seeds: For the search. As many new ones, and at least three, confirm the leader.
        budget: Seconds to spend at most. With time to spare, it leaves methods out of the leader.
        timeout: Seconds after which a run counts as hung. By default, about ten plain runs.
        out: A folder for the results, the report and the winner's config. Runs that it holds
            already are not made again.
        progress: Whether to show each run, and the time left, on standard error.
        score: For a script, a regular expression whose last match in its output is the score.
        short_steps: For a script, the length of the first run, which checks the command and counts
            its updates. By default a tenth of `steps`.

    Raises:
        sooner.errors.TaskError: If a plain run fails. A recipe that fails is only marked so.
    """
    if tasks.is_importing:
        raise tasks.ReachedCompare
    steps, seeds = whole_number("steps", steps, minimum=2), whole_number("seeds", seeds, minimum=1)
    if goal not in _GOALS:
        raise ConfigError(f"Unknown goal {goal!r}. {suggest(goal, _GOALS)}")
    budget = None if budget is None else real_number("budget", budget)
    timeout = None if timeout is None else real_number("timeout", timeout)
    subject = _subject(task, score, steps, short_steps)
    checked = checked_recipes(DEFAULT_RECIPES if recipes is None else recipes)
    folder = None if out is None else writable_folder("out", out)
    comparison = open_comparison(subject, steps, goal, folder)
    if checked.keys() >= DEFAULT_RECIPES.keys() and any(r.recipe == "O1" for r in comparison.runs):
        checked.setdefault("O1", O1_RECIPE)
    with contextlib.ExitStack() as scope:
        if isinstance(subject, Script):
            subject.update_counts = comparison.setting.setdefault("updates", {})
        else:
            scope.enter_context(subject.processes)
        ledger = Ledger(comparison, subject, folder, budget, timeout)
        study = Study(ledger, checked, steps, goal, seeds)
        if progress:
            from sooner.comparing import terminal

            def seconds_left() -> float | None:
                return (left := study.seconds_left()) and min(left, ledger.seconds_left)

            ledger.announce = scope.enter_context(terminal.progress(seconds_left))
        study.conduct(leaves_methods_out=budget is not None)
    conclude(study, comparison, subject.updates_in if isinstance(subject, Script) else int)
    if folder is not None:
        _write(comparison, folder)
    return comparison


def _subject(
    task: Any, score: str | None, steps: int, short_steps: int | None
) -> Function | Script:
    if isinstance(task, list | tuple):
        short = max(1, steps // 10) if short_steps is None else short_steps
        if (short := whole_number("short_steps", short, minimum=1)) >= steps:
            raise ConfigError(f"The short run must be shorter than {steps} steps, got {short}.")
        return Script(task, score, short)
    if score is not None or short_steps is not None:
        raise ConfigError(
            "A function returns its own score. Give a script's command, with {steps}."
        )
    return Function(
        TaskSource.from_text(task) if isinstance(task, str) else TaskSource.from_function(task)
    )


def _write(comparison: Comparison, folder: Path) -> None:
    from sooner.comparing.report import page

    comparison.save(folder / FILE_NAME)
    write_whole(folder / REPORT_NAME, page(comparison))
    if comparison.config is not None:
        write_whole(folder / CONFIG_NAME, json.dumps(comparison.config, indent=2))
    elif (folder / CONFIG_NAME).exists():  # an earlier verdict's, which no longer holds
        os.replace(folder / CONFIG_NAME, folder / f"outdated-{CONFIG_NAME}")
