"""Tells the models whose plan would cost more than a short run of theirs could gain."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from sooner.data.live import newest_iterator
from sooner.script.own_optimizers import StandIn

# A plan takes some 20 ms, and saves such a model about 0.1 ms an update.
PLAIN_UPDATES = 256
_MOST_PARAMETERS, _MOST_PRODUCTS = 200_000, 20_000_000
_DENSE = (nn.Linear, nn.LayerNorm, nn.BatchNorm1d, nn.PReLU)


def is_tiny(model: nn.Module, optimizer: Optimizer, inputs: Iterable[Any]) -> bool:
    """Only dense networks count, since only their work follows from their weights and batch.

    The answer follows from the model and its batch alone, so a sweep's trials are treated alike.
    """
    tensors, weights = [x for x in inputs if isinstance(x, Tensor)], list(model.parameters())
    # Sequences may meet attention that is built from linear layers.
    if (
        not tensors
        or any(map(is_lazy, weights))
        or any(t.dim() == 3 or t.is_nested for t in tensors)
    ):
        return False
    layers = [m for m in model.modules() if next(m.parameters(recurse=False), None) is not None]
    first = next((layer for layer in layers if isinstance(layer, nn.Linear)), None)
    if first is not None and all(isinstance(layer, _DENSE) for layer in layers):
        rows = max(tensor.numel() for tensor in tensors) / max(1, first.in_features)
    elif isinstance(optimizer, StandIn) and _is_table_and_matrices(tensors, weights):
        rows = max(map(len, tensors))
    else:
        return False
    parameters = sum(weight.numel() for weight in weights)
    return parameters <= _MOST_PARAMETERS and parameters * rows <= _MOST_PRODUCTS


def _is_table_and_matrices(tensors: list[Tensor], weights: list[nn.Parameter]) -> bool:
    """A framework with its own optimizer, such as Keras, has its own dense layers too."""
    is_table = all(tensor.dim() == 2 and tensor.is_floating_point() for tensor in tensors)
    return is_table and all(weight.dim() <= 2 for weight in weights)


def could_gain(optimizer: Optimizer) -> bool:
    """A plan only slows a tiny model's passes, so a gain must come from its step or loader."""
    from sooner.data.capacity import cores_of_this_rank  # on use, like the rest of the core
    from sooner.optim.optimizers import only_adds

    if isinstance(optimizer, StandIn):
        return False
    return not only_adds(optimizer) or (newest_iterator() is not None and cores_of_this_rank() > 1)
