"""Describes a run when its model is dropped, or when the script ends."""

from sooner.run import Run, changing_methods, method_lines, runtime_behind
from sooner.script.outcomes import Outcome


class Reporter:
    """Only the run holds it, so that a script which drops a model gets its memory back."""

    def __init__(self, run: Run, outcome: Outcome) -> None:
        self._run, self._outcome, self._is_finished = run, outcome, False
        self.model, self._earlier = runtime_behind(run).run_state.network, run.updates
        runtime_behind(run).cleanup.callback(self.finish)

    def finish(self) -> None:
        if self._is_finished:
            return
        self._is_finished, run, outcome = True, self._run, self._outcome
        outcome.updates = run.updates - self._earlier
        outcome.applied, outcome.changing = run.applied, changing_methods(run)
        outcome.brief = "\n".join([run.summary(), *method_lines(run, only_applied=True)])
        outcome.report = run.report()

    def __del__(self) -> None:
        self.finish()
