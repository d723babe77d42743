"""Whole training steps, one for each freezing depth."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sooner.compat.freeze_opt import FreezeOpt
from sooner.errors import ConfigError, real_number, whole_number
from sooner.methods import Accumulation
from sooner.optim.optimizers import parameters_of


def freeze_cell(
    reducer_flag: bool,
    network: Callable[..., Tensor],
    optimizer: FreezeOpt,
    sens: float = 1.0,
    grad: Any = None,
    use_grad_accumulation: bool = False,
    mean: bool | None = None,
    degree: int | None = None,
    max_accumulation_step: int = 1,
) -> tuple[Callable[..., Tensor], ...]:
    """One callable for each depth. It takes a batch, trains on it and returns the loss.

    Args:
        reducer_flag: Sum the trained gradients over the default process group.
        network: Takes a batch and returns the loss.
        optimizer: Its groups are the depths; its schedule is not used.
        sens: The gradient of the loss, so a fixed loss scale.
        grad: MindSpore's gradient operator. Autograd needs none, so it is not used.
        use_grad_accumulation: Update once in `max_accumulation_step` calls, at the depth of
            the window's first call.
        mean: Divide the reduced sum by `degree`. On unless False.
        degree: By default the number of workers.
        max_accumulation_step: The window's length.
    """
    if not isinstance(optimizer, FreezeOpt):
        raise TypeError(f"freeze_cell takes a FreezeOpt, got {type(optimizer).__name__}. Wrap it.")
    if not callable(network):
        raise TypeError(f"network must take a batch and return the loss, got {network!r}.")
    sens = real_number("sens", sens)
    window = whole_number("max_accumulation_step", max_accumulation_step)
    divisor = 1
    if reducer_flag and not (dist.is_available() and dist.is_initialized()):
        raise ConfigError("reducer_flag needs workers. Call init_process_group first.")
    if reducer_flag and mean is not False:
        divisor = dist.get_world_size() if degree is None else whole_number("degree", degree, 1)
    optimizer.bind(
        network if isinstance(network, nn.Module) else optimizer.runtime.run_state.model,
        [Accumulation(window)] if use_grad_accumulation and window > 1 else [],
    )

    def in_window() -> bool:
        return optimizer.runtime.pipeline.has_partial_update

    def train(depth: int, /, *args: Any, **kwargs: Any) -> Tensor:
        if not in_window():
            optimizer.freezing.forced_depth = depth
        optimizer.zero_grad()
        loss = network(*args, **kwargs)
        loss.backward(torch.full_like(loss, sens))
        if reducer_flag:
            frozen = set(optimizer.runtime.pipeline.frozen_parameters())
            trained = [p for p in parameters_of(optimizer) if p.requires_grad and p not in frozen]
            _reduce(trained, divisor)
        optimizer.step()
        optimizer.zero_grad()
        if not in_window():
            optimizer.freezing.forced_depth = None
        return loss.detach()

    return tuple(functools.partial(train, d) for d in range(len(optimizer.freezing.groups)))


def _reduce(parameters: list[nn.Parameter], divisor: int) -> None:
    pending = []
    for parameter in parameters:
        if parameter.grad is None:  # another worker's batch may have reached it
            parameter.grad = torch.zeros_like(parameter)
        pending.append(dist.all_reduce(parameter.grad.div_(divisor), async_op=True))
    for work in pending:
        work.wait()
