"""Steps the two factors of each low-rank adapter together, inside the user's own Adam."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Adam, Optimizer

from sooner.errors import real_number
from sooner.functional.low_rank import Factor, low_rank_steps
from sooner.methods.fewer_steps.base import InsideOptimizer
from sooner.optim.learning_rates import learning_rate_of
from sooner.optim.momentum import advance_momentum, hide_gradients
from sooner.optim.optimizers import Group
from sooner.profile.adapters import Adapter, adapters_in
from sooner.profile.trace import Trace
from sooner.runtime.dry_run import DryRun
from sooner.runtime.events import Update
from sooner.runtime.method import Stage
from sooner.settings import Positive

# This bounds the temporary memory of one stack of adapters.
_STACK_ELEMENTS = 2**23


class PoLoRA(InsideOptimizer):
    """At a `scale` of 1, a step lowers the loss as much as Adam's would, to first order."""

    name = "polora"
    stage = Stage.UPDATE
    # At a learning rate far below the best one it loses, and nothing tells which that is.
    levels = ()
    fails_when_sharded = "each rank holds only a part of an adapter"

    @classmethod
    def use_type(cls) -> Any:
        return bool

    def __init__(self, scale: Positive = 1.0) -> None:
        super().__init__()
        self.scale = real_number("polora's scale", scale)

    def set_up(self) -> None:
        super().set_up()
        self._adapters: list[Adapter] = []
        self.enter_optimizer((Adam,), "Adam and AdamW")

    def plan(self, dry_run: DryRun, trace: Trace) -> str | None:
        trained = self.context.trained_parameters()
        found = [own for own in adapters_in(trace) if own.down in trained and own.up in trained]
        if not found:
            return "the model trains no low-rank adapter"
        groups = self._optimizer.param_groups
        places = {p: index for index, group in enumerate(groups) for p in group["params"]}
        self._adapters = [own for own in found if places[own.down] == places[own.up]]
        if not self._adapters:
            return "you have put the adapters' two factors in different parameter groups"
        self.report_applied(f"{len(self._adapters)} adapters")
        return None

    def before_update(self, update: Update, optimizer: Optimizer) -> None:
        super().before_update(update, optimizer)
        for group in optimizer.param_groups if self.applied else ():
            members = {p for p in group["params"] if p.grad is not None}
            alike: dict[Any, list[Adapter]] = defaultdict(list)
            for own in (own for own in self._adapters if {own.down, own.up} <= members):
                alike[own.down.shape, own.up.shape, own.rank_axes, own.up.device].append(own)
            for adapters in alike.values():
                count = max(1, _STACK_ELEMENTS // max(p.numel() for p in adapters[0][:2]))
                with torch.autocast(adapters[0].up.device.type, enabled=False):
                    for first in range(0, len(adapters), count):
                        self._step(adapters[first : first + count], group)
                hide_gradients(update.scope, [p for own in adapters for p in own[:2]])

    def _step(self, adapters: list[Adapter], group: Group) -> None:
        sides: list[list[Tensor]] = [[own.down for own in adapters], [own.up for own in adapters]]
        axes, learning_rate = adapters[0].rank_axes, learning_rate_of(group)
        factors = [self._factor(*side, group) for side in zip(sides, axes, strict=True)]
        size = (1 if group["maximize"] else -1) * learning_rate * self.scale
        for weights, axis, steps in zip(sides, axes, low_rank_steps(*factors), strict=True):
            if group["weight_decay"]:
                torch._foreach_mul_(weights, 1 - learning_rate * group["weight_decay"])
            steps = (steps.mT if axis else steps).contiguous()
            torch._foreach_add_(weights, steps.unbind(), alpha=size)

    def _factor(self, weights: list[Tensor], rank_axis: int, group: Group) -> Factor:
        def stacked(tensors: Sequence[Tensor]) -> Tensor:
            stack = torch.stack([tensor.T if rank_axis else tensor for tensor in tensors])
            return stack.to(torch.promote_types(stack.dtype, torch.float32))

        first, second = group["betas"]
        ahead = stacked(advance_momentum(self._optimizer, group, weights, float(first)))
        states = [self._optimizer.state[weight] for weight in weights]
        means, squares = (stacked([s[slot] for s in states]) for slot in ("exp_avg", "exp_avg_sq"))
        count, curvature = states[0]["step"], squares.mean(1, keepdim=True)
        roots = squares.div_(1 - second**count).sqrt_().add_(group["eps"])
        return Factor(stacked(weights), ahead, curvature, means.div_(1 - first**count).div_(roots))
