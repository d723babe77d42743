"""Three lines on a run: what it gained, where its time goes, and what to try next."""

import math
import statistics
from collections.abc import Sequence

from sooner.autotune.autotuner import Autotuner
from sooner.autotune.method import Autotuned
from sooner.methods import Loader
from sooner.methods.fewer_steps.advice import share_of_usual_steps
from sooner.runtime.core import Runtime
from sooner.runtime.events import StepTimes

_PHASES = ("data", "forward", "backward", "optimizer")
_LARGE_SHARE, _LEAST_STEPS = 0.3, 8


class Summary(str):
    """A notebook shows it as lines of text, without quotes."""

    def __repr__(self) -> str:
        return str(self)


def summarize_run(runtime: Runtime, level: str) -> Summary:
    # The first update builds kernels and optimizer state.
    steps = list(runtime.attachment.recent_steps)
    steps = steps[1:] or steps
    if not steps:
        is_timed = bool(runtime.lineup.watchers)
        why = "no update has been timed yet" if is_timed else f"level {level!r} times no update"
        advice = "train for a few steps" if is_timed else 'level "safe" autotunes, and times it'
        return Summary(f"Gain: not measured, since {why}.\nTime: not measured.\nNext: {advice}.")
    seconds = {phase: _usual([getattr(step, phase) for step in steps]) for phase in _PHASES}
    total = sum(seconds.values())
    shares = {phase: part / total for phase, part in seconds.items()}
    parts = ", ".join(f"{phase} {share:.0%}" for phase, share in shares.items())
    return Summary(
        f"Gain: {_gain(runtime, steps, total)}.\n"
        f"Time: {_duration(total)} an update; {parts}.\n"
        f"Next: {_next(runtime, level, shares, total)}."
    )


def is_settled(runtime: Runtime) -> bool:
    autotuner, loader = runtime.lineup.supervisor, loader_of(runtime)
    is_trying = loader is not None and loader.feed is not None and not loader.feed.is_settled
    return not is_trying and (not isinstance(autotuner, Autotuner) or autotuner.is_settled)


def loader_of(runtime: Runtime) -> Loader | None:
    return next((method for method in runtime.methods if isinstance(method, Loader)), None)


def _usual(seconds: list[float]) -> float:
    """The mean, so that a rollout every few updates counts, but not one validation among them."""
    ordered = sorted(seconds)
    return statistics.fmean(ordered[:-1] + ordered[-2:-1] if len(ordered) > 2 else ordered)


def _duration(seconds: float) -> str:
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.2f} s"


def _gain(runtime: Runtime, steps: Sequence[StepTimes], total: float) -> str:
    autotuner, loader = runtime.lineup.supervisor, loader_of(runtime)
    saved, error = 0.0, 0.0
    untimed = [
        m.name for m in runtime.methods if m.applied and not isinstance(m, Autotuned | Loader)
    ]
    if isinstance(autotuner, Autotuner) and (gain := autotuner.gain(steps)):
        median = statistics.median(step.total for step in steps)
        saved, error = (gain.ratio - 1) * median, gain.error * median
        untimed = gain.unmeasured + untimed
    if loader is not None and loader.feed is not None and loader.applied:
        untimed += [loader.name] * bool(loader.feed.pinned)
        saved += loader.feed.search.saved * loader.batches_per_update
        error = math.hypot(error, loader.feed.search.error * loader.batches_per_update)
    names = ", ".join(untimed) if len(untimed) < 4 else f"{len(untimed)} methods"
    if not saved:
        if untimed:
            return f"not measured, since {names} {'were' if untimed[1:] else 'was'} not timed"
        if is_settled(runtime) and len(steps) >= _LEAST_STEPS:
            return "none; nothing that was tried is faster than plain PyTorch here"
        return "none so far; autotuning needs more updates"
    ratio, margin = 1 + saved / total, 2 * error / total
    text = f"{ratio:.2f}× the speed of a plain update"
    if error:
        text += f" ({max(ratio - margin, 0):.2f}–{ratio + margin:.2f}×), measured on this run"
    else:
        text += ", an estimate from a few updates"
    if untimed:
        return f"{text}, not counting {names}"
    return text if is_settled(runtime) else f"{text} so far"


def _next(runtime: Runtime, level: str, shares: dict[str, float], total: float) -> str:
    if shares["data"] > _LARGE_SHARE:
        return _advice_on_data(loader_of(runtime), shares["data"], total)
    if shares["optimizer"] > _LARGE_SHARE:
        return f"the optimizer takes {shares['optimizer']:.0%} of the time; try a larger batch"
    applied = [method.name for method in runtime.methods if method.applied]
    if level == "fast" and (share := share_of_usual_steps(applied)) < 1:
        return f"try {share:.0%} of your usual steps for the same quality; that is an estimate"
    if level == "fast" and runtime.budget.is_open_ended:
        return 'give the run\'s length (epochs or total steps), which most of "fast" needs'
    if level == "fast":
        return "check with sooner compare whether a shorter run reaches the same score"
    return 'level "fast" may need fewer steps; sooner compare can check that'


def _advice_on_data(loader: Loader | None, share: float, total: float) -> str:
    if loader is None or loader.feed is None:
        start = f"{share:.0%} of the time goes to data and the loop's own code"
        if loader is not None and loader.context.loader is None and not loader.is_for_script:
            return f"{start}; pass boost loader="
        return f"{start}; {'profile that part' if loader is None else loader.detail}"
    search = loader.feed.search
    pace = search.paces.get(search.best)
    waiting = share if pace is None else min(share, pace.wait * loader.batches_per_update / total)
    if waiting < share / 2:
        return f"{share - waiting:.0%} of the time goes to the loop's own code; profile that part"
    start = f"{waiting:.0%} of the time waits for data"
    if loader.feed.objection:
        return f"{start}, and the loader is left alone: {loader.feed.objection}"
    return f"{start}; make a sample cheaper to load, or use more cores"
