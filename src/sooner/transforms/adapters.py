"""Adds a low-rank adapter's product straight into the result of its layer."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sooner._torch_private import global_hook_tables, is_unchanged, version_of
from sooner.profile.adapters import adapters_in
from sooner.profile.profile import Profile
from sooner.profile.trace import ModuleCall
from sooner.runtime.technique import Stage
from sooner.runtime.wrappers import ANY_MODE
from sooner.transforms.adapter_formula import Formula, formula_of
from sooner.transforms.base import Choice, Transform
from sooner.transforms.frozen_casts import cast_of, copy_on_write
from sooner.transforms.module_state import State, States

# In a layer with fewer elements of output, the passes over memory cost next to nothing.
_LEAST_ELEMENTS = 1 << 14
_SUMS = ("add", "add_", "iadd")
# Its wrappers replace a layer's `forward`, so those of the precision must lie around them.
_INNERMOST = -1000


class Adapters(Transform):
    """A library such as peft casts the input twice, and scales and adds in passes of their own."""

    name = "adapters"
    # It chooses before the precision does, whose rounding it changes.
    stage = Stage.PRECISION

    def choose(self, profile: Profile) -> Choice:
        if self.context.has_compiled_modules:
            return self.off("you compile the model yourself")
        ups = {adapter.up for adapter in adapters_in(profile.trace)}
        sums = {op.module: op.size for op in profile.trace.ops if ups and op.name in _SUMS}
        layers = {m: size for m, size in sums.items() if not ups.isdisjoint(m.parameters())}
        parts = {layer: set(layer.modules()) - {layer} for layer in layers}
        innermost = [layer for layer in layers if parts[layer].isdisjoint(layers)]
        if not innermost:
            return self.off("no layer has a low-rank adapter")
        if self.must_pay and max(map(layers.__getitem__, innermost)) < _LEAST_ELEMENTS:
            return self.off("the layers are too small to repay it")
        calls = {call.module: call for call in profile.trace.calls}
        if not (fused := [m for m in innermost if _has_formula(calls[m], profile.device)]):
            return self.off("the layers compute more than a linear map and one adapter")
        return Choice(True, f"{len(fused)} layers", profile.names_of(fused))

    def tell(self, profile: Profile) -> None:
        super().tell(profile)
        profile.fused = set(map(profile.model.get_submodule, self.choice.places))

    def apply(self, choice: Choice) -> None:
        casts, self.order = _Casts(), _INNERMOST
        for name in choice.places:
            layer = _Layer(self.context.model.get_submodule(name), casts)
            self.intercept(name, layer.around, ANY_MODE)


class _Casts:
    """Layers that read one activation, such as those of queries and keys, share its cast."""

    def __init__(self) -> None:
        self._last: tuple[Any, Any, Any] | None = None

    def of(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        if tensor.dtype == dtype or tensor.grad_fn is None or not torch.is_grad_enabled():
            return tensor.to(dtype)
        key, last = (version_of(tensor), dtype), self._last
        cast: Tensor | None = last[2]() if last and last[0]() is tensor and last[1] == key else None
        if cast is None or not is_unchanged(tensor):  # the version misses a write through `.data`
            cast = tensor.to(dtype)
            is_marked = copy_on_write(tensor.detach()) is not None
            self._last = (weakref.ref(tensor), key, weakref.ref(cast)) if is_marked else None
        return cast


class _Layer:
    def __init__(self, module: nn.Module, casts: _Casts) -> None:
        self._states, self._casts, self._hooks = States(module), casts, global_hook_tables()
        self._formulas: weakref.WeakKeyDictionary[State, dict[Any, Formula | None]]
        self._formulas = weakref.WeakKeyDictionary()

    def around(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or kwargs or len(args) != 1 or any(self._hooks):
            return forward(*args, **kwargs)
        given, state = args[0], self._states.current()
        if type(given) is not Tensor or given.is_nested or given.ndim < 2 or state is None:
            return forward(given)
        device, dtype = given.device.type, given.dtype
        if is_autocast := torch.is_autocast_enabled(device) and dtype != torch.float64:
            dtype = torch.get_autocast_dtype(device)
        known, key = self._formulas.setdefault(state, {}), (given.dtype, dtype, given.shape[-1])
        if key not in known:
            known[key] = _formula(state, given, dtype)
        if (formula := known[key]) is None:
            return forward(given)
        weight, bias, dropout, down, up, scale = formula
        if not is_autocast and not weight.dtype == down.dtype == up.dtype == dtype:
            return forward(given)
        cast = self._casts.of(given, dtype)
        rows = cast.flatten(0, -2)
        copy = cast_of(weight, dtype) if is_autocast else None
        thin = F.linear(rows if dropout is None else dropout(rows), down)
        # The small term comes first. Added to a rounded result, 16 bits would drop much of it.
        result = F.linear(thin * scale, up).addmm_(
            rows, (weight.to(dtype) if copy is None else copy).T
        )
        return (result if bias is None else result.add_(bias)).view(*cast.shape[:-1], len(up))


def _has_formula(call: ModuleCall, device: torch.device) -> bool:
    if len(call.inputs) != 1 or len(call.outputs) != 1:
        return False
    like = torch.empty(call.inputs[0].shape[-1:], dtype=call.inputs[0].dtype, device=device)
    return _formula(State(call.module), like, call.outputs[0].dtype) is not None


def _formula(state: State, given: Tensor, dtype: torch.dtype) -> Formula | None:
    is_usual = all(type(weight) is nn.Parameter for weight in state.weights)
    return formula_of(state, given, dtype) if is_usual and not state.refusal else None
