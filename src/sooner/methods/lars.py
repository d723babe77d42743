"""LARS: layer-wise adaptive rate scaling (You et al., arXiv 1708.03888), around any optimizer."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sooner.errors import ConfigError, ConfigTypeError, real_number
from sooner.functional import trust_ratio
from sooner.optim.optimizers import (
    Group,
    OptimizerWrapper,
    override,
    require_optimizer,
    runs_line_search,
    scale_gradients,
)
from sooner.shards import local_parts, norms

Filter = Callable[[str, Tensor], bool]


class LARS(OptimizerWrapper):
    """Rescales each tensor's gradient to `t · (g + λw)`, then steps the wrapped optimizer.

    `t = coefficient · ‖w‖ / (‖g‖ + λ‖w‖ + epsilon)`; `use_clip` caps `t / lr` at 1. Tensors that
    fail `lars_filter` keep their gradient and get no weight decay. λ is each group's own, unless
    `weight_decay` replaces it for the tensors that pass `decay_filter`. Gradients are first
    divided by `loss_scale`.

    Filters take `(name, parameter)`, and by default pass tensors with two or more axes. Names
    come from `model`, or from an optimizer that was built from `named_parameters()`.

    >>> layer = nn.Linear(4, 2)
    >>> optimizer = LARS(torch.optim.SGD(layer.parameters(), lr=1.0, momentum=0.9))
    >>> layer(torch.ones(1, 4)).sum().backward()
    >>> optimizer.step()
    """

    def __init__(
        self,
        optimizer: Optimizer,
        *,
        coefficient: float = 1e-3,
        epsilon: float = 1e-5,
        use_clip: bool = False,
        weight_decay: float | None = None,
        decay_filter: Filter | None = None,
        lars_filter: Filter | None = None,
        loss_scale: float = 1.0,
        model: nn.Module | None = None,
    ) -> None:
        require_optimizer(optimizer)
        if runs_line_search(optimizer):
            raise ConfigError("LARS cannot wrap a line search such as L-BFGS. Wrap SGD instead.")
        if not isinstance(use_clip, bool):
            raise ConfigTypeError(f"use_clip must be True or False, got {use_clip!r}.")
        for name, given in (("decay_filter", decay_filter), ("lars_filter", lars_filter)):
            if given is not None and not callable(given):
                raise ConfigTypeError(f"{name} must take (name, parameter), got {given!r}.")
        if not isinstance(model, nn.Module | None):
            raise ConfigTypeError(f"model must be a torch.nn.Module, got {type(model).__name__}.")
        self.coefficient = real_number("coefficient", coefficient)
        self.epsilon = real_number("epsilon", epsilon, zero_allowed=True)
        self.loss_scale = real_number("loss_scale", loss_scale)
        if weight_decay is not None:
            weight_decay = real_number("weight_decay", weight_decay, zero_allowed=True)
        self.use_clip, self.weight_decay = use_clip, weight_decay
        self.lars_filter, self.decay_filter, self.model = lars_filter, decay_filter, model
        # For each parameter: whether it passes `lars_filter`, and whether `decay_filter`.
        self.verdicts: dict[Tensor, tuple[bool, bool]] = {}
        self._apply_filters(optimizer)
        super().__init__(optimizer)

    def _apply_filters(self, optimizer: Optimizer) -> None:
        filters = (self.lars_filter, self.decay_filter)
        names: dict[Tensor, str] = {}
        for group in optimizer.param_groups:
            names.update(zip(group["params"], group.get("param_names", ()), strict=False))
        if self.model is not None:
            names.update((p, name) for name, p in self.model.named_parameters())
        for parameter in (p for group in optimizer.param_groups for p in group["params"]):
            if any(filters) and parameter not in names:
                raise ConfigError(
                    f"LARS's filters need a name for each parameter, and one of shape "
                    f"{tuple(parameter.shape)} has none. Pass model=, or build the optimizer "
                    "from model.named_parameters()."
                )
            scaled, decayed = (
                parameter.dim() >= 2 if passes is None else passes(names[parameter], parameter)
                for passes in filters
            )
            self.verdicts[parameter] = (bool(scaled), bool(decayed))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with ExitStack() as scope:
            with torch.no_grad():
                for group in self.param_groups:
                    self._rewrite_gradients(group)
                    if "weight_decay" in group:
                        override(scope, group, weight_decay=0.0)
            self.optimizer.step()
        return loss

    def _rewrite_gradients(self, group: Group) -> None:
        if self.loss_scale != 1:
            scale_gradients(group["params"], 1 / self.loss_scale)
        batches: dict[tuple[torch.device, float], list[Tensor]] = defaultdict(list)
        for parameter in group["params"]:
            if parameter.grad is None:
                continue
            if parameter not in self.verdicts:  # added later, by surgery or `add_param_group`
                self._apply_filters(self.optimizer)
            scaled, decayed = self.verdicts[parameter]
            if self.weight_decay is None:
                decay = group.get("weight_decay", 0.0)
            else:
                decay = self.weight_decay if decayed else 0.0
            if scaled:
                batches[parameter.device, decay].append(parameter)
        for (_, decay), weights in batches.items():
            self._rescale(weights, decay, group)

    def _rescale(self, weights: list[Any], decay: float, group: Group) -> None:
        for weight in weights:
            if weight.grad.is_sparse:
                weight.grad = weight.grad.to_dense() if decay else weight.grad.coalesce()
        gradients = [w.grad.values() if w.grad.is_sparse else w.grad for w in weights]
        ratios = trust_ratio(
            norms(weights),
            norms(gradients),
            coefficient=self.coefficient,
            epsilon=self.epsilon,
            weight_decay=decay,
            clip_at_rate=group["lr"] if self.use_clip else None,
        )
        gradients = local_parts(gradients)
        if decay:
            torch._foreach_add_(
                gradients, local_parts(weights), alpha=-decay if group.get("maximize") else decay
            )
        torch._foreach_mul_(gradients, ratios.unbind())
