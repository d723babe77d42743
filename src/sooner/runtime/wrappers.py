"""What techniques have put around modules, passes and steps, and when each is at work."""

import enum
import functools
import threading
import weakref
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from sooner._torch_private import in_backward
from sooner.profile.sandbox import Inputs
from sooner.runtime.events import Update
from sooner.runtime.interception import Around, intercept_method


class Kind(enum.IntEnum):
    """Of a pass through the model."""

    # One that must run as the user wrote it.
    PLAIN = 0
    EVALUATION = enum.auto()
    # In training mode, under `no_grad`.
    WITHOUT_GRADIENTS = enum.auto()
    TRAINING = enum.auto()


TRAINING = (Kind.TRAINING,)
TRAINING_MODE = (*TRAINING, Kind.WITHOUT_GRADIENTS)
ANY_MODE = (*TRAINING_MODE, Kind.EVALUATION)
_PLAIN, _TRAINING = int(Kind.PLAIN), int(Kind.TRAINING)


class Wrapper(NamedTuple):
    # Those of a lower order lie further inside.
    order: int
    owner: str
    kinds: Collection[Kind]
    around: Around


def _through(around: Around, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return around(forward, args, kwargs)


def without_wrappers(forward: Callable[..., Any]) -> Callable[..., Any]:
    """For the `forward` that a wrapper of passes gets: the method that the loop has called."""
    while isinstance(forward, functools.partial) and forward.func is _through:
        forward = forward.args[1]
    return forward


class _Chain:
    """The wrappers of one place, sorted ahead of time by the kinds of pass that they act in."""

    def __init__(self) -> None:
        self.all: list[Wrapper] = []
        self.sort(())

    def sort(self, left_out: Collection[str]) -> None:
        self.all.sort(key=lambda wrapper: wrapper.order)
        at_work = [wrapper for wrapper in self.all if wrapper.owner not in left_out]
        self.by_kind = {int(k): [w.around for w in at_work if k in w.kinds] for k in Kind}


class _Running(threading.local):
    def __init__(self, threads: set[int]) -> None:
        # Compiled code reads it. Torch 2.8 cannot guard an enum, and up to 2.11 a default on the
        # class would be taken for the thread's own value.
        self.kind: int | None = None
        threads.add(threading.get_ident())


class Wrappers:
    """Most are on submodules and not around the model, so that checkpointing repeats them."""

    def __init__(self, model: nn.Module | None) -> None:
        self._model = model
        # Those that have called the model.
        self.threads: set[int] = set()
        self.running = _Running(self.threads)
        # The techniques that the passes go without, until the update ends.
        self.left_out: frozenset[str] = frozenset()
        # Whether a part that the backward pass recomputes belongs to a training pass.
        self.recomputes_training = False
        # Whether a method has changed the running pass for a part of the run only.
        self.is_temporary = False
        self._passes = _Chain()
        self._chains: dict[nn.Module | None, _Chain] = {model: _Chain()}
        self._undo: dict[nn.Module, Callable[[], None]] = {}
        # Called, outside any compiled code, before each pass and after each training pass.
        self.on_pass: list[Callable[[Kind, Inputs], None]] = []
        self.on_output: list[Callable[[Any], None]] = []
        # Called as a step begins, and as the innermost optimizer is about to act.
        self.on_gradients: list[Callable[[Update], None]] = []
        self.on_step: list[Callable[[Update, Optimizer], None]] = []
        # Held from an update's first training pass to the end of its step.
        self.switches: list[AbstractContextManager[Any]] = []
        self.held: list[AbstractContextManager[Any]] = []
        # A model may be dropped between a training pass and its step.
        weakref.finalize(self, _release, self.held)

    def enter(self, scope: ExitStack, kind: Kind) -> None:
        scope.callback(setattr, self.running, "kind", self.running.kind)
        self.running.kind = int(kind)

    def announce(self, kind: Kind, inputs: Inputs) -> None:
        for listener in tuple(self.on_pass):
            listener(kind, inputs)

    def hold_switches(self) -> None:
        for switch in self.switches:
            if switch not in self.held:
                switch.__enter__()
                self.held.append(switch)

    def release_switches(self) -> None:
        if self.held:
            _release(self.held)

    def leave_out(self, names: Collection[str]) -> None:
        if (names := frozenset(names)) != self.left_out:
            self.left_out = names
            for chain in (self._passes, *self._chains.values()):
                chain.sort(names)

    def owners(self, kind: Kind) -> set[str]:
        """Those that are at work in a pass of this kind."""
        chains = (self._passes, *self._chains.values())
        return {w.owner for chain in chains for w in chain.all if kind in w.kinds} - self.left_out

    def add(self, module: nn.Module | None, wrapper: Wrapper) -> Callable[[], None]:
        """With None, it goes around each whole pass. Returns what undoes it."""
        if module is not None and module not in self._chains:
            own = self._chains[module] = _Chain()
            run = functools.partial(self._run, own)
            self._undo[module] = intercept_method(module, "forward", run)
        chain = self._passes if module is None else self._chains[module]
        chain.all.append(wrapper)
        chain.sort(self.left_out)
        return functools.partial(self._remove, module, chain, wrapper)

    def _remove(self, module: nn.Module | None, chain: _Chain, wrapper: Wrapper) -> None:
        chain.all.remove(wrapper)
        chain.sort(self.left_out)
        if module is not None and not chain.all and module in self._undo:
            del self._chains[module]
            self._undo.pop(module)()

    def reserve(self, module: nn.Module) -> Callable[[], None]:
        """Keeps the module's wrapper in place, beneath one that is about to be added."""
        return self.add(module, Wrapper(0, "", (), lambda forward, args, kwargs: None))

    def around_entry(
        self, owner: nn.Module, function: Callable[..., Any], kind: Kind
    ) -> Callable[..., Any]:
        """The model's own wrappers go around whichever of its methods the loop has called."""
        own = self._chains[owner].by_kind[kind] if owner is self._model else ()
        for around in (*own, *self._passes.by_kind[kind]):
            function = functools.partial(_through, around, function)
        return function

    def copy_to(self, twins: Mapping[nn.Module, nn.Module], owners: Collection[str]) -> None:
        """Puts the training wrappers of `owners` on a private copy of the model."""
        for module, chain in self._chains.items():
            for wrapper in chain.all if module in twins else ():
                if module is not None and wrapper.owner in owners:
                    inner = twins[module].forward
                    wrapped = functools.partial(_through, wrapper.around, inner)
                    vars(twins[module])["forward"] = wrapped

    def _run(self, own: _Chain, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        kind = self.running.kind
        if kind is None:
            recomputes = self.recomputes_training and not torch.compiler.is_compiling()
            kind = _TRAINING if recomputes and in_backward() else _PLAIN
        arounds = own.by_kind[kind]
        if not arounds:
            return forward(*args, **kwargs)
        for around in arounds[:-1]:
            forward = functools.partial(_through, around, forward)
        return arounds[-1](forward, args, kwargs)


def _release(held: list[AbstractContextManager[Any]]) -> None:
    while held:
        held.pop().__exit__(None, None, None)
