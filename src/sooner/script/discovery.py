"""Notices optimizers, and boosts each one's model just before its first pass with gradients.

By then the script has loaded its weights, moved the model and wrapped it.
"""

import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from sooner.data.live import note_iterators
from sooner.script.losses import watch_losses
from sooner.script.models import model_around, name_of, note_new_modules, outermost, weights_of
from sooner.script.outcomes import Outcome
from sooner.script.own_optimizers import OwnOptimizers, StandIn
from sooner.script.session import Session
from sooner.script.tiny import PLAIN_UPDATES, could_gain

_NEVER_CALLED = "no module with its weights was called outside compiled code before its first step"
# What these build and run is sooner's own scratch work.
_CORE = tuple(f"sooner.{name}." for name in ("runtime", "autotune", "transforms", "profile"))


@dataclass
class _Postponed:
    outcome: Outcome
    updates: int = 0


class Discovery:
    def __init__(self, session: Session) -> None:
        self.session, self._meter, self._own = session, session.meter, OwnOptimizers()
        # Threads may each train a model of their own.
        self._lock = threading.RLock()
        # The script's own optimizers, by their ids.
        self._seen: set[int] = set()
        # In the order in which they were built.
        self._waiting: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()
        self._is_waiting = self._is_looking = False
        # By the id of the optimizer of a tiny model: what it has done so far, in plain PyTorch.
        self._postponed: dict[int, _Postponed] = {}
        # The ids of modules that have no weight of a waiting optimizer.
        self._unrelated: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._whole_graphs: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._call = nn.Module.__call__

        @functools.wraps(self._call)
        def watched_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if not is_compiling() and self._is_looking and torch.is_grad_enabled():
                self._before_call(module, (*args, *kwargs.values()))
            return self._call(module, *args, **kwargs)

        self._watched_call = watched_call

    def watch(self) -> None:
        for name in ("__init__", "__setstate__"):
            setattr(Optimizer, name, self._noting(getattr(Optimizer, name)))
        register_optimizer_step_post_hook(self._after_step)
        vars(torch)["compile"] = self._noting_whole_graphs(torch.compile)
        watch_losses(self._after_backward)
        note_new_modules()
        note_iterators()

    def expect(self, optimizer: Optimizer) -> None:
        """Looks for the model of one of the script's optimizers."""
        if id(optimizer) in self._seen or not self.session.is_on:
            return
        self.session.check_options()
        with self._lock:
            self._seen.add(id(optimizer))
            weakref.finalize(optimizer, self._forget, id(optimizer)).atexit = False
            self._wait_for_model(optimizer)

    def _forget(self, key: int) -> None:
        self._seen.discard(key)
        self._postponed.pop(key, None)

    def _wait_for_model(self, optimizer: Optimizer) -> None:
        with self._lock:
            self._waiting[id(optimizer)] = optimizer
            self._unrelated.clear()
            self._own.is_looking, weights = False, weights_of(optimizer)
            for stand_in in list(self._own.stand_ins):
                if not weights.isdisjoint(weights_of(stand_in)):
                    self._own.stand_ins.discard(stand_in)
                    self.session.release(stand_in)
            self._is_waiting = True
            if weights:
                self._route_calls()

    def dismiss(self, optimizers: Iterable[Optimizer] | None = None) -> None:
        """Stop looking for their models, or for any."""
        with self._lock:
            for optimizer in list(self._waiting.values() if optimizers is None else optimizers):
                self._waiting.pop(id(optimizer), None)
            self._is_waiting = bool(self._waiting)
            self._route_calls()

    def _route_calls(self) -> None:
        # A forward pre-hook would come too late: torch looks `forward` up before it runs hooks.
        self._is_looking = self._is_waiting or self._own.is_looking
        # Each change costs a sweep of tiny models about a tenth of a trial.
        is_needed = self._is_looking or bool(self._postponed)
        old, new = (self._call, self._watched_call)[:: 1 if is_needed else -1]
        if nn.Module.__call__ is old:
            nn.Module.__call__ = new  # type: ignore[method-assign]

    def _noting(self, build: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(build)
        def noting(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
            build(optimizer, *args, **kwargs)
            if not isinstance(optimizer, StandIn) and not _is_inside_sooner():
                self.expect(optimizer)

        return noting

    def _noting_whole_graphs(self, compile_: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(compile_)
        def noting(model: Any = None, **options: Any) -> Any:
            owner = getattr(model, "__self__", model)
            if options.get("fullgraph") and isinstance(owner, nn.Module):
                self._whole_graphs[id(owner)] = owner
            return compile_(model, **options)

        return noting

    def _before_call(self, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        # A dry run, also one of the script's own call of boost, has stand-ins for the weights.
        if id(module) in self._unrelated or _is_inside_sooner() or _is_traced():
            return
        with self._lock:
            if self._own.is_looking:
                if (stand_in := self._own.stand_in_for(module)) is not None:
                    self._take_up(module, stand_in, inputs)
            elif trainers := self._trainers_of(module):
                model = model_around(module, set().union(*map(weights_of, trainers)))
                trainers = trainers if model is module else self._trainers_of(model)
                earlier = self._postponed.pop(id(trainers[0]), None)
                is_new = earlier is None and len(trainers) == 1 and not self._whole_graphs
                if is_new and self.session.postpones(model, trainers[0], inputs):
                    outcome = self.session.outcome_without_plan(model)
                    self._postponed[id(trainers[0])] = _Postponed(outcome)
                    return self.dismiss(trainers)
                self.dismiss(trainers)
                self._boost(model, outermost(trainers), earlier.outcome if earlier else None)
            else:
                self._unrelated.update({id(inner): inner for inner in module.modules()})
                self.dismiss(())

    def _take_up(self, model: nn.Module, stand_in: StandIn, inputs: tuple[Any, ...]) -> None:
        if not self.session.postpones(model, stand_in, inputs):
            return self._boost(model, [stand_in])
        self._postponed[id(stand_in)] = _Postponed(self.session.outcome_without_plan(model))
        # No run holds it, and it is to count the updates for as long as the model lives.
        weakref.finalize(model, lambda: self._forget(id(stand_in))).atexit = False

    def _trainers_of(self, module: nn.Module) -> list[Optimizer]:
        own = set(module.parameters())
        return [o for o in self._waiting.values() if not own.isdisjoint(weights_of(o))]

    def _boost(
        self, model: nn.Module, optimizers: list[Optimizer], so_far: Outcome | None = None
    ) -> None:
        if self._whole_graphs and any(id(inner) in self._whole_graphs for inner in model.modules()):
            self.session.leave_alone(name_of(model), "the script compiles it with fullgraph=True")
        else:
            self.session.boost(model, optimizers, so_far)

    def _after_backward(self, loss: Tensor) -> None:
        if self._seen:
            self._meter.note_loss(loss)
        elif self.session.is_on and (self._own.stand_ins or not _is_inside_sooner()):
            self._meter.note_loss(loss)
            with self._lock:
                if reason := self._own.after_backward():
                    self.session.note(f"nothing is boosted, since {reason}")
                self._route_calls()

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if is_compiling() or not (id(optimizer) in self._seen or isinstance(optimizer, StandIn)):
            return
        if (postponed := self._postponed.get(id(optimizer))) is not None:
            self.session.journal.count_plain_update(postponed.outcome)
            postponed.updates += 1
            if postponed.updates == PLAIN_UPDATES and self.session.is_on and could_gain(optimizer):
                self._wait_for_model(optimizer)
        elif self._is_waiting and id(optimizer) in self._waiting:
            self.dismiss([optimizer])
            if weights_of(optimizer):
                self.session.leave_alone(type(optimizer).__name__, _NEVER_CALLED)
        self._meter.note_step(optimizer)


def _is_traced() -> bool:
    return bool(torch.jit.is_tracing())  # type: ignore[attr-defined,no-untyped-call]


def _is_inside_sooner() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None and not str(frame.f_globals.get("__name__")).startswith(_CORE):
        frame = frame.f_back
    return frame is not None
