"""The base of methods that change only speed, and that a probe chooses."""

from __future__ import annotations

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, ClassVar

from sooner.autotune.probe import Probe
from sooner.errors import ConfigError, suggest
from sooner.graph.trace import Trace
from sooner.runtime.method import Method, Stage

if TYPE_CHECKING:
    from sooner.autotune.tuning import Tuner

AUTO = "auto"


class Tunable(Method):
    """A setting that the probe chooses, unless `use` pins it."""

    stage = Stage.KERNELS
    watches_forward = True
    # The values that `use` takes besides "auto". The first leaves things as they are.
    choices: ClassVar[tuple[Any, ...]] = (False, True)
    # Whether `decide` rehearses the model, and so needs a probe that works.
    rehearses: ClassVar[bool] = True

    def __init__(self, use: Any = AUTO) -> None:
        if use != AUTO and not self.is_choice(use):
            options = map(str, (AUTO, *self.choices))
            raise ConfigError(f"{self.name} cannot use {use!r}. {suggest(use, options)}")
        self.use = use

    def is_choice(self, value: Any) -> bool:
        return any(type(value) is type(choice) and value == choice for choice in self.choices)

    def obstacle(self, probe: Probe, trace: Trace) -> str | None:
        """Why it cannot act on this model and device, even if pinned."""
        return None

    def decide(self, tuner: Tuner) -> None:
        tuner.race(self, self.choices[1:])

    def install(self, undo: ExitStack) -> None:
        """Put `self.choice` into effect, where events alone cannot."""

    @property
    def is_on(self) -> bool:
        return bool(self.choice != self.choices[0])

    def set_up(self) -> None:
        self._installed = self.engine.cleanup.enter_context(ExitStack())
        # A decision made elsewhere, with its origin.
        self._given = None if self.use == AUTO else (self.use, "pinned in the config")
        self.reopen()

    def reopen(self) -> None:
        """Forget what a probe found. A given decision is installed once an input is known."""
        self._installed.close()
        self.choice, self.detail = self._given or (self.choices[0], Method.detail)
        self.applied = self.is_on if self._given else None
        self.is_installed = False

    def choose(self, choice: Any) -> None:
        self._installed.close()
        self.choice, self.is_installed = choice, True
        if self.is_on:
            self.install(self._installed)

    def settle(self, choice: Any, detail: str) -> None:
        self.choose(choice)
        self.applied, self.detail = self.is_on, detail

    def drop(self, reason: str) -> None:
        self.settle(self.choices[0], reason)

    def state_dict(self) -> dict[str, Any]:
        return {} if self.applied is None else {"choice": self.choice, "detail": self.detail}

    def check_state(self, state: dict[str, Any]) -> None:
        if state and not (self.is_choice(state["choice"]) and isinstance(state["detail"], str)):
            raise KeyError(self.name)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state and self.use == AUTO:
            note = " (from the checkpoint)"
            self._given = (state["choice"], state["detail"].removesuffix(note) + note)
            self.reopen()
