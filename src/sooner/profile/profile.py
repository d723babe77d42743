"""What is known of a model and its loop when the plan is made."""

import functools
import hashlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from sooner.profile.output_gradients import Sensitivity
from sooner.profile.products import ATTENTION, Product, products_in
from sooner.profile.sandbox import Inputs, PrivateCopy, device_of
from sooner.profile.trace import Op, Trace


@dataclass(eq=False)
class Profile:
    """Made once, and read by all transforms."""

    model: nn.Module
    trace: Trace
    # Of the largest pass.
    inputs: Inputs
    # The modules on which the user has hooks, which must see what they see in plain PyTorch.
    hooked: set[nn.Module]
    # The values that earlier transforms have got, by their names.
    chosen: dict[str, Any] = field(default_factory=dict)
    # The modules that they run under autocast.
    regions: set[nn.Module] = field(default_factory=set)
    # The layers that add up their products before they round, as those with adapters then do.
    fused: set[nn.Module] = field(default_factory=set)
    # Of the recorded update, if there was one, and whether the loop takes second derivatives.
    gradients: Sensitivity | None = None
    creates_graph: bool = False
    # What stands in for a parameter in a replay. None while the weights are sharded.
    weight: Callable[[nn.Parameter], Tensor] | None = Tensor.detach

    @functools.cached_property
    def device(self) -> torch.device:
        return device_of(self.model)

    @functools.cached_property
    def products(self) -> Mapping[Op, Product]:
        return products_in(self.trace)

    @functools.cached_property
    def signature(self) -> str:
        """Equal for two runs of one model on batches of one shape."""
        operators = [(op.name, op.shape, str(op.dtype), op.needs_gradient) for op in self.trace.ops]
        return hashlib.sha256(repr(operators).encode()).hexdigest()

    @functools.cached_property
    def activation_bytes(self) -> int:
        """An upper bound for what a pass without checkpoints holds for its backward pass."""
        fresh = (op for op in self.trace.ops if op.needs_gradient and not op.is_alias)
        attention = (p.factors for op, p in self.products.items() if op.name == ATTENTION)
        scores = (f[0].size // f[0].shape[-1] * f[1].shape[-2] for f in attention if len(f) == 3)
        on_cpu = self.device.type == "cpu"  # where attention may hold its scores
        return sum(op.size * op.dtype.itemsize for op in fresh) + 8 * on_cpu * sum(scores)

    @property
    def has_checkpoints(self) -> bool:
        return bool(self.trace.checkpoints or self.trace.reentrant)

    @property
    def exposed(self) -> set[Op]:
        """The operators whose results reach code outside the model's modules."""
        hooked = (call for call in self.trace.calls if call.module in self.hooked)
        seen_by_hooks = {op for call in hooked for op in (*call.inputs, *call.outputs)}
        return seen_by_hooks | {op for op in self.trace.ops if op.is_kept or op.is_output}

    @property
    def is_autocast(self) -> bool:
        """Whether products run under autocast, the user's or ours."""
        return bool(self.trace.is_autocast or self.regions)

    @property
    def is_lowered(self) -> bool:
        """Whether products run in 16 bits, by any means."""
        return self.is_autocast or any(op.dtype.itemsize == 2 for op in self.products)

    def runs_in_16_bits(self, product: Op) -> bool:
        is_inside = any(call.module in self.regions for call in product.call.stack)
        return is_inside or product.dtype.itemsize == 2

    def names_of(self, modules: Iterable[nn.Module]) -> tuple[str, ...]:
        """In the model's own order. The model itself is ""."""
        wanted = set(modules)
        return tuple(name for name, module in self.model.named_modules() if module in wanted)

    def private_copy(self) -> PrivateCopy:
        return PrivateCopy(self.model)
