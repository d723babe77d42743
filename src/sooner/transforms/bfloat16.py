"""Mixed precision in bfloat16: for single products, or under autocast if that is pinned."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from sooner.autotune.hardware import has_native_bfloat16
from sooner.profile.pytree import map_tensors
from sooner.profile.sandbox import device_of
from sooner.runtime.events import Call
from sooner.transforms.lowering import PRODUCTS, Lowering
from sooner.transforms.products import in_dtype


def _to_float32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor


def _without_autocast(forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    args, kwargs = map_tensors(_to_float32, (args, kwargs))
    with torch.autocast("cuda", enabled=False):
        return forward(*args, **kwargs)


class Bfloat16(Lowering):
    """Autotuning chooses "products". True runs whole passes under autocast, without a guard.

    Either way weights, gradients and outputs stay float32, and a user's own autocast block wins.
    """

    name = "bfloat16"
    choices = (False, True, PRODUCTS)

    _is_autocast = False

    def lower(self, function: Callable[..., Tensor], args: Sequence[Any], kwargs: Any) -> Tensor:
        return in_dtype(torch.bfloat16, function, args, kwargs)

    def slowness(self, device: torch.device) -> str | None:
        is_native = has_native_bfloat16(device)
        return None if is_native else f"this {device.type} device has no native bfloat16"

    def install(self, undo: ExitStack) -> None:
        super().install(undo)
        self._device_type = device_of(self.context.model).type
        if self.choice is True and self._device_type == "cuda":
            # Under any autocast, cuDNN runs them in float16, for which there is no loss scale here.
            for module in self.context.model.modules():
                if isinstance(module, nn.RNNBase):
                    undo.callback(self.context.intercept(module, _without_autocast))

    def before_forward(self, call: Call) -> None:
        super().before_forward(call)
        if not call.recomputing:
            self._is_autocast = self._is_casting and self.choice is True and torch.is_grad_enabled()
        if self._is_autocast:
            call.scope.enter_context(torch.autocast(self._device_type, torch.bfloat16))

    def after_forward(self, call: Call) -> None:
        if self._is_autocast:
            call.output = map_tensors(_to_float32, call.output)

    def may_have_caused(self, error: Exception) -> bool:
        return self.is_on and "bfloat16" in str(error).lower()
