"""Makes the plan: one choice for each transform, from one profile."""

import contextlib
import dataclasses
import functools
import hashlib
import operator
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from sooner.autotune.compile_search import CompileSearch
from sooner.autotune.gain import plain_pass_seconds
from sooner.errors import summarize
from sooner.hardware.devices import device_name
from sooner.profile.hooks import HookWatch
from sooner.profile.output_gradients import OutputGradients
from sooner.profile.profile import Profile
from sooner.profile.pytree import map_tensors
from sooner.profile.recorder import Recorder
from sooner.profile.sandbox import Inputs
from sooner.profile.trace import Trace
from sooner.runtime.boundary import outside_compiler
from sooner.runtime.context import Context
from sooner.runtime.dry_run import DryRun
from sooner.runtime.events import Backward, EntryPoint
from sooner.runtime.interception import Around
from sooner.runtime.planner import OTHER_SIZE, has_lazy_tensors, log_decisions
from sooner.runtime.technique import Technique
from sooner.shards import can_gather, whole
from sooner.transforms.base import PINNED, Choice, Transform
from sooner.transforms.compilation import Compile

# After a plan: for so many updates any error may be a transform's, and so many are timed.
_NEW_UPDATES, _TIMED_UPDATES = 2, 10
_MOST_RETRIES = 3
# A review costs about one update. The periods are prime, so that one seldom meets a checkpoint.
REVIEW_ON_CPU, REVIEW_ON_GPU = 211, 601


class Tuner:
    """The loop's first update runs plain and is recorded, and the plan is made when it ends.

    Pins and a checkpoint's choices must act at once, so for them a private copy is traced.
    """

    def __init__(self, transforms: Sequence[Transform], context: Context) -> None:
        self._transforms, self._context = transforms, context
        self._hooks = HookWatch(context.model)
        self.hook_tables: list[Any] = []
        self.on_first_backward: list[Callable[[Context, Trace, Backward], None]] = []
        for place, transform in enumerate(transforms):
            transform.order = -1 - place
            transform.on_change = functools.partial(self._note_change, place)
        compilers = [transform for transform in transforms if isinstance(transform, Compile)]
        self._search = CompileSearch(compilers[0], context) if compilers else None
        self._forget()

    @classmethod
    def of(cls, techniques: Sequence[Technique], context: Context) -> Self | None:
        transforms = [technique for technique in techniques if isinstance(technique, Transform)]
        return cls(transforms, context) if transforms else None

    def _forget(self) -> None:
        self._traces: dict[EntryPoint, Trace] = {}
        # Of the passes that were traced or recorded: the batches' sizes, and the largest one.
        self._sizes: dict[EntryPoint, int] = {}
        self._inputs = Inputs()
        self._recorders: list[Recorder] = []
        self._to_record_again: set[EntryPoint] = set()
        self._gradients = OutputGradients()
        self._profile: Profile | None = None
        self._failure, self._creates_graph = "", False
        # The place of the first transform that must choose again.
        self._stale_from, self.is_stale = len(self._transforms), False
        self._has_new_traces = False
        # Updates since the last plan, and updates that all ranks have begun since the last restart.
        self._age = self._begun = self._retries = 0
        # What is saved outside the passes, and a plain pass's seconds for each unit of its size.
        self._plain: tuple[float, float | None] | None = None
        self.has_replay = True
        self._period = REVIEW_ON_CPU

    def restart(self, *, keeps_choices: bool) -> None:
        self._forget()
        for transform in self._transforms:
            transform.resumed = transform.resumed if keeps_choices else None
            transform.reopen()
        if self._search is not None:
            self._search.stop()

    @property
    def names(self) -> Sequence[str]:
        return [t.name for t in self._transforms if t.is_automatic and not t.starts_early]

    @property
    def plan(self) -> dict[str, Any]:
        decided = (t for t in self._transforms if t.applied is not None)
        return {t.name: dataclasses.asdict(t.choice) for t in decided}

    @property
    def is_settled(self) -> bool:
        is_planned = self._profile is not None and not self._has_new_traces
        return is_planned and not (self._search and self._search.is_busy)

    @property
    def needs_times(self) -> bool:
        return self._age < _TIMED_UPDATES

    @property
    def update_has_collectives(self) -> bool:
        is_searching = self._search is not None and not self._search.idle_updates
        return self._begun < _NEW_UPDATES or self._is_review_due or is_searching

    @property
    def idle_updates(self) -> float:
        if self._profile is None or self.is_stale or self.needs_times:
            return 0
        until_review = -self._context.updates % self._period
        return min(until_review, self._search.idle_updates if self._search else until_review)

    @property
    def _is_review_due(self) -> bool:
        return self._context.updates % self._period == 0

    def _note_change(self, place: int, *, itself: bool = False) -> None:
        self._mark_stale(place if itself else place + 1)

    def _mark_stale(self, place: int) -> None:
        self._stale_from, self.is_stale = min(self._stale_from, place), True

    def plan_on_example(self, dry_run: DryRun) -> None:
        """The first real pass is still recorded, unless the example is like it."""
        self._note(dry_run, dry_run.own_trace)
        self._make_plan()

    def before_pass(self, dry_run: DryRun, *, may_record: bool) -> Around | None:
        known_size = self._sizes.get(dry_run.entry)
        if known_size is not None and dry_run.entry not in self._to_record_again:
            # The first pass may have been a stray one, such as a check of the shapes.
            is_open = not self._age and self._context.collectives is None
            # After a real update, twice the size may be only a batch of longer texts.
            factor = OTHER_SIZE**2 if self._context.updates else OTHER_SIZE
            if not is_open or dry_run.batch.size < known_size * factor:
                return None
        if has_lazy_tensors(dry_run.model):
            return None
        is_sharded, trains = self._context.is_sharded, torch.is_grad_enabled()
        self._drop_foreign_choices(dry_run)
        is_wanted = any(t.wanted not in (None, t.choices[0]) for t in self._transforms)
        if is_sharded or is_wanted or dry_run.has_run or (trains and not may_record):
            self._note(dry_run, dry_run.own_trace)
            if is_sharded or is_wanted:
                self._make_plan(only_wanted=self._profile is None and not is_sharded)
            if dry_run.own_trace is not None or is_wanted:
                return None
        if not may_record:
            return None
        wrappers = self._context.wrappers
        wrappers.leave_out({*wrappers.left_out, *self.names})
        return outside_compiler(functools.partial(self._record, dry_run))

    def _record(self, dry_run: DryRun, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        recorder = Recorder(dry_run.model)
        output = recorder.record(dry_run.entry.owner, forward, args, kwargs)
        self._recorders.append(recorder)
        self._gradients.watch(output)
        self._note(dry_run, recorder.trace)
        return output

    def _note(self, dry_run: DryRun, trace: Trace | None) -> None:
        if dry_run.batch.size >= max(self._sizes.values(), default=0):
            given = dry_run.inputs.args, dry_run.inputs.kwargs
            self._inputs = Inputs(*map_tensors(_without_graph, given))
        self._sizes[dry_run.entry] = dry_run.batch.size
        self._to_record_again.discard(dry_run.entry)
        if trace is None and self._retries < _MOST_RETRIES and self._context.collectives is None:
            self._retries += 1  # the batch may be at fault, as one that is too large is
            del self._sizes[dry_run.entry]
        self._traces[dry_run.entry] = trace or Trace()
        self._failure = "" if trace is not None else dry_run.failure
        self._has_new_traces = True
        self._mark_stale(0)

    def _basis(self, device: torch.device) -> str:
        self._hooks.look()
        modules = self._context.model.named_modules()
        hooked = [name for name, module in modules if module in self._hooks.hooked]
        return hashlib.sha256(repr((device_name(device), hooked)).encode()).hexdigest()[:16]

    def _drop_foreign_choices(self, dry_run: DryRun) -> None:
        """A checkpoint's choices hold only on the hardware and with the hooks that they had."""
        resumed = [t for t in self._transforms if t.resumed is not None and t.basis is not None]
        basis = self._basis(dry_run.device) if resumed else None
        for transform in (t for t in resumed if t.basis != basis):
            transform.resumed = None
            transform.reopen()

    def note_new_hooks(self, *, is_mid_update: bool) -> None:
        # Checkpointing must repeat an earlier pass as it was done.
        if is_mid_update and self._profile is not None and self._profile.has_checkpoints:
            return
        self._hooks.look()
        self.hook_tables, wrappers = self._hooks.tables, self._context.wrappers
        for place, transform in enumerate(self._transforms):
            if transform.minds_hooks and transform.is_automatic and transform.is_on:
                wrappers.leave_out({*wrappers.left_out, transform.name})
                transform.resumed = None
                self._mark_stale(place)

    def after_backward(self, backward: Backward) -> None:
        while self.on_first_backward and self._traces:
            trace = functools.reduce(operator.or_, self._traces.values())
            self.on_first_backward.pop()(self._context, trace, backward)
        self._creates_graph |= backward.creates_graph
        if backward.creates_graph and self._search is not None:
            self._search.refuse("the loop takes second derivatives, which compiled code lacks")

    def begin_update(self, dry_run: DryRun) -> None:
        self._period = REVIEW_ON_CPU if dry_run.device.type == "cpu" else REVIEW_ON_GPU
        if self._begun < _NEW_UPDATES or self._is_review_due:
            self._agree()
        if self._is_review_due and self._begun:
            with self._whole_weights():
                for transform in self._transforms:
                    if transform.is_on and self._profile is not None:
                        transform.review(self._profile)
        self._begun += 1
        if self._search is not None:
            self._search.begin_update(self._profile, dry_run.batch.size, self._begun)

    def _agree(self) -> None:
        """Ranks choose by themselves. What is off on one goes off on all."""
        own = {t.name: t.detail for t in self._transforms if t.applied is False and not t.is_on}
        for reasons in self._context.gather(own):
            for transform in self._transforms:
                if transform.is_on and transform.name in reasons and transform.name != Compile.name:
                    transform.stand_aside(reasons[transform.name], for_good=True)

    def end_update(self) -> None:
        self._age += 1
        if self._search is not None:
            self._search.end_update()
        if self.is_stale and self._traces:
            self._make_plan()
        elif self._age == _NEW_UPDATES:
            for transform in self._transforms:
                transform.is_new = False

    def _make_plan(self, *, only_wanted: bool = False) -> None:
        if self._has_new_traces or self._profile is None:
            self._profile = self._new_profile()
        profile, first = self._profile, self._stale_from
        basis, profile.hooked = self._basis(profile.device), self._hooks.hooked
        profile.chosen, profile.regions = {}, set()
        for transform in self._transforms[:first]:
            transform.tell(profile)
        is_collective = self._has_new_traces  # under FSDP2, all ranks trace at the same point
        with self._whole_weights() if is_collective else contextlib.nullcontext():
            for transform in self._transforms[first:]:
                if transform.failure is None and not (only_wanted and transform.wanted is None):
                    self._decide(transform, profile)
                    transform.basis, transform.is_new = basis, True
                transform.tell(profile)
        minds = any(t.minds_hooks and t.is_automatic and t.is_on for t in self._transforms)
        self.hook_tables = self._hooks.tables if minds else []
        self._age, self._plain, self.has_replay = 0, None, True
        if not only_wanted or all(t.applied is not None for t in self._transforms):
            self._stale_from, self.is_stale = len(self._transforms), False
            self._has_new_traces = False
            log_decisions(self._transforms[first:])
            if self._search is not None:
                self._search.start(profile)

    def _new_profile(self) -> Profile:
        is_first_record = self._profile is None and bool(self._recorders)
        while self._recorders:
            self._recorders.pop().note_survivors()
        trace = functools.reduce(operator.or_, self._traces.values())
        profile = Profile(self._context.model, trace, self._inputs, self._hooks.hooked)
        is_stray = not self._gradients.end_update() and is_first_record
        if is_stray and self._context.collectives is None:
            # While the loop holds a loss without a backward pass, all its activations look kept.
            kept = (entry for entry, t in self._traces.items() if any(op.is_kept for op in t.ops))
            self._to_record_again = set(kept)
        profile.gradients = next(iter(self._gradients.take()), None)
        profile.creates_graph = self._creates_graph
        profile.weight = None if self._context.is_sharded else Tensor.detach
        return profile

    @contextlib.contextmanager
    def _whole_weights(self) -> Iterator[None]:
        """Under FSDP2, lends the profile gathered weights for its replays. All ranks must enter."""
        model, profile = self._context.model, self._profile
        if profile is None or not (self._context.is_sharded and can_gather(model)):
            yield
            return
        gathered = {parameter: whole(parameter.detach()) for parameter in model.parameters()}
        profile.weight = lambda parameter: gathered[parameter].detach()
        try:
            yield
        finally:
            profile.weight = None

    def _decide(self, transform: Transform, profile: Profile) -> None:
        """A model that a transform cannot make sense of must still train."""
        resumed = transform.resumed
        try:
            if transform.wanted == transform.choices[0]:
                return transform.adopt(resumed or transform.off(PINNED))
            transform.undo.close()
            with torch.inference_mode(False), torch.no_grad():
                choice = transform.choose(profile)
            if choice.value != transform.choices[0]:
                return transform.adopt(_as_given(transform, choice))
            reason = self._failure or choice.detail
        except Exception as error:
            reason = f"it failed ({summarize(error)})"
        transform.stand_aside(reason)

    def release(self) -> None:
        for trace in self._traces.values():
            trace.unlink()
        self._transforms, self._search = [], None

    def measure_plain(self) -> None:
        at_work, profile = [t for t in self._transforms if t.is_on], self._profile
        if self._plain is None and profile is not None:
            saved = sum(transform.saved_seconds() for transform in at_work)
            speeds_up = any(transform.speeds_up_passes for transform in at_work)
            # A replay has one backward pass, whatever derivatives the loop takes.
            seconds = plain_pass_seconds(profile) if speeds_up and not self._creates_graph else None
            self.has_replay = seconds is not None or not speeds_up
            self._plain = saved, seconds and seconds / statistics.fmean(self._sizes.values())

    def gain(self, pass_seconds: float, size: float) -> float | None:
        if self._plain is None:
            is_idle = self._profile is not None and not any(t.is_on for t in self._transforms)
            return 0.0 if is_idle else None
        if not self.has_replay:
            return None
        saved, seconds_for_each = self._plain
        return saved + (0.0 if seconds_for_each is None else seconds_for_each * size - pass_seconds)


def _as_given(transform: Transform, choice: Choice) -> Choice:
    """A resumed run must round as the first one did, so it keeps that one's places."""
    if (resumed := transform.resumed) is not None:
        known = dict(transform.context.model.named_modules()).keys()
        fits = transform.basis is not None and known >= {*resumed.places, *resumed.edges}
        return resumed if fits else dataclasses.replace(choice, detail=resumed.detail)
    if transform.is_automatic:
        return choice
    return dataclasses.replace(choice, detail="; ".join(filter(None, (choice.detail, PINNED))))


def _without_graph(tensor: Tensor) -> Tensor:
    """One that needed a gradient for its own sake still does."""
    return tensor.detach().requires_grad_(tensor.requires_grad and tensor.is_leaf)
