"""Trains arms to the end, side by side, and searches their settings on the validation split."""

import itertools
import math
import statistics
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from benchmarks.arms import Arm
from benchmarks.harness import Options, clock, new_process, peak_mebibytes
from benchmarks.rivals import RIVALS
from benchmarks.tasks import TASKS

_STEPS_PER_TURN = 20


class _Training:
    """One whole run, in its arm's own process. Its clock runs from the call of `boost` on."""

    current: "_Training"

    def __init__(
        self, name: str, arm: Arm, options: Options, steps: int, rate: float, seed: int
    ) -> None:
        self.task, self.options = TASKS[name], options
        self.batches = itertools.islice(self.task.batches(options, seed), steps)
        self.trainer = RIVALS[arm.rival](name, arm, options, seed, rate)
        self.trainer.prepare(steps)
        seconds = clock(options.device) - self.trainer.started
        self.result: dict[str, Any] = {"steps": steps, "rate": rate, "seconds": seconds}


def _start(*arguments: Any) -> None:
    _Training.current = _Training(*arguments)


def _advance(count: int) -> None:
    this = _Training.current
    start = clock(this.options.device)
    for batch in itertools.islice(this.batches, count):
        this.trainer.step(*batch)
    this.result["seconds"] += clock(this.options.device) - start


@torch.no_grad()
def _score(split: str) -> dict[str, Any]:
    this = _Training.current
    peak, run = peak_mebibytes(this.options.device), this.trainer.run
    score = this.task.data.score(this.trainer.trained_model().eval(), this.options, split)
    return {**this.result, split: score, "peak_mib": peak, "applied": run and run.applied}


def train(
    name: str,
    arms: dict[str, tuple[Arm, int]],
    options: Options,
    rate: float,
    seed: int,
    split: str = "test",
) -> dict[str, dict[str, Any]]:
    """Whole runs of the given lengths. They take turns, so that drift hits all alike."""
    with ExitStack() as stack:
        processes = {label: stack.enter_context(new_process()) for label in arms}
        for label, (arm, steps) in arms.items():
            processes[label].submit(_start, name, arm, options, steps, rate, seed).result()
        turns = math.ceil(max(steps for _, steps in arms.values()) / _STEPS_PER_TURN)
        for turn in range(turns):
            for label, process in processes.items():
                steps = arms[label][1]
                count = (turn + 1) * steps // turns - turn * steps // turns
                process.submit(_advance, count).result()
        return {
            label: process.submit(_score, split).result() for label, process in processes.items()
        }


def best_rate(merit: Callable[[float], float], start: float) -> float:
    """The best of at least three rates, a factor of two apart, that is at neither end."""
    rates = [start / 2, start, start * 2]
    while (rate := max(rates, key=merit)) in (min(rates), max(rates)):
        rates.append(rate / 2 if rate == min(rates) else rate * 2)
    return rate


def shortest_length(suffices: Callable[[int], bool], start: int, longest: int) -> int:
    """Walks from `start` in tenths of it. Gives `longest` if nothing shorter suffices."""
    stride, length = max(1, round(start / 10)), start
    if suffices(start):
        while length > stride and suffices(length - stride):
            length -= stride
        return length
    while length < longest and not suffices(length):
        length += stride
    return min(length, longest)


def spread(values: list[float], digits: int) -> str:
    deviation = f" ± {statistics.stdev(values):.{digits}f}" if len(values) > 1 else ""
    return f"{statistics.fmean(values):.{digits}f}{deviation}"
