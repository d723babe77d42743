"""Casts each frozen weight to 16 bits once, where autocast would on every pass."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from sooner._torch_private import convolve
from sooner.profile.profile import Profile
from sooner.runtime.technique import Stage
from sooner.runtime.wrappers import TRAINING_MODE
from sooner.transforms.base import Choice, Transform
from sooner.transforms.frozen_casts import Casts, cast_of, is_frozen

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
        layers = list(map(self.context.model.get_submodule, choice.places))
        self.undo.callback(Casts([layer.get_parameter("weight") for layer in layers]).close)
        for layer in layers:
            self.intercept(layer, functools.partial(self._run, layer), TRAINING_MODE)

    def _run(self, layer: Any, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        weight, device = layer.weight, layer.weight.device.type
        is_cast = torch.is_autocast_enabled(device) and len(args) == 1 and not kwargs
        if torch.compiler.is_compiling() or not is_cast:
            return forward(*args, **kwargs)
        if (copy := cast_of(weight, torch.get_autocast_dtype(device))) is None:
            return forward(*args, **kwargs)
        if isinstance(layer, nn.Linear):
            return F.linear(args[0], copy, layer.bias)
        return convolve(layer, args[0], copy)


def _has_frozen_weight(layer: nn.Module) -> bool:
    is_plain = type(layer).forward in _FORWARDS and not hasattr(layer, "_hf_hook")
    return is_plain and is_frozen(layer.weight)
