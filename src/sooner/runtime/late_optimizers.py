"""Notices an optimizer that the loop builds after the call, such as one for a second phase."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from sooner.optim.optimizers import parameters_of
from sooner.runtime.run_state import RunState

_watchers: "weakref.WeakSet[LateOptimizers]" = weakref.WeakSet()


def _after_any_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if not torch.compiler.is_compiling():
        for watcher in list(_watchers):
            watcher.consider(optimizer)


@functools.cache
def _watch_all_steps() -> None:
    """The hook stays, since torch raises if one goes away in the middle of a step."""
    register_optimizer_step_post_hook(_after_any_step)


class LateOptimizers:
    """It is held weakly, so that a dropped run is freed."""

    def __init__(
        self,
        run_state: RunState,
        adopt: Callable[[Optimizer], None],
        is_busy: Callable[[], bool],
    ) -> None:
        self._run_state, self._adopt, self._is_busy = run_state, adopt, is_busy
        self._seen: weakref.WeakSet[Optimizer] = weakref.WeakSet(run_state.optimizers)
        _watch_all_steps()
        _watchers.add(self)

    def remove(self) -> None:
        _watchers.discard(self)

    def consider(self, optimizer: Optimizer) -> None:
        if optimizer in self._seen:
            return
        self._seen.add(optimizer)
        # A wrapper around a known optimizer shares its groups, or steps inside or around it.
        known = {id(group) for own in self._run_state.optimizers for group in own.param_groups}
        if self._is_busy() or not known.isdisjoint(map(id, optimizer.param_groups)):
            return
        if not set(self._run_state.network.parameters()).isdisjoint(parameters_of(optimizer)):
            self._adopt(optimizer)
