"""The maths of dimension-reduced training (Li et al., arXiv 2103.11154)."""

import torch
from torch import Tensor

# Below this share of the largest variance, a direction is rounding noise.
_LEAST_VARIANCE = 1e-12
_LEAST_CURVATURE = 1e-20


def centred(snapshots: Tensor) -> Tensor:
    """Rows less their mean row, in double precision."""
    rows = snapshots.to(torch.float64, copy=True)
    return rows.sub_(rows.mean(0))


def component_weights(gram: Tensor, n_components: int) -> Tensor:
    """The matrix that turns centred rows with this Gram matrix into their leading directions."""
    if not gram.isfinite().all():
        raise ValueError("A snapshot holds NaN or infinity. Delete those from after it diverged.")
    variances, vectors = (part.flip(-1) for part in torch.linalg.eigh(gram))
    rank = int((variances > _LEAST_VARIANCE * variances[0]).sum())
    if rank < n_components:
        raise ValueError(
            f"The {len(gram)} snapshots differ in only {rank} directions, fewer than n_components "
            f"= {n_components}. Collect more snapshots, or lower n_components."
        )
    weights: Tensor = (vectors[:, :n_components] / variances[:n_components].sqrt()).T
    return weights


def pca_basis(snapshots: Tensor, n_components: int) -> Tensor:
    """The leading right singular vectors of the centred rows, as orthonormal rows.

    >>> pca_basis(torch.tensor([[1.0, 5.0], [3.0, 5.0]]), 1).abs().tolist()
    [[1.0, 0.0]]
    """
    if snapshots.dim() != 2 or not 0 < n_components < len(snapshots):
        raise ValueError(
            f"pca_basis takes a matrix with more rows than n_components = {n_components}, got "
            f"the shape {tuple(snapshots.shape)}."
        )
    rows = centred(snapshots)
    basis = component_weights(rows @ rows.T, n_components) @ rows
    return basis.to(torch.promote_types(snapshots.dtype, torch.float32))


def bfgs_inverse(inverse: Tensor, step: Tensor, change: Tensor) -> Tensor:
    """BFGS's inverse Hessian after a `step` that changed the gradient by `change`."""
    curvature = change @ step
    if not curvature > _LEAST_CURVATURE:
        return inverse
    identity = torch.eye(len(step), dtype=step.dtype, device=step.device)
    v = identity - torch.outer(change, step) / curvature
    return v.T @ inverse @ v + torch.outer(step, step) / curvature
