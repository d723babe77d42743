"""Keeps holding a lower precision against float32, on the loop's real loss and gradient."""

from collections.abc import Mapping, Sequence

import torch

from sooner.autotune.checks import Check
from sooner.autotune.method import Autotuned
from sooner.profile.trace import Trace
from sooner.runtime.context import Context
from sooner.runtime.dry_run import DryRun
from sooner.runtime.events import Backward

# A look costs a pass in each precision, which over so many updates is under 2% of the time. They
# are counted in updates so that runs repeat, and prime so that a look seldom meets a checkpoint.
_PERIOD_ON_CPU, _PERIOD_ON_GPU = 211, 601
# For a squared error, this is where rounding adds about 4% to the loss.
_MOST_DISTURBANCE = 0.25


def disturbance(backward: Backward, distances: Mapping[int, float]) -> float:
    """How far errors of these sizes in the outputs could move the loss, as a share of it.

    It grows as a regression nears its floor, and stays put as a classifier's loss falls.
    """
    loss = abs(float(backward.loss)) if backward.loss is not None else 0.0
    moved = sum(
        float(torch.linalg.vector_norm(gradient.float(), 1)) * distances[index]
        for index, gradient in backward.output_gradients.items()
        if index in distances
    )
    return moved / loss if loss else 0.0


class Guard:
    def __init__(self, methods: Sequence[Autotuned], context: Context) -> None:
        self._methods, self._context = methods, context
        self._period = _PERIOD_ON_CPU
        self._dry_run: DryRun | None = None
        self._backward: Backward | None = None
        # From the plan and its check, which spare a look some passes of its own.
        self._first_distances: Mapping[int, float] = {}
        self._trace: Trace | None = None

    def start(self, trace: Trace | None, distances: Mapping[int, float]) -> None:
        self._trace, self._first_distances = trace, distances

    @property
    def guarded(self) -> list[Autotuned]:
        return [m for m in self._methods if m.lowers_precision and m.is_automatic and m.applied]

    def is_due(self, updates: int) -> bool:
        return updates % self._period == 0

    def begin_update(self, dry_run: DryRun) -> bool:
        """Returns whether this update is to be looked at."""
        self._period = _PERIOD_ON_CPU if dry_run.device.type == "cpu" else _PERIOD_ON_GPU
        is_due = self.is_due(self._context.updates) and bool(self.guarded)
        self._dry_run, self._backward = dry_run if is_due else None, None
        self._is_first = not self._context.updates
        return is_due

    def note(self, backward: Backward) -> None:
        if self._dry_run is not None and backward.output_gradients:
            self._backward = backward

    @property
    def has_sample(self) -> bool:
        return self._backward is not None

    def look(self) -> None:
        """All ranks call it, once each has a sample and the kept choices are in effect."""
        dry_run, backward, self._dry_run, self._backward = self._dry_run, self._backward, None, None
        if dry_run is None or backward is None or not self.guarded:
            return
        distances, reason = self._first_distances, None
        if not self._is_first:
            dry_run = dry_run.of(backward.entry, backward.inputs)
            dry_run.trace = self._trace
            eager = [method for method in self._methods if not method.is_checked_as_trained]
            check = Check(dry_run, eager, self._context, backward.output_gradients)
            reason, distances = check.objection(), check.distances
            # A model that carries a state may not run on an old batch. Then the next look serves.
            reason = reason if check.is_conclusive else None
        share = disturbance(backward, distances)
        if _MOST_DISTURBANCE < share < float("inf"):
            reason = reason or f"its rounding could move the loss by {share:.0%}"
        if reason := self._context.any_reason(reason):
            for method in self.guarded:
                method.step_back(f"back to float32 at update {self._context.updates}: {reason}")
