"""Reads the shape of the user's learning-rate schedule, and changes single tensors' rates."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer

from sooner.optim.optimizers import Group, innermost
from sooner.shards import local

# An adaptive optimizer that is built with such a rate takes its real one from the schedule.
_PLACEHOLDER_RATE = 0.1
_SAVED = ("built_with", "highest", "climbing", "seen", "climb")


def learning_rate_of(group: Group) -> float:
    return float(group["lr"])


class PeakLearningRate:
    """The top of a schedule that is seen one update at a time, and may be set by hand.

    While the rate still climbs, the peak is taken to be what the optimizer or its scheduler was
    built with. From then on it is the highest rate seen.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._built_with_each = [learning_rate_of(group) for group in optimizer.param_groups]
        self._built_with = max(self._built_with_each)
        self._highest, self._climbing = 0.0, True
        # The updates seen, and how many it took to reach the highest rate.
        self._seen = self._climb = 0

    @property
    def is_climbing(self) -> bool:
        return self._climbing

    def follow(self, indices: Sequence[int] | None = None) -> float:
        """Take note of the present rates, of all groups or of these, and return the peak."""
        groups = self._optimizer.param_groups
        if indices is not None:
            groups = [groups[index] for index in indices]
            if not self._seen:
                built = self._built_with_each
                self._built_with = max((built[i] for i in indices if i < len(built)), default=0.0)
        rate = max(map(learning_rate_of, groups))
        self._seen += 1
        if rate > self._highest or not self._highest:
            self._highest, self._climb = rate, self._seen
        elif rate < self._highest or self._seen > 2 * self._climb:  # a stair may pause for a while
            self._climbing = False
        if not self._climbing:
            return self._highest
        announced = max(
            float(group.get("max_lr", group.get("initial_lr", self._built_with)))
            for group in groups
        )
        if announced > _PLACEHOLDER_RATE and not isinstance(innermost(self._optimizer), SGD):
            announced = 0.0
        return max(self._highest, announced) or 1.0

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, f"_{name}") for name in _SAVED}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update({f"_{name}": state[name] for name in _SAVED})


def scale_step(scope: ExitStack, parameters: Sequence[Tensor], factor: float) -> None:
    """When `scope` closes, whatever moved `parameters` since this call counts `factor` times."""
    moving = [local(p.detach()) for p in parameters if p.grad is not None]
    if moving and factor != 1:
        scope.callback(torch._foreach_lerp_, moving, torch._foreach_mul(moving, 1.0), 1 - factor)
