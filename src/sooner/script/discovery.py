"""Notices optimizers, and boosts each one's model just before its first pass with gradients.

By then the script has loaded its weights, moved the model and wrapped it.
"""

import functools
import sys
import traceback
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from sooner.data.live import note_iterators
from sooner.script.models import model_around, name_of, outermost, weights_of
from sooner.script.session import Session

_NEVER_CALLED = "no module with its weights was called outside compiled code before its first step"


class Discovery:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._seen: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        # In the order in which they were built.
        self._waiting: weakref.WeakKeyDictionary[Optimizer, None] = weakref.WeakKeyDictionary()
        # The ids of modules that have no weight of a waiting optimizer.
        self._unrelated: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._whole_graphs: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._call = nn.Module.__call__

        @functools.wraps(self._call)
        def watched_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.is_grad_enabled() and not torch.compiler.is_compiling():
                self._before_call(module)
            return self._call(module, *args, **kwargs)

        self._watched_call = watched_call

    def watch(self) -> None:
        for name in ("__init__", "__setstate__"):
            setattr(Optimizer, name, self._noting(getattr(Optimizer, name)))
        register_optimizer_step_post_hook(self._after_step)
        vars(torch)["compile"] = self._noting_whole_graphs(torch.compile)
        note_iterators()

    def dismiss(self, optimizers: Iterable[Optimizer] | None = None) -> None:
        """Stop looking for their models, or for any."""
        for optimizer in list(self._waiting if optimizers is None else optimizers):
            self._waiting.pop(optimizer, None)
        if not self._waiting:
            self._route_calls(self._watched_call, self._call)

    def _route_calls(self, old: Any, new: Any) -> None:
        # A forward pre-hook would come too late: torch looks `forward` up before it runs hooks.
        if nn.Module.__call__ is old:
            nn.Module.__call__ = new  # type: ignore[method-assign]

    def _noting(self, build: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(build)
        def noting(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
            build(optimizer, *args, **kwargs)
            if optimizer not in self._seen and not _is_inside_sooner():
                self._seen.add(optimizer)
                self._session.check_options()
                self._waiting[optimizer] = None
                self._unrelated.clear()
                if weights_of(optimizer):
                    self._route_calls(self._call, self._watched_call)

        return noting

    def _noting_whole_graphs(self, compile_: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(compile_)
        def noting(model: Any = None, **options: Any) -> Any:
            owner = getattr(model, "__self__", model)
            if options.get("fullgraph") and isinstance(owner, nn.Module):
                self._whole_graphs[id(owner)] = owner
            return compile_(model, **options)

        return noting

    def _before_call(self, module: nn.Module) -> None:
        # A dry run, also one of the script's own call of boost, has stand-ins for the weights.
        if id(module) in self._unrelated or _is_inside_sooner() or _is_traced():
            return
        own = set(module.parameters())
        trainers = [o for o in self._waiting if not own.isdisjoint(weights_of(o))]
        if not trainers:
            self._unrelated.update({id(inner): inner for inner in module.modules()})
            return self.dismiss(())
        model = model_around(module, set().union(*map(weights_of, trainers)))
        own = set(model.parameters())
        trainers = [o for o in self._waiting if not own.isdisjoint(weights_of(o))]
        self.dismiss(trainers)
        if any(id(inner) in self._whole_graphs for inner in model.modules()):
            reason = "the script compiles it with fullgraph=True"
            return self._session.leave_alone(name_of(model), reason)
        return self._session.boost(model, outermost(trainers))

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling() and optimizer in self._waiting:
            self.dismiss([optimizer])
            if weights_of(optimizer):
                self._session.leave_alone(type(optimizer).__name__, _NEVER_CALLED)


def _is_traced() -> bool:
    return bool(torch.jit.is_tracing())  # type: ignore[attr-defined,no-untyped-call]


def _is_inside_sooner() -> bool:
    names = (
        str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(sys._getframe())
    )
    return any(name.startswith("sooner.runtime.") for name in names)
