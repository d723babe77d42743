"""Tells trained weights from freshly initialised ones."""

import math

import torch
from torch import Tensor, nn

from sooner.shards import whole

_LEAST_SIDE, _MOST_SIDE = 16, 256
# Random matrices of at least that size stay well below this multiple of the Marchenko-Pastur edge.
_EDGE_MARGIN = 1.35


@torch.no_grad()
def sign_of_training(model: nn.Module) -> str | None:
    """The first thing that no usual initialisation produces, or None if the model looks fresh.

    Running statistics are no such sign: a single forward pass moves them.
    """
    for module_name, module in model.named_modules():
        if isinstance(module, nn.Embedding) and not module.weight.requires_grad:
            continue  # a fixed table, such as sinusoids, says nothing about the rest
        own = dict(module.named_parameters(module_name, recurse=False))
        has_matrix = any(parameter.dim() > 1 for parameter in own.values())
        for name, parameter in own.items():
            if not parameter.is_floating_point() or parameter.numel() < 2:
                continue
            is_scale = parameter.dim() == 1 and not has_matrix and name.endswith("weight")
            if is_scale and (scales := whole(parameter)).min() != scales.max():
                return f"the scales in {name!r} differ"
            is_layer = parameter.dim() > 1 and name.endswith("weight")
            if is_layer and _has_dominant_direction(whole(parameter)):
                return f"{name!r} is not random"
    return None


def _has_dominant_direction(weight: Tensor) -> bool:
    matrix = weight.flatten(1)[:_MOST_SIDE, :_MOST_SIDE].float().cpu()
    if min(matrix.shape) < _LEAST_SIDE or not matrix.isfinite().all():
        return False
    matrix = matrix - matrix.mean()
    edge = matrix.std() * sum(map(math.sqrt, matrix.shape))
    return bool(torch.linalg.matrix_norm(matrix, 2) > _EDGE_MARGIN * edge)
