"""What the runtime tells the tuner, which chooses a run's transforms."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from sooner.profile.trace import Trace
from sooner.runtime.context import Context
from sooner.runtime.dry_run import DryRun
from sooner.runtime.events import Backward
from sooner.runtime.interception import Around
from sooner.runtime.technique import Technique


class Tuning(Protocol):
    # Tables of hooks that were empty when the plan was made. A pass must be watched if one is not.
    hook_tables: list[Any]
    # Set when a transform has stood aside, so that the end of the update must be watched.
    is_stale: bool
    # False once `measure_plain` has found that no replay can stand in for the plain passes.
    has_replay: bool
    # Each is called once, after the first backward pass through a pass that was recorded or traced.
    on_first_backward: list[Callable[[Context, Trace, Backward], None]]

    @property
    def names(self) -> Sequence[str]:
        """Of the transforms that a recorded pass goes without."""

    @property
    def update_has_collectives(self) -> bool:
        """Whether it talks to other ranks in the coming update."""

    @property
    def is_settled(self) -> bool:
        """Whether the plan is made, and no trial is running."""

    @property
    def idle_updates(self) -> float:
        """For how many updates it needs to hear of nothing."""

    @property
    def needs_times(self) -> bool:
        """Whether the coming update's phases are to be timed, even if the host must wait."""

    @property
    def plan(self) -> dict[str, Any]:
        """Each transform's choice, as plain data."""

    def plan_on_example(self, dry_run: DryRun) -> None: ...

    def before_pass(self, dry_run: DryRun, *, may_record: bool) -> Around | None:
        """A pass in training mode begins. Returns what records it, if that is needed."""

    def note_new_hooks(self, *, is_mid_update: bool) -> None: ...

    def begin_update(self, dry_run: DryRun) -> None: ...

    def after_backward(self, backward: Backward) -> None: ...

    def end_update(self) -> None: ...

    def restart(self, *, keeps_choices: bool) -> None:
        """Profiles the model anew at its next pass."""

    def release(self) -> None:
        """The run is over."""

    def measure_plain(self) -> None:
        """Times plain PyTorch on scratch tensors, once for each plan, in about two updates."""

    def gain(self, pass_seconds: float, size: float) -> float | None:
        """The seconds that the plan saves of an update whose passes have this time and size.

        None until `measure_plain` has run. It touches no tensor, so a finalizer may call it.
        """


# Makes the tuner of the transforms among these techniques, if there are any.
MakeTuner = Callable[[Sequence[Technique], Context], Tuning | None]
