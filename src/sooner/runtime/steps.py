"""Fires the events of `optimizer.step()`, whatever closure or `GradScaler` surrounds it."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.optim import Optimizer

from sooner.distributed.reducer import GradientReducer
from sooner.errors import ConfigError
from sooner.hardware.devices import is_capturing
from sooner.optim.fused import Fusion
from sooner.optim.optimizers import innermost, parameters_of, scale_gradients
from sooner.runtime.events import Update
from sooner.runtime.interception import intercept_step
from sooner.runtime.passes import ForwardPasses
from sooner.runtime.pipeline import Pipeline
from sooner.runtime.run_state import RunState


class _NoUpdate(Exception):
    """Ends an optimizer's step from inside its closure."""

    def __init__(self, loss: Any) -> None:
        self.loss = loss


class Steps:
    """Those of one optimizer. `conclude` is called after each that changes the weights."""

    def __init__(
        self,
        run_state: RunState,
        pipeline: Pipeline,
        passes: ForwardPasses,
        reducer: GradientReducer,
        optimizer: Optimizer,
        conclude: Callable[[Optimizer], None],
    ) -> None:
        self._run_state, self._pipeline, self._passes = run_state, pipeline, passes
        self._reducer, self._optimizer, self._conclude = reducer, optimizer, conclude
        is_first = optimizer is run_state.optimizers[0]
        self._methods = [m for m in pipeline.methods if is_first or m.serves_any_optimizer]
        self._updaters = [m for m in self._methods if m.listens_to("before_update")]
        self._update: Update | None = None
        self._fusion = Fusion()
        self._flushing = self.is_running = False
        self._listeners = [m for m in self._methods if m.listens_to("gradients_ready")]
        self._replacement = pipeline.replacement if is_first else None
        self._wrappers = run_state.wrappers
        run_state.cleanup.callback(intercept_step(optimizer, self._around))
        self._inner = innermost(optimizer)
        if self._inner is not optimizer:
            run_state.cleanup.callback(intercept_step(self._inner, self._around_inner))

    def flush(self) -> bool:
        if not self._pipeline.has_partial_update:
            return False
        with ExitStack() as scope:
            # Gradients that no `step` has taken yet are not part of the window.
            for parameter in parameters_of(self._optimizer):
                scope.callback(setattr, parameter, "grad", parameter.grad)
                parameter.grad = None
            scope.callback(setattr, self, "_flushing", False)
            self._flushing = True
            self._optimizer.step()
        return self._run_state.updated

    def _around(
        self, step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        closure = args[0] if args else kwargs.get("closure")
        is_bare = closure is None and not self._flushing
        if is_capturing() or (is_bare and not self._optimizer.state and self._only_creates_state()):
            return step(*args, **kwargs)
        self._run_state.updated, self._run_state.overflows.last = False, None
        self._reducer.note_step()
        if self._replacement is not None:
            return self._replace(closure, self._replacement)
        if is_bare and self._lacks_gradients():
            return step(*args, **kwargs)
        with ExitStack() as scope:
            update = Update(scope, flushing=self._flushing)
            scope.callback(vars(self).update, _update=None, is_running=False)
            self.is_running = True
            if not callable(closure):
                if not self._take_gradients(update):
                    return None
            elif args:
                args = (self._watched(closure, update), *args[1:])
            else:
                kwargs = {**kwargs, "closure": self._watched(closure, update)}
            try:
                result = step(*args, **kwargs)
            except _NoUpdate as stop:
                return stop.loss
        self._conclude(self._optimizer)
        return result

    def _replace(self, closure: Any, method: Any) -> Any:
        """The step of a method that replaces the optimizer. A flush uses the last closure."""
        if not (callable(closure) or self._flushing):
            raise ConfigError(
                f"{method.name} needs the loss, so call optimizer.step(closure), with a closure "
                "that runs the forward and backward pass and returns the loss. That rules out "
                "GradScaler."
            )
        loss = None if self._flushing else method.run_closure(closure)
        with ExitStack() as scope:
            if not self._pass_gradients_on(Update(scope, flushing=self._flushing)):
                return loss
        self._conclude(self._optimizer)
        return loss

    def _around_inner(
        self, step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if self._update is not None:
            self._before_update(self._update, self._inner)
        return step(*args, **kwargs)

    def _watched(self, closure: Callable[[], Any], update: Update) -> Callable[[], Any]:
        """Gradients exist only once the optimizer has run its closure."""

        def watched() -> Any:
            loss = closure()
            if self._update is not None:  # a line search evaluates the closure again
                self._passes.end_step()
            elif not self._take_gradients(update):
                raise _NoUpdate(loss)
            return loss

        return watched

    def _take_gradients(self, update: Update) -> bool:
        """Returns whether the optimizer is to update."""
        if not self._pass_gradients_on(update):
            return False
        self._update = update
        if self._inner is self._optimizer:
            self._before_update(update, self._optimizer)
        return True

    def _pass_gradients_on(self, update: Update) -> bool:
        """Through the methods, until one holds the update back."""
        optimizer, backward = self._optimizer, self._passes.backward
        update.batches, update.loss = tuple(backward.batches), backward.loss
        if not update.flushing:
            self._passes.end_step()
            for check in tuple(self._wrappers.on_gradients):
                check(update)
            if update.held:
                return False
            # A fused optimizer is handed scaled gradients, and is called on overflow too.
            found_inf = getattr(optimizer, "found_inf", None)
            if found_inf is not None and self._may_leave_overflow_to_kernel():
                self._run_state.overflows.note(found_inf)
                return True
            if found_inf is not None and found_inf.item():
                return False
            # DDP and `zero_grad(set_to_none=False)` leave zeros, on which momentum would act.
            for parameter in self._pipeline.frozen_parameters() if self._pipeline.freezers else ():
                parameter.grad = None
        if self._methods and not self._passes.idle_updates:
            with torch.no_grad():
                scale = getattr(optimizer, "grad_scale", None)
                if scale is not None:
                    scale_gradients(parameters_of(optimizer), scale.reciprocal())
                    vars(optimizer)["grad_scale"] = None
                for method in self._listeners:
                    method.gradients_ready(update)
                    if update.held:
                        self._passes.stopwatch.end("optimizer")
                        return False
                    if update.needs_averaging:
                        update.needs_averaging = False
                        self._reducer.average_window()
        return True

    def _may_leave_overflow_to_kernel(self) -> bool:
        """Reading the flag would make the host wait for the device at every step."""
        optimizer = self._optimizer
        if self._run_state.optimizers != [optimizer] or optimizer is not self._inner:
            return False
        # If its first step overflows, fused SGD keeps buffers that it has never filled.
        has_begun = self._run_state.keeper.budget.updates > 0
        return has_begun and not any(method.needs_gradients for method in self._methods)

    def _before_update(self, update: Update, optimizer: Optimizer) -> None:
        if not self._pipeline.techniques:
            return
        fused_by_user = [group for group in optimizer.param_groups if group.get("fused")]
        if self._updaters:
            with torch.no_grad():
                for method in self._updaters:
                    method.before_update(update, optimizer)
        for prepare in self._wrappers.on_step:
            prepare(update, optimizer)
        for group in fused_by_user:
            self._fusion.make_fit(optimizer, group)

    def _lacks_gradients(self) -> bool:
        """No backward pass has run, as opposed to one that reached frozen parameters alone."""
        for group in self._optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    return False
        return not self._pipeline.frozen_parameters()

    def _only_creates_state(self) -> bool:
        """Distributed Checkpoint steps a fresh optimizer once, with zero rates and gradients.

        That is no update, and it must reach every parameter, or no momentum is loaded.
        """
        optimizer = self._optimizer
        if any(group.get("lr") != 0 for group in optimizer.param_groups):
            return False
        return not any(p.grad.any() for p in parameters_of(optimizer) if p.grad is not None)
