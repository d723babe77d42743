"""A module's attributes at one moment: whether they still hold, and a module made from them."""

import enum
import functools
import re
import types
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from sooner._torch_private import hook_tables, unhooked_state
from sooner.transforms.stand_in import Modes

_CONTAINERS = (dict, list, set)
# A loop switches between a few states, such as training and evaluation with and without adapters.
_REMEMBERED, _MOST_MISSES, _MISS = 6, 64, 4
_INDEX = re.compile(r"(?<=\.)\d+(?=\.)")


def _copied(attributes: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value.copy() if isinstance(value, _CONTAINERS) else value
        for name, value in attributes.items()
    }


def _described(value: Any, numbers: list[int]) -> Any:
    if isinstance(value, dict):
        items = [item for item in value.items() if not isinstance(item[1], _CONTAINERS) or item[1]]
        return tuple([(key, _described(item, numbers)) for key, item in items])
    if isinstance(value, list | tuple | set):
        return tuple([_described(item, numbers) for item in value])
    if type(value) is int:
        numbers.append(value)
    if type(value) is str:  # peft's layers keep their own path in the model
        numbers += map(int, _INDEX.findall(value))
        return _INDEX.sub("", value)
    is_setting = isinstance(value, bool | float | enum.Enum)
    return value if is_setting else value.shape if isinstance(value, Tensor) else type(value)


class State:
    """What a module computes depends on these, as when an adapter is switched off."""

    def __init__(self, root: nn.Module) -> None:
        self.modules = dict(root.named_modules())
        self._attributes = [vars(module) for module in self.modules.values()]
        self._saved = list(map(_copied, self._attributes))
        self.weights = [*root.parameters(), *root.buffers()]
        self._is_float32 = all(weight.dtype == torch.float32 for weight in root.parameters())
        # Why the module has to be called as it is, if it has.
        self.refusal: str | None = None
        self._plain = {}
        for name, module in self.modules.items():
            if is_parametrized(module) or isinstance(module, torch.jit.ScriptModule):
                self.refusal = f"`{name}` is scripted or parametrized, and so cannot be copied"
                continue
            self._plain[name] = _copied(unhooked_state(module))
            forward = self._plain[name].get("forward")
            if forward is not None and getattr(forward, "__self__", None) is not module:
                self.refusal = f"another library has replaced the `forward` of `{name}`"
            if name and any(hook_tables(module)):
                self.refusal = f"`{name}` has a hook, which has to see the usual shapes"

    @functools.cached_property
    def build(self) -> tuple[int, tuple[int, ...]]:
        """The blocks of a stack have one hash, and differ in whole numbers such as their index."""
        numbers: list[int] = []
        parts = [(type(self.modules[k]), _described(v, numbers)) for k, v in self._plain.items()]
        return hash(tuple(parts)), tuple(numbers)

    @property
    def trained_share(self) -> float:
        trained = sum([weight.numel() for weight in self.weights if weight.requires_grad])
        return trained / max(1, sum([weight.numel() for weight in self.weights]))

    def modes(self, tensors: list[Tensor]) -> Modes:
        """For a private copy, which lacks the wrapper that may turn autocast on for the block."""
        modes = Modes.now(tensors[0].device)
        if modes.autocast is None and self._is_float32:
            narrow = [t.dtype for t in tensors if t.is_floating_point() and t.itemsize == 2]
            return modes._replace(autocast=narrow[0]) if narrow else modes
        return modes

    def holds(self) -> bool:
        try:
            return self._attributes == self._saved
        except (RuntimeError, ValueError):  # two different tensors or arrays were compared
            return False

    def private_copy(self, weights: Callable[[Tensor], Tensor]) -> nn.Module:
        """A module in this state with other weights, and without hooks or checkpointing."""
        assert self.refusal is None
        copies: dict[int, Any] = {id(weight): weights(weight) for weight in self.weights}
        copies |= {id(module): object.__new__(type(module)) for module in self.modules.values()}

        def replaced(value: Any) -> Any:
            if isinstance(value, types.MethodType) and id(value.__self__) in copies:
                return types.MethodType(value.__func__, copies[id(value.__self__)])
            if type(value) is dict:
                return {key: copies.get(id(item), item) for key, item in value.items()}
            if type(value) is list:
                return [copies.get(id(item), item) for item in value]
            return value.copy() if isinstance(value, _CONTAINERS) else copies.get(id(value), value)

        for name, module in self.modules.items():
            attributes = vars(copies[id(module)])
            attributes.update({key: replaced(value) for key, value in self._plain[name].items()})
            if attributes.get("gradient_checkpointing") is True:
                attributes["gradient_checkpointing"] = False
        root: nn.Module = copies[id(self.modules[""])]
        return root


class States:
    """Those that a module has lately been in."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._misses = module, 0
        self._known: deque[State] = deque(maxlen=_REMEMBERED)

    def current(self) -> State | None:
        """None if its attributes change from call to call."""
        for state in self._known:
            if state.holds():
                self._misses -= self._misses > 0
                return state
        if self._misses >= _MOST_MISSES:
            return None
        self._misses += _MISS
        self._known.appendleft(State(self._module))
        return self._known[0]
