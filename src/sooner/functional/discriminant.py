"""Linear discriminant analysis from running sums."""

import torch
from torch import Tensor

_LEAST_RIDGE = 0.01


def float64_device(device: torch.device) -> torch.device:
    """Apple's GPUs have no float64, nor have some of Intel's."""
    return device if device.type == "cuda" else torch.device("cpu")


def class_moments(features: Tensor, labels: Tensor, classes: int) -> Tensor:
    """One matrix that adds up over batches. It has a column for each feature, and one of ones.

    Its first rows are the features' products with those, and the rest each class's sums.
    """
    rows = torch.cat([features, features.new_ones(len(features), 1)], 1)
    rows = rows.to(float64_device(rows.device)).double()
    sums = rows.new_zeros(classes, rows.shape[1]).index_add_(0, labels.to(rows.device), rows)
    return torch.cat([rows[:, :-1].T @ rows, sums])


def discriminant(moments: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """The weight and the bias. `scale` tempers the evidence of the features, and not the prior."""
    width = moments.shape[1] - 1
    sums, counts = moments[width:, :-1], moments[width:, -1:]
    total = counts.sum()
    centre = sums.sum(0) / total
    spread = moments[:width, :-1] / total - centre.outer(centre)
    offsets = sums - counts * centre
    within = spread - offsets.T @ (offsets / counts.clamp(min=1e-12)) / total
    # Both the ridge and the pull of each mean to the centre fade as examples come in.
    within.diagonal().add_(spread.diagonal().mean() * (width / total + _LEAST_RIDGE) + 1e-12)
    means = offsets / (counts + 1)
    weight = scale * torch.linalg.solve(within, means.T).T
    prior = (counts[:, 0] + 1).log()
    return weight, prior - prior.mean() - (weight * (means / 2 + centre)).sum(1)
