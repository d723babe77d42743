"""Casts each frozen weight to 16 bits once, where autocast would on every pass."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sooner._torch_private import convolve, is_unchanged, mark_unchanged
from sooner.profile.profile import Profile
from sooner.runtime.technique import Stage
from sooner.runtime.wrappers import TRAINING_MODE
from sooner.transforms.base import Choice, Transform

_FORWARDS = (nn.Linear.forward, nn.Conv1d.forward, nn.Conv2d.forward, nn.Conv3d.forward)


class FrozenWeights(Transform):
    """The parameters stay as they are, and the products get the operands that autocast gives."""

    name = "frozen_weights"
    # Its wrappers replace a layer's `forward`, so they lie inside all others.
    stage = Stage.COMPILATION
    fails_when_sharded = "FSDP2 gathers and casts the weights itself"

    def choose(self, profile: Profile) -> Choice:
        frozen = [op for op in profile.products if _has_frozen_weight(op.module)]
        layers = {op.module for op in frozen if not self.must_pay or profile.runs_in_16_bits(op)}
        if not frozen:
            return self.off("no layer has a frozen float32 weight")
        if self.context.has_compiled_modules:
            return self.off("you compile the model yourself")
        if not layers or (self.must_pay and not profile.is_autocast):
            return self.off("the products run in float32")
        return Choice(
            True, f"{len(layers)} weight{'s' * (len(layers) > 1)}", profile.names_of(layers)
        )

    def apply(self, choice: Choice) -> None:
        # By a weight's memory, which a copy does not outlive: what was cast, and the copy.
        self._copies: weakref.WeakKeyDictionary[Any, tuple[Any, Tensor]] = (
            weakref.WeakKeyDictionary()
        )
        self.undo.callback(self._copies.clear)
        for layer in map(self.context.model.get_submodule, choice.places):
            self.intercept(layer, functools.partial(self._run, layer), TRAINING_MODE)

    def _run(self, layer: Any, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        weight = layer.weight
        is_cast = torch.is_autocast_enabled(weight.device.type) and len(args) == 1 and not kwargs
        if torch.compiler.is_compiling() or not is_cast or not _is_frozen(weight):
            return forward(*args, **kwargs)
        if (copy := self._copy_of(weight)) is None:
            return forward(*args, **kwargs)
        if isinstance(layer, nn.Linear):
            return F.linear(args[0], copy, layer.bias)
        return convolve(layer, args[0], copy)

    def _copy_of(self, weight: Tensor) -> Tensor | None:
        """Any write to the weight's memory, also through `.data`, takes its mark away."""
        memory, dtype = weight.untyped_storage(), torch.get_autocast_dtype(weight.device.type)
        if not memory.resizable():  # NumPy or a file shares it, and may write unseen
            return None
        view = dtype, weight.shape, weight.stride(), weight.storage_offset()
        known, copy = self._copies.get(memory, (None, None))
        if known != view or not is_unchanged(weight):
            if memory.is_shared() and weight.is_cpu:
                return None
            with torch.inference_mode(False):
                copy = weight.to(dtype)
            mark_unchanged(weight)
            self._copies[memory] = view, copy
        return copy


def _is_frozen(weight: Any) -> bool:
    return (
        type(weight) is nn.Parameter and weight.dtype == torch.float32 and not weight.requires_grad
    )


def _has_frozen_weight(layer: nn.Module) -> bool:
    is_plain = type(layer).forward in _FORWARDS and not hasattr(layer, "_hf_hook")
    return is_plain and _is_frozen(layer.weight)
