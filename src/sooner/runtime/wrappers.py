"""The methods' wrappers around single modules, and the rule for when they are at work."""

import enum
import functools
from collections.abc import Callable, Collection
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.module_tracker import ModuleTracker

from sooner.runtime.interception import Around, intercept_method

_tracker = ModuleTracker()


def in_backward() -> bool:
    return bool(_tracker.is_bw)


class Kind(enum.IntEnum):
    """Of a pass through the model."""

    # Evaluation, and whatever else must run as the user wrote it.
    PLAIN = enum.auto()
    WITHOUT_GRADIENTS = enum.auto()
    TRAINING = enum.auto()


class Owner(NamedTuple):
    """The method that a wrapper belongs to. Those of earlier stages lie further inside."""

    stage: int
    name: str
    acts_without_gradients: bool


Wrapper = tuple[Owner, Around]


def _through(around: Around, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return around(forward, args, kwargs)


class Wrappers:
    """On submodules and not around the model, so that activation checkpointing repeats them."""

    def __init__(self, model: nn.Module | None) -> None:
        self._model = model
        # The kind of the pass that is running, and the methods that it goes without.
        self.kind: Kind | None = None
        self.left_out: Collection[str] = ()
        # Whether a part that the backward pass recomputes belongs to a training pass.
        self.recomputes_training = False
        self._lists: dict[nn.Module | None, list[Wrapper]] = {model: []}
        self._undo: dict[nn.Module, Callable[[], None]] = {}

    @property
    def owners(self) -> set[str]:
        return {owner.name for own in self._lists.values() for owner, _ in own if owner.name}

    def enter(self, scope: ExitStack, kind: Kind) -> None:
        scope.callback(setattr, self, "kind", self.kind)
        self.kind = kind

    def add(self, module: nn.Module, owner: Owner, around: Around) -> Callable[[], None]:
        """Returns what undoes it."""
        if module not in self._lists:
            own = self._lists[module] = []
            self._undo[module] = intercept_method(
                module, "forward", functools.partial(self._run, own)
            )
        self._lists[module].append(wrapper := (owner, around))
        self._lists[module].sort(key=lambda entry: entry[0].stage)
        return functools.partial(self._remove, module, wrapper)

    def _remove(self, module: nn.Module, wrapper: Wrapper) -> None:
        self._lists[module].remove(wrapper)
        if not self._lists[module] and module in self._undo:
            del self._lists[module]
            self._undo.pop(module)()

    def reserve(self, module: nn.Module) -> Callable[[], None]:
        """Keeps the module's wrapper in place, beneath one that is about to be added."""
        return self.add(module, Owner(0, "", False), lambda f, args, kwargs: f(*args, **kwargs))

    def around_entry(self, owner: nn.Module, function: Callable[..., Any]) -> Callable[..., Any]:
        """The model's own wrappers go around whichever of its methods the loop has called."""
        return self._wrapped(self._lists[owner], function) if owner is self._model else function

    def _run(self, own: list[Wrapper], forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return self._wrapped(own, forward)(*args, **kwargs)

    def _wrapped(self, own: list[Wrapper], function: Callable[..., Any]) -> Callable[..., Any]:
        kind = self.kind
        if kind is None:
            if torch.compiler.is_compiling() or not (self.recomputes_training and in_backward()):
                return function
            kind = Kind.TRAINING
        for owner, around in () if kind == Kind.PLAIN else own:
            acts = kind == Kind.TRAINING or owner.acts_without_gradients
            if acts and owner.name not in self.left_out:
                function = functools.partial(_through, around, function)
        return function
