"""`boost` in two stages, for trainers that wrap and load the model before its optimizer exists."""

import inspect
import weakref
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim import SGD, Optimizer

from sooner._boost import boost
from sooner.errors import ConfigError, suggest, warn
from sooner.methods import Accumulation
from sooner.run import Run
from sooner.runtime.core import Runtime
from sooner.runtime.method import Method, Stage
from sooner.runtime.technique import Technique
from sooner.selection import Selection, select

_PLANNED = tuple(inspect.signature(select).parameters)


def _plan(options: dict[str, Any]) -> Selection:
    return select(**{name: value for name, value in options.items() if name in _PLANNED})


def planned_methods(options: dict[str, Any]) -> list[Technique]:
    """Those that `boost` would take for these arguments. It raises for a wrong one."""
    return _plan(options).methods


def may_stop_early(callbacks: Iterable[object]) -> bool:
    """Then a trainer's length is only a cap. The name is the same in all of their packages."""
    kinds = (kind for callback in callbacks for kind in type(callback).__mro__)
    return any("EarlyStopping" in kind.__name__ for kind in kinds)


@dataclass(frozen=True)
class Habits:
    """What the trainer does by itself."""

    # Calls of `optimizer.step()`, if it knows.
    steps: int | None
    accumulates: bool
    clips: bool
    compiles: bool
    is_distributed: bool


class _DoneEarlier(Method):
    """Stands for a surgery of the first stage, in the second stage's report."""

    stage = Stage.SURGERY

    def __init__(self, name: str, applied: bool | None, detail: str) -> None:
        vars(self)["name"], self._outcome = name, (applied, detail)

    def set_up(self) -> None:
        self.applied, self.detail = self._outcome


class StagedBoost:
    def __init__(self, level: str, options: dict[str, Any]) -> None:
        known = list(inspect.signature(boost).parameters)[3:]
        if unknown := [name for name in options if name not in known]:
            raise ConfigError(f"boost has no argument {unknown[0]!r}. {suggest(unknown[0], known)}")
        self._options = {"level": level, **options}
        self._plan()  # so that a bad argument fails where it is written
        # Outcomes and not methods, which would keep their model alive.
        self._operated: weakref.WeakKeyDictionary[nn.Module, list[tuple[str, bool | None, str]]]
        self._operated = weakref.WeakKeyDictionary()
        self._runs: dict[nn.Module, Run] = {}

    def _plan(self) -> Selection:
        return _plan(self._options)

    def _surgeries(self) -> list[Technique]:
        return [method for method in self._plan().methods if method.stage == Stage.SURGERY]

    def operate(self, model: nn.Module, optimizer: Optimizer | None) -> None:
        """Replaces layers, before the trainer wraps the model or loads a checkpoint into it."""
        if model in self._operated or not (surgeries := self._surgeries()):
            return
        stand_in = optimizer or SGD(model.parameters())
        runtime = Runtime(model, stand_in, surgeries, example=self._options.get("example"))
        runtime.cleanup.close()
        self._operated[model] = [(m.name, m.applied, m.detail) for m in runtime.methods]

    def release_all_but(self, models: Collection[nn.Module]) -> None:
        """A search over hyperparameters builds a model for each trial, and only one may fit."""
        for model in self._runs.keys() - set(models):
            self._runs.pop(model).remove()

    def boost(
        self, model: nn.Module, optimizer: Optimizer, habits: Habits, *, resumes: bool
    ) -> Run:
        if habits.is_distributed and model not in self._operated and self._surgeries():
            raise ConfigError(
                "LessBN replaces layers, and the trainer has wrapped the model already. Give the "
                "callback and the built model to the trainer's constructor."
            )
        # A second `fit` or `train` starts anew, unless it has loaded a checkpoint into this run.
        state = optimizer.state_dict() if resumes and model in self._runs else None
        if model in self._runs:
            self._runs.pop(model).remove()
        run = boost(model, optimizer, **self._arguments(model, habits))
        if state is not None:
            optimizer.load_state_dict(state)
        self._runs[model] = run
        return run

    def _arguments(self, model: nn.Module, habits: Habits) -> dict[str, Any]:
        options, methods = dict(self._options), {m.name: m for m in self._plan().methods}
        skip = options.get("skip", ())
        skip = [skip] if isinstance(skip, str) else list(skip)
        for name, is_done in (
            ("grad_accumulation", habits.accumulates),
            ("clip_norm", habits.clips),
        ):
            if is_done and name in methods:
                del methods[name]
                warn(f"{name} is left out, since the trainer does that itself.")
                skip.append(name)
        done = {outcome[0]: _DoneEarlier(*outcome) for outcome in self._operated.get(model, ())}
        options["methods"] = [*({m.name: m for m in options.get("methods", ())} | done).values()]
        options["skip"] = skip + ["compile"] * habits.compiles
        if habits.steps and options.get("total_steps") is None and options.get("epochs") is None:
            accumulation = methods.get("grad_accumulation")
            window = max(1, accumulation.window) if isinstance(accumulation, Accumulation) else 1
            options["total_steps"] = max(1, habits.steps // window)
        return options
