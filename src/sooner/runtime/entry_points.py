"""Finds what a loop trains through when that is not the model's `forward`."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from sooner.profile.pytree import tensors_in
from sooner.profile.sandbox import Inputs
from sooner.runtime.interception import intercept_method
from sooner.runtime.wrappers import Wrappers

# Their models have hundreds of methods, which are watched only when nothing else has shown up.
_FRAMEWORKS = ("torch", "transformers", "peft", "timm", "lightning", "pytorch_lightning")


@dataclass(eq=False)
class MethodCall:
    owner: nn.Module
    name: str
    inputs: Inputs
    outer: "MethodCall | None"
    has_pass_inside: bool = False
    is_backpropagated: bool = False

    @property
    def is_entry_point(self) -> bool:
        outer = self.outer
        while outer is not None and not (outer.is_backpropagated and not outer.has_pass_inside):
            outer = outer.outer
        return outer is None and not self.has_pass_inside


class EntryPointSearch:
    """A method is left alone until a backward pass has gone through what it returned.

    So `fit`, `save` or `update_target` is never taken for a pass, and never given a dry run.
    """

    def __init__(self, model: nn.Module, wrappers: Wrappers, cleanup: ExitStack) -> None:
        self._model, self._wrappers = model, wrappers
        self._watched: dict[tuple[nn.Module, str], Callable[[], None]] = {}
        self._running: MethodCall | None = None
        self._backpropagated: dict[tuple[nn.Module, str], MethodCall] = {}
        self._known: set[tuple[nn.Module, str]] = {(model, "forward")}
        self.is_wide = self.has_found = False
        cleanup.callback(self._stop)
        if type(model).forward is nn.Module.forward:
            self.widen()
        else:
            self._watch(_public_methods(model, with_frameworks=False))

    def widen(self) -> None:
        self.is_wide = True
        self._watch(_public_methods(self._model, with_frameworks=True))
        self._watch((child, "forward") for child in _callable_children(self._model))

    def note_pass(self) -> None:
        """A method that calls a known entry point is no entry point itself."""
        method_call = self._running
        while method_call is not None:
            method_call.has_pass_inside, method_call = True, method_call.outer

    def take_found(self) -> list[MethodCall]:
        """At a step. What is returned is no longer watched."""
        found = [seen for seen in self._backpropagated.values() if seen.is_entry_point]
        self._backpropagated.clear()
        self.has_found = False
        for seen in found:
            self._watched.pop((seen.owner, seen.name))()
        return found

    def _watch(self, places: Iterator[tuple[nn.Module, str]]) -> None:
        for owner, name in places:
            if (owner, name) not in self._known:
                self._known.add((owner, name))
                around = functools.partial(self._see, owner, name)
                self._watched[owner, name] = intercept_method(owner, name, around)

    def _stop(self) -> None:
        while self._watched:
            self._watched.popitem()[1]()

    def _see(
        self, owner: nn.Module, name: str, method: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        is_inside = torch.compiler.is_compiling() or self._wrappers.running.kind is not None
        if is_inside or not torch.is_grad_enabled():
            return method(*args, **kwargs)
        seen = self._running = MethodCall(owner, name, Inputs(args, kwargs), self._running)
        try:
            output = method(*args, **kwargs)
        finally:
            self._running = seen.outer
        for tensor in () if seen.has_pass_inside else tensors_in(output):
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(functools.partial(self._reach, seen))
        return output

    def _reach(self, seen: MethodCall, gradients: Any) -> None:
        seen.is_backpropagated = True
        if (seen.owner, seen.name) in self._watched:
            self._backpropagated[seen.owner, seen.name], self.has_found = seen, True


def _public_methods(model: nn.Module, *, with_frameworks: bool) -> Iterator[tuple[nn.Module, str]]:
    for kind in type(model).__mro__:
        if with_frameworks or kind.__module__.partition(".")[0] not in _FRAMEWORKS:
            for name in vars(kind):
                is_method = inspect.isfunction(inspect.getattr_static(model, name, None))
                if is_method and not name.startswith("_") and not hasattr(nn.Module, name):
                    yield model, name


def _callable_children(module: nn.Module) -> Iterator[nn.Module]:
    """Those with weights, looking through containers such as `ModuleDict`."""
    for child in module.children():
        if type(child).forward is nn.Module.forward:
            yield from _callable_children(child)
        elif next(child.parameters(), None) is not None:
            yield child
