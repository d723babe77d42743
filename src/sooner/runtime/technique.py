"""What methods and transforms have in common: a name, a config section and a line in the report."""

import enum
import functools
import inspect
from collections.abc import Collection
from typing import Any, ClassVar, Self

from sooner.errors import warn
from sooner.runtime.context import Context
from sooner.settings import Section

# The value of `use` that leaves the decision to sooner.
AUTO = "auto"
# The report's words for `Technique.applied`.
STATUS = {True: "applied", False: "skipped", None: "pending"}


class Stage(enum.IntEnum):
    """Techniques act in this order, and in the order given within a stage."""

    SURGERY = enum.auto()
    INITIALISATION = enum.auto()
    WORKERS = enum.auto()
    AVERAGING = enum.auto()
    INPUTS = enum.auto()
    FREEZING = enum.auto()
    OVERFLOW = enum.auto()
    ACCUMULATION = enum.auto()
    CLIPPING = enum.auto()
    GRADIENTS = enum.auto()
    SCHEDULE = enum.auto()
    UPDATE = enum.auto()
    PRECISION = enum.auto()
    KERNELS = enum.auto()
    RUNTIME = enum.auto()
    COMPILATION = enum.auto()


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str)


class Technique:
    """The constructor's annotated arguments, with their defaults, are its section of the config.

    All other state starts in `set_up`.
    """

    name: ClassVar[str]
    stage: ClassVar[Stage] = Stage.GRADIENTS
    # The levels that include it. A config section turns it on at any level.
    levels: ClassVar[tuple[str, ...]] = ()
    # Its section of the config, if not the one made from the constructor. None for no section.
    section: ClassVar[type[Section] | None] = Section
    # That section's name in the JSON Schema, if it is not made from the class's.
    section_title: ClassVar[str | None] = None
    # Whether MindSpore's section "boost" has a switch for it, which then decides in place of that.
    has_switch: ClassVar[bool] = False
    # The names of the techniques beside which it is left out.
    gives_way_to: ClassVar[tuple[str, ...]] = ()
    # The technique that brings it along, and whose skipping takes it away.
    part_of: ClassVar[str | None] = None
    # Whether it works with several optimizers, and with one that comes after the call.
    serves_any_optimizer: ClassVar[bool] = False
    # Why it cannot work under FSDP2, and what to do.
    fails_when_sharded: ClassVar[str | None] = None

    context: Context
    # None until it knows whether it applies.
    applied: bool | None = None
    detail: str = "waits for the first training forward pass"
    # Why it has stood aside for good.
    failure: str | None = None

    _call: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        technique = super().__new__(cls)
        technique._call = (args, kwargs)
        return technique

    @classmethod
    def use_type(cls) -> Any:
        """The values that the key `use` takes in the config."""
        return bool

    @classmethod
    def from_config(
        cls, config: Any, *, in_level: bool, switched_on: Collection[str]
    ) -> Self | None:
        """Builds it as a level and a config ask for it. None if they do not."""
        if cls.section is None:
            return None
        settings, is_given = getattr(config, cls.name), cls.name in config.model_fields_set
        if cls.has_switch and cls.name not in switched_on:
            return None
        if cls.has_switch or is_given:
            arguments = settings.model_dump(include=set(_parameter_names(cls)))
            return cls(**arguments) if cls.has_switch or cls.is_wanted(settings.use) else None
        automatic = {"use": AUTO} if "use" in _parameter_names(cls) else {}
        return cls(**automatic) if in_level else None

    @classmethod
    def check_section(cls, section: Any) -> None:
        """Raises a `ValueError` for values that are each allowed, but do not go together."""

    @classmethod
    def is_wanted(cls, use: Any) -> bool:
        return bool(use)

    @property
    def arguments(self) -> dict[str, Any]:
        """What the constructor was given, by name."""
        args, kwargs = self._call
        return dict(zip(_parameter_names(type(self)), args, strict=False)) | kwargs

    @property
    def is_automatic(self) -> bool:
        """Whether sooner decides if it acts, so that standing aside is no cause for a warning."""
        return bool(getattr(self, "use", None) == AUTO)

    @property
    def update_has_collectives(self) -> bool:
        """Whether it talks to other ranks in the coming update, which a lost one may cut short."""
        return False

    def set_up(self) -> None:
        """Called once, inside `boost`. `context.until_removal()` takes what undoes it."""

    def shared_settings(self) -> dict[str, Any]:
        """What must be equal on all workers: by default, the constructor's plain arguments."""
        names = _parameter_names(type(self))
        return {
            name: value for name, value in vars(self).items() if name in names and _is_plain(value)
        }

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain Python values only, so that `weights_only=True` loads it."""
        return {}

    def check_state(self, state: dict[str, Any]) -> None:
        """Raises if `state` does not fit. Nothing has been loaded yet."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Must not fail on a state that passed `check_state`."""

    def report_applied(self, detail: str) -> None:
        self.applied, self.detail = True, detail

    def stand_aside(self, reason: str, *, for_good: bool = False) -> None:
        """Stops acting, until it is planned anew or for good. It warns if the user asked for it."""
        is_news = (self.applied, self.detail) != (False, reason)
        was_applied, self.applied, self.detail = self.applied, False, reason
        self.failure = reason if for_good else self.failure
        if is_news and not self.is_automatic:
            verb = "is turned off" if was_applied and for_good else "does nothing"
            warn(f"{self.name} {verb}: {reason}.")


def _parameter_names(kind: type[Technique]) -> list[str]:
    return _names_in(kind.__init__)


@functools.cache
def _names_in(constructor: Any) -> list[str]:
    """A sweep asks again for each model."""
    return list(inspect.signature(constructor).parameters)[1:]
