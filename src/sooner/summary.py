"""Reads from a run what it gained, where its time goes, and what to try next."""

import bisect
import itertools
import statistics
from collections.abc import Sequence
from typing import TypeVar

from sooner.figures import PHASES, Figures, Totals
from sooner.methods import Loader
from sooner.methods.fewer_steps.advice import facts_of_muon, share_of_usual_steps
from sooner.methods.fewer_steps.prospect import Prospect
from sooner.runtime.core import Runtime, all_runtimes
from sooner.runtime.events import StepTimes

# Plain PyTorch's own first pass may take this many times as long as its later ones.
_COLD = 2
Item = TypeVar("Item")


class Summary(str):
    """A notebook shows it as lines of text, without quotes."""

    def __repr__(self) -> str:
        return str(self)


def summarize_run(runtime: Runtime, level: str, prospect: Prospect | None) -> Summary:
    if (totals := totals_of([runtime], prospect)) is None:
        is_timed = runtime.passes.are_watched
        why = "no update has been timed yet" if is_timed else f"level {level!r} times no update"
        advice = "train for a few steps" if is_timed else 'level "safe" autotunes, and times it'
        return Summary(f"Gain: not measured, since {why}.\nTime: not measured.\nNext: {advice}.")
    ends = _later_half(list(runtime.run_state.update_ends))
    is_alone = not any(_overlaps(other, ends) for other in all_runtimes() if other is not runtime)
    time, advice = totals.time_line(is_alone=is_alone), totals.next_line(is_alone=is_alone)
    return Summary(f"{totals.gain_line()}\n{time}\n{advice}")


def totals_of(runtimes: Sequence[Runtime], prospect: Prospect | None = None) -> Totals | None:
    """Of networks that train in one loop."""
    for runtime in runtimes:
        measure_plain(runtime)
    return Totals.of_one_loop(list(filter(None, (figures_of(r, prospect) for r in runtimes))))


def measure_plain(runtime: Runtime) -> None:
    if runtime.tuner is not None and runtime.run_state.recent_steps:
        runtime.tuner.measure_plain()


def figures_of(runtime: Runtime, prospect: Prospect | None) -> Figures | None:
    """It touches no tensor, so a finalizer may call it."""
    if not (steps := _later_half(list(runtime.run_state.recent_steps))):
        return None
    updates, validation = max(1, runtime.budget.updates), runtime.passes.validation
    phases = {phase: _usual([getattr(step, phase) for step in steps]) for phase in PHASES}
    loader, saved = loader_of(runtime), _saving(runtime, steps)
    return Figures(
        updates,
        _usual(_gaps(runtime) or [step.total for step in steps]),
        phases | {"validation": validation.seconds / updates},
        saved,
        waiting=loader.wait if loader else None,
        loader_advice=(loader and loader.advice) or "",
        changing=[m.name for m in runtime.methods if m.applied and m.levels == ("fast",)],
        steps_advice=_fewer_steps(runtime, prospect),
        overhead=_overhead(runtime, steps, saved or 0.0),
        final_validation=validation.open_seconds,
        has_replay=runtime.tuner is None or runtime.tuner.has_replay,
    )


def _gaps(runtime: Runtime) -> list[float]:
    """Between the later updates, without validation. The timed ones may miss a rollout."""
    ends = _later_half(list(runtime.run_state.update_ends))
    gaps = [b - a for a, b in itertools.pairwise(ends)]
    for start, seconds in list(runtime.passes.validation.stretches):
        if 0 < (after := bisect.bisect(ends, start)) < len(ends):
            gaps[after - 1] = max(0.0, gaps[after - 1] - seconds)
    return gaps


def _overhead(runtime: Runtime, steps: Sequence[StepTimes], saved: float) -> float:
    """With the passes that were recorded or compiled, and the saving that the first one lacks."""
    plain = statistics.median(step.passes / step.size for step in steps)
    plain += max(0.0, saved) / statistics.median(step.size for step in steps)
    stopwatch = runtime.passes.stopwatch
    excess = (step.passes - _COLD * plain * step.size for step in stopwatch.slowest)
    return stopwatch.overhead + sum(max(0.0, seconds) for seconds in excess) + saved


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
    size = statistics.fmean(step.size for step in steps)
    # The replay lacks the loop's loss, which may be a whole network.
    seconds = size * statistics.median((step.passes - step.loss) / step.size for step in steps)
    saved = runtime.tuner.gain(seconds, size) if runtime.tuner else 0.0
    if saved is not None and (loader := loader_of(runtime)) and loader.applied and loader.saving:
        saved += loader.saving[0]
    return saved


def _fewer_steps(runtime: Runtime, prospect: Prospect | None) -> str:
    updates, methods = runtime.budget.expected_updates, runtime.pipeline.methods
    if prospect is not None and prospect.methods:
        share = prospect.share_of_usual_steps(updates or runtime.budget.updates)
        return (
            f'level "fast" would act here; try it with {share:.0%} of your usual steps, which is '
            "an estimate"
        )
    applied = [m.name for m in methods if m.applied and m.levels == ("fast",)]
    if (share := share_of_usual_steps(applied, updates, **facts_of_muon(methods))) < 1:
        return f"try {share:.0%} of your usual steps for the same quality; that is an estimate"
    return "keep your usual steps, since nothing here is known to save any" if applied else ""
