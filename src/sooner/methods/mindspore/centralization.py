"""Gradient centralization (Yong et al., arXiv 2004.01461)."""

from collections.abc import Collection
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from sooner.errors import ConfigError, whole_number
from sooner.functional.normalization import centralize, has_slices
from sooner.optim.optimizers import gradient_decay, runs_line_search
from sooner.profile.trace import Trace
from sooner.profile.weights import axes_by_type, axes_by_use
from sooner.runtime.dry_run import DryRun
from sooner.runtime.events import Update
from sooner.runtime.method import Method
from sooner.settings import (
    Indices,
)
from sooner.shards import local, local_slice_means


class Centralization(Method):
    """Gives each output's slice of a weight's gradient, L2 decay included, a mean of zero.

    `groups` limits it to the optimizer's parameter groups with those indices.
    """

    name = "centralization"
    gives_way_to = ("dim_reduce",)

    @classmethod
    def from_config(
        cls, config: Any, *, in_level: bool, switched_on: Collection[str]
    ) -> Self | None:
        with_less_bn = "less_bn" in switched_on and config.less_bn.gc_flag
        return super().from_config(config, in_level=with_less_bn, switched_on=switched_on)

    def __init__(self, groups: Indices | None = None) -> None:
        self.groups = None if groups is None else [whole_number("groups", g, 0) for g in groups]

    def set_up(self) -> None:
        self._axes: dict[Tensor, int] = {}
        count = len(self.context.optimizer.param_groups)
        if any(index >= count for index in self.groups or ()):
            raise ConfigError(
                f"centralization names the groups {self.groups}, but the optimizer has {count}. "
                f"Use indices from 0 to {count - 1}."
            )
        if runs_line_search(self.context.optimizer):
            return self.stand_aside("a line search needs the true gradient")
        self.watches_forward = self.needs_trace()
        self._select(None)

    def prepare(self, dry_run: DryRun) -> None:
        self._select(dry_run.trace or Trace())

    def needs_trace(self) -> bool:
        model = self.context.model
        known = axes_by_type(model)
        return any(is_lazy(p) or (p.dim() > 1 and p not in known) for p in model.parameters())

    def output_axes(self, trace: Trace | None) -> dict[nn.Parameter, int | None]:
        """Until a pass shows how it is used, a tensor of no known layer is read row by row."""
        model = self.context.model
        unknown = axes_by_use(trace) if trace else dict.fromkeys(model.parameters(), 0)
        return {**unknown, **axes_by_type(model)}

    def _select(self, trace: Trace | None) -> None:
        self._axes = {
            parameter: axis
            for parameter, axis in self.output_axes(trace).items()
            if axis is not None and not is_lazy(parameter) and has_slices(parameter, axis)
        }
        count = sum(p in self._axes for group in self._groups() for p in group["params"])
        if count:
            self.report_applied(f"{count} weight tensors")
        elif trace or not self.watches_forward:
            self.stand_aside("no linear, embedding or ungrouped convolution weight is trained")

    def _groups(self) -> list[dict[str, Any]]:
        groups = self.context.optimizer.param_groups
        return groups if self.groups is None else [groups[i] for i in sorted(set(self.groups))]

    def before_update(self, update: Update, optimizer: Optimizer) -> None:
        for group in self._groups():
            decay = gradient_decay(optimizer, group)
            gradients, means = [], []
            for parameter in group["params"]:
                axis, gradient = self._axes.get(parameter), parameter.grad
                if axis is None or gradient is None:
                    continue
                if gradient.is_sparse:
                    parameter.grad = gradient = gradient.coalesce()
                    gradient.values().copy_(centralize(gradient.values()))
                    continue
                mean = local_slice_means(gradient, axis)
                if decay:  # the optimizer adds λw itself, so only its mean is taken out here
                    mean.add_(local_slice_means(parameter, axis), alpha=decay)
                gradients.append(local(gradient))
                means.append(mean)
            if gradients:
                torch._foreach_sub_(gradients, means)
