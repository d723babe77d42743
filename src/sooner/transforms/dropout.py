"""Dropout on a CPU from one random byte an element, where torch draws a 64-bit number."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from sooner.functional.dropout import dropout
from sooner.profile.profile import Profile
from sooner.profile.sandbox import device_of
from sooner.profile.trace import Op
from sooner.runtime.technique import AUTO, Stage
from sooner.runtime.wrappers import ANY_MODE
from sooner.transforms.base import Choice, Transform

# Below this many elements, setting up a generator costs more than it saves.
LEAST_ELEMENTS = 1 << 15


class Dropout(Transform):
    """The masks have the distribution of torch's, and follow from its generator.

    It acts from the first pass on, with or without gradients, so any replay gets the same masks.
    """

    name = "dropout"
    stage = Stage.RUNTIME
    starts_early = True

    def reopen(self) -> None:
        super().reopen()
        self._least_elements = LEAST_ELEMENTS if self.use == AUTO else 1
        if self.applied is not False and not self._refusal():
            for module in filter(_is_dropout, self.context.model.modules()):
                self._take_over(module)

    def _refusal(self) -> str | None:
        if (device := device_of(self.context.model).type) != "cpu":
            return f"on a {device} device, torch's own dropout is cheap"
        return "you compile the model yourself" if self.context.has_compiled_modules else None

    def choose(self, profile: Profile) -> Choice:
        def is_large(op: Op) -> bool:
            return op.name == "dropout" and op.size >= self._least_elements

        layers = [m for m in profile.trace.callers(is_large) if _is_dropout(m) and m.p]
        if reason := self._refusal():
            return self.off(reason)
        if not layers:
            return self.off("the model has no dropout layer on a large tensor")
        return Choice(
            True, f"{len(layers)} layer{'s' * (len(layers) > 1)}", profile.names_of(layers)
        )

    def apply(self, choice: Choice) -> None:
        for name in choice.places:
            self._take_over(self.context.model.get_submodule(name))

    def _take_over(self, layer: nn.Module) -> None:
        self.intercept(layer, functools.partial(self._run, layer), ANY_MODE)

    def _run(self, layer: Any, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        input = args[0] if args else None
        if torch.compiler.is_compiling() or not layer.training or type(input) is not Tensor:
            return forward(*args, **kwargs)
        is_dense = input.is_cpu and input.layout == torch.strided and not input.is_nested
        if not (is_dense and input.is_floating_point()) or input.numel() < self._least_elements:
            return forward(*args, **kwargs)
        return dropout(input, layer.p, True, layer.inplace)


def _is_dropout(module: nn.Module) -> bool:
    return type(module).forward is nn.Dropout.forward
