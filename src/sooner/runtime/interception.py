"""Wraps methods such as `forward` and `step` on single objects, which keep identity and class.

Torch's own hooks cannot do this job: they do not run after Ctrl-C, cannot skip an optimizer's
step, and follow a model into its copies.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.optim import Optimizer

from sooner._torch_private import REPLICATE
from sooner._versions import alike_for_dynamo
from sooner.optim.aliases import reference_to_original

# Receives the wrapped callable, the positional and the keyword arguments.
Around = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
_COPIERS = ("__getstate__", REPLICATE)
_ADDED = (*_COPIERS, "__prepare_scriptable__")
_COPIED = (*functools.WRAPPER_ASSIGNMENTS, "__code__", "__globals__", "__closure__")


class _Wrapper:
    """Stands in for one method of one module."""

    # For a private copy of the model, which takes `inner` in its place.
    sooner_inner = True

    def __init__(self, module: nn.Module, name: str, around: Around) -> None:
        self.inner: Callable[..., Any] = getattr(module, name)
        self.call = alike_for_dynamo(self.inner)
        self.inner_was_on_instance = name in vars(module)
        self.around: Around | None = around
        self.module = module
        # Trainers pick a dataset's columns by the signature of `forward`, and TorchScript reads it.
        functools.update_wrapper(self, self.inner, _COPIED, ())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Accelerate binds this to the model once more when it takes its autocast off.
        if args and args[0] is self.module:
            args = args[1:]
        if self.around is None:
            return self.call(*args, **kwargs)
        return self.around(self.call, args, kwargs)

    def __reduce__(self) -> Any:
        """For one that lies beneath a stranger's wrapper, out of `_PlainCopies`'s reach."""
        if isinstance(self.inner, _Wrapper | types.MethodType):
            return self.inner.__reduce__()
        return functools.partial, (self.inner,)


class _AsFunction(_Wrapper):
    """What a wrapper is from `torch.jit.script` until its next call.

    TorchScript reads the source of nothing but functions, and Dynamo cannot bear this disguise.
    """

    __class__ = types.FunctionType  # type: ignore[assignment]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        vars(object)["__class__"].__set__(self, _Wrapper)
        return self(*args, **kwargs)


def _prepare_scriptable(module: nn.Module) -> Any:
    for wrapper in (value for value in vars(module).values() if type(value) is _Wrapper):
        wrapper.__class__ = _AsFunction
    own = getattr(type(module), "__prepare_scriptable__", None)
    return module if own is None else own(module)


def _unlink(attributes: dict[str, Any], name: str, *, all_ours: bool) -> None:
    """Take wrappers off the top: all, or the idle ones. One beneath a stranger's has to stay."""
    while isinstance(top := attributes.get(name), _Wrapper) and (all_ours or top.around is None):
        if top.inner_was_on_instance:
            attributes[name] = top.inner
        else:
            del attributes[name]


def _without_ours(attributes: dict[str, Any]) -> dict[str, Any]:
    plain = {name: value for name, value in attributes.items() if name not in _ADDED}
    for name in list(plain):
        _unlink(plain, name, all_ours=True)
    return plain


class _PlainCopies:
    """Stands in for a method that copies a module, so that no copy holds a wrapper."""

    def __init__(self, module: nn.Module, name: str) -> None:
        self.module, self.name = module, name

    def __call__(self) -> Any:
        copy = getattr(type(self.module), self.name)(self.module)
        if isinstance(copy, nn.Module):
            copy.__dict__ = _without_ours(vars(copy))
        return _without_ours(copy) if isinstance(copy, dict) else copy

    def __reduce__(self) -> Any:
        """For a class that copies its `__dict__` itself, as parametrized modules do."""
        return getattr, (self.module, self.name)


def intercept_method(module: nn.Module, name: str, around: Around) -> Callable[[], None]:
    """Route the module's method through `around`. Returns the function that undoes it."""
    attributes = vars(module)
    wrapper = attributes[name] = _Wrapper(module, name, around)
    attributes.update({copier: _PlainCopies(module, copier) for copier in _COPIERS})
    attributes["__prepare_scriptable__"] = functools.partial(_prepare_scriptable, module)

    def undo() -> None:
        wrapper.around = None
        _unlink(attributes, name, all_ours=False)
        if not any(isinstance(value, _Wrapper) for value in attributes.values()):
            for added in _ADDED:
                attributes.pop(added, None)

    return undo


def has_own_forward(module: nn.Module) -> bool:
    """Whether no one but sooner has put another `forward` on this object."""
    return "forward" not in _without_ours(vars(module))


def intercept_step(optimizer: Optimizer, around: Around) -> Callable[[], None]:
    """Route the optimizer's `step` through `around`. Returns the function that undoes it."""
    inner, earlier = optimizer.step, vars(optimizer).get("step")
    active, original = [around], reference_to_original(optimizer)

    @functools.wraps(type(optimizer).step)
    def step(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        call = inner
        # Hooks and the optimizer's own code must see the user's object, not an alias.
        if original is not None and earlier is None and (own := original()) is not None:
            call = types.MethodType(type(own).step, own)
        return active[0](call, args, kwargs) if active else call(*args, **kwargs)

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
