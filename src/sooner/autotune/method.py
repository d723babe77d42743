"""The base of methods that change only speed, and that autotuning chooses."""

import math
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

import torch

from sooner.errors import ConfigError, suggest, warn
from sooner.profile.trace import Trace
from sooner.runtime.dry_run import DryRun
from sooner.runtime.events import StepTimes
from sooner.runtime.method import AUTO, Method, Stage

# The value of `use` that turns a method on wherever it passes its checks.
UNTIMED = "untimed"
Phase = Literal["passes", "optimizer"]


@dataclass(frozen=True)
class Conditions:
    """What decides which choices are worth a try."""

    device: torch.device
    # Whether products run in 16 bits, by any means, and whether that is through autocast.
    is_lowered: bool
    is_autocast: bool
    # False under "untimed": then no choice is to be passed over for being slow.
    is_timed: bool


class Autotuned(Method):
    """A setting that is chosen by timing the loop's own steps, unless `use` pins it."""

    stage = Stage.KERNELS
    levels: ClassVar[tuple[str, ...]] = ("safe", "fast")
    watches_forward = True
    serves_any_optimizer = True
    # The values that `use` takes besides "auto" and "untimed". The first leaves things as they are.
    choices: ClassVar[tuple[Any, ...]] = (False, True)
    # The part of a step that it is timed on. With None, `judge` decides.
    phase: ClassVar[Phase | None] = "passes"
    # A choice must be quicker by this share to be turned on.
    least_gain: ClassVar[float] = 0.01
    # If so, a checkpoint fixes the choice for good.
    changes_rounding: ClassVar[bool] = True
    # If so, the guard keeps holding it against float32.
    lowers_precision: ClassVar[bool] = False
    # If so, it trades memory for time, and sees to it itself that there is enough.
    spends_memory: ClassVar[bool] = False
    # Whether its check must keep dropout on, and run the backward pass, as compilation's must.
    is_checked_as_trained: ClassVar[bool] = False
    # The first updates with a new choice build its kernels. They are not timed, and may fail.
    warm_updates: ClassVar[int] = 1
    # The names of methods that do its work too. While one is applied, it is not tried.
    needless_beside: ClassVar[tuple[str, ...]] = ()
    # The names of methods that would displace it, and cannot gain as much on this model.
    outdoes: tuple[str, ...] = ()

    # What is in effect for the present update, and what the run keeps after a trial.
    choice: Any
    kept: Any

    def __init__(self, use: Any = AUTO) -> None:
        if use not in (AUTO, UNTIMED) and not self.is_choice(use):
            options = map(str, (AUTO, UNTIMED, *self.choices))
            raise ConfigError(f"{self.name} cannot use {use!r}. {suggest(use, options)}")
        self.use = use

    @classmethod
    def use_type(cls) -> Any:
        words: Any = Literal
        named = words[
            (AUTO, UNTIMED, *(choice for choice in cls.choices if isinstance(choice, str)))
        ]
        return bool | named if isinstance(cls.choices[0], bool) else named

    @classmethod
    def from_config(
        cls, config: Any, *, in_level: bool, switched_on: Collection[str]
    ) -> Self | None:
        """Whoever has decided on a method has decided against its variants."""
        is_open = in_level and cls.name not in config.model_fields_set
        if is_open and cls.part_of and getattr(config, cls.part_of).use != AUTO:
            return cls(cls.choices[0])
        return super().from_config(config, in_level=in_level, switched_on=switched_on)

    @classmethod
    def is_wanted(cls, use: Any) -> bool:
        return True  # one that is pinned off stays in the report, and so in its pins

    def is_choice(self, value: Any) -> bool:
        return any(type(value) is type(choice) and value == choice for choice in self.choices)

    def obstacle(self, dry_run: DryRun, trace: Trace) -> str | None:
        """Why it cannot act on this model and device, even if pinned. Note what `install` needs."""
        return None

    def candidates(self, dry_run: DryRun, conditions: Conditions) -> Sequence[Any] | str:
        """The choices that are worth a try, the likeliest first, or the reason why none is."""
        return self.choices[1:]

    def usually_wins(self, conditions: Conditions) -> bool:
        """Whether the run starts with the first candidate."""
        return False

    def may_lower_precision(self, device: torch.device) -> bool:
        """Before any pass: whether it is likely to be on, and to round passes under `no_grad`."""
        return False

    def seconds_to_try(self, choice: Any) -> float:
        """What a trial costs whatever its outcome, such as the time to compile."""
        return 0.0

    def judge(self, times: StepTimes) -> bool:
        """Without a `phase`: take note of an update, and return True after calling `settle`."""
        raise NotImplementedError

    def install(self, undo: ExitStack) -> None:
        """Put `self.choice` into effect, where events alone cannot."""

    @property
    def is_automatic(self) -> bool:
        return self.use in (AUTO, UNTIMED)

    @property
    def is_on(self) -> bool:
        return bool(self.choice != self.choices[0])

    @property
    def idle_updates(self) -> float:
        return math.inf if self.applied and self.phase != "passes" else super().idle_updates

    def set_up(self) -> None:
        self._installed = self.context.until_removal()
        # A decision that stands, with its origin: a pin, a checkpoint or a failure.
        self.given = None if self.is_automatic else (self.use, "pinned in the config")
        # What `judge` has measured that it saves of each update.
        self.saved_seconds = 0.0
        self._proven: list[Any] = []
        self.reopen()

    def reopen(self) -> None:
        """Forget what autotuning found. A given decision is installed once an input is known."""
        self._installed.close()
        self.choice, self.detail = self.given or (self.choices[0], Method.detail)
        self.kept, self.applied = self.choice, self.is_on if self.given else None
        self.is_installed = self.is_unproven = False

    def choose(self, choice: Any) -> None:
        if self.is_installed and choice == self.choice:
            return
        self._installed.close()
        self.choice, self.is_installed = choice, True
        is_open = self.given is None and self.phase == "passes"
        is_new = self._proven.count(choice) < self.warm_updates
        self.is_unproven = self.is_on and is_open and is_new
        if self.is_on:
            self.install(self._installed)

    def settle(self, choice: Any, detail: str) -> None:
        self.choose(choice)
        self.kept, self.applied, self.detail = choice, self.is_on, detail

    def drop(self, reason: str) -> None:
        self.settle(self.choices[0], reason)

    def step_back(self, reason: str) -> None:
        self.failure, self.given = reason, (self.choices[0], reason)
        self.drop(reason)
        if not self.is_automatic:
            warn(f"{self.name} is turned off: {reason}.")

    def end_update(self, times: StepTimes | None) -> None:
        if self.is_unproven:
            self._proven.append(self.choice)
            self.is_unproven = self._proven.count(self.choice) < self.warm_updates

    def state_dict(self) -> dict[str, Any]:
        """A choice that may still change is left out."""
        if self.given is None:
            return {}
        return {"choice": self.given[0], "detail": self.given[1]}

    def check_state(self, state: dict[str, Any]) -> None:
        if state and not (self.is_choice(state["choice"]) and isinstance(state["detail"], str)):
            raise KeyError(self.name)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state and self.is_automatic:
            note = " (from the checkpoint)"
            self.given = (state["choice"], state["detail"].removesuffix(note) + note)
            self.failure = None
            self.reopen()
