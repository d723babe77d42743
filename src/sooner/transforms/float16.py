"""Mixed precision in float16, for GPUs that have tensor cores but no bfloat16."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sooner._torch_private import own_parameters
from sooner.functional.gradient_scaling import enter_region, leave_region, zero_unless_finite
from sooner.hardware.devices import Reading, has_native_bfloat16
from sooner.optim.optimizers import parameters_of, stored_values
from sooner.profile.profile import Profile
from sooner.profile.pytree import map_tensors, tensors_in
from sooner.profile.trace import Op
from sooner.runtime.events import Update
from sooner.runtime.wrappers import TRAINING_MODE
from sooner.transforms.base import Choice
from sooner.transforms.precision.base import PRODUCTS, Precision
from sooner.transforms.precision.regions import UP, find_regions


class Float16(Precision):
    """Regions as for bfloat16, inside modules that scale their gradient and unscale it again.

    Those modules are as large as they can be without the loop seeing a scaled gradient.
    """

    name = "float16"
    part_of = "bfloat16"
    dtype = torch.float16
    fails_when_sharded = "use the mixed precision policy of fully_shard"

    def slowness(self, device: torch.device) -> str | None:
        if device.type != "cuda" or torch.cuda.get_device_capability(device) < (7, 0):
            return "it needs a CUDA device with tensor cores"
        if has_native_bfloat16(device):
            return "this device has bfloat16"
        return 'it has not run on a real GPU yet; ask for it with {"use": "untimed"}'

    def choose(self, profile: Profile) -> Choice:
        if profile.creates_graph:
            return self.off("the loop takes second derivatives, which its scaling lacks")
        if len({parameter.device for parameter in profile.model.parameters()}) > 1:
            return self.off("the model is on several devices, and its scale on one")
        choice = super().choose(profile)
        smallest = choice.value == PRODUCTS
        found = find_regions(profile, _unscalable(profile), smallest=smallest)
        self._scaled = found.modules
        # Elsewhere, an unscaled gradient would be in 16 bits.
        inside = profile.names_of(part for module in found.modules for part in module.modules())
        edges = {name: e for name, e in choice.edges.items() if e == UP or name in inside}
        return dataclasses.replace(choice, edges=edges)

    def sensitive_operators(self, profile: Profile) -> set[Op]:
        return super().sensitive_operators(profile) | _unscalable(profile)

    def apply(self, choice: Choice) -> None:
        super().apply(choice)
        for module in self._scaled:
            tables = [table for table in map(own_parameters, module.modules()) if table]
            self.intercept(module, functools.partial(self._run_scaled, tables), TRAINING_MODE)
        self._was_finite: Reading | None = None
        self.listen(self.context.wrappers.on_gradients, self._check_range)

    def _run_scaled(
        self, tables: list[dict[str, Any]], forward: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        slots = [(t, k, p) for t in tables for k, p in t.items() if p is not None]
        read = [*tensors_in((args, kwargs)), *(weight for _, _, weight in slots)]
        sources = list({id(t): t for t in read if t.requires_grad}.values())
        if not (self._is_casting and sources and torch.is_grad_enabled()):
            return self._cast_outputs(forward, args, kwargs)
        token, entered = enter_region(sources)
        stand_in = _replacing(sources, entered)
        try:
            for table, key, weight in slots:
                table[key] = stand_in(weight)
            output = self._cast_outputs(forward, *map_tensors(stand_in, (args, kwargs)))
        finally:
            for table, key, weight in slots:
                table[key] = weight
        results = list({id(t): t for t in tensors_in(output) if t.requires_grad}.values())
        return map_tensors(_replacing(results, leave_region(token, results)), output)

    def _check_range(self, update: Update) -> None:
        """A GPU zeroes gradients that have overflowed, and the host hears of it an update later."""
        if any(hasattr(optimizer, "found_inf") for optimizer in self.context.optimizers):
            return  # the loop's own `GradScaler` skips such an update
        weights = (p for optimizer in self.context.optimizers for p in parameters_of(optimizer))
        gradients = [p.grad for p in weights if p.grad is not None]
        was_finite, self._was_finite = self._was_finite, None
        has_overflowed = was_finite is not None and not was_finite.take()
        is_simple = all(
            (g.device, g.dtype, g.layout) == (self._device, torch.float32, torch.strided)
            for g in gradients
        )
        if gradients and is_simple and not (has_overflowed or self._device.type == "cpu"):
            self._was_finite = Reading(zero_unless_finite(gradients))
            return
        values = list(map(stored_values, gradients))
        update.held = not torch.nn.utils.get_total_norm(values, torch.inf).isfinite()
        if has_overflowed or update.held:
            self._go_back("a number left its range, so that gradient was dropped")


def _unscalable(profile: Profile) -> set[Op]:
    """Operators whose gradient would leave a module other than by its inputs and weights.

    A loss counts too, since its gradient says nothing of the size of those behind it.
    """
    found, reentrant = set[Op](), profile.trace.reentrant
    for op in profile.trace.ops:
        found.update([op] * (op.is_output and op.needs_gradient and op.size == 1))
        for source in (source for source in op.inputs if source.needs_gradient):
            if (weight := source.parameter) is not None:
                is_own = any(weight is own for own in op.module.parameters())
                found.update([op] * (weight in reentrant or not is_own))
            elif op.call not in source.call.stack and source not in op.call.inputs:
                found.add(op)
    return found


def _replacing(old: list[Tensor], new: list[Tensor]) -> Callable[[Tensor], Tensor]:
    by_id = dict(zip(map(id, old), new, strict=True))
    return lambda tensor: by_id.get(id(tensor), tensor)
