"""Follows one boosted model, and hands in what became of it when the model is dropped."""

from collections.abc import Callable

from torch.nn.parameter import is_lazy

from sooner.run import Run, changing_methods, method_lines, runtime_behind
from sooner.script.outcomes import Outcome


class Reporter:
    """Only the run holds it, so that a script which drops a model gets its memory back."""

    def __init__(self, name: str, run: Run, hand_in: Callable[["Reporter"], None]) -> None:
        self._name, self.run, self._hand_in, self.is_finished = name, run, hand_in, False
        weights = runtime_behind(run).run_state.network.parameters()
        self._parameters = sum(weight.numel() for weight in weights if not is_lazy(weight))
        self._earlier = run.updates
        runtime_behind(run).cleanup.callback(self.finish)

    def outcome(self) -> Outcome:
        run = self.run
        return Outcome(
            self._name,
            run.updates - self._earlier,
            run.applied,
            changing_methods(run),
            run._level,
            parameters=self._parameters,
            is_resumed=self._earlier > 0,
        )

    def brief(self) -> str:
        return "\n".join([self.run.summary(), *method_lines(self.run, only_applied=True)])

    def count_anew(self) -> None:
        self._earlier = self.run.updates

    def finish(self) -> None:
        if not self.is_finished:
            self.is_finished = True
            self._hand_in(self)

    def __del__(self) -> None:
        self.finish()
