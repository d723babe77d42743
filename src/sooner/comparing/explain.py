"""`sooner explain`: where a step's time goes, and what each level would do."""

import contextlib
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from sooner._torch_private import after_backward
from sooner.comparing.measuring import NEVER_BOOSTS, Booster, prepare_process
from sooner.comparing.processes import Processes
from sooner.comparing.recipes import PLAIN_RECIPE, Recipe
from sooner.comparing.tasks import Task, TaskSource
from sooner.comparing.worker import Misuse
from sooner.errors import TaskError
from sooner.profile.pytree import tensors_in
from sooner.profile.sandbox import device_of
from sooner.run import Run, method_lines, runtime_behind
from sooner.summary import is_settled

_DATA = "waiting for data"
_PHASES = (_DATA, "forward", "backward", "optimizer")
# A loader has its first batches ready, so the later steps are the ones that count.
_LEAST_STEPS, _MOST_STEPS, _ENOUGH_SECONDS = 4, 24, 3.0
_BOTTLENECK_SHARE = 0.4


class _SeenEnough(BaseException):
    """Ends the task from inside its loop."""


class _Stopwatch:
    """Gives each stretch of time to a phase, by the event that ends it."""

    def __init__(self, model: nn.Module, optimizer: Optimizer) -> None:
        self.steps: list[dict[str, float]] = []
        self._present: dict[str, float] = defaultdict(float)
        self._device = device_of(model)
        self._first = self._last = time.perf_counter()
        model.register_forward_pre_hook(lambda *_: self._end(_DATA))
        model.register_forward_hook(self._after_forward)
        optimizer.register_step_post_hook(self._after_step)

    def _end(self, phase: str) -> None:
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)
        now = time.perf_counter()
        self._present[phase] += now - self._last
        self._last = now

    def _after_forward(self, model: nn.Module, args: Any, output: Any) -> None:
        self._end("forward")
        for tensor in tensors_in(output):
            if tensor.requires_grad:
                tensor.register_hook(lambda _: after_backward(lambda: self._end("backward")))

    def _after_step(self, *arguments: Any) -> None:
        self._end("optimizer")
        self.steps.append(self._present)
        self._present = defaultdict(float)
        is_late = len(self.steps) >= _LEAST_STEPS and self._last - self._first > _ENOUGH_SECONDS
        if is_late or len(self.steps) >= _MOST_STEPS:
            raise _SeenEnough


def _watch(task: Task, booster: Booster, steps: int, attach: Callable[..., object]) -> None:
    """Runs the task until something that `attach(model, optimizer)` has added ends it."""
    prepare_process(0)

    def boost(model: nn.Module, optimizer: Optimizer, **own: Any) -> Run:
        run = booster(model, optimizer, **own)
        attach(model, booster.runs[-1][1])
        return run

    with contextlib.suppress(_SeenEnough):
        task(boost, steps, 0)
    if not booster.runs:
        raise Misuse(NEVER_BOOSTS)


def _settle(task: Task, source: TaskSource, recipe: Recipe, steps: int) -> dict[str, Any]:
    booster = Booster(recipe, steps, 0)

    def stop_once_settled(*arguments: Any) -> None:
        runs = [run for run, _ in booster.runs]
        if all(run.updates and is_settled(runtime_behind(run)) for run in runs):
            raise _SeenEnough

    _watch(task, booster, steps, lambda _, o: o.register_step_post_hook(stop_once_settled))
    lines = []
    for run, _ in booster.runs:
        lines += method_lines(run, but="compile")
        lines += [f"  {run.summary().splitlines()[0]}"] * (recipe["level"] == "safe")
    return {"reports": lines}


def _time_phases(task: Task, source: TaskSource, steps: int) -> dict[str, Any]:
    watches: list[_Stopwatch] = []
    booster = Booster(PLAIN_RECIPE, steps, 0)
    _watch(task, booster, steps, lambda *pair: watches.append(_Stopwatch(*pair)))
    if not (seen := max((watch.steps for watch in watches), key=len)):
        raise Misuse("the task never calls step() on the optimizer that it passed to boost")
    later = seen[len(seen) // 3 :]
    return {
        "phases": {phase: statistics.fmean(step[phase] for step in later) for phase in _PHASES},
        "steps": len(later),
    }


def explain(source: TaskSource, steps: int, timeout: float | None) -> str:
    with Processes(source) as processes:
        plain = processes.call(_time_phases, steps, timeout=timeout)
        if "error" in plain:
            raise TaskError(
                f"The task failed: {plain['error']}.\n{plain.get('traceback', '')}".strip()
            )
        lines = _breakdown(plain["phases"], plain["steps"])
        for name in ("safe", "O1", "fast"):
            recipe = {"level": name, "skip": ["compile"]}
            found = processes.call(_settle, recipe, steps, timeout=timeout)
            lines += ["", f"Level {name!r}, in a run of {steps:,} steps:"]
            lines += found.get("reports") or [f"  fails: {found['error']}"]
    return "\n".join([*lines, "", "Compilation is not tried here, since that takes minutes."])


def _breakdown(phases: dict[str, float], steps: int) -> list[str]:
    total, lines = sum(phases.values()), []
    if (share := phases[_DATA] / total) > _BOTTLENECK_SHARE:
        lines += [
            f"The data loader is the bottleneck: {share:.0%} of a step is spent waiting for it.",
            "If it is a DataLoader, pass it to boost as loader=. Otherwise prepare the data ahead.",
            "",
        ]
    lines.append(f"A plain step takes {total * 1e3:.1f} ms, in the mean of {steps}:")
    return lines + [f"  {p:17}{s * 1e3:9.1f} ms {s / total:4.0%}" for p, s in phases.items()]
