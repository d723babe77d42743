"""Tells training passes from other calls of the model, and fires their events."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from sooner._torch_private import active_ddp, is_being_transformed
from sooner._versions import is_exporting
from sooner.distributed.reducer import GradientReducer
from sooner.errors import warn
from sooner.profile.sandbox import Inputs
from sooner.runtime.backward import BackwardPasses
from sooner.runtime.boundary import Pass, eager_events
from sooner.runtime.dry_run import DryRun
from sooner.runtime.entry_points import EntryPointSearch
from sooner.runtime.events import Call, EntryPoint
from sooner.runtime.interception import intercept_method
from sooner.runtime.method import Stage
from sooner.runtime.one_pass import PlainPass, TrainingPass
from sooner.runtime.pipeline import Pipeline
from sooner.runtime.planner import Planner
from sooner.runtime.run_state import RunState
from sooner.runtime.sharding import BeforeGathering
from sooner.runtime.stopwatch import Stopwatch
from sooner.runtime.wrappers import Kind, in_backward

_NEVER_CALLED = "the loop never called the model, one of its methods or one of its children"
# While no method needs the passes, one update in 17 is watched: enough to time the run and to see
# it change. The period is prime, so that it does not fall in step with the loop's own.
IDLE_UPDATES = 16


class ForwardPasses:
    def __init__(
        self,
        run_state: RunState,
        pipeline: Pipeline,
        reducer: GradientReducer,
        notice_wrapper: Callable[[], None],
    ) -> None:
        self._run_state, self._pipeline, self._reducer = run_state, pipeline, reducer
        self._wrappers, self._notice_wrapper = run_state.wrappers, notice_wrapper
        self.stopwatch, self.planner = Stopwatch(), Planner(run_state, pipeline)
        self.backward = BackwardPasses(pipeline, self.stopwatch, is_sharded=run_state.is_sharded)
        # The model's mode in each pass with gradients since the last `optimizer.step()`.
        self._saw_train_mode = self._saw_eval_mode = False
        self._has_seen_pass = self._has_begun_update = self._has_gathered = False
        self._search: EntryPointSearch | None = None
        # How many updates, from the present one on, go unwatched.
        self.idle_updates = 0

    def hook(self, model: nn.Module) -> EntryPoint:
        cleanup = self._run_state.cleanup
        cleanup.callback(self._pipeline.frozen.release)
        entry = self._add_entry_point(model, "forward")
        if self._run_state.is_sharded and self._pipeline.watchers:
            self._sharding = BeforeGathering(model, functools.partial(self._before_gather, entry))
            cleanup.callback(self._sharding.remove)
        elif self._pipeline.watchers:
            self._search = EntryPointSearch(model, self._wrappers, cleanup)
        return entry

    def _add_entry_point(self, owner: nn.Module, name: str) -> EntryPoint:
        cleanup = self._run_state.cleanup
        if owner is not self._run_state.model:
            cleanup.callback(self._wrappers.reserve(owner))
        entry = EntryPoint(owner, getattr(owner, name))
        watched = eager_events(
            functools.partial(self._begin, entry),
            lambda: self.idle_updates > 0 and active_ddp() is None,
            functools.partial(self._let_through, owner),
        )
        around = watched if self._pipeline.watchers else self._only_note
        cleanup.callback(intercept_method(owner, name, around))
        return entry

    def restart(self) -> None:
        """After a load, or with other ranks."""
        self._pipeline.frozen.release()
        self.planner.reset()
        self._has_begun_update = False
        self._wake()

    def _wake(self) -> None:
        if self.idle_updates:
            self.idle_updates = 0
            self.stopwatch.restart()

    def end_step(self) -> None:
        """The gradients for a call of `optimizer.step()` are complete."""
        self._pipeline.frozen.release()
        self.stopwatch.end("backward")
        if self._saw_train_mode or self._saw_eval_mode:
            self._run_state.trains_in_eval, self._has_seen_pass = not self._saw_train_mode, True
        self._saw_train_mode = self._saw_eval_mode = False
        if self._search is not None:
            self._take_up_entry_points(self._search)

    def end_update(self) -> None:
        if self.idle_updates > 1:
            self.idle_updates -= 1
        elif self.idle_updates:
            self._wake()
        else:
            self._end_watched_update()

    def _end_watched_update(self) -> None:
        times = self.stopwatch.end_update()
        if times is not None:
            self._run_state.recent_steps.append(times)
        self.planner.note_backward(self.backward.batches)
        self.backward.end_update()
        self._has_begun_update, self._wrappers.left_out = False, ()
        for method in self._pipeline.listeners:
            method.end_update(times)
        self.stopwatch.end("overhead")
        run_state = self._run_state
        is_alone = run_state.ranks.collectives is None and not run_state.is_sharded
        if is_alone and self.planner.is_steady and not run_state.is_compiled_by_user:
            asked = (method.idle_updates for method in self._pipeline.listeners)
            self.idle_updates = int(max(0, min(IDLE_UPDATES, *asked)))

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
            m for m in self._pipeline.methods if m.watches_forward and m.stage != Stage.GRADIENTS
        ]
        for method in (method for method in idle if method.applied is None):
            method.applied, method.detail = False, _NEVER_CALLED
        if idle:
            warn(
                f"optimizer.step() ran, but {_NEVER_CALLED}, so {', '.join(m.name for m in idle)} "
                "cannot speed it up. Pass boost the module that your loop calls."
            )

    def _note(self, owner: nn.Module) -> bool:
        """Record a pass with gradients, and say whether it is a training pass."""
        self._saw_train_mode |= owner.training
        self._saw_eval_mode |= not owner.training
        training = owner.training or self._run_state.trains_in_eval
        if training:
            # GradScaler skips `step` altogether on overflow, so `updated` is cleared here.
            self._run_state.updated = False
        return training

    def _only_note(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        is_eager = not (torch.compiler.is_compiling() or is_exporting())
        if torch.is_grad_enabled() and self._note(self._run_state.network) and is_eager:
            self._notice_wrapper()
            self._reducer.take_charge()
            self.stopwatch.end("data")
        return forward(*args, **kwargs)

    def _let_through(
        self, owner: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        wrappers = self._wrappers
        if wrappers.kind is not None:
            return forward(*args, **kwargs)
        if self._search is not None:
            self._search.note_pass()
        if torch.is_grad_enabled():
            self._note(owner)
        try:
            wrappers.kind = Kind.PLAIN
            return forward(*args, **kwargs)
        finally:
            wrappers.kind = None

    def _begin(self, entry: EntryPoint, args: Any, kwargs: Any, is_compiled: bool) -> Pass | None:
        run_state, wrappers, inputs = self._run_state, self._wrappers, Inputs(args, kwargs)
        if wrappers.kind is not None:
            return None  # the model calls itself; the outer call has set everything up
        self._wake()
        if self._search is not None:
            self._search.note_pass()
        if in_backward() and wrappers.recomputes_training:
            watchers = self._pipeline.watchers
            return TrainingPass(
                run_state.network, wrappers, watchers, entry, inputs, recomputing=True
            )
        if in_backward() or is_being_transformed():
            return PlainPass(wrappers, entry, inputs)
        run_state.is_compiled_by_user |= is_compiled
        if torch.is_grad_enabled():
            wrappers.recomputes_training = self._note(entry.owner) or self.backward.is_awaited
            if entry.owner.training or run_state.trains_in_eval:
                return self._begin_training(self.planner.dry_run(entry, inputs))
        elif entry.owner.training:
            return self._begin_without_gradients(entry, inputs)
        for method in self._pipeline.watchers:
            method.before_evaluation(inputs)
        return PlainPass(wrappers, entry, inputs)

    def _begin_without_gradients(self, entry: EntryPoint, inputs: Inputs) -> Pass:
        run_state = self._run_state
        if not run_state.is_sharded and self.planner.has_seen_nothing:
            with torch.inference_mode(False):
                self.planner.plan_without_gradients(self.planner.dry_run(entry, inputs))
        methods = [method for method in self._pipeline.watchers if method.acts_without_gradients]
        return TrainingPass(
            run_state.network, self._wrappers, methods, entry, inputs, kind=Kind.WITHOUT_GRADIENTS
        )

    def _begin_training(self, dry_run: DryRun) -> Pass:
        pipeline, is_sharded = self._pipeline, self._run_state.is_sharded
        is_plan_late = False
        if not is_sharded:
            pipeline.frozen.restore_flags()
            self._notice_wrapper()
            is_plan_late = self._get_ready(dry_run)
            pipeline.frozen.choose(
                pipeline.frozen_parameters(), gives_zeros=pipeline.freezes_unasked
            )
        return TrainingPass(
            *(dry_run.model, self._wrappers, pipeline.watchers, dry_run.entry, dry_run.inputs),
            opening=(lambda call: None) if is_sharded else pipeline.frozen.before_forward,
            closing=functools.partial(self._finish, dry_run, is_plan_late),
        )

    def _get_ready(self, dry_run: DryRun) -> bool:
        """Returns whether the plan must wait for the end of the pass."""
        ranks, watchers = self._run_state.ranks, self._pipeline.watchers
        self.stopwatch.end("data")
        if self.backward.take_abandoned():
            for method in watchers:
                method.after_abandoned_pass()
        begins_update = not self._has_begun_update and not ranks.bypasses_wrapper
        is_due = self.planner.is_due(dry_run, begins_update=begins_update)
        # If the batch itself is at fault, the real pass raises and a later one is planned on.
        is_plan_late = is_due and not ranks.share_this_pass and dry_run.trace is None
        if is_due and not is_plan_late:
            self.planner.plan(dry_run)
        if begins_update:
            for method in watchers:
                method.begin_update(dry_run)
            self._has_begun_update = True
            may_wait = any(method.needs_times for method in self._pipeline.listeners)
            self.stopwatch.begin_update(dry_run.device, may_wait=may_wait)
        self.stopwatch.end("overhead")
        return is_plan_late

    def _before_gather(self, entry: EntryPoint, inputs: Inputs) -> None:
        """Under FSDP2, only here does the model hold the parameters that the optimizer has."""
        trains = entry.owner.training or self._run_state.trains_in_eval
        is_inside = self._wrappers.kind is not None or in_backward()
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
        self.backward.watch(dry_run.entry, dry_run.inputs, dry_run.batch, call.output)
        self.stopwatch.count_batch(dry_run.batch.size)
        self.stopwatch.end("forward")
        if is_plan_late:
            self.planner.plan(dry_run)
