"""Approximate orthogonalization by Newton-Schulz iteration, as in Muon (Jordan et al., 2024)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

# Jordan's quintic: steep at zero, at the price of leaving singular values between 0.7 and 1.2.
_A, _B, _C = 3.4445, -4.7750, 2.0315
_ITERATIONS = 5
# In half precision, the iteration on the Gram matrix is as exact if it starts anew twice.
_BETWEEN_RESTARTS = (1, 2, 2)
# That form has more operators, which cost a GPU more than it saves on a smaller matrix.
_LEAST_SIDE_ON_GPU = 512


def orthogonalize(matrices: Tensor) -> Tensor:
    """For each matrix in the last two axes: the same singular vectors, with values near 1.

    >>> values = torch.linalg.svdvals(orthogonalize(torch.diag(torch.tensor([9.0, 1.0, 0.2]))))
    >>> bool(((0.65 < values) & (values < 1.25)).all())
    True
    """
    if matrices.shape[-2] > matrices.shape[-1]:
        return orthogonalize(matrices.mT).mT
    x = matrices.reshape(-1, *matrices.shape[-2:])
    tiny = torch.finfo(x.dtype).tiny
    # In two steps, so that the squares of very small or large entries stay in range.
    x = x / x.abs().amax((1, 2), keepdim=True).clamp_min(tiny)
    x = x / torch.linalg.vector_norm(x, 2, (1, 2), keepdim=True).clamp_min(tiny)
    (_, short, long), is_precise = x.shape, torch.finfo(x.dtype).bits >= 32
    if is_precise and long >= 2 * short:
        x = _on_gram_matrix(x, _ITERATIONS)
    elif long >= 3 * short and (x.is_cpu or short >= _LEAST_SIDE_ON_GPU):
        for iterations in _BETWEEN_RESTARTS:
            x = _on_gram_matrix(x, iterations)
    else:
        x = _directly(x)
    return x.reshape(matrices.shape)


def orthogonalize_together(stacks: Sequence[Tensor], spare_flops: float) -> list[Tensor]:
    """`orthogonalize` for stacks of matrices, with one iteration for those of similar shapes.

    A stack's third and later axes are its columns. The matrices are padded with zeros, which stay
    zero and change no other entry. `spare_flops` is the arithmetic on padding that saving one
    iteration's operator calls is worth.
    """
    results, buckets = list(stacks), list[list[int]]()

    def flops(members: list[int]) -> int:
        count, rows, columns = _padded_shape([stacks[index] for index in members])
        return count * orthogonalization_flops(rows, columns)

    for index in sorted(range(len(stacks)), key=lambda i: (stacks[i].itemsize, _sides(stacks[i]))):
        last = buckets[-1] if buckets else []
        fits = bool(last) and stacks[last[0]].dtype == stacks[index].dtype
        if fits and flops([*last, index]) - flops(last) - flops([index]) <= spare_flops:
            last.append(index)
        else:
            buckets.append([index])
    for bucket in buckets:
        done = _orthogonalize_padded([stacks[index] for index in bucket])
        for index, result in zip(bucket, done, strict=True):
            results[index] = result
    return results


def _sides(stack: Tensor) -> list[int]:
    return sorted((stack.shape[1], math.prod(stack.shape[2:])))


def _padded_shape(stacks: list[Tensor]) -> tuple[int, int, int]:
    short, long = zip(*map(_sides, stacks), strict=True)
    return sum(map(len, stacks)), max(short), max(long)


def _orthogonalize_padded(stacks: list[Tensor]) -> list[Tensor]:
    def corner(part: Tensor, stack: Tensor) -> Tensor:
        rows, columns = stack.shape[1], math.prod(stack.shape[2:])
        return (part.mT if rows > columns else part)[:, :rows, :columns].view(stack.shape)

    def corners(padded: Tensor) -> list[Tensor]:
        return list(map(corner, padded.split([len(stack) for stack in stacks]), stacks))

    if len(stacks) == 1:
        return [orthogonalize(stacks[0].flatten(2)).view(stacks[0].shape)]
    padded = stacks[0].new_zeros(_padded_shape(stacks))
    torch._foreach_copy_(corners(padded), stacks)
    return corners(orthogonalize(padded))


def orthogonalization_flops(rows: int, columns: int) -> int:
    """In float32."""
    short, long = sorted((rows, columns))
    directly, on_gram_matrix = _ITERATIONS * (2 * long + short), 2 * long + 4 * _ITERATIONS * short
    return 2 * short**2 * min(directly, on_gram_matrix)


def _directly(x: Tensor) -> Tensor:
    for _ in range(_ITERATIONS):
        gram = x.bmm(x.mT)
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C), x, beta=_A)
    return x


def _on_gram_matrix(x: Tensor, iterations: int) -> Tensor:
    """The same iteration with two wide products in all, in place of two for each round."""
    gram, product = x.bmm(x.mT), None
    for remaining in reversed(range(iterations)):
        factor = torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C)
        factor.diagonal(dim1=1, dim2=2).add_(_A)
        product = factor if product is None else factor.bmm(product)
        if remaining:
            gram = factor.bmm(gram).bmm(factor)
    assert product is not None
    return product.bmm(x)
