"""A private copy of a model, which can be run without anything of the user's changing."""

import collections
import contextlib
import copy
import functools
import inspect
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sooner._torch_private import REPLICATE, attributes_without_hooks, local_batch_norm
from sooner.profile.operators import memory_of, name_of, written_by
from sooner.profile.pytree import leaves, map_tensors, tensors_in
from sooner.profile.randomness import PrivateRandomness, is_generator, sparing_python_generators
from sooner.profile.recorder import Recorder
from sooner.profile.trace import Trace
from sooner.shards import can_gather, is_shard, whole

_CONTAINERS = (list, set, collections.deque)
# A model that holds its whole data set in a list must not have it walked through.
_DEEPEST, _LONGEST_SEARCHED = 8, 256
# Their objects stand for the world outside the model.
_LIBRARIES = {"torch", "sooner", "logging", "threading", "multiprocessing", "concurrent", "queue"}
_LIBRARIES |= {"lightning", "pytorch_lightning", "accelerate", "builtins", "enum"}


@dataclass(frozen=True)
class Inputs:
    """The arguments of one forward pass."""

    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)

    @functools.cached_property
    def tensors(self) -> list[Tensor]:
        if len(self.args) == 1 and not self.kwargs and isinstance(self.args[0], Tensor):
            return [self.args[0]]
        return tensors_in((self.args, self.kwargs))

    def copy(self) -> "Inputs":
        """Inputs that a forward pass may overwrite and a backward pass stops at."""
        both = (self.args, self.kwargs)
        copies: dict[int, Any] = {
            id(leaf): _detached(leaf).clone() if isinstance(leaf, Tensor) else leaf
            for leaf in leaves(both)
            if isinstance(leaf, Tensor | nn.Module) or inspect.isroutine(leaf)
        }
        try:
            # Deep, for batches that are objects of their own, such as graphs and caches.
            return Inputs(*copy.deepcopy(both, dict(copies)))
        except Exception:
            return Inputs(*map_tensors(lambda tensor: copies[id(tensor)], both))


def _detached(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)


def device_of(model: nn.Module) -> torch.device:
    return next((parameter.device for parameter in model.parameters()), torch.device("cpu"))


class PrivateCopy:
    """It shares the weights' memory until it writes to them, and has none of the user's hooks.

    Under FSDP2 the weights are gathered, so every worker must make one. If the whole model would
    not fit, they are zeros that take no memory: good for a trace, and for nothing else.
    """

    def __init__(self, model: nn.Module) -> None:
        self._copies: dict[int, tuple[Any, Any]] = {}
        self.originals: dict[Any, Any] = {}
        gathers = not any(map(is_shard, model.parameters())) or can_gather(model)
        with torch.inference_mode(False):
            for parameter in model.parameters():
                self._pair(parameter, _stand_in(parameter, gathers))
            for module in model.modules():
                is_script = isinstance(module, torch.jit.ScriptModule)
                self._pair(module, copy.deepcopy(module) if is_script else _empty_like(module))
            for module in model.modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    self._fill(module)
        self.model: nn.Module = self.of(model)

    def _pair(self, original: Any, twin: Any) -> None:
        self._copies[id(original)], self.originals[twin] = (original, twin), original

    def _fill(self, module: nn.Module) -> None:
        twin, attributes = self.of(module), attributes_without_hooks(module)
        for copier in ("__getstate__", REPLICATE):
            attributes.pop(copier, None)
        vars(twin).update({name: self.of(value) for name, value in attributes.items()})
        if isinstance(module, nn.SyncBatchNorm):  # a rank must be able to run the model alone
            vars(twin)["forward"] = functools.partial(local_batch_norm, twin)

    def of(self, value: Any, depth: int = 0) -> Any:
        """What stands for `value` in the copy: a module, a method, or anything that one holds."""
        if isinstance(value, str | int | float | type | types.ModuleType | None):
            return value
        if id(value) in self._copies:
            return self._copies[id(value)][1]
        if depth > _DEEPEST:
            return value
        self._copies[id(value)] = (value, value)  # for a cycle that leads back to it
        twin = self._copy(value, functools.partial(self.of, depth=depth + 1))
        self._copies[id(value)] = (value, twin)
        return twin

    def _copy(self, value: Any, of: Callable[[Any], Any]) -> Any:
        if isinstance(value, Tensor):
            return _detached(value).clone()
        if isinstance(value, nn.Module):  # one that the model does not register
            self._pair(value, _empty_like(value))
            self._fill(value)
            return self.of(value)
        if is_generator(value):
            return copy.deepcopy(value)
        if isinstance(value, (dict, tuple, *_CONTAINERS)):
            return _copy_container(value, of)
        if callable(value) and (function := _copy_function(value, of)) is not None:
            return function
        if _is_from_library(type(value)) or not hasattr(value, "__dict__"):
            return value
        twin = copy.copy(value)
        if twin is not value and vars(twin) is not vars(value):
            vars(twin).update({name: of(item) for name, item in vars(value).items()})
        return twin

    @contextlib.contextmanager
    def running(self, seed: int = 0) -> Iterator[None]:
        """For its passes, and their backward passes, in which random numbers follow from `seed`."""
        device = device_of(self.model).type
        # In a user's autocast block, casts of the stand-ins would pile up until it ends.
        caches = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(caches and not torch.is_autocast_enabled(device))
        try:
            with (
                torch.inference_mode(False),
                torch.enable_grad(),
                # These keep the pass out of a checkpoint that encloses the model.
                torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
                sparing_python_generators(self.model),
                PrivateRandomness(seed),
                _RestrictedWrites(list(self.model.parameters())),
            ):
                yield
        finally:
            torch.set_autocast_cache_enabled(caches)


class _RestrictedWrites(TorchFunctionMode):
    """A write to a weight's memory, which the user's model shares, goes to a copy instead."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        super().__init__()
        self._shared = set(map(memory_of, weights)) - {0}

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        written = written_by(name_of(func), args, kwargs)
        if copies := {t: _detached(t.clone()) for t in written if memory_of(t) in self._shared}:
            args, kwargs = map_tensors(lambda t: copies.get(t, t), (args, kwargs))
        return func(*args, **kwargs)


def trace_forward(
    model: nn.Module,
    forward: Callable[..., Any],
    inputs: Inputs,
    *,
    evaluating: bool = False,
    owner: nn.Module | None = None,
) -> Trace:
    """Traces a private copy. `forward` is a method of the model, or of its submodule `owner`."""
    private = PrivateCopy(model)
    for module in private.model.modules() if evaluating else ():
        module.training = False
    with private.running():
        copied, recorder = inputs.copy(), Recorder(private.model, private.originals)
        twin = private.of(model if owner is None else owner)
        recorder.record(twin, private.of(forward), copied.args, copied.kwargs)
    recorder.note_survivors()
    return recorder.trace


def _stand_in(parameter: nn.Parameter, gathers: bool) -> nn.Parameter:
    if not is_shard(parameter):
        twin = nn.Parameter(parameter.data, parameter.requires_grad)
        if not hasattr(parameter, "__tensor_flatten__"):
            twin.__class__ = type(parameter)
    elif gathers:
        twin = nn.Parameter(whole(parameter.data), parameter.requires_grad)
    else:
        zero = torch.zeros((), dtype=parameter.dtype, device=parameter.device)
        twin = nn.Parameter(zero.expand(parameter.shape), parameter.requires_grad)
    vars(twin).update({k: v for k, v in vars(parameter).items() if k not in vars(twin)})
    return twin


def _empty_like(module: nn.Module) -> nn.Module:
    return object.__new__(type(module))


def _copy_container(value: Any, of: Callable[[Any], Any]) -> Any:
    is_searched = len(value) <= _LONGEST_SEARCHED
    if isinstance(value, tuple):
        return tuple(map(of, value)) if is_searched and type(value) is tuple else value
    twin = copy.copy(value)
    if isinstance(value, dict):
        for key, item in dict.items(value):
            # A module's own tables may be of any length.
            if (is_searched or isinstance(item, nn.Module | Tensor)) and of(item) is not item:
                twin[key] = of(item)
    elif is_searched and not isinstance(value, set):
        for index, item in enumerate(value):
            twin[index] = of(item)
    return twin


def _copy_function(value: Any, of: Callable[[Any], Any]) -> Any:
    """None for a callable object of another kind."""
    if hasattr(type(value), "sooner_inner"):  # a wrapper of ours
        return of(value.inner)
    if isinstance(value, types.MethodType):
        return types.MethodType(of(value.__func__), of(value.__self__))
    if isinstance(value, functools.partial):
        return functools.partial(of(value.func), *of(value.args), **of(value.keywords))
    if not isinstance(value, types.FunctionType):
        return None
    if not value.__closure__:
        return value
    cells = [
        cell if cell == types.CellType() else types.CellType(of(cell.cell_contents))
        for cell in value.__closure__
    ]
    twin = types.FunctionType(
        value.__code__, value.__globals__, value.__name__, of(value.__defaults__), tuple(cells)
    )
    twin.__kwdefaults__ = value.__kwdefaults__
    return functools.update_wrapper(twin, value)


def _is_from_library(kind: type) -> bool:
    return (kind.__module__ or "").partition(".")[0] in _LIBRARIES
