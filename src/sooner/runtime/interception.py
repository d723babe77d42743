"""Wraps `forward` and `step` on single objects, whose identity and class stay as they are.

Torch's own hooks cannot do this job: they do not run after Ctrl-C, cannot skip an optimizer's
step, and follow a model into its copies.
"""

import copy
import functools
import types
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import nn
from torch.optim import Optimizer

# Receives the wrapped callable, the positional and the keyword arguments.
Around = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
OnCopy = Callable[[dict[int, Any]], None]


class _Forward:
    """Stands in for one module's `forward`. Pickles of the module get the original."""

    def __init__(self, module: nn.Module, around: Around) -> None:
        self.inner: Callable[..., Any] = module.forward
        self.inner_was_on_instance = "forward" in vars(module)
        self.around: Around | None = around
        self.module = module
        # Trainers pick a dataset's columns by the signature of `forward`.
        functools.update_wrapper(self, self.inner, (*functools.WRAPPER_ASSIGNMENTS, "__code__"), ())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Accelerate binds this to the model once more when it takes its autocast off.
        if args and args[0] is self.module:
            args = args[1:]
        if self.around is None:
            return self.inner(*args, **kwargs)
        return self.around(self.inner, args, kwargs)

    def __reduce__(self) -> Any:
        if isinstance(self.inner, _Forward | types.MethodType):
            return self.inner.__reduce__()
        return functools.partial, (self.inner,)


def _unlink(module: nn.Module, should: Callable[[_Forward], bool]) -> None:
    """Take wrappers off the top. One beneath a stranger's wrapper has to stay."""
    while isinstance(top := vars(module).get("forward"), _Forward) and should(top):
        if top.inner_was_on_instance:
            vars(module)["forward"] = top.inner
        else:
            del vars(module)["forward"]


def intercept_forward(module: nn.Module, around: Around) -> Callable[[], None]:
    """Route the module's `forward` through `around`. Returns the function that undoes it."""
    wrapper = vars(module)["forward"] = _Forward(module, around)

    def undo() -> None:
        wrapper.around = None
        _unlink(module, lambda top: top.around is None)

    return undo


class _PlainCopy:
    """A model's `__deepcopy__`: copies it without any wrapper.

    A copy with its own bound `forward` would refer to itself, and so would hold its memory until
    the next full garbage collection.
    """

    def __init__(self, model: nn.Module, on_copy: OnCopy) -> None:
        self.model, self.on_copy = model, on_copy

    def __call__(self, memo: dict[int, Any]) -> nn.Module:
        with ExitStack() as restore:
            for module in self.model.modules():
                if "forward" in vars(module):
                    restore.callback(vars(module).update, forward=module.forward)
                    _unlink(module, lambda top: True)
            restore.callback(vars(self.model).update, __deepcopy__=self)
            del vars(self.model)["__deepcopy__"]
            duplicate = copy.deepcopy(self.model, memo)
        self.on_copy(memo)
        return duplicate

    def __reduce__(self) -> Any:
        return type(None), ()


def keep_copies_plain(model: nn.Module, on_copy: OnCopy) -> Callable[[], object]:
    """`on_copy` gets the memo of each finished deep copy. Returns the function that undoes it."""
    vars(model)["__deepcopy__"] = _PlainCopy(model, on_copy)
    return functools.partial(vars(model).pop, "__deepcopy__", None)


def intercept_step(optimizer: Optimizer, around: Around) -> Callable[[], None]:
    """Route the optimizer's `step` through `around`. Returns the function that undoes it."""
    inner, earlier = optimizer.step, vars(optimizer).get("step")
    active = [around]

    @functools.wraps(type(optimizer).step)
    def step(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        return active[0](inner, args, kwargs) if active else inner(*args, **kwargs)

    # An earlier scheduler looks for its mark on `step`; a later one needs a bound method.
    vars(step).update({**getattr(earlier, "__dict__", {}), "__wrapped__": type(optimizer).step})
    installed = vars(optimizer)["step"] = types.MethodType(step, optimizer)

    def undo() -> None:
        active.clear()
        if vars(optimizer).get("step") is installed:
            if earlier is None:
                del vars(optimizer)["step"]
            else:
                vars(optimizer)["step"] = earlier

    return undo
