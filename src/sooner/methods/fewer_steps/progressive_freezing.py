"""Progressive freezing, after FreezeOut (Brock et al., arXiv 1706.04983)."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.optim import Optimizer

from sooner._torch_private import is_batch_norm
from sooner.errors import ConfigError, real_number
from sooner.methods.fewer_steps.base import UNPROVEN_WHEN_PRETRAINED, RuleBased
from sooner.methods.fewer_steps.light_body import in_evaluation_mode
from sooner.optim.learning_rates import scale_step
from sooner.optim.optimizers import runs_line_search
from sooner.profile.roles import Weight, weights_in
from sooner.profile.trace import Trace
from sooner.runtime.dry_run import DryRun
from sooner.runtime.events import Update
from sooner.runtime.method import Stage
from sooner.settings import (
    Part,
)

# The share of a run over which a layer's rate falls to zero.
_ANNEALING = 0.15
# Few, since under the user's `torch.compile` each is a graph, and torch keeps eight.
_STAGES = 5
# The share of stored statistics that may date from before the annealing.
_MOST_STALE = 0.05
# For the automatic choice: the first layers need so many updates, however short the run is.
_LEAST_UPDATES = 140
# Muon's lead pays for what frozen layers fail to learn, and it does not grow with the run.
_MOST_FROZEN_UPDATES = 2250


@dataclass
class _Section:
    """Consecutive layers that stop together."""

    stops_at: float
    parameters: list[nn.Parameter] = field(default_factory=list)
    norms: list[nn.Module] = field(default_factory=list)


class ProgressiveFreezing(RuleBased):
    """Stops the first layers at the share `start` of the run, and later ones one after another.

    By the end, the frozen prefix holds the share `depth` of the model's arithmetic.
    """

    name = "progressive_freezing"
    stage = Stage.FREEZING
    freezes = saves_traffic = True
    follows_budget = True

    def __init__(self, start: Part = 0.55, depth: Part = 0.75, *, use: Any = True) -> None:
        super().__init__(use)
        self.start, self.depth = real_number("start", start), real_number("depth", depth)
        if max(self.start, self.depth) >= 1:
            raise ConfigError(
                f"progressive_freezing's start and depth must be below 1, got {start!r} and "
                f"{depth!r}."
            )

    def set_up(self) -> None:
        super().set_up()
        self.stay_out(self.reason_against_length())
        self._installed = self.context.until_removal()
        self._sections: list[_Section] = []

    def plan(self, dry_run: DryRun, trace: Trace) -> str | None:
        self._installed.close()
        if runs_line_search(self.context.optimizer):
            return "a line search moves all weights together"
        weights = weights_in(trace)
        if self.is_automatic:
            if self.context.is_pretrained:
                return UNPROVEN_WHEN_PRETRAINED
            model = self._survey.architecture
            if not (model.is_convolutional and model.has_norms) or model.is_dense:
                return "it has shown a gain only in convolutional classifiers with norm layers"
        earliest = 1 - (self.share_of_run(_MOST_FROZEN_UPDATES) or 1)
        if (start := max(self.start, earliest, self.share_of_run(_LEAST_UPDATES))) >= 1:
            return f"every layer learns for at least {_LEAST_UPDATES} updates"
        self._sections = self._cut(trace, weights, start)
        if not self._sections:
            return "the model has no prefix of layers that can stop before its head"
        for section in self._sections:
            for norm in section.norms:
                around = functools.partial(self._run_norm, section, norm)
                self._installed.callback(self.context.intercept(norm, around))
        count = sum(len(section.parameters) for section in self._sections)
        self.report_applied(
            f"{count} of {len(self.context.trained_parameters())} tensors stop, in "
            f"{len(self._sections)} stages from {self._sections[0].stops_at:.0%} of the run on"
        )
        return None

    def _cut(
        self, trace: Trace, weights: dict[nn.Parameter, Weight], start: float
    ) -> list[_Section]:
        trained = self.context.trained_parameters()
        # What the user froze before the first trained layer has no backward pass to save.
        first = next((i for i, p in enumerate(weights) if p in trained), 0)
        flops = {p: weight.flops for p, weight in list(weights.items())[first:]}
        prefix_flops = self.depth * sum(flops.values())
        sections = [_Section(start + (1 - start) * index / _STAGES) for index in range(_STAGES)]
        section, done = sections[0], 0
        for entry in trace.timeline if prefix_flops else ():
            if isinstance(entry, nn.Module):
                if is_batch_norm(entry) and any(p in trained for p in entry.parameters()):
                    section.norms.append(entry)
                continue
            if entry in flops:
                done += flops[entry]
                if done > prefix_flops or weights[entry].is_head:
                    break
                section = sections[min(int(_STAGES * done / prefix_flops), _STAGES - 1)]
            if entry in trained:
                section.parameters.append(entry)
        return [section for section in sections if section.parameters]

    def _is_frozen(self, section: _Section) -> bool:
        return bool(self.applied) and section.stops_at <= self.context.budget.progress < 1

    def frozen_parameters(self) -> Sequence[nn.Parameter]:
        return [p for s in self._sections if self._is_frozen(s) for p in s.parameters]

    def _run_norm(
        self,
        section: _Section,
        norm: nn.Module,
        forward: Callable[..., Any],
        args: Any,
        kwargs: Any,
    ) -> Any:
        """A frozen norm uses its stored statistics, as it will at inference."""
        if not (norm.training and self._is_frozen(section) and self._has_settled(norm)):
            return forward(*args, **kwargs)
        return in_evaluation_mode(norm, forward, args, kwargs)

    def _has_settled(self, norm: Any) -> bool:
        """Whether its running statistics are those of the weights that it stopped with."""
        passes = (self.context.budget.expected_updates or 0) * self.context.calls_per_update
        return bool((1 - (norm.momentum or 0)) ** (_ANNEALING * passes) < _MOST_STALE)

    def before_update(self, update: Update, optimizer: Optimizer) -> None:
        super().before_update(update, optimizer)
        for section in self._sections if self.applied else ():
            remaining = section.stops_at - self.context.budget.progress
            if 0 < remaining < _ANNEALING:
                scale_step(update.scope, section.parameters, remaining / _ANNEALING)

    def unfinished(self) -> str | None:
        frozen = self.frozen_parameters()
        return f"with a frozen prefix ({len(frozen)} tensors)" if frozen else None
