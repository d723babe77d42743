"""A tensor that stands in for one whose elements have not all been computed."""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sooner._torch_private import (
    before_setting_data,
    in_autograd_function,
    never_compiled,
    without_subclass_torch_function,
    without_torch_function,
    wrapper_tensor,
)
from sooner.profile.operators import name_of
from sooner.profile.pytree import map_tensors

_METADATA = {"shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "len", "stride"}
_METADATA |= {"dtype", "device", "layout", "element_size", "itemsize", "nbytes", "get_device"}
_METADATA |= {"is_floating_point", "is_complex", "is_contiguous", "is_nested", "is_sparse"}
_METADATA |= {"is_cpu", "is_cuda", "is_meta", "is_mps", "is_quantized", "is_inference"}
_METADATA |= {"requires_grad", "grad_fn", "is_leaf", "output_nr", "_version"}
# These take only the shape or the type of their tensor, or of their second one.
_LIKE = {f"new_{kind}" for kind in ("zeros", "ones", "full", "empty", "tensor")}
_LIKE |= {f"{kind}_like" for kind in ("zeros", "ones", "full", "empty", "rand", "randn")}
_AS = {"to", "type_as", "view_as", "reshape_as", "expand_as"}


class Promise(ABC):
    """What lies behind a stand-in."""

    @property
    @abstractmethod
    def origin(self) -> Tensor | None:
        """A plain tensor that the gradients of all its uses go through."""

    @property
    @abstractmethod
    def is_kept(self) -> bool:
        """Whether the whole tensor exists."""

    @abstractmethod
    def whole(self) -> Tensor:
        """The plain tensor with its history, computed once."""

    @abstractmethod
    def shortcut(self, name: str, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """The result of a function without the whole tensor, or `NotImplemented`."""

    @abstractmethod
    def watched(self) -> Tensor:
        """The plain tensor whose gradient is the stand-in's."""


class StandIn(Tensor):
    """It has no memory, so no code can read an element that was left out.

    Shortcuts go round its autograd node, which serves custom functions and native code.
    """

    promise: Promise
    # Set on a copy that a custom function has made, and so may have given a history of its own.
    is_adopted = False

    @classmethod
    @never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        if getattr(func, "__name__", "") != "__set__":
            result = _without_reading(name, func, args, kwargs)
            if result is not NotImplemented:
                return result
        plain_args, kwargs = map_tensors(whole, (args, kwargs))
        with without_subclass_torch_function():
            result = func(*plain_args, **kwargs)
        # `nn.Parameter` insists that the type stays. A custom function gives its result a history.
        if name == "detach" and not in_autograd_function():
            return _new(result, _Kept(result), result.device)
        return args[0] if args and result is plain_args[0] else result

    @classmethod
    @never_compiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Autograd makes this view of an input that a custom function returns.
        is_whole_view = func is torch.ops.aten.view.default and list(args[1]) == list(args[0].shape)
        if is_whole_view and promise_of(args[0]):
            return _twin(args[0])
        with torch.overrides.enable_reentrant_dispatch():
            args, kwargs = map_tensors(whole, (args, kwargs or {}))
        with torch.no_grad():
            return func(*args, **kwargs)


def _without_reading(name: str, func: Any, args: Any, kwargs: Any) -> Any:
    if name in _METADATA and not args[0].promise.is_kept:
        with without_subclass_torch_function():
            is_about_node = name in ("grad_fn", "output_nr") and args[0].requires_grad
            return func(args[0].promise.origin) if is_about_node else func(*args, **kwargs)
    if func is torch.autograd.grad:
        return _gradients(map_tensors(whole, args[0]), args[1], map_tensors(whole, kwargs))
    if name in ("register_hook", "retain_grad", "retains_grad", "grad"):
        return func(args[0].promise.watched(), *args[1:], **kwargs)
    place = 0 if name in _LIKE else 1 if name in _AS else len(args)
    if place < len(args) and promise_of(own := args[place]):
        blank = torch.empty((), dtype=own.dtype, device=own.device).expand(own.shape)
        return func(*args[:place], blank, *args[place + 1 :], **kwargs)
    if in_autograd_function():
        return _twin(args[0]) if name == "clone" and promise_of(args[0]) else NotImplemented
    for promise in _open_promises((*args, *kwargs.values())):
        if (result := promise.shortcut(name, func, args, kwargs)) is not NotImplemented:
            return result
    return NotImplemented


class _Kept(Promise):
    is_kept, origin = True, None

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def whole(self) -> Tensor:
        return self._tensor

    def shortcut(self, name: str, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return NotImplemented

    watched = whole


def _lend_memory(tensor: Tensor, data: Tensor) -> None:
    """For `tensor.data = data`, which takes the memory of `data` without asking it."""
    if type(data) is StandIn and type(tensor) is not StandIn:
        plain = whole(data).detach()
        with without_torch_function():
            data.data = plain


def _open_promises(values: Sequence[Any]) -> Iterator[Promise]:
    for value in values:
        if type(value) is StandIn:
            if promise := promise_of(value):
                yield promise
        elif type(value) in (list, tuple):
            yield from _open_promises(value)


def promise_of(tensor: Any) -> Promise | None:
    """None for a plain tensor, and for a stand-in that can take no shortcut any more."""
    if type(tensor) is not StandIn or tensor.promise.is_kept:
        return None
    return tensor.promise if not tensor.is_adopted or is_passed_on(tensor) else None


def is_passed_on(twin: StandIn) -> bool:
    """DDP and FSDP2 put tensors through functions that pass their gradients on unchanged."""
    with without_subclass_torch_function():
        node = twin.grad_fn
    return node is not None and node.name().startswith(("_DDPSink", "RegisterPostBackward"))


def _twin(tensor: StandIn) -> StandIn:
    twin = _new(tensor, tensor.promise, tensor.device)
    twin.is_adopted = True
    return twin


def whole(tensor: Tensor) -> Tensor:
    if type(tensor) is not StandIn:
        return tensor
    if not tensor.is_adopted:
        return tensor.promise.whole()
    return attached(tensor.promise.whole().detach().clone, [tensor])


def watched(tensor: Tensor) -> Tensor:
    """The plain tensor that gets the same gradient."""
    return tensor.promise.watched() if type(tensor) is StandIn else tensor


def _unchanged(gradient: Tensor) -> Sequence[Tensor | None]:
    return (gradient,)


def _gradients(outputs: Any, inputs: Sequence[Any], options: dict[str, Any]) -> tuple[Any, ...]:
    """`torch.autograd.grad`. Hooks collect what reaches a stand-in in an inner backward pass."""
    promises = {i: own.promise for i, own in enumerate(inputs) if type(own) is StandIn}
    parts: dict[int, list[Tensor]] = {}
    asked = list(inputs)
    with contextlib.ExitStack() as hooks:
        for index, promise in promises.items():
            asked[index] = promise.watched()
            if asked[index].grad_fn is not None and promise.origin is not asked[index]:
                hooks.enter_context(asked[index].register_hook(parts.setdefault(index, []).append))
                asked[index] = promise.origin
        found: list[Any] = list(torch.autograd.grad(outputs, asked, **options))
    for index, own in parts.items():
        found[index] = functools.reduce(torch.add, own) if own else None
    return tuple(found)


def _new(like: Tensor, promise: Promise, device: torch.device) -> StandIn:
    with without_subclass_torch_function():
        tensor: StandIn = wrapper_tensor(StandIn, like, device)
    tensor.promise = promise
    return tensor


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, make: Callable[[], Tensor], backward: Any, *sources: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.backward_of, ctx.count = backward, len(sources)
        return make()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        gradients = [None] * ctx.count if gradient is None else ctx.backward_of(gradient)
        return None, None, *gradients


def attached(
    make: Callable[[], Tensor],
    sources: Sequence[Tensor],
    backward: Callable[[Tensor], Sequence[Tensor | None]] = _unchanged,
) -> Tensor:
    """What `make` returns. `backward` turns its gradient into those of `sources`."""
    if not sources:
        return make()
    result: Tensor = _Attach.apply(make, backward, *sources)  # type: ignore[no-untyped-call]
    return result


def stand_in(
    like: Tensor,
    promise: Promise,
    sources: Sequence[Tensor],
    backward: Callable[[Tensor], Sequence[Tensor | None]],
    device: torch.device,
) -> Tensor:
    before_setting_data(_lend_memory)
    return attached(functools.partial(_new, like, promise, device), sources, backward)


def unrecorded() -> contextlib.AbstractContextManager[Any]:
    """Hides a block's saved tensors from a checkpoint around it, which would count them."""
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)


class Modes(NamedTuple):
    """The switches of one moment, for work that is put off."""

    device_type: str
    autocast: torch.dtype | None
    has_gradients: bool
    is_inference: bool

    @classmethod
    def now(cls, device: torch.device) -> "Modes":
        is_on = torch.is_autocast_enabled(device.type)
        dtype = torch.get_autocast_dtype(device.type) if is_on else None
        return cls(device.type, dtype, torch.is_grad_enabled(), torch.is_inference_mode_enabled())

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with (
            torch.inference_mode(self.is_inference),
            torch.set_grad_enabled(self.has_gradients),
            torch.autocast(self.device_type, self.autocast, self.autocast is not None, False),
        ):
            yield
