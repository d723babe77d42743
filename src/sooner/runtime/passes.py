"""Tells training passes from other calls of the model, and fires their events."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from sooner._torch_private import active_ddp, in_backward, is_being_transformed
from sooner._versions import is_exporting
from sooner.distributed.reducer import GradientReducer
from sooner.errors import warn
from sooner.hardware.devices import is_capturing
from sooner.profile.sandbox import Inputs
from sooner.runtime.backward import BackwardPasses
from sooner.runtime.boundary import Begin, eager_events, run_again
from sooner.runtime.dry_run import DryRun
from sooner.runtime.entry_points import EntryPointSearch
from sooner.runtime.events import Call, EntryPoint
from sooner.runtime.interception import Around, intercept_method
from sooner.runtime.method import ChecksItself, Method, Stage
from sooner.runtime.one_pass import OnePass
from sooner.runtime.pipeline import Pipeline
from sooner.runtime.planner import Planner
from sooner.runtime.run_state import RunState
from sooner.runtime.sharding import BeforeGathering
from sooner.runtime.stopwatch import Stopwatch
from sooner.runtime.tuning import Tuning
from sooner.runtime.validation import Validation
from sooner.runtime.wrappers import Kind

_NEVER_CALLED = "the loop never called the model, one of its methods or one of its children"
# While no method needs the passes, one update in 17 is watched: enough to time the run and to see
# it change. The period is prime, so that it does not fall in step with the loop's own.
IDLE_UPDATES = 16


class ForwardPasses:
    """A watched pass fires the events. A direct one runs the plan's wrappers and nothing else."""

    def __init__(
        self,
        run_state: RunState,
        pipeline: Pipeline,
        tuner: Tuning | None,
        reducer: GradientReducer,
        notice_wrapper: Callable[[], None],
    ) -> None:
        self._run_state, self._pipeline, self._reducer = run_state, pipeline, reducer
        self._wrappers, self._notice_wrapper = run_state.wrappers, notice_wrapper
        self._tuner, self._checkers = tuner, pipeline.methods_that(ChecksItself)
        self.stopwatch, self.planner = Stopwatch(), Planner(run_state, pipeline, tuner)
        self.validation = Validation()
        self.backward = BackwardPasses(
            pipeline, tuner, self.stopwatch, is_sharded=run_state.is_sharded
        )
        # The model's mode in each pass with gradients since the last `optimizer.step()`.
        self._saw_train_mode = self._saw_eval_mode = False
        self._has_seen_pass = self._has_begun_update = self._has_gathered = False
        self._search: EntryPointSearch | None = None
        self._watched_entries: set[EntryPoint] = set()
        # How many updates, from the present one on, go unwatched.
        self.idle_updates = 0

    @property
    def are_watched(self) -> bool:
        return bool(self._pipeline.watchers) or self._tuner is not None

    def hook(self, model: nn.Module) -> EntryPoint:
        cleanup = self._run_state.cleanup
        cleanup.callback(self._pipeline.frozen.release)
        cleanup.callback(self._wrappers.release_switches)
        entry = self._add_entry_point(model, "forward")
        if self._run_state.is_sharded and self.are_watched:
            self._sharding = BeforeGathering(model, functools.partial(self._before_gather, entry))
            cleanup.callback(self._sharding.remove)
        elif self.are_watched:
            self._search = EntryPointSearch(model, self._wrappers, cleanup)
        return entry

    def _add_entry_point(self, owner: nn.Module, name: str) -> EntryPoint:
        cleanup = self._run_state.cleanup
        if owner is not self._run_state.model:
            cleanup.callback(self._wrappers.reserve(owner))
        entry = EntryPoint(owner, name, getattr(owner, name))
        around: Around = self._only_note
        if self.are_watched:
            begin = functools.partial(self._begin, entry)
            is_direct = functools.partial(self._is_direct, entry)
            around = eager_events(begin, is_direct, functools.partial(self._direct, entry, begin))
        cleanup.callback(intercept_method(owner, name, around))
        return entry

    def restart(self) -> None:
        """After a load, or with other ranks."""
        self._pipeline.frozen.release()
        self.planner.reset(keeps_choices=True)
        self._has_begun_update = False
        self._wake()

    def release(self) -> None:
        self._notice_wrapper = lambda: None
        self.planner.release()

    def _wake(self) -> None:
        if self.idle_updates:
            self.idle_updates = 0
            self.stopwatch.restart()

    def end_step(self) -> None:
        """The gradients for a call of `optimizer.step()` are complete."""
        if not self.idle_updates:
            self._pipeline.frozen.release()
            self.stopwatch.end("backward")
        if self._saw_train_mode or self._saw_eval_mode:
            self._run_state.trains_in_eval, self._has_seen_pass = not self._saw_train_mode, True
            if self._run_state.trains_in_eval:  # then its first pass was taken for validation
                self.validation.is_open = False
        self._saw_train_mode = self._saw_eval_mode = False
        if self._search is not None and (self._search.has_found or not self._has_seen_pass):
            self._take_up_entry_points(self._search)

    def end_update(self) -> None:
        try:
            self._end_update()
        finally:
            self._wrappers.release_switches()  # only now, since they speed up a plan's replays too

    def _end_update(self) -> None:
        if self.idle_updates > 1 and not (self._tuner and self._tuner.is_stale):
            self.idle_updates -= 1
        elif self.idle_updates:
            self._wake()
            if self._tuner is not None:
                self._tuner.end_update()
        else:
            self._end_watched_update()

    def _end_watched_update(self) -> None:
        run_state, tuner = self._run_state, self._tuner
        if (times := self.stopwatch.end_update()) is not None:
            run_state.recent_steps.append(times)
        self._has_begun_update = False
        self._wrappers.leave_out(())
        self.planner.note_backward(self.backward.batches)
        self.backward.end_update()
        if tuner is not None:
            tuner.end_update()
        self.stopwatch.end("overhead")
        is_alone = run_state.ranks.collectives is None and not run_state.is_sharded
        if is_alone and self.planner.is_steady and not run_state.is_compiled_by_user:
            asked = [method.idle_updates for method in self._pipeline.methods]
            asked += [tuner.idle_updates] if tuner else []
            self.idle_updates = int(max(0, min([IDLE_UPDATES, *asked])))

    def _take_up_entry_points(self, search: EntryPointSearch) -> None:
        for seen in search.take_found():
            self._wake()
            entry = self._add_entry_point(seen.owner, seen.name)
            self._has_seen_pass = True
            if self._run_state.ranks.collectives is None:
                dry_run = self.planner.dry_run(entry, seen.inputs)
                if self.planner.is_due(dry_run, begins_update=True):
                    self.planner.plan(dry_run)
                self.stopwatch.end("overhead")
        if self._has_seen_pass:
            return
        if not search.is_wide:
            return search.widen()
        self._has_seen_pass = True
        # Methods that act on gradients get by without a pass.
        idle = [
            technique
            for technique in self._pipeline.techniques
            if not isinstance(technique, Method)
            or (technique.watches_forward and technique.stage != Stage.GRADIENTS)
        ]
        for technique in (technique for technique in idle if technique.applied is None):
            technique.applied, technique.detail = False, _NEVER_CALLED
        if idle:
            warn(
                f"optimizer.step() ran, but {_NEVER_CALLED}, so {', '.join(t.name for t in idle)} "
                "cannot speed it up. Pass boost the module that your loop calls."
            )

    def _kind_of_pass(self, owner: nn.Module) -> Kind:
        """It also records a pass with gradients, from which the loop's mode is learnt."""
        if not (owner.training or (self._run_state.trains_in_eval and torch.is_grad_enabled())):
            self.validation.note_pass()
        if not torch.is_grad_enabled():
            return Kind.WITHOUT_GRADIENTS if owner.training else Kind.EVALUATION
        self._saw_train_mode |= owner.training
        self._saw_eval_mode |= not owner.training
        if not (owner.training or self._run_state.trains_in_eval):
            return Kind.PLAIN
        # GradScaler skips `step` altogether on overflow, so `updated` is cleared here.
        self._run_state.updated = False
        if self.validation.is_open:
            self.validation.close()
        return Kind.TRAINING

    def _only_note(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        is_eager = not (torch.compiler.is_compiling() or is_exporting())
        if self._kind_of_pass(self._run_state.network) == Kind.TRAINING and is_eager:
            self._notice_wrapper()
            self._reducer.take_charge()
            self.stopwatch.end("data")
        return forward(*args, **kwargs)

    def _is_direct(self, entry: EntryPoint) -> bool:
        if not self.idle_updates or entry not in self._watched_entries:
            return False
        has_new_hooks = self._tuner is not None and any(self._tuner.hook_tables)
        is_unusual = active_ddp() or in_backward() or is_being_transformed() or is_capturing()
        return not (has_new_hooks or is_unusual)

    def _direct(
        self, entry: EntryPoint, begin: Begin, forward: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        wrappers = self._wrappers
        if wrappers.running.kind is not None:
            return forward(*args, **kwargs)
        if self._search is not None:
            self._search.note_pass()
        kind = self._kind_of_pass(entry.owner)
        if wrappers.on_pass:
            wrappers.announce(kind, Inputs(args, kwargs))
        if kind == Kind.TRAINING:
            wrappers.recomputes_training = True
            wrappers.hold_switches()
        else:
            self._leave_training(kind)
        try:
            wrappers.running.kind = int(kind)
            output = wrappers.around_entry(entry.owner, forward, kind)(*args, **kwargs)
        except Exception as failure:
            error = failure
        else:
            for listener in wrappers.on_output if kind == Kind.TRAINING else ():
                listener(output)
            return output
        finally:
            wrappers.running.kind = None
        try:
            return run_again(begin, forward, args, kwargs, error)
        finally:
            del error  # it leads to this frame, and would keep the batch alive

    def _leave_training(self, kind: Kind) -> None:
        """For a pass of another kind. A training pass that awaits its backward pass goes first."""
        if kind == Kind.PLAIN:
            is_awaited = self._saw_train_mode if self.idle_updates else self.backward.is_awaited
            self._wrappers.recomputes_training = is_awaited
        elif kind == Kind.EVALUATION:
            self._wrappers.release_switches()

    def _begin(
        self, entry: EntryPoint, args: Any, kwargs: Any, is_compiled: bool
    ) -> OnePass | None:
        run_state, wrappers, pipeline = self._run_state, self._wrappers, self._pipeline
        if wrappers.running.kind is not None:
            return None  # the model calls itself; the outer call has set everything up
        inputs = Inputs(args, kwargs)
        if self._search is not None:
            self._search.note_pass()
        if is_capturing():
            wrappers.recomputes_training = False
            warn("the loop captures a CUDA graph of its own, whose replays run as plain PyTorch.")
            return OnePass(wrappers, entry, inputs, Kind.PLAIN)
        if in_backward() and wrappers.recomputes_training:
            methods = pipeline.watchers
            return OnePass(wrappers, entry, inputs, Kind.TRAINING, (), methods, recomputing=True)
        if in_backward() or is_being_transformed():
            return OnePass(wrappers, entry, inputs, Kind.PLAIN)
        self._wake()
        self._watched_entries.add(entry)
        run_state.is_compiled_by_user |= is_compiled
        if self._tuner is not None and any(self._tuner.hook_tables):
            self._tuner.note_new_hooks(is_mid_update=self._saw_train_mode)
        kind, dry_run = self._kind_of_pass(entry.owner), self.planner.dry_run(entry, inputs)
        if kind == Kind.TRAINING:
            return self._begin_training(dry_run)
        self._leave_training(kind)
        if kind == Kind.WITHOUT_GRADIENTS and self._tuner is not None and not run_state.is_sharded:
            self._tuner.before_pass(dry_run, may_record=False)
        wrappers.announce(kind, inputs)
        return OnePass(wrappers, entry, inputs, kind, pipeline.suspects)

    def _begin_training(self, dry_run: DryRun) -> OnePass:
        pipeline, wrappers, is_sharded = self._pipeline, self._wrappers, self._run_state.is_sharded
        is_plan_late, recorder = False, None
        if not is_sharded:
            pipeline.frozen.restore_flags()
            self._notice_wrapper()
            wrappers.hold_switches()  # for a dry run too
            is_plan_late, recorder = self._get_ready(dry_run)
            pipeline.frozen.choose(
                pipeline.frozen_parameters(), gives_zeros=pipeline.freezes_unasked
            )
        wrappers.announce(Kind.TRAINING, dry_run.inputs)
        wrappers.recomputes_training = True
        wrappers.hold_switches()
        return OnePass(
            *(wrappers, dry_run.entry, dry_run.inputs, Kind.TRAINING),
            *(pipeline.suspects, pipeline.watchers),
            opening=(lambda call: None) if is_sharded else pipeline.frozen.before_forward,
            closing=functools.partial(self._finish, dry_run, is_plan_late),
            recorder=recorder,
        )

    def _get_ready(self, dry_run: DryRun) -> tuple[bool, Around | None]:
        """Returns whether the methods' plan must wait for the end of the pass, and its recorder."""
        run_state, tuner = self._run_state, self._tuner
        self.stopwatch.end("data")
        self.backward.forget_abandoned()
        begins_update = not self._has_begun_update and not run_state.ranks.bypasses_wrapper
        is_due = self.planner.is_due(dry_run, begins_update=begins_update)
        is_plan_late = is_due and self.planner.must_wait(dry_run)
        if is_due and not is_plan_late:
            self.planner.plan(dry_run)
        # Checkpointing must repeat an earlier pass as it was done, with the plan at work.
        is_plain = bool(tuner and self._wrappers.left_out.issuperset(tuner.names))
        may_record = not run_state.is_sharded and (is_plain or not self.backward.is_awaited)
        recorder = tuner.before_pass(dry_run, may_record=may_record) if tuner else None
        if begins_update:
            for listener in (*self._checkers, *filter(None, [tuner])):
                listener.begin_update(dry_run)
            self._has_begun_update = True
            self.stopwatch.begin_update(dry_run.device, may_wait=bool(tuner and tuner.needs_times))
        self.stopwatch.end("overhead")
        return is_plan_late, recorder

    def _before_gather(self, entry: EntryPoint, inputs: Inputs) -> None:
        """Under FSDP2, only here does the model hold the parameters that the optimizer has."""
        trains = entry.owner.training or self._run_state.trains_in_eval
        is_inside = self._wrappers.running.kind is not None or in_backward()
        if is_inside or not (trains and torch.is_grad_enabled()):
            return
        frozen = self._pipeline.frozen
        self._sharding.reshard()
        frozen.restore_flags()
        with self._sharding.usual_precision():
            self._get_ready(self.planner.dry_run(entry, self._sharding.as_fsdp_moves(inputs)))
        # FSDP2 takes the gradients' dtype from the parameters that its first pass trains.
        if self._has_gathered:
            frozen.choose(self._pipeline.frozen_parameters(), gives_zeros=False)
            frozen.clear_flags()
        self._has_gathered = True

    def _finish(self, dry_run: DryRun, is_plan_late: bool, call: Call) -> None:
        if not self._run_state.is_sharded:
            has_ddp = self._run_state.ranks.ddp is not None
            ddp_averages = not self._reducer.take_charge() and has_ddp
            self._pipeline.frozen.after_forward(call, under_ddp=ddp_averages)
        self.backward.watch(dry_run.inputs, dry_run.batch, call.output)
        for listener in self._wrappers.on_output:
            listener(call.output)
        self.stopwatch.count_batch(dry_run.batch.size)
        self.stopwatch.end("forward")
        if is_plan_late:
            self.planner.plan(dry_run)
