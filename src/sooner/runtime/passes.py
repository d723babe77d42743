"""Fires the events of a forward pass."""

from __future__ import annotations

import functools
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.utils.module_tracker import ModuleTracker

from sooner._torch_private import is_being_transformed
from sooner._versions import is_exporting
from sooner.autotune.probe import Probe
from sooner.autotune.tunable import Tunable
from sooner.autotune.tuning import tune
from sooner.distributed.collectives import is_first_rank
from sooner.errors import warn
from sooner.graph.sandbox import Inputs
from sooner.runtime.boundary import eager_events
from sooner.runtime.frozen import FrozenParameters
from sooner.runtime.interception import Around, intercept_forward, keep_copies_plain
from sooner.runtime.method import STATUS, Call, Method, Stage
from sooner.runtime.sharding import BeforeGathering
from sooner.runtime.support import refuse_late_sharding

if TYPE_CHECKING:
    from sooner.runtime.core import Runtime

logger = logging.getLogger("sooner")
_backward_tracker = ModuleTracker()


def _through(around: Around, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return around(forward, args, kwargs)


class ForwardPasses:
    def __init__(self, engine: Runtime) -> None:
        self._engine = engine
        self.frozen = FrozenParameters()
        # Set once a loop is seen to train a model that it keeps in evaluation mode.
        self.trains_in_eval = False
        # Inside the model's forward: whether it is a training pass. Outside: None.
        self._inside: bool | None = None
        # The model's mode in each pass with gradients since the last `optimizer.step()`.
        self._saw_train_mode = self._saw_eval_mode = False
        self._ever_seen = self._prepared = self._has_gathered = False
        self._failed_probe: Probe | None = None
        self._watchers: list[Method] = []
        # What `intercept` would wrap around the model itself, whose pass has already begun.
        self._root_layers: list[Around] = []

    def hook(self, model: nn.Module) -> None:
        self._model, self._forward = model, model.forward
        self._watchers = [m for m in self._engine.methods if m.watches_forward]
        around = eager_events(self._begin, self._finish) if self._watchers else self._only_note
        self._engine.cleanup.callback(self.frozen.release)
        self._engine.cleanup.callback(intercept_forward(model, around))
        self._engine.cleanup.callback(keep_copies_plain(model, self.frozen.thaw_copies))
        if self._engine.is_sharded and self._watchers:
            self._sharding = BeforeGathering(model, self._before_gathering)
            self._engine.cleanup.callback(self._sharding.remove)

    def restart(self, *, trains_in_eval: bool) -> None:
        self.trains_in_eval, self._prepared = trains_in_eval, False
        self.frozen.release()

    @property
    def seen_since_step(self) -> bool:
        return self._saw_train_mode or self._saw_eval_mode

    def finish_step(self) -> None:
        self.frozen.release()
        if self.seen_since_step:
            self.trains_in_eval = not self._saw_train_mode
        elif not self._ever_seen:
            self._warn_of_idle_methods()
        self._ever_seen = True
        self._saw_train_mode = self._saw_eval_mode = False

    def _warn_of_idle_methods(self) -> None:
        # Methods that act on gradients get by without a pass.
        if idle := [m.name for m in self._watchers if m.stage != Stage.GRADIENTS]:
            warn(
                "optimizer.step() ran, but the boosted model was never called, so "
                f"{', '.join(idle)} cannot speed it up. Pass boost the module that your loop calls."
            )

    def intercept(self, module: nn.Module, around: Around) -> Callable[[], None]:
        """Route one module's training passes through `around`. Returns what undoes it."""
        if module is self._model:
            self._root_layers.append(around)
            return functools.partial(self._root_layers.remove, around)

        def when_training(
            forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
        ) -> Any:
            if self._in_training():
                return around(forward, args, kwargs)
            return forward(*args, **kwargs)

        return intercept_forward(module, when_training)

    def _in_training(self) -> bool:
        """True in a training pass of the whole model, and when checkpointing repeats a part."""
        if self._inside is not None:
            return self._inside
        if torch.compiler.is_compiling():
            return False
        return _backward_tracker.is_bw and self._awaits_step()

    def prepare(self, probe: Probe) -> None:
        if probe.trace is not None:
            self.frozen.learn(probe.trace)
        for method in self._watchers:
            method.prepare(probe)
        tune(self._watchers, probe)
        for method in self._engine.methods if is_first_rank() else ():
            logger.info("%s %s: %s", STATUS[method.applied], method.name, method.detail)

    def probe(self, forward: Callable[..., Any], inputs: Inputs) -> Probe:
        return Probe(self._model, forward, inputs, self._engine.workers.agree, self._rehearse)

    @contextmanager
    def _rehearse(self, call: Call, methods: Sequence[Method]) -> Iterator[Any]:
        """Yields the output of a probe's pass, with only `methods` at work.

        The backward pass belongs inside the block, since checkpointing repeats parts of the pass.
        """
        call.rehearsing = True
        with ExitStack() as scope:
            self._enter(scope, True)
            with call.scope:
                self._before_forward(call, methods)
                call.output = call.function(*call.args, **call.kwargs)
                for method in reversed(methods):
                    method.after_forward(call)
            yield call.output

    def _awaits_step(self) -> bool:
        return self._saw_train_mode or (self._saw_eval_mode and self.trains_in_eval)

    def _note(self) -> bool:
        """Record a pass of the model, and say whether it is a training pass."""
        if not torch.is_grad_enabled():
            return False
        if self._model.training:
            self._saw_train_mode = True
        else:
            self._saw_eval_mode = True
        training = self._model.training or self.trains_in_eval
        if training:
            # GradScaler skips `step` altogether on overflow, so `updated` is cleared here.
            self._engine.updated = False
        return training

    def _only_note(
        self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if not is_exporting() and self._note() and not torch.compiler.is_compiling():
            self._engine.workers.notice_wrapper()
            self._engine.exchange.take_charge()
        return forward(*args, **kwargs)

    def _enter(self, scope: ExitStack, training: bool) -> None:
        scope.callback(setattr, self, "_inside", self._inside)
        self._inside = training

    def _begin(self, call: Call) -> bool:
        if self._inside is not None:
            return False  # the model calls itself; the outer call has set everything up
        call.recomputing = _backward_tracker.is_bw
        if call.recomputing:
            training = self._awaits_step()
        else:
            training = not is_being_transformed() and self._note()
        self._enter(call.scope, False)
        if not training:
            return False
        engine = self._engine
        if not call.recomputing and not engine.is_sharded:
            engine.workers.notice_wrapper()
            if not self._prepared:
                self._prepare_on(call)
            self.frozen.clear_flags(engine.frozen_parameters())
        self._inside = True
        if not call.recomputing:
            self.frozen.before_forward(call)
        self._before_forward(call, self._watchers)
        return True

    def _before_forward(self, call: Call, methods: Sequence[Method]) -> None:
        for around in self._root_layers:
            call.function = functools.partial(_through, around, call.function)
        for method in methods:
            method.before_forward(call)

    def decide_anew(self) -> None:
        """What a worker decided alone, in a pass before DDP wrapped the model, does not count."""
        self._prepared = False
        for method in self._watchers:
            if isinstance(method, Tunable):
                method.reopen()

    def _before_gathering(self, inputs: Inputs) -> None:
        """Under FSDP2, only here does the model hold the parameters that the optimizer has."""
        trains = torch.is_grad_enabled() and (self._model.training or self.trains_in_eval)
        if not trains or self._inside is not None or _backward_tracker.is_bw:
            return
        self._sharding.reshard()
        if not self._prepared:
            with ExitStack() as scope, self._sharding.usual_precision():
                self._enter(scope, False)
                self.prepare(self.probe(self._forward, self._sharding.as_fsdp_moves(inputs)))
            self._prepared = True
        # FSDP2 takes the gradients' dtype from the parameters that its first pass trains.
        if self._has_gathered:
            self.frozen.clear_flags(self._engine.frozen_parameters())
        self._has_gathered = True

    def _prepare_on(self, call: Call) -> None:
        refuse_late_sharding(self._model)
        if any(map(is_lazy, itertools.chain(self._model.parameters(), self._model.buffers()))):
            return  # this pass creates the weights; the next one is probed
        probe = self.probe(call.function, Inputs(call.args, call.kwargs))
        # If the batch itself is at fault, the real pass raises and a later one is probed.
        self._failed_probe = probe if probe.trace is None else None
        if self._failed_probe is None:
            self.prepare(probe)
            self._prepared = True

    def _finish(self, call: Call) -> Any:
        for method in reversed(self._watchers):
            method.after_forward(call)
        engine = self._engine
        if not call.recomputing and not engine.is_sharded:
            ddp_averages = not engine.exchange.take_charge() and engine.workers.ddp is not None
            self.frozen.after_forward(call, under_ddp=ddp_averages)
        if self._failed_probe is not None:
            call.scope.close()
            self.prepare(self._failed_probe)
            self._prepared, self._failed_probe = True, None
        return call.output
