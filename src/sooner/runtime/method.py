"""What a method is. Provisional: it may still change."""

import enum
import inspect
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, ClassVar, Self

from torch import nn
from torch.optim import Optimizer

from sooner.distributed.collectives import Collectives
from sooner.errors import warn
from sooner.profile.sandbox import Inputs
from sooner.runtime.context import Context
from sooner.runtime.dry_run import DryRun
from sooner.runtime.events import Backward, Call, StepTimes, Update
from sooner.settings import Section

# The value of `use` that leaves the decision to sooner.
AUTO = "auto"
# The report's words for `Method.applied`.
STATUS = {True: "applied", False: "skipped", None: "pending"}


class Stage(enum.IntEnum):
    """At every event, methods act in this order, and in the order given within a stage."""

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
    AUTOTUNING = enum.auto()


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str)


class Method:
    """One technique. Override the events that it needs; all state starts in `set_up`.

    The constructor's annotated arguments, with their defaults, are its section of the config.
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
    # The names of the methods beside which it is left out.
    gives_way_to: ClassVar[tuple[str, ...]] = ()
    # The method that brings it along, and whose skipping takes it away.
    part_of: ClassVar[str | None] = None
    # Whether it works with several optimizers, and with one that comes after the call.
    serves_any_optimizer: ClassVar[bool] = False
    # Whether it must see forward passes. Such a method rules out `fullgraph=True`.
    watches_forward: bool = False
    # Its class says whether it ever does, and the object whether it does in this run.
    freezes: bool = False
    # Whether it is timed to end with the run, so that a loop that goes on deserves a warning.
    follows_budget: ClassVar[bool] = False
    # Whether DDP would send more than it needs, so that the runtime averages gradients itself.
    saves_traffic: ClassVar[bool] = False
    # Whether it changes the weights itself at `gradients_ready`, which takes `step(closure)`.
    replaces_optimizer: ClassVar[bool] = False
    # Why it cannot work under FSDP2, and what to do.
    fails_when_sharded: ClassVar[str | None] = None

    context: Context
    # How many calls of `optimizer.step()` it makes into one update.
    calls_per_update: int = 1
    # If set, gradients are averaged only within each run of this many consecutive ranks.
    node_size: int | None = None
    # Whether the next `after_backward` must carry the gradients of the model's outputs.
    needs_output_gradients: bool = False
    # Whether the coming update must be timed even if that means waiting for the device.
    needs_times: bool = False
    # Whether it may still fail. A pass is then begun in such a way that it can be taken back.
    is_unproven: bool = False
    # Whether it also acts on passes in training mode under `no_grad`, so that they round alike.
    acts_without_gradients: bool = False
    # None until the method knows whether it applies.
    applied: bool | None = None
    detail: str = "waits for the first training forward pass"
    # Why it has stepped back.
    failure: str | None = None

    _call: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        method = super().__new__(cls)
        method._call = (args, kwargs)
        return method

    @classmethod
    def use_type(cls) -> Any:
        """The values that the key `use` takes in the config."""
        return bool

    @classmethod
    def from_config(
        cls, config: Any, *, in_level: bool, switched_on: Collection[str]
    ) -> Self | None:
        """The method as a level and a config ask for it, or None if they do not."""
        if cls.section is None:
            return None
        settings, is_given = getattr(config, cls.name), cls.name in config.model_fields_set
        arguments = settings.model_dump(include=set(cls._parameter_names()))
        if cls.has_switch:
            return cls(**arguments) if cls.name in switched_on else None
        if is_given:
            return cls(**arguments) if cls.is_wanted(settings.use) else None
        return cls(**({"use": AUTO} if "use" in arguments else {})) if in_level else None

    @classmethod
    def check_section(cls, section: Any) -> None:
        """Raise a `ValueError` for values that are each allowed, but do not go together."""

    @classmethod
    def is_wanted(cls, use: Any) -> bool:
        return bool(use)

    @property
    def arguments(self) -> dict[str, Any]:
        """What the constructor was given, by name."""
        args, kwargs = self._call
        return dict(zip(self._parameter_names(), args, strict=False)) | kwargs

    @property
    def scope(self) -> str:
        """For the report, ahead of `detail`: how much of the model it acts on."""
        return ""

    @property
    def is_automatic(self) -> bool:
        """Whether sooner decides if it acts, so that standing aside is no cause for a warning."""
        return bool(getattr(self, "use", None) == AUTO)

    @property
    def needs_gradients(self) -> bool:
        """If none does, a fused optimizer's kernel is left to unscale them and to skip overflows.

        Then `gradients_ready` does not come, and a skipped step counts as an update.
        """
        listens = self.listens_to("gradients_ready")
        changes_maths = Stage.INITIALISATION < self.stage < Stage.PRECISION
        return (listens or changes_maths) and self.applied is not False

    @property
    def update_has_collectives(self) -> bool:
        """Whether it talks to other ranks in the coming update, which a lost one may cut short."""
        return False

    @property
    def idle_updates(self) -> float:
        """For how many updates it can do with `before_update` and `after_update` alone."""
        return math.inf if self.applied is False else 0

    @classmethod
    def listens_to(cls, event: str) -> bool:
        return getattr(cls, event) is not getattr(Method, event)

    @classmethod
    def _parameter_names(cls) -> list[str]:
        return list(inspect.signature(cls.__init__).parameters)[1:]

    def set_up(self) -> None:
        """Called once, inside `boost`. `context.until_removal()` takes what undoes it."""

    def shared_settings(self) -> dict[str, Any]:
        """What must be equal on all workers: by default, the constructor's plain arguments."""
        names = self._parameter_names()
        return {
            name: value for name, value in vars(self).items() if name in names and _is_plain(value)
        }

    def meet_workers(self, collectives: Collectives) -> None:
        """The workers are known, and all are set up alike. Every one of them calls this."""

    def prepare(self, dry_run: DryRun) -> None:
        """An input is known. It comes again after a load, and when the model or its batches change.

        All ranks get it at the same point.
        """

    def begin_update(self, dry_run: DryRun) -> None:
        """The first training pass of an update is about to begin, on all ranks."""

    def frozen_parameters(self) -> Sequence[nn.Parameter]:
        """With `freezes`: the parameters that the coming update must leave alone."""
        return ()

    def before_forward(self, call: Call) -> None:
        """Training passes only: evaluation runs the model as the user wrote it."""

    def after_forward(self, call: Call) -> None:
        """In reverse order, so that methods nest."""

    def before_evaluation(self, inputs: Inputs) -> None:
        """The loop calls the model in evaluation mode. The pass cannot be changed."""

    def may_have_caused(self, error: Exception) -> bool:
        """If so, the failed pass is done again without it, and it steps back if that works."""
        return False

    def after_backward(self, backward: Backward) -> None:
        """For a method with `watches_forward`. With several passes in one loss, once for each."""

    def after_abandoned_pass(self) -> None:
        """A training pass got no whole backward pass, perhaps through an error in the loop."""

    def run_closure(self, closure: Callable[[], Any]) -> Any:
        """With `replaces_optimizer`: compute the loss and the gradients, and return the loss."""
        raise NotImplementedError

    def gradients_ready(self, update: Update) -> None:
        """Gradients are unscaled, less the frozen ones, and after accumulation also averaged."""

    def before_update(self, update: Update, optimizer: Optimizer) -> None:
        """The innermost optimizer is about to act. A wrapper such as LARS has had its turn."""

    def after_update(self) -> None:
        """The weights have changed, and `context.updates` counts it."""

    def end_update(self, times: StepTimes | None) -> None:
        """The update's passes are over. On a GPU, `times` needs `needs_times`."""

    def has_partial_update(self) -> bool:
        """Whether `Run.flush` has something to apply."""
        return False

    def unfinished(self) -> str | None:
        """For the report: what is amiss if the run stops now, as words that follow "it ends"."""
        return None

    def before_save(self) -> None:
        """The state is about to be read, perhaps on this rank alone."""

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain Python values only, so that `weights_only=True` loads it."""
        return {}

    def check_state(self, state: dict[str, Any]) -> None:
        """Raise if `state` does not fit. Nothing has been loaded yet."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Must not fail on a state that passed `check_state`."""

    def report_applied(self, detail: str) -> None:
        self.applied, self.detail = True, detail

    def report_skipped(self, reason: str) -> None:
        """For a method that was asked for and cannot act: warns, and notes it in the report."""
        if (self.applied, self.detail) != (False, reason):
            warn(f"{self.name} does nothing: {reason}.")
        self.applied, self.detail = False, reason

    def stand_aside(self, reason: str) -> None:
        """Stop acting, until `prepare` finds otherwise. It warns unless the choice was sooner's."""
        if self.is_automatic:
            self.applied, self.detail = False, reason
        else:
            self.report_skipped(reason)

    def step_back(self, reason: str) -> None:
        """Stop acting for good."""
        self.failure = reason
        self.stand_aside(reason)
