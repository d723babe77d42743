"""Makes the pretrained part of a model cheaper and less noisy while its head is being solved."""

from collections.abc import Callable, Collection
from typing import Any

from torch import nn

from sooner.profile.roles import weights_in
from sooner.profile.trace import Trace


def in_evaluation_mode(
    module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """The module alone, and not its children."""
    training, module.training = module.training, False
    try:
        return forward(*args, **kwargs)
    finally:
        module.training = training


def lower_layers(
    trace: Trace, trained: Collection[nn.Parameter], share: float
) -> list[nn.Parameter]:
    """The trained parameters within the first `share` of the model's arithmetic."""
    weights = weights_in(trace)
    remaining, lower = share * sum(weight.flops for weight in weights.values()), []
    for parameter in trace.parameters if share else ():
        remaining -= weights[parameter].flops if parameter in weights else 0
        if remaining < 0:
            break
        if parameter in trained:
            lower.append(parameter)
    return lower
