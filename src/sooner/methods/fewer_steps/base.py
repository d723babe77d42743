"""The base of methods that change the result, and that level "fast" chooses by rules."""

from typing import Any, ClassVar

from torch.optim import Optimizer

from sooner.errors import ConfigError
from sooner.methods.fewer_steps.own_schedule import OwnSchedule
from sooner.methods.fewer_steps.survey import Survey
from sooner.optim.learning_rates import PeakLearningRate
from sooner.optim.optimizers import innermost
from sooner.profile.architectures import Architecture
from sooner.profile.trace import Trace
from sooner.runtime.dry_run import DryRun
from sooner.runtime.events import Backward, Update
from sooner.runtime.method import AUTO, Method
from sooner.settings import Auto

UNPROVEN_WHEN_PRETRAINED = "the weights are pretrained, and it has shown no gain in fine-tuning"
_WAITING = "waits for the first update"


class RuleBased(Method):
    """With `use="auto"` it acts only where it is known to pay. With True, wherever it can."""

    levels: ClassVar[tuple[str, ...]] = ("fast",)
    gives_way_to: ClassVar[tuple[str, ...]] = ("dim_reduce",)
    survey_type: ClassVar[type[Survey]] = Survey
    watches_forward = True

    @classmethod
    def use_type(cls) -> Any:
        return bool | Auto

    def __init__(self, use: Any = True) -> None:
        if use is not True and use != AUTO:
            raise ConfigError(
                f'{self.name} cannot use {use!r}. Pass True or "auto", or leave the method out.'
            )
        self.use = use

    def set_up(self) -> None:
        self._survey, self._own_schedule = self.survey_type(self.context), OwnSchedule()
        # The automatic choice, once it is made: "" to act, or else the reason against it.
        self._verdict: str | None = None
        self._planned_detail = ""

    def plan(self, dry_run: DryRun, trace: Trace) -> str | None:
        """Get ready and call `report_applied`, or return the reason for standing aside."""
        raise NotImplementedError

    def reason_against_loop(self, update: Update) -> str | None:
        """For the automatic choice. All ranks ask at the same update."""
        return self._survey.reason_against_loop(update)

    def can_judge_loop(self) -> bool:
        return True

    @property
    def is_undecided(self) -> bool:
        return self.is_automatic and self.watches_forward and self._verdict is None

    @property
    def needs_gradients(self) -> bool:
        """The automatic choice lets an overflow count in its schedules, to save the wait."""
        is_spared = self.is_automatic and not (self.is_undecided or self.must_skip_overflows)
        return super().needs_gradients and not is_spared

    @property
    def must_skip_overflows(self) -> bool:
        return False

    @property
    def update_has_collectives(self) -> bool:
        return self.is_undecided

    @property
    def architecture(self) -> Architecture | None:
        """What the automatic choice took the model for."""
        return self._survey.architecture if self._survey.has_seen_model else None

    def prepare(self, dry_run: DryRun) -> None:
        reason: str | None = dry_run.failure
        if (trace := dry_run.trace) is not None:
            reason = self._verdict
            if self.is_automatic:
                reason = reason or self._survey.reason_against_model(trace, dry_run.batch)
            reason = reason or self.plan(dry_run, trace)
        if reason := self.context.any_reason(reason):
            self.stand_aside(reason)
        elif self.is_undecided:
            self._planned_detail, self.applied, self.detail = self.detail, None, _WAITING

    def after_backward(self, backward: Backward) -> None:
        if self.is_undecided:
            self._survey.note(backward)

    def before_update(self, update: Update, optimizer: Optimizer) -> None:
        """The automatic choice is made here, when the loss and the whole batch are known."""
        if not self.is_automatic or self._verdict:
            return
        self._own_schedule.watch(optimizer)
        if not (self.is_undecided and self._survey.has_seen_model):
            return
        if self.applied is False:
            self._verdict = self.detail
        elif self.can_judge_loop():
            self._verdict = self.reason_against_loop(update) or ""
            self.applied, self.detail = not self._verdict, self._verdict or self._planned_detail

    def state_dict(self) -> dict[str, Any]:
        if not self.is_automatic:
            return {}
        return {"verdict": self._verdict, "own_schedule": self._own_schedule.state_dict()}

    def check_state(self, state: dict[str, Any]) -> None:
        is_verdict = isinstance(state.get("verdict"), str | None)
        if not (is_verdict and isinstance(state.get("own_schedule", {}), dict)):
            raise KeyError(self.name)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A checkpoint without a verdict is judged at its next update."""
        self._verdict = state.get("verdict") if self.is_automatic else None
        self._own_schedule.load_state_dict(state.get("own_schedule", {}))

    def reason_against_length(self) -> str | None:
        """For a method that follows the budget. It raises if that method was asked for."""
        budget = self.context.budget
        if not self.is_automatic:
            budget.require(self.name)
        elif budget.is_open_ended:
            return "without total_steps the run's end is unknown"
        return None

    def share_of_run(self, updates: int) -> float:
        """For the automatic choice, which leaves a short run so many ordinary updates."""
        total = self.context.budget.total_steps
        return updates / total if self.is_automatic and total else 0.0

    def stay_out(self, reason: str | None) -> None:
        """At set-up: given a reason, it takes no part in this run."""
        if reason:
            self.watches_forward = False
            self.stand_aside(reason)


class InsideOptimizer(RuleBased):
    """Works within the optimizers that it knows, and follows the peak of their schedule."""

    def enter_optimizer(self, kinds: tuple[type[Optimizer], ...], names: str) -> None:
        """At set-up. With any other optimizer it stands aside for good."""
        self._optimizer = innermost(self.context.optimizer)
        self.watches_forward = isinstance(self._optimizer, kinds)
        if self.watches_forward:
            self._peak = PeakLearningRate(self._optimizer)
        else:
            self.stand_aside(f"it works inside {names}, not {type(self._optimizer).__name__}")

    def state_dict(self) -> dict[str, Any]:
        peak = {"peak": self._peak.state_dict()} if self.watches_forward else {}
        return super().state_dict() | peak

    def check_state(self, state: dict[str, Any]) -> None:
        super().check_state(state)
        if self.watches_forward:
            PeakLearningRate(self._optimizer).load_state_dict(state["peak"])

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if self.watches_forward:
            self._peak.load_state_dict(state["peak"])
