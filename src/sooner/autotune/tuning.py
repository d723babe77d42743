"""Chooses among settings that change only speed, by racing them on the user's model."""

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from sooner.autotune.checks import Reference
from sooner.autotune.probe import Probe
from sooner.autotune.tunable import AUTO, Tunable
from sooner.errors import summarize, warn
from sooner.graph.trace import Trace
from sooner.runtime.method import Method, Stage
from sooner.shards import can_gather

# No new race starts after this many plain passes, which leaves room to finish within 30.
_BUDGET_PASSES = 18
_BUDGET_FLOOR_SECONDS = 0.25
_MOST_ROUNDS, _THOROUGH_ROUNDS = 4, 8
_LEAST_GAIN = 1.02
_CLEAR_GAIN = 1.1
# A lower precision that gains this much is not compared with a tuned float32 path.
_DECISIVE_GAIN, _DECISIVE_GAIN_IN_HASTE = 2, 1.5
# A run of fewer passes loses more to a careful probe than to a close call that goes wrong.
_SHORT_RUN = 1000
_PASSES_TO_REPAY_A_SMALL_GAIN = 100


def tune(methods: Sequence[Method], probe: Probe) -> None:
    """Install the decisions that stand, and make the open ones."""
    tunables = [method for method in methods if isinstance(method, Tunable)]
    for method in tunables:
        if method.applied is False:
            continue
        obstacle = method.obstacle(probe, probe.trace or Trace())
        if probe.failure and (obstacle or (method.applied is None and method.rehearses)):
            obstacle = probe.failure
        is_too_large = method.engine.is_sharded and not can_gather(probe.model)
        if is_too_large and not obstacle and method.applied is None and method.rehearses:
            obstacle = "the model is too large to be timed on one worker; pin it in the config"
        if obstacle := probe.agree(obstacle):
            method.drop(obstacle)
            if method.use != AUTO:
                warn(f"{method.name} does nothing: {obstacle}.")
        else:
            method.choose(method.choice if method.applied else method.choices[0])
    if undecided := [method for method in tunables if method.applied is None]:
        try:
            Tuner(tunables, probe).decide(undecided)
        except BaseException:  # Ctrl-C: a half-finished search must not pass for a decision
            for method in undecided:
                method.reopen()
            raise


class _Unprobeable(Exception):
    """The plain pass itself cannot be rehearsed."""


class Tuner:
    """Every measurement passes through `probe.agree`, so all workers follow rank 0."""

    def __init__(self, tunables: Sequence[Tunable], probe: Probe) -> None:
        self.probe, self.methods = probe, tunables
        self._references: dict[bool, Reference] = {}
        self._plain_seconds = float("inf")
        engine = tunables[0].engine
        passes = (engine.budget.total_steps or _SHORT_RUN) * engine.calls_per_update
        self._passes: int = probe.agree(passes)
        self._in_haste = self._passes < _SHORT_RUN
        self._times: dict[str, float] = {}

    def choice_of(self, name: str) -> Any:
        return next((method.choice for method in self.methods if method.name == name), None)

    def decide(self, undecided: Sequence[Tunable]) -> None:
        precision = [m for m in undecided if m.stage == Stage.PRECISION]
        kernels = [m for m in undecided if m.stage == Stage.KERNELS]
        for method in precision:
            self._guarded(method, functools.partial(self._decide_precision, method, kernels))
        for method in undecided:
            if method.applied is None:
                self._guarded(method, functools.partial(method.decide, self))

    def _guarded(self, method: Tunable, decide: Callable[[], None]) -> None:
        try:
            decide()
        except _Unprobeable as error:
            method.drop(f"the model could not be probed ({error})")
        except Exception as error:
            method.drop(f"it failed ({summarize(error)})")

    def _decide_precision(self, precision: Tunable, kernels: Sequence[Tunable]) -> None:
        """The best kernels depend on the precision, so each precision is judged with its own."""
        precision.decide(self)
        if not precision.is_on:
            return
        if objection := self.check():
            return precision.drop(objection)
        for method in kernels:
            self._guarded(method, functools.partial(method.decide, self))
        low = [(method, method.choice, method.detail) for method in (precision, *kernels)]
        full_seconds, low_seconds = self._plain_seconds, self.known_time()
        decisive = _DECISIVE_GAIN_IN_HASTE if self._in_haste else _DECISIVE_GAIN
        if full_seconds < decisive * low_seconds:
            for method, _, _ in low:
                method.choose(method.choices[0])
            for method in kernels:
                self._guarded(method, functools.partial(method.decide, self))
            full = [(method, method.choice, method.detail) for method, _, _ in low]
            full_seconds, low_seconds = self._duel(lambda: _settle(full), lambda: _settle(low))
            # Rounding is a price, so a lower precision has to win clearly.
            _settle(low if full_seconds > _CLEAR_GAIN * low_seconds else full)
        times = f"{_milliseconds(low_seconds)} a pass, against {_milliseconds(full_seconds)}"
        verdict = f"{times} in float32" if precision.is_on else f"no gain: {times} in float32"
        precision.settle(precision.choice, verdict)

    def race(
        self,
        method: Tunable,
        options: Sequence[Any],
        *,
        budgeted: bool = True,
        quiet: bool = True,
    ) -> None:
        """Settle on the fastest of `options` that passes the check and beats doing nothing."""
        best, notes = method.choices[0], []
        for option in options:
            label = f"{option}: " if isinstance(option, str) else ""
            if budgeted and self._out_of_time():
                notes.append(f"{label}not tried, as the probe's time was used up")
                continue
            method.choose(option)
            if objection := self.check(quiet=quiet):
                notes.append(f"{label}{objection}")
                continue
            before, after = self._duel(
                functools.partial(method.choose, best),
                functools.partial(method.choose, option),
                thorough=not budgeted,
            )
            wins = before > _LEAST_GAIN * after
            best = option if wins else best
            times = f"{_milliseconds(after)} a pass, against {_milliseconds(before)}"
            notes.append(f"{label}{times}" if wins else f"{label}no gain, {times}")
        method.settle(best, "; ".join(notes))

    def time(self) -> float:
        """Seconds for a pass with the current choices."""
        seconds: float = self.probe.agree(self.probe.time(self.methods))
        self._times[self._choices()] = min(seconds, self._times.get(self._choices(), seconds))
        return seconds

    def known_time(self) -> float:
        """The same, from earlier passes if there were any."""
        return self._times.get(self._choices()) or self.time()

    def _choices(self) -> str:
        return repr([(m.name, m.choice) for m in self.methods if m.rehearses and m.is_on])

    def is_too_short_for(self, method: Tunable) -> bool:
        """Drops a method whose usual gain could not repay its own race."""
        if self._passes >= _PASSES_TO_REPAY_A_SMALL_GAIN:
            return False
        method.drop(f"a run of {self._passes} passes would not repay its race")
        return True

    def check(self, *, quiet: bool = True) -> str | None:
        """What speaks against the current choices, if anything. It also warms their kernels."""
        quiet = quiet and bool(self.probe.trace and self.probe.trace.stochastic)
        try:
            reference = self._reference(quiet)
        except _Unprobeable:
            if not quiet:
                raise
            return self.check(quiet=False)  # the model's random parts also decide what it returns
        try:
            candidate = self.probe.observe(self.methods, quiet=quiet)
        except Exception as error:
            return f"it failed ({summarize(error)})"
        return reference.objection(candidate)

    def _reference(self, quiet: bool) -> Reference:
        if quiet not in self._references:
            probe = self.probe
            try:
                with self._everything_off():
                    start = probe.clock()
                    plain = probe.observe((), quiet=quiet)
                    cold_seconds = probe.clock() - start
                    self._plain_seconds = probe.agree(min(cold_seconds, probe.time(())))
            except Exception as error:
                raise _Unprobeable(summarize(error)) from None

            def perturbed() -> Any:
                with self._everything_off():
                    return probe.observe((), quiet=quiet, perturbed=True)

            trained = sum(
                p.numel() * p.element_size() for p in probe.model.parameters() if p.requires_grad
            )
            self._references[quiet] = Reference(plain, perturbed, trained, probe.agree)
        return self._references[quiet]

    @contextmanager
    def _everything_off(self) -> Iterator[None]:
        with ExitStack() as restore:
            for method in reversed(self.methods):
                if method.is_on and method.stage != Stage.RUNTIME:
                    restore.callback(method.choose, method.choice)
                    method.choose(method.choices[0])
            yield

    def _duel(
        self, first: Callable[[], None], second: Callable[[], None], *, thorough: bool = False
    ) -> tuple[float, float]:
        """The best time of each set-up. They take turns, so that a busy moment hits both."""
        best = [float("inf")] * 2
        least, most = (1, 2) if self._in_haste else (2, _MOST_ROUNDS)
        for finished in range(1, (_THOROUGH_ROUNDS if thorough else most) + 1):
            for index, select in enumerate((first, second)):
                select()
                best[index] = min(best[index], self.time())
            is_clear = max(best) > _CLEAR_GAIN * min(best)
            if finished >= least and not thorough and (is_clear or self._out_of_time()):
                break
        return best[0], best[1]

    def _out_of_time(self) -> bool:
        budget = max(_BUDGET_PASSES * self._plain_seconds, _BUDGET_FLOOR_SECONDS)
        return bool(self.probe.agree(time.perf_counter() - self.probe.started > budget))


def _settle(decisions: Sequence[tuple[Tunable, Any, str]]) -> None:
    for method, choice, detail in decisions:
        method.settle(choice, detail)


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.{0 if seconds > 0.1 else 2}f} ms"
