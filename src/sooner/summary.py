"""Three lines on a run: what it gained, where its time goes, and what to try next."""

import itertools
import math
import statistics
from collections.abc import Sequence
from typing import TypeVar

from sooner.autotune.autotuner import Autotuner
from sooner.autotune.method import Autotuned
from sooner.methods import Loader
from sooner.methods.fewer_steps.advice import muon_interval_of, share_of_usual_steps
from sooner.runtime.core import Runtime, all_runtimes
from sooner.runtime.events import StepTimes

_PHASES = ("forward", "backward", "optimizer")
_LARGE_SHARE, _LEAST_STEPS = 0.3, 8
Item = TypeVar("Item")


class Summary(str):
    """A notebook shows it as lines of text, without quotes."""

    def __repr__(self) -> str:
        return str(self)


def summarize_run(runtime: Runtime, level: str) -> Summary:
    steps = _later_half(list(runtime.run_state.recent_steps))
    if not steps:
        is_timed = bool(runtime.pipeline.watchers)
        why = "no update has been timed yet" if is_timed else f"level {level!r} times no update"
        advice = "train for a few steps" if is_timed else 'level "safe" autotunes, and times it'
        return Summary(f"Gain: not measured, since {why}.\nTime: not measured.\nNext: {advice}.")
    seconds = {phase: _usual([getattr(step, phase) for step in steps]) for phase in _PHASES}
    # Not all updates are timed by phase, so those that are may miss a rollout or a validation.
    ends = _later_half(list(runtime.run_state.update_ends))
    gaps = [b - a for a, b in itertools.pairwise(ends)] or [step.total for step in steps]
    total, busy = _usual(gaps), sum(seconds.values())
    shares = {"data": max(0.0, 1 - busy / total)}
    shares |= {phase: part / max(total, busy) for phase, part in seconds.items()}
    is_alone = not any(_overlaps(other, ends) for other in all_runtimes() if other is not runtime)
    names = {"data": "data" if is_alone else "data and other networks"}
    parts = ", ".join(f"{names.get(phase, phase)} {share:.0%}" for phase, share in shares.items())
    return Summary(
        f"Gain: {_gain(runtime, steps, total)}.\n"
        f"Time: {_duration(total)} an update; {parts}.\n"
        f"Next: {_bottleneck(runtime, shares, total, is_alone) or _fewer_steps(runtime, level)}."
    )


def is_settled(runtime: Runtime) -> bool:
    autotuner = runtime.pipeline.supervisor
    return not isinstance(autotuner, Autotuner) or autotuner.is_settled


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


def _duration(seconds: float) -> str:
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.2f} s"


def _gain(runtime: Runtime, steps: Sequence[StepTimes], total: float) -> str:
    autotuner, loader = runtime.pipeline.supervisor, loader_of(runtime)
    saved, error = 0.0, 0.0
    untimed = [
        m.name for m in runtime.methods if m.applied and not isinstance(m, Autotuned | Loader)
    ]
    if isinstance(autotuner, Autotuner) and (gain := autotuner.gain(steps)):
        median = statistics.median(step.total for step in steps)
        saved, error = (gain.ratio - 1) * median, gain.error * median
        untimed = gain.unmeasured + untimed
    if loader is not None and loader.applied:
        untimed += [loader.name] * (loader.saving is None)
        own, own_error = loader.saving or (0.0, 0.0)
        saved, error = saved + own, math.hypot(error, own_error)
    # Such a saving comes from a single update, so it may be off by as much again.
    rough = [
        m for m in runtime.methods if isinstance(m, Autotuned) and m.applied and m.saved_seconds
    ]
    error = math.hypot(error, sum(method.saved_seconds for method in rough) / 2)
    names = ", ".join(untimed) if len(untimed) < 4 else f"{len(untimed)} methods"
    if not saved:
        if untimed:
            return f"not measured, since {names} {'were' if untimed[1:] else 'was'} not timed"
        if is_settled(runtime) and runtime.budget.updates >= _LEAST_STEPS:
            return "none; nothing that was tried is faster than plain PyTorch here"
        return "none so far; autotuning needs more updates"
    ratio, margin = 1 + saved / total, 2 * error / total
    interval = f"{max(ratio - margin, 0):.2f}–{ratio + margin:.2f}×"
    source = "in part an estimate" if rough else "measured on this run"
    text = f"{ratio:.2f}× the speed of a plain update ({interval}), {source}"
    if untimed:
        return f"{text}, not counting {names}"
    return text if is_settled(runtime) else f"{text}; autotuning goes on"


def _bottleneck(
    runtime: Runtime, shares: dict[str, float], total: float, is_alone: bool
) -> str | None:
    loader, outside = loader_of(runtime), shares["data"]
    if loader and (wait := loader.wait) is not None:
        waiting = min(outside, wait / total)
        if waiting > _LARGE_SHARE / 2:
            remedy = loader.advice or "make a sample cheaper to load, or use more cores"
            return f"{waiting:.0%} of the time waits for data; {remedy}"
        outside -= waiting
    if place := runtime.run_state.host_reads.place:
        return (
            f"the loop reads the loss or another number on every step ({place}), which waits for "
            "the device; read it less often"
        )
    if outside > _LARGE_SHARE and is_alone:
        return _advice_on_the_loop(loader, outside)
    if shares["optimizer"] > _LARGE_SHARE:
        return f"the optimizer takes {shares['optimizer']:.0%} of the time; try a larger batch"
    return None


def _advice_on_the_loop(loader: Loader | None, share: float) -> str:
    start = f"{share:.0%} of the time goes to data and the loop's own code"
    if loader is None or loader.wait is None:
        return f"{start}; {(loader and loader.advice) or 'profile that part'}"
    return f"{share:.0%} of the time goes to the loop's own code; profile that part"


def _fewer_steps(runtime: Runtime, level: str) -> str:
    if level != "fast":
        return 'level "fast" may need fewer steps; sooner compare can check that'
    applied = [method.name for method in runtime.methods if method.applied]
    updates, interval = runtime.budget.expected_updates, muon_interval_of(runtime.methods)
    if (share := share_of_usual_steps(applied, updates, interval)) < 1:
        return f"try {share:.0%} of your usual steps for the same quality; that is an estimate"
    return "check with sooner compare whether a shorter run reaches the same score"
