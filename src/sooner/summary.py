"""Reads from a run what it gained, where its time goes, and what to try next."""

import itertools
import statistics
from collections.abc import Sequence
from typing import TypeVar

from sooner.figures import PHASES, Figures, Totals
from sooner.methods import Loader
from sooner.methods.fewer_steps.advice import muon_interval_of, share_of_usual_steps
from sooner.runtime.core import Runtime, all_runtimes
from sooner.runtime.events import StepTimes

Item = TypeVar("Item")


class Summary(str):
    """A notebook shows it as lines of text, without quotes."""

    def __repr__(self) -> str:
        return str(self)


def summarize_run(runtime: Runtime, level: str) -> Summary:
    if (totals := totals_of([runtime], level)) is None:
        is_timed = runtime.passes.are_watched
        why = "no update has been timed yet" if is_timed else f"level {level!r} times no update"
        advice = "train for a few steps" if is_timed else 'level "safe" autotunes, and times it'
        return Summary(f"Gain: not measured, since {why}.\nTime: not measured.\nNext: {advice}.")
    ends = _later_half(list(runtime.run_state.update_ends))
    is_alone = not any(_overlaps(other, ends) for other in all_runtimes() if other is not runtime)
    time, advice = totals.time_line(is_alone=is_alone), totals.next_line(is_alone=is_alone)
    return Summary(f"{totals.gain_line()}\n{time}\n{advice}")


def totals_of(runtimes: Sequence[Runtime], level: str = "") -> Totals | None:
    """Of networks that train in one loop."""
    if not (networks := list(filter(None, (figures_of(one, level) for one in runtimes)))):
        return None
    leader = max(networks, key=lambda network: network.updates)
    return Totals(networks, leader.updates * leader.period, leader.updates)


def figures_of(runtime: Runtime, level: str) -> Figures | None:
    if not (steps := _later_half(list(runtime.run_state.recent_steps))):
        return None
    # Not all updates are timed by phase, so those that are may miss a rollout or a validation.
    ends = _later_half(list(runtime.run_state.update_ends))
    gaps = [b - a for a, b in itertools.pairwise(ends)] or [step.total for step in steps]
    loader = loader_of(runtime)
    return Figures(
        max(1, runtime.budget.updates),
        _usual(gaps),
        {phase: _usual([getattr(step, phase) for step in steps]) for phase in PHASES},
        _saving(runtime, steps),
        waiting=loader.wait if loader else None,
        loader_advice=(loader and loader.advice) or "",
        changing=[m.name for m in runtime.methods if m.applied and m.levels == ("fast",)],
        steps_advice=_fewer_steps(runtime, level),
    )


def is_settled(runtime: Runtime) -> bool:
    return runtime.tuner is None or runtime.tuner.is_settled


def loader_of(runtime: Runtime) -> Loader | None:
    return next((method for method in runtime.methods if isinstance(method, Loader)), None)


def _later_half(items: list[Item]) -> list[Item]:
    """The earlier updates build kernels, and try what is then rejected."""
    return items[len(items) // 2 :]


def _overlaps(other: Runtime, ends: Sequence[float]) -> bool:
    return bool(ends) and any(ends[0] < end < ends[-1] for end in other.run_state.update_ends)


def _usual(seconds: list[float]) -> float:
    """The mean, so that a rollout every few updates counts, but not one pause among them."""
    ordered = sorted(seconds)
    return statistics.fmean(ordered[:-1] + ordered[-2:-1] if len(ordered) > 2 else ordered)


def _saving(runtime: Runtime, steps: Sequence[StepTimes]) -> float | None:
    passes = statistics.median(step.passes for step in steps)
    count = statistics.median(step.count for step in steps)
    saved = (runtime.tuner and runtime.tuner.gain(passes, count)) or 0.0
    if (loader := loader_of(runtime)) is not None and loader.applied and loader.saving:
        saved += loader.saving[0]
    return saved if saved or is_settled(runtime) else None


def _fewer_steps(runtime: Runtime, level: str) -> str:
    if level != "fast":
        return 'level "fast" may need fewer steps; sooner compare can check that'
    applied = [method.name for method in runtime.methods if method.applied]
    updates, interval = runtime.budget.expected_updates, muon_interval_of(runtime.pipeline.methods)
    if (share := share_of_usual_steps(applied, updates, interval)) < 1:
        return f"try {share:.0%} of your usual steps for the same quality; that is an estimate"
    return ""
