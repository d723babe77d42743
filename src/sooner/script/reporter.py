"""Follows one boosted model, and hands in what became of it when the model is dropped."""

from collections.abc import Callable
from dataclasses import replace

from torch.nn.parameter import is_lazy

from sooner.run import Run, changing_methods, runtime_behind
from sooner.script.outcomes import Outcome
from sooner.summary import figures_of


class Reporter:
    """Only the run holds it, so that a script which drops a model gets its memory back."""

    def __init__(self, name: str, run: Run, hand_in: Callable[["Reporter"], None]) -> None:
        self.name, self.run, self._hand_in, self.is_finished = name, run, hand_in, False
        weights = runtime_behind(run).run_state.network.parameters()
        self._parameters = sum(weight.numel() for weight in weights if not is_lazy(weight))
        self._earlier = run.updates
        runtime_behind(run).cleanup.callback(self.finish)

    @property
    def changing(self) -> list[str]:
        return changing_methods(self.run)

    def outcome(self) -> Outcome:
        run, report = self.run, self.run.as_dict()
        updates, figures = (
            run.updates - self._earlier,
            figures_of(runtime_behind(run), report["level"]),
        )
        return Outcome(
            *(self.name, updates, run.applied, self.changing, report["level"]),
            parameters=self._parameters,
            is_resumed=self._earlier > 0,
            details={name: report["methods"][name]["detail"] for name in run.applied},
            figures=figures and replace(figures, updates=updates),
        )

    def count_anew(self) -> None:
        self._earlier = self.run.updates

    def finish(self) -> None:
        if not self.is_finished:
            self.is_finished = True
            self._hand_in(self)

    def __del__(self) -> None:
        self.finish()
