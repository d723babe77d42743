"""Mixed precision in bfloat16."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from sooner.hardware.devices import has_native_bfloat16
from sooner.profile.pytree import map_tensors
from sooner.runtime.wrappers import TRAINING_MODE
from sooner.transforms.base import Choice
from sooner.transforms.precision.base import PRODUCTS, REGIONS, Precision


class Bfloat16(Precision):
    """Runs regions of a model under autocast. With `use=True` it runs whole passes, unguarded.

    Either way weights, gradients and outputs stay float32, and a user's own autocast block wins.
    """

    name = "bfloat16"
    choices = (False, True, REGIONS, PRODUCTS)
    dtype = torch.bfloat16

    def slowness(self, device: torch.device) -> str | None:
        is_native = has_native_bfloat16(device)
        return None if is_native else f"this {device.type} device has no native bfloat16"

    def apply(self, choice: Choice) -> None:
        super().apply(choice)
        if choice.value is not True:
            return
        self.wrap_passes(functools.partial(self._run_region, True), TRAINING_MODE)
        # Under any autocast, cuDNN runs them in float16, for which there is no loss scale here.
        for module in self.context.model.modules() if self._device.type == "cuda" else ():
            if isinstance(module, nn.RNNBase):
                self.intercept(module, self._without_autocast, TRAINING_MODE)

    def _without_autocast(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        args, kwargs = map_tensors(self._up, (args, kwargs))
        with torch.autocast("cuda", enabled=False):
            return forward(*args, **kwargs)
