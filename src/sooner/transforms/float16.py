"""Large products in float16, for GPUs that have tensor cores but no bfloat16."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sooner.autotune.hardware import has_native_bfloat16
from sooner.autotune.method import Conditions
from sooner.functional.half_precision import float16_product
from sooner.profile.sandbox import device_of
from sooner.profile.trace import Trace
from sooner.runtime.dry_run import DryRun
from sooner.runtime.events import Backward
from sooner.transforms.lowering import Lowering
from sooner.transforms.products import ATTENTION


class Float16(Lowering):
    """Each product scales its own operands and its gradient, in place of one scale for the loss.

    So the loop never sees a scaled or an infinite gradient, and no step is skipped.
    """

    name = "float16"
    part_of = "bfloat16"

    def slowness(self, device: torch.device) -> str | None:
        if device.type != "cuda" or torch.cuda.get_device_capability(device) < (7, 0):
            return "it needs a CUDA device with tensor cores"
        return "this device has bfloat16" if has_native_bfloat16(device) else None

    def obstacle(self, dry_run: DryRun, trace: Trace) -> str | None:
        # Attention is not linear, so no scale can keep it from overflowing.
        products = [op for op in trace.ops if op.name != ATTENTION]
        return super().obstacle(dry_run, dataclasses.replace(trace, ops=products))

    def usually_wins(self, conditions: Conditions) -> bool:
        return False  # scaling costs launches, which only large products repay

    def lower(self, function: Callable[..., Tensor], args: Sequence[Any], kwargs: Any) -> Tensor:
        name = function.__name__
        if name == "addmm":
            if kwargs:  # with factors of its own
                return function(*args, **kwargs)
            return torch.add(args[0], float16_product(torch.mm, *args[1:]))
        (features, weight), kwargs = args[:2], dict(kwargs)
        bias = args[2] if len(args) > 2 else kwargs.pop("bias", None)
        options = (None, *args[3:]) if len(args) > 2 else ()
        product = float16_product(lambda a, b: function(a, b, *options, **kwargs), features, weight)
        if bias is None:
            return product
        trailing_axes = weight.dim() - 2 if name.startswith("conv") else 0
        biased: Tensor = product + bias.reshape(-1, *[1] * trailing_axes)
        return biased

    def after_backward(self, backward: Backward) -> None:
        if not backward.creates_graph or self.given is not None:
            return
        if not self.slowness(device_of(self.context.model)):
            self.step_back("the loop takes second derivatives, which its scaling lacks")
