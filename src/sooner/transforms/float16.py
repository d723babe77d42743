"""Mixed precision in float16, for GPUs that have tensor cores but no bfloat16."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from sooner._torch_private import own_parameters
from sooner.functional.gradient_scaling import enter_region, leave_region
from sooner.hardware.devices import has_native_bfloat16
from sooner.optim.optimizers import parameters_of
from sooner.profile.profile import Profile
from sooner.profile.pytree import map_tensors, tensors_in
from sooner.profile.trace import Op
from sooner.runtime.events import Update
from sooner.transforms.base import Choice
from sooner.transforms.precision.base import Precision


class Float16(Precision):
    """Each region scales its own gradient, so the loop never sees a scaled one."""

    name = "float16"
    part_of = "bfloat16"
    dtype, is_sealed = torch.float16, True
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
        return super().choose(profile)

    def sensitive_operators(self, profile: Profile) -> set[Op]:
        """Also those whose gradient would leave a module other than by its inputs and weights."""
        found, reentrant = super().sensitive_operators(profile), profile.trace.reentrant
        for op in profile.trace.ops:
            for source in (source for source in op.inputs if source.needs_gradient):
                if (weight := source.parameter) is not None:
                    is_own = any(weight is own for own in op.module.parameters())
                    found.update([op] * (weight in reentrant or not is_own))
                elif op.call not in source.call.stack and source not in op.call.inputs:
                    found.add(op)
        return found

    def apply(self, choice: Choice) -> None:
        super().apply(choice)
        self.listen(self.context.wrappers.on_gradients, self._check_range)

    def region(self, name: str, casts_back: bool) -> Callable[..., Any]:
        modules = self.context.model.get_submodule(name).modules()
        tables = [table for table in map(own_parameters, modules) if table]
        return functools.partial(self._run_scaled, tables)

    def _run_scaled(
        self, tables: list[dict[str, Any]], forward: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        slots = [(t, k, p) for t in tables for k, p in t.items() if isinstance(p, nn.Parameter)]
        read = [*tensors_in((args, kwargs)), *(weight for _, _, weight in slots)]
        sources = list({id(t): t for t in read if t.requires_grad}.values())
        if not (self._is_casting and sources and torch.is_grad_enabled()):
            return self._run_region(True, forward, args, kwargs)
        token, entered = enter_region(sources)
        stand_in = _replacing(sources, entered)
        try:
            for table, key, weight in slots:
                table[key] = stand_in(weight)
            output = self._run_region(True, forward, *map_tensors(stand_in, (args, kwargs)))
        finally:
            for table, key, weight in slots:
                table[key] = weight
        results = list({id(t): t for t in tensors_in(output) if t.requires_grad}.values())
        return map_tensors(_replacing(results, leave_region(token, results)), output)

    def _check_range(self, update: Update) -> None:
        """Like `GradScaler`, it waits for the device, and skips an update that has overflowed."""
        weights = (p for optimizer in self.context.optimizers for p in parameters_of(optimizer))
        dense = [p.grad for p in weights if p.grad is not None and not p.grad.is_sparse]
        if not torch.nn.utils.get_total_norm(dense, torch.inf).isfinite():
            update.held = True
            self._go_back("a number left its range, so that update was skipped")


def _replacing(old: list[Tensor], new: list[Tensor]) -> Callable[[Tensor], Tensor]:
    by_id = dict(zip(map(id, old), new, strict=True))
    return lambda tensor: by_id.get(id(tensor), tensor)
