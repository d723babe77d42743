"""Chooses among settings that change only speed, by letting them take turns on real updates."""

from collections import deque
from collections.abc import Sequence
from dataclasses import astuple
from typing import Any, Self

import torch

from sooner.autotune.gain import Gain, measured_gain
from sooner.autotune.guard import Guard
from sooner.autotune.method import Autotuned, Phase
from sooner.autotune.options import Options
from sooner.autotune.search import Outlook, Search
from sooner.autotune.start import PENDING, start
from sooner.profile.sandbox import device_of
from sooner.runtime.dry_run import DryRun
from sooner.runtime.events import Backward, Call, StepTimes
from sooner.runtime.method import AUTO, Method, Stage

_FIRST_SECOND_LOOK, _LOOK_GROWTH = 250, 4
# What is taken to remain of an open-ended run, at least, in judging how careful a trial must be.
_OPEN_ENDED_UPDATES = 300
# A method with a rule of its own changes the times, so trials wait this long for it to settle.
_UPDATES_FOR_OWN_RULES = 8


class Autotuner(Method):
    """Ranks decide together at the start of an update, while there is anything to decide.

    A single process decides at the end, so that all passes on the same weights are alike.
    """

    name = "autotuner"
    stage = Stage.AUTOTUNING
    watches_forward = serves_any_optimizer = True

    def __init__(self, methods: Sequence[Autotuned]) -> None:
        self._methods = methods

    @classmethod
    def of(cls, methods: Sequence[Method]) -> Self | None:
        autotuned = [method for method in methods if isinstance(method, Autotuned)]
        return cls(autotuned) if autotuned else None

    def set_up(self) -> None:
        self._options = Options(self._methods, self.context)
        self._guard = Guard(self._methods, self.context)
        phases: tuple[Phase, ...] = ("passes", "optimizer")
        self._searches = {phase: Search(phase, self._options) for phase in phases}
        self._judged: list[Autotuned] = []
        self._times: StepTimes | None = None
        self._recent: deque[float] = deque(maxlen=5)
        self._next_look, self._age = _FIRST_SECOND_LOOK, 0
        self._is_prepared = self._is_guarding = self._is_lowered = self._awaits_backward = False
        # Whether the present update does not run with what its trial expects.
        self._is_unfair = False
        # Passes without a backward pass: in this update, and the most that one has had.
        self._abandoned = self._most_abandoned = 0
        self.acts_without_gradients = any(
            method.may_lower_precision(device_of(self.context.model)) for method in self._methods
        )

    @property
    def is_settled(self) -> bool:
        searches = self._searches.values()
        return self._is_prepared and not self._judged and all(s.is_settled for s in searches)

    @property
    def idle_updates(self) -> float:
        return self._next_look - self.context.updates - 1 if self.is_settled else 0

    def gain(self, steps: Sequence[StepTimes]) -> Gain | None:
        return measured_gain(self._methods, self._searches, steps)

    def prepare(self, dry_run: DryRun) -> None:
        self._is_prepared = False
        self._adopt(self.context.gather(self._decisions()))
        try:
            self._options.find(dry_run)
            start(self._options, dry_run)
        except BaseException:  # Ctrl-C: an unchecked choice must not stay
            for method in self._methods:
                method.reopen()
            raise
        self._guard.start(dry_run.trace, self._options.distances)
        for search in self._searches.values():
            search.restart()
        self._judged = [m for m in self._options.open_methods if m.phase is None and m.use == AUTO]
        self._times, self._age, self._is_prepared = None, 0, True
        self._next_look = max(_FIRST_SECOND_LOOK, _LOOK_GROWTH * self.context.updates)
        self._take_stock()

    def _take_stock(self) -> None:
        """At a point where all ranks have the same choices."""
        self._is_guarding = bool(self._guard.guarded)
        self._is_lowered = self._options.is_lowered({})

    def begin_update(self, dry_run: DryRun) -> None:
        if not self._is_prepared:
            return
        updates = self.context.updates
        if self.context.in_lockstep:
            is_guard_due = self._is_guarding and self._guard.is_due(updates - 1)
            if self._age and (not self.is_settled or updates >= self._next_look or is_guard_due):
                self._decide()
        elif self.context.collectives is not None:
            self._fix("ranks are out of step in a Join block")
        search = self._searches["passes"]
        if self.context.is_compiled_by_user and not search.is_settled:
            self._keep_untimed(search, "each change would make your torch.compile start over")
        if search.challenge and not search.challenge.is_checked:
            self._check_challenger(search, dry_run)
        self.needs_output_gradients = self._guard.begin_update(dry_run)
        self.needs_times = not self.is_settled

    def _check_challenger(self, search: Search, dry_run: DryRun) -> None:
        assert search.challenge is not None
        try:
            check = self._options.new_check(dry_run)
            objection = self._options.objection(search.challenge.set_up, check)
        finally:
            self._put_into_effect()
        if objection:
            search.reject(objection)
        else:
            search.challenge.is_checked, self._is_unfair = True, True

    def after_forward(self, call: Call) -> None:
        self._awaits_backward |= torch.is_grad_enabled() and not call.recomputing

    def after_backward(self, backward: Backward) -> None:
        self._awaits_backward = False
        if self.needs_output_gradients:
            self._guard.note(backward)
            self.needs_output_gradients = not self._guard.has_sample

    def after_abandoned_pass(self) -> None:
        """An error in the loop's own code cannot be seen, but the pass that it leaves can."""
        self._abandoned += 1
        if self._abandoned <= max(2 * self._most_abandoned, not self._age):
            return
        for method in self._methods:
            if method.is_unproven and method.use == AUTO:
                if self._age:
                    method.step_back("the loop gave up a pass while it was being tried")
                elif not self.context.in_lockstep:  # the loop may do that with any choice
                    method.drop(f"off at the start{PENDING}")
                    self._searches["passes"].restart()

    def end_update(self, times: StepTimes | None) -> None:
        self._times, self._age, self._awaits_backward = times, self._age + 1, False
        self._abandoned, self._most_abandoned = 0, max(self._abandoned, self._most_abandoned)
        if self._is_prepared and not self.context.in_lockstep:
            is_due = self.context.updates >= self._next_look or self._guard.has_sample
            if is_due or not self.is_settled or self._is_lowered != self._options.is_lowered({}):
                self._decide()
            else:
                self._put_into_effect()

    def before_save(self) -> None:
        """A resumed run must round as the one that goes on does."""
        if self.context.updates and self._is_prepared:
            self._fix("a checkpoint has fixed it")

    def _fix(self, cause: str) -> None:
        for method in self._methods:
            if method.given is None and method.changes_rounding and method.applied is not None:
                method.detail = method.detail.replace(PENDING, f"; not timed, since {cause}")
                method.given = (method.kept, method.detail)
        # Ranks must step alike, so there the others have to learn of it first.
        if not self.context.in_lockstep:
            for search in self._searches.values():
                search.stop()
            # Checkpointing must repeat a pass as it was done.
            self._put_into_effect(only="optimizer" if self._awaits_backward else None)

    def _keep_untimed(self, search: Search, reason: str) -> None:
        search.stop()
        for method in search.methods:
            method.detail = method.detail.replace(PENDING, f"; not timed, since {reason}")

    def _decisions(self) -> dict[str, Any]:
        return {m.name: m.given for m in self._methods if m.given and m.is_automatic}

    def _adopt(self, everyones_decisions: Sequence[dict[str, Any]]) -> None:
        """Of a rank that has saved a checkpoint alone, or on which a method has stepped back."""
        for method in self._methods:
            given = [own[method.name] for own in everyones_decisions if method.name in own]
            if given:
                off = (entry for entry in given if entry[0] == method.choices[0])
                method.given = next(off, given[0])
                if self._is_prepared and method.applied and method.given[0] == method.choices[0]:
                    method.settle(*method.given)

    def _outlook(self) -> Outlook:
        budget = self.context.budget
        if (length := budget.expected_updates) is None:
            return Outlook(budget.updates, max(budget.updates, _OPEN_ENDED_UPDATES), True)
        return Outlook(budget.updates, length - budget.updates, False)

    def _decide(self) -> None:
        """Every rank computes the same from what all have reported."""
        own = (self._times and astuple(self._times), astuple(self._outlook()))
        reports = self.context.gather((*own, self._guard.has_sample, self._decisions()))
        all_times, outlooks, has_samples, decisions = zip(*reports, strict=True)
        self._adopt(decisions)
        # The slowest rank sets the pace.
        times = StepTimes(*map(max, zip(*all_times, strict=True))) if all(all_times) else None
        outlook, self._times = Outlook(*outlooks[0]), None
        if all(has_samples):
            self._put_into_effect(with_turns=False)
            self._guard.look()
        if self._is_lowered and not self._options.is_lowered({}):
            self._refit_kernels()
        if outlook.updates >= self._next_look:
            self._next_look = _LOOK_GROWTH * outlook.updates
            self._look_again()
        self._advance(times, outlook)
        self._put_into_effect()
        self._take_stock()

    def _refit_kernels(self) -> None:
        """After a step back to float32, in which other kernels are the quick ones."""
        for method in self._options.open_methods:
            found = self._options.candidates(method, is_lowered=False)
            if method.applied and isinstance(found, str):
                method.drop(found)
        self._searches["passes"].restart()

    def _look_again(self) -> None:
        for search in self._searches.values():
            # Any other change would have a compiled model compiled again.
            costly = [m for m in search.methods if m.applied and m.seconds_to_try(m.kept)]
            if search.is_settled and not costly:
                search.look(search.methods)

    def _advance(self, times: StepTimes | None, outlook: Outlook) -> None:
        if times is not None and self._age > 1:  # the first update is always slow
            self._recent.append(times.total)
            self._judged = [m for m in self._judged if m.given is None and not m.judge(times)]
        for phase, search in self._searches.items():
            waits = phase == "passes" and self._judged and self._age < _UPDATES_FOR_OWN_RULES
            if self._recent and not waits:
                is_fair = not (phase == "passes" and self._is_unfair)
                # The quickest, since most recent updates may have been a slow challenger's.
                search.advance(times if is_fair else None, outlook, min(self._recent))
        self._is_unfair = False

    def _put_into_effect(self, *, with_turns: bool = True, only: Phase | None = None) -> None:
        searches = self._searches.values() if with_turns else ()
        turns = {method: choice for search in searches for method, choice in search.turn.items()}
        for method in self._methods:
            if method.phase is not None and method.is_installed and only in (None, method.phase):
                is_open = method.given is None
                method.choose(turns.get(method, method.kept) if is_open else method.kept)
