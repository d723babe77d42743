"""Tells fresh weights from trained ones. What no usual initialiser gives counts as trained."""

import math

import torch
from torch import Tensor, nn

from sooner.shards import whole

_LEAST_SIDE, _MOST_SIDE = 16, 256
# Random matrices of at least that size stay well below this multiple of the Marchenko-Pastur edge.
_EDGE_MARGIN = 1.35
_LEAST_VALUES, _MOST_VALUES = 128, 2**16
# The tests below take about one fresh tensor in a million for a trained one.
_CHANCE = 1e-6
# A uniform sample has about 40 values in the band that is tested at its edge.
_BAND, _LEAST_IN_BAND = 40, 12
# Of a normal distribution, and of one that is cut off at two deviations.
_KURTOSIS, _LEAST_KURTOSIS = 3.0, 2.36
# Some initialisers add noise of this size to zero.
_NEARLY_ZERO = 1e-5


@torch.no_grad()
def sign_of_training(model: nn.Module) -> str | None:
    """The first thing that no usual initialisation produces, or None if the model looks fresh.

    Running statistics are no such sign: a single forward pass moves them.
    """
    for module_name, module in model.named_modules():
        if isinstance(module, nn.Embedding) and not module.weight.requires_grad:
            continue  # a fixed table, such as sinusoids, says nothing about the rest
        own = {
            name: whole(parameter)
            for name, parameter in module.named_parameters(module_name, recurse=False)
            if parameter.is_floating_point() and not nn.parameter.is_lazy(parameter)
        }
        matrices = [tensor for tensor in own.values() if tensor.dim() > 1]
        for name, tensor in own.items():
            if sign := _sign_in(name, tensor, matrices):
                return sign
    return None


def _sign_in(name: str, tensor: Tensor, matrices: list[Tensor]) -> str | None:
    values = tensor.flatten()[:_MOST_VALUES].cpu().double()
    # Zeros come from padding rows, masks and sparse initialisers.
    values = values[values.abs() > 0]
    if len(values) < 2 or values.min() == values.max() or values.abs().max() < _NEARLY_ZERO:
        return None
    role = name.rpartition(".")[2]
    if tensor.dim() == 1 and not matrices and "weight" in role:
        return f"the scales in {name!r} differ"
    if tensor.dim() == 1 and "bias" in role:
        is_fresh = _is_fresh_bias(values, matrices, torch.finfo(tensor.dtype).eps)
    elif any(_holds_norms_of(tensor, matrix) for matrix in matrices):
        is_fresh = True
    elif not tensor.requires_grad and "weight" not in role:
        is_fresh = True  # a fixed table again
    else:
        is_fresh = _is_random(values, torch.finfo(tensor.dtype).eps)
        is_fresh = is_fresh and not _has_dominant_direction(tensor)
    return None if is_fresh else f"{name!r} is not as an initialiser leaves it"


def _is_fresh_bias(values: Tensor, matrices: list[Tensor], rounding: float) -> bool:
    """Torch's layers draw it uniformly, within one over the root of the number of inputs."""
    if 2 * len(distinct := values.unique()) <= len(values) and len(distinct) <= 3:
        return True  # set by hand, as for a forget gate
    reaches = [float(values.abs().max()) * math.sqrt(matrix[0].numel()) for matrix in matrices]
    if not matrices:  # a parametrization holds the weight, or it is a norm's shift
        return len(values) < _LEAST_VALUES or _is_uniform(values, rounding)
    return any(_CHANCE ** (1 / len(values)) - rounding < r <= 1 + rounding for r in reaches)


def _holds_norms_of(lengths: Tensor, matrix: Tensor) -> bool:
    """As weight normalization's lengths do at first."""
    if lengths.dim() != matrix.dim() or lengths.numel() >= matrix.numel():
        return False
    axes = [axis for axis, size in enumerate(lengths.shape) if size == 1]
    norms = torch.linalg.vector_norm(matrix, dim=axes, keepdim=True)
    return norms.shape == lengths.shape and torch.allclose(norms, lengths)


def _is_random(values: Tensor, rounding: float) -> bool:
    """Whether they are uniform or bell-shaped. Training blurs an edge, and later grows tails."""
    if len(values) < _LEAST_VALUES:
        return True
    centred = _without_outlier(values - values.mean())
    kurtosis = float((centred / centred.std()).pow(4).mean())
    error = len(values) ** -0.5
    is_bell = _LEAST_KURTOSIS - 10 * error < kurtosis < _KURTOSIS + 60 * error
    return is_bell or _is_uniform(values, rounding)


def _without_outlier(values: Tensor) -> Tensor:
    """`trunc_normal_` puts one value in 2**24 on its bound, usually a hundred deviations out."""
    sizes = values.abs()
    return values.masked_fill(sizes == sizes.max().clamp_min(20 * sizes.mean()), 0)


def _is_uniform(values: Tensor, rounding: float) -> bool:
    low, high = values.aminmax()
    distances = (2 * values - low - high).abs() / (high - low)
    band = max(_BAND / len(values), 2 * rounding)
    return int((distances > 1 - band).sum()) >= _LEAST_IN_BAND


def _has_dominant_direction(weight: Tensor) -> bool:
    if weight.dim() < 2:
        return False
    matrix = weight.flatten(1)[:_MOST_SIDE, :_MOST_SIDE].float().cpu()
    if min(matrix.shape) < _LEAST_SIDE or not matrix.isfinite().all():
        return False
    matrix = _without_outlier(matrix - matrix.mean())
    edge = matrix.std() * sum(map(math.sqrt, matrix.shape))
    return bool(torch.linalg.matrix_norm(matrix, 2) > _EDGE_MARGIN * edge)
