"""Follows one boosted model, and hands in what became of it when the script drops it."""

import sys
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch.nn.parameter import is_lazy

from sooner.optim.aliases import reference_to_original
from sooner.run import Run, changing_methods, figures_behind, runtime_behind
from sooner.script.outcomes import Outcome


class Reporter:
    """Only the run holds it, so that a script which drops a model gets its memory back.

    A model and its run hold each other. So where the run has only aliases of the optimizers, it
    ends when the script drops those, and the model is then freed as soon as it is in plain PyTorch.
    """

    # By then the summary is out, and modules are being taken apart.
    _is_too_late = staticmethod(sys.is_finalizing)

    def __init__(
        self,
        name: str,
        run: Run,
        hand_in: Callable[["Reporter"], None],
        measure: Callable[["Reporter"], None],
    ) -> None:
        self.name, self.run, self.is_finished = name, run, False
        self._hand_in, self._measure = hand_in, measure
        self.runtime = runtime = runtime_behind(run)
        weights = runtime.run_state.network.parameters()
        self._parameters = sum(weight.numel() for weight in weights if not is_lazy(weight))
        # The updates before a resume or an earlier cell, and those before it was boosted.
        self._earlier, self.plain_updates = run.updates, 0
        runtime.cleanup.callback(self.finish)
        originals = list(map(reference_to_original, runtime.run_state.optimizers))
        self._optimizers = [
            weakref.ref(optimizer, self._after_drop)
            for original in (originals if all(originals) else ())
            if original and (optimizer := original())
        ]

    def _after_drop(self, reference: Any) -> None:
        if self._is_too_late():
            return
        is_last = not any(optimizer() for optimizer in self._optimizers)
        # An optimizer that the loop has built since has joined the run.
        has_successor = len(self.runtime.run_state.optimizers) > len(self._optimizers)
        if is_last and not (has_successor or self.is_finished or self.runtime.is_in_use):
            self._measure(self)
            self.runtime.release()

    @property
    def changing(self) -> list[str]:
        return changing_methods(self.run)

    def outcome(self) -> Outcome:
        run, tuner = self.run, self.runtime.tuner
        updates, figures = run.updates - self._earlier, figures_behind(run)
        details = {method.name: method.detail for method in self.runtime.methods if method.applied}
        plan = tuner.plan if tuner else {}
        return Outcome(
            *(self.name, updates + self.plain_updates, list(details), self.changing, run._level),
            plan={name: choice["value"] for name, choice in plan.items() if name in details},
            parameters=self._parameters,
            is_resumed=self._earlier > 0,
            details=details,
            figures=figures and replace(figures, updates=updates),
        )

    def count_anew(self) -> None:
        self._earlier, self.plain_updates = self.run.updates, 0

    def finish(self) -> None:
        if not (self.is_finished or self._is_too_late()):
            self.is_finished, self._optimizers = True, []
            self._hand_in(self)

    def __del__(self) -> None:
        self.finish()
