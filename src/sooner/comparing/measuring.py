"""One timed run of the task, inside its own process."""

import contextlib
import faulthandler
import math
import signal
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from sooner._boost import boost
from sooner.comparing.recipes import Recipe
from sooner.comparing.tasks import Task, TaskSource, sources_beside
from sooner.comparing.worker import Misuse
from sooner.profile.randomness import Generators
from sooner.run import Run, changing_methods, runtime_behind
from sooner.runtime.core import runtime_of

# A loop that rounds to whole epochs or loses updates to overflows may be off by this much.
_STEP_TOLERANCE = 0.15
NEVER_BOOSTS = "the task never calls boost. Add boost(model, optimizer) before its loop"


class Booster:
    """The `boost` that the task gets."""

    def __init__(self, recipe: Recipe, steps: int, seed: int) -> None:
        self._recipe, self._steps, self._seed = recipe, steps, seed
        self.runs: list[tuple[Run, Optimizer]] = []
        self.history: list[list[float]] = []
        self._started = math.nan
        # Also those without a gradient, which are no updates.
        self.steps_seen: Counter[Optimizer] = Counter()

    def __call__(self, model: nn.Module, optimizer: Optimizer, **own: Any) -> Run:
        if chosen := sorted(own.keys() & {"level", "config", "methods", "skip"}):
            raise Misuse(
                f"the task passes boost {chosen[0]}, which is the recipe's to choose. Leave it out"
            )
        if not self.runs:
            self._started = _now()
        own.pop("epochs", None)  # the length is the comparison's to choose
        options = {"seed": self._seed, **own, **self._recipe, "total_steps": self._steps}
        run = boost(model, optimizer, **options)
        first = runtime_behind(run).run_state.optimizers[0]
        self.runs.append((run, first))
        first.register_step_post_hook(lambda own, *_: self.steps_seen.update([own]))
        return self.runs[-1][0]

    @property
    def seconds(self) -> float:
        """Since the first call, less the pauses."""
        return _now() - self._started

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Stops the clock."""
        start = _now()
        yield
        self._started += _now() - start

    def record(self, evaluate: Callable[[], float]) -> float:
        """Scores the model with the clock stopped, for the plot."""
        seconds = self.seconds
        with self.paused():
            score = evaluate()
        self.history.append([seconds, score])
        return score


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def prepare_process(seed: int) -> None:
    faulthandler.enable()
    if hasattr(signal, "SIGUSR1"):
        faulthandler.register(signal.SIGUSR1)
    # Arms get the same first weights even from a task that sets no seed.
    Generators(None).seed_global_ones(seed)


def measure(
    task: Task, source: TaskSource, recipe: Recipe, steps: int, seed: int
) -> dict[str, Any]:
    """The clock runs from the call of `boost` until the task returns."""
    prepare_process(seed)
    booster, sources = Booster(recipe, steps, seed), sources_beside(source.file)
    result: Any = task(booster, steps, seed)
    if not booster.runs:
        raise Misuse(NEVER_BOOSTS)
    try:
        score = math.nan if isinstance(result, str | bool) else float(result)
    except (TypeError, ValueError, RuntimeError):
        score = math.nan
    seconds = booster.seconds
    runtimes = [runtime for _, optimizer in booster.runs if (runtime := runtime_of(optimizer))]
    updates = max([*(run.updates for run, _ in booster.runs), *booster.steps_seen.values()])
    window = max((runtime.pipeline.calls_per_update for runtime in runtimes), default=1)
    if (
        min(abs(made - steps) for made in (updates, updates * window))
        > _STEP_TOLERANCE * steps + window
    ):
        raise Misuse(
            f"the task was asked for {steps} steps and made {updates}. Let its loop run for "
            "`steps` updates, on a schedule that is fitted to them"
        )
    if not math.isfinite(score):
        raise Misuse(f"the task returned {result!r:.60}. It must return a finite validation score")
    methods = [method for runtime in runtimes for method in runtime.methods if method.applied]
    return {
        "score": score,
        "seconds": seconds,
        "applied": list(dict.fromkeys(method.name for method in methods)),
        "changing": list(
            dict.fromkeys(name for run, _ in booster.runs for name in changing_methods(run))
        ),
        "report": "\n\n".join(run.report() for run, _ in booster.runs),
        "history": booster.history,
        "sources": sources_beside(source.file) | sources,
    }
