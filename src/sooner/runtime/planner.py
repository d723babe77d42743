"""Decides when the model must be looked at anew, and has the methods do so."""

import functools
import itertools
import logging
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy

from sooner.distributed.collectives import is_first_rank
from sooner.profile.sandbox import Inputs
from sooner.profile.trace import Trace
from sooner.runtime.dry_run import DryRun
from sooner.runtime.events import Batch, EntryPoint
from sooner.runtime.pipeline import Pipeline
from sooner.runtime.run_state import RunState
from sooner.runtime.support import refuse_late_sharding
from sooner.runtime.technique import STATUS, Technique
from sooner.runtime.tuning import Tuning

logger = logging.getLogger("sooner")

# Batches count as changed for good when this many updates in a row differ by this factor. Each
# change doubles the wait for the next, since it costs an update in plain PyTorch.
_LASTING_UPDATES, OTHER_SIZE = 16, 2
# How often a pass that was a poor sample, or whose dry run failed, leads to another plan.
_MOST_RETRIES = 3


def log_decisions(techniques: Iterable[Technique]) -> None:
    """One line at INFO, which Hydra and many scripts show."""
    techniques = list(techniques) if is_first_rank() else []
    for technique in techniques:
        logger.debug("%s %s: %s", STATUS[technique.applied], technique.name, technique.detail)
    if applied := [technique.name for technique in techniques if technique.applied]:
        logger.info("applied %s", ", ".join(applied))


class Planner:
    """One plan serves a load, and a new entry point, group, device, dtype or size of batch."""

    def __init__(self, run_state: RunState, pipeline: Pipeline, tuner: Tuning | None) -> None:
        self._run_state, self._pipeline, self._tuner = run_state, pipeline, tuner
        self._traces: dict[EntryPoint, Trace] = {}
        self._planned: set[EntryPoint] = set()
        self._fingerprint: Any = None
        self._never_trained: list[nn.Parameter] = []
        self._size = self._sizes_differed = self._retries = 0
        self._patience = _LASTING_UPDATES
        # Whether the batch that was planned on may be a stray one, or its dry run failed.
        self._is_provisional = self._has_failed = False

    def dry_run(self, entry: EntryPoint, inputs: Inputs) -> DryRun:
        run_state = self._run_state
        return DryRun(run_state.network, entry, inputs, run_state.wrappers)

    @property
    def is_steady(self) -> bool:
        return bool(self._planned) and not (self._has_failed or self._sizes_differed)

    def reset(self, *, keeps_choices: bool) -> None:
        self._planned.clear()
        if self._tuner is not None:
            self._tuner.restart(keeps_choices=keeps_choices)

    def release(self) -> None:
        for trace in self._traces.values():
            trace.unlink()

    def note_backward(self, batches: Sequence[Batch]) -> None:
        """At an update. Ranks would differ on their batches' sizes, so they keep their plan."""
        self._is_provisional = False
        if not batches or self._run_state.ranks.collectives is not None:
            return
        differs = all(self._is_other_size(batch) for batch in batches)
        self._sizes_differed = self._sizes_differed + 1 if differs else 0
        if self._sizes_differed >= self._patience:
            self._patience *= 2
            self.reset(keeps_choices=False)

    def is_due(self, dry_run: DryRun, *, begins_update: bool) -> bool:
        if begins_update and self._has_changed() and self._planned:
            self.reset(keeps_choices=False)
        if dry_run.entry not in self._planned:
            refuse_late_sharding(self._run_state)
            # This pass creates a lazy model's weights, and the next one is planned on.
            return not has_lazy_tensors(dry_run.model)
        is_stray = (
            self._is_provisional
            and self._run_state.ranks.collectives is None
            and self._is_other_size(dry_run.batch)
        )
        if (is_stray or (self._has_failed and begins_update)) and self._retries < _MOST_RETRIES:
            self._retries += 1
            return True
        return False

    def must_wait(self, dry_run: DryRun) -> bool:
        """If the batch itself is at fault, the real pass raises and a later one is planned on."""
        is_alone = not self._run_state.ranks.share_this_pass
        return bool(self._pipeline.watchers) and is_alone and dry_run.own_trace is None

    def plan(self, dry_run: DryRun, *, is_final: bool = True) -> None:
        """Unless `is_final`, the first training pass is planned on as well."""
        if self._pipeline.watchers:
            self._prepare(dry_run)
        log_decisions(self._pipeline.methods)
        if is_final:
            self._is_provisional = not self._run_state.keeper.budget.updates
            self._planned.add(dry_run.entry)
            self._size, self._sizes_differed = dry_run.batch.size, 0

    def _prepare(self, dry_run: DryRun) -> None:
        trace = dry_run.own_trace
        # One rank's failure must not leave the others waiting in a collective.
        dry_run.failure = next(filter(None, self._run_state.ranks.gather(dry_run.failure)), "")
        self._has_failed = bool(dry_run.failure)
        if trace is not None and not self._has_failed:
            self._traces[dry_run.entry] = trace
            dry_run.trace = functools.reduce(operator.or_, self._traces.values())
            self._pipeline.frozen.learn(dry_run.trace)
        for method in self._pipeline.watchers:
            if method.failure is None:
                method.prepare(dry_run)

    def _is_other_size(self, batch: Batch) -> bool:
        return not self._size / OTHER_SIZE < batch.size < self._size * OTHER_SIZE

    def _has_changed(self) -> bool:
        """Quick enough for every update. A freeze that comes and goes is no news."""
        groups = [g["params"] for o in self._run_state.optimizers for g in o.param_groups]
        first = next(itertools.chain.from_iterable(groups), None)
        fingerprint = first is not None and (first.device, first.dtype), list(map(len, groups))
        if fingerprint != self._fingerprint:
            self._fingerprint, self._never_trained = fingerprint, list(itertools.chain(*groups))
        elif not any(p.requires_grad for p in self._never_trained):
            return False
        self._never_trained = [p for p in self._never_trained if not p.requires_grad]
        return True


def has_lazy_tensors(model: nn.Module) -> bool:
    return any(map(is_lazy, itertools.chain(model.parameters(), model.buffers())))
