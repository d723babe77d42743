"""The maths of the methods, as pure functions."""

from sooner.functional.attention import matmul_attention
from sooner.functional.freezing import FreezeSchedule, first_trained_indices
from sooner.functional.merging import adasum
from sooner.functional.normalization import centralize, cosine_logits, trust_ratio
from sooner.functional.orthogonal import orthogonalize
from sooner.functional.resizing import shrink_images
from sooner.functional.subspace import pca_basis

__all__ = [
    "FreezeSchedule",
    "adasum",
    "centralize",
    "cosine_logits",
    "first_trained_indices",
    "matmul_attention",
    "orthogonalize",
    "pca_basis",
    "shrink_images",
    "trust_ratio",
]
