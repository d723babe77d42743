"""The base of techniques that change speed and keep the maths."""

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Self, TypeVar

import torch
from torch import nn

from sooner.errors import ConfigError, suggest
from sooner.profile.profile import Profile
from sooner.runtime.interception import Around
from sooner.runtime.technique import AUTO, Stage, Technique
from sooner.runtime.wrappers import TRAINING, Kind, Wrapper

# The value of `use` that turns a transform on wherever it is safe, whether or not it is quicker.
UNTIMED = "untimed"
PINNED, RESUMED = "pinned in the config", " (from the checkpoint)"
Listener = TypeVar("Listener")


@dataclass(frozen=True)
class Choice:
    """One transform's part of the plan, as plain data."""

    # One of the transform's `choices`.
    value: Any
    # For the report: where it acts, or why it does not.
    detail: str = ""
    # The names of the modules that it acts on.
    places: tuple[str, ...] = ()
    # By a module's name: the dtype or layout that it converts the module's results to.
    edges: Mapping[str, str] = field(default_factory=dict)


class Transform(Technique):
    """It makes a `Choice` for a profile, and applies it. What it sets up is undone for it."""

    stage = Stage.KERNELS
    levels: ClassVar[tuple[str, ...]] = ("safe", "fast")
    serves_any_optimizer = True
    # The values that `use` takes besides "auto" and "untimed". The first leaves things as they are.
    choices: ClassVar[tuple[Any, ...]] = (False, True)
    # Whether a hook on a module could see its work, so that a new hook needs a new choice.
    minds_hooks: ClassVar[bool] = False
    # Whether it is at work before the first plan, and while a pass is recorded.
    starts_early: ClassVar[bool] = False
    # Whether it makes the forward and backward pass quicker.
    speeds_up_passes: ClassVar[bool] = True

    # The tuner sets these three. Wrappers of a lower order lie further inside. After `on_change`,
    # later transforms choose again when the update ends, and with `itself=True` this one too.
    order = 0
    on_change: Callable[..., None]
    # Whether it has been at work so briefly that any error may be its fault.
    is_new = False

    def __init__(self, use: Any = AUTO) -> None:
        if use not in (AUTO, UNTIMED) and not self.is_choice(use):
            options = map(str, (AUTO, UNTIMED, *self.choices))
            raise ConfigError(f"{self.name} cannot use {use!r}. {suggest(use, options)}")
        self.use = use

    def choose(self, profile: Profile) -> Choice:
        """It must not run the user's model. If `wanted` is not None, it is that value or off."""
        raise NotImplementedError

    def apply(self, choice: Choice) -> None:
        """Puts a choice that is on into effect, through the four helpers below and `undo`."""
        raise NotImplementedError

    def tell(self, profile: Profile) -> None:
        """Notes its choice for the transforms that choose after it."""
        profile.chosen[self.name] = self.choice.value

    def review(self, profile: Profile) -> None:
        """Every few hundred updates while it is on, on all ranks."""

    def saved_seconds(self) -> float:
        """An estimate of what it saves of an update, outside the passes."""
        return 0.0

    def intercept(
        self, module: nn.Module | str, around: Around, kinds: Collection[Kind] = TRAINING
    ) -> None:
        """Routes the module's calls through `around`, also those that checkpointing repeats."""
        found = self.context.model.get_submodule(module) if isinstance(module, str) else module
        wrapper = Wrapper(self.order, self.name, kinds, around)
        self.undo.callback(self.context.wrappers.add(found, wrapper))

    def wrap_passes(self, around: Around, kinds: Collection[Kind] = TRAINING) -> None:
        wrapper = Wrapper(self.order, self.name, kinds, around)
        self.undo.callback(self.context.wrappers.add(None, wrapper))

    def listen(self, listeners: list[Listener], listener: Listener) -> None:
        """`listeners` is one of the lists of `context.wrappers`, such as `on_step`."""
        listeners.append(listener)
        self.undo.callback(listeners.remove, listener)

    def hold_in_updates(self, switch: AbstractContextManager[Any]) -> None:
        """From each update's first training pass to the end of its step."""
        self.listen(self.context.wrappers.switches, switch)

    def off(self, reason: str) -> Choice:
        return Choice(self.choices[0], reason)

    @property
    def wanted(self) -> Any:
        """The value that a pin or a checkpoint has fixed, or None."""
        if not self.is_automatic:
            return self.use
        return None if self.resumed is None else self.resumed.value

    @property
    def pin(self) -> Any:
        """The value of `use` that gives the same choice."""
        is_waiting = self.applied and not self.is_on
        return self.wanted if is_waiting else self.choice.value

    @property
    def must_pay(self) -> bool:
        """Whether it is to stay off where it is not expected to be quicker."""
        return bool(self.use == AUTO) and self.resumed is None

    @property
    def is_automatic(self) -> bool:
        return self.use in (AUTO, UNTIMED)

    @property
    def is_on(self) -> bool:
        return bool(self.choice.value != self.choices[0])

    def set_up(self) -> None:
        self.undo = self.context.until_removal()
        # What a checkpoint holds, and the hardware and hooks for which a choice was made.
        self.resumed: Choice | None = None
        self.basis: str | None = None
        self.reopen()

    def reopen(self) -> None:
        """Undoes the present choice, until the next plan."""
        self.undo.close()
        self.choice = self.off(self.failure or Technique.detail)
        if self.failure is not None or self.wanted is None:
            self.applied, self.detail = False if self.failure else None, self.choice.detail
        else:
            self.applied = bool(self.wanted != self.choices[0])
            self.detail = PINNED if self.resumed is None else self.resumed.detail

    def adopt(self, choice: Choice) -> None:
        self.undo.close()
        self.choice = choice
        self.applied, self.detail = self.is_on, choice.detail
        if self.is_on:
            self.apply(choice)

    def stand_aside(self, reason: str, *, for_good: bool = False) -> None:
        was_on, self.resumed = self.is_on, None
        self.undo.close()
        self.choice = self.off(reason)
        super().stand_aside(reason, for_good=for_good)
        if was_on:
            self.on_change()

    def may_have_caused(self, error: Exception) -> bool:
        return self.is_new and not isinstance(error, torch.OutOfMemoryError)

    def take_blame(self, reason: str) -> None:
        self.stand_aside(reason, for_good=True)

    @classmethod
    def use_type(cls) -> Any:
        words: Any = Literal
        named = words[(AUTO, UNTIMED, *(c for c in cls.choices if isinstance(c, str)))]
        return bool | named if isinstance(cls.choices[0], bool) else named

    @classmethod
    def from_config(
        cls, config: Any, *, in_level: bool, switched_on: Collection[str]
    ) -> Self | None:
        """Whoever has decided on a transform has decided against its variants."""
        is_open = in_level and cls.name not in config.model_fields_set
        if is_open and cls.part_of and getattr(config, cls.part_of).use != AUTO:
            return cls(cls.choices[0])
        return super().from_config(config, in_level=in_level, switched_on=switched_on)

    @classmethod
    def is_wanted(cls, use: Any) -> bool:
        return True  # one that is pinned off stays in the report, and so in its pins

    def is_choice(self, value: Any) -> bool:
        return any(type(value) is type(choice) and value == choice for choice in self.choices)

    def state_dict(self) -> dict[str, Any]:
        if self.applied is None:
            return {}
        is_waiting = self.applied and not self.is_on
        choice = self.resumed or (Choice(self.use, PINNED) if is_waiting else self.choice)
        return {
            "choice": choice.value,
            "detail": choice.detail,
            "places": list(choice.places),
            "edges": dict(choice.edges),
            "basis": self.basis,
            "is_final": self.failure is not None,
        }

    def check_state(self, state: dict[str, Any]) -> None:
        if state and not (self.is_choice(state["choice"]) and isinstance(state["detail"], str)):
            raise KeyError(self.name)
        names = [*state.get("places", ()), *state.get("edges", {}).keys()]
        if not all(isinstance(name, str) for name in names):
            raise KeyError(self.name)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state and self.is_automatic:
            detail = state["detail"].removesuffix(RESUMED) + RESUMED
            where = tuple(state.get("places", ())), dict(state.get("edges", {}))
            self.resumed, self.basis = Choice(state["choice"], detail, *where), state.get("basis")
            self.failure = detail if state.get("is_final") else None
            self.reopen()
        elif self.resumed is not None:
            self.resumed = None
            self.reopen()
