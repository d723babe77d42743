"""Counts the run's updates, and ends each, however many optimizers take part in it."""

from time import perf_counter

from torch.optim import Optimizer

from sooner.optim.optimizers import parameters_of
from sooner.runtime.method import Stage
from sooner.runtime.passes import ForwardPasses
from sooner.runtime.pipeline import Pipeline
from sooner.runtime.run_state import RunState

# Another optimizer takes the lead after so many steps without one of the first.
_STEPS_TO_REPLACE, _STEPS_TO_OUTLAST = 2, 64


class Updates:
    def __init__(self, run_state: RunState, pipeline: Pipeline, passes: ForwardPasses) -> None:
        self._run_state, self._pipeline, self._passes = run_state, pipeline, passes
        self._steps_of_others = 0
        self._is_end_due = False
        self._followers = [method for method in pipeline.methods if method.follows_budget]
        self._listeners = [
            method for method in pipeline.methods if method.listens_to("after_update")
        ]

    def conclude(self, optimizer: Optimizer) -> None:
        """After a step of `optimizer` that changed the weights."""
        run_state = self._run_state
        is_leading = optimizer is run_state.optimizers[0] or self._takes_lead(optimizer)
        run_state.updated, is_overdue = True, is_leading and self._is_end_due
        if is_leading:
            self._steps_of_others, self._is_end_due = 0, True
            is_followed = bool(self._followers) and any(m.applied for m in self._followers)
            run_state.keeper.count_update(run_state.ranks.broadcast_between_passes, is_followed)
            run_state.update_ends.append(perf_counter())
            for method in self._listeners:
                method.after_update()
        if not self._passes.idle_updates:
            self._passes.stopwatch.end("optimizer")
        # A generator's pass may outlive the discriminator's step, and must keep its settings.
        is_shared = len(run_state.optimizers) > 1 and self._passes.backward.is_awaited
        if self._is_end_due and (is_overdue or not is_shared):
            self._is_end_due = False
            self._passes.end_update()

    def _takes_lead(self, optimizer: Optimizer) -> bool:
        optimizers = self._run_state.optimizers
        self._steps_of_others += 1
        if self._steps_of_others == _STEPS_TO_REPLACE:
            if set(parameters_of(optimizer)).isdisjoint(parameters_of(optimizers[0])):
                return False
        elif self._steps_of_others < _STEPS_TO_OUTLAST:
            return False
        optimizers.insert(0, optimizers.pop(optimizers.index(optimizer)))
        for method in self._pipeline.methods:
            if (
                method.applied
                and not method.serves_any_optimizer
                and method.stage > Stage.INITIALISATION
            ):
                method.stand_aside("the loop has gone on with another optimizer", for_good=True)
        return True
