"""Attention as plain matrix products."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from sooner.functional.dropout import dropout

# Both are multiples of the head width, which ties the scores' memory to that of the inputs.
_LONGEST_STORED = 8
_ROWS_PER_BLOCK = 4


def matmul_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`scaled_dot_product_attention` from two matrix products, in the inputs' own precision.

    Long sequences go in blocks of queries whose scores are recomputed in the backward pass,
    so memory grows linearly with the length.
    """
    width, queries, keys = query.shape[-1], query.shape[-2], key.shape[-2]
    if enable_gqa:
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
        value = value.repeat_interleave(query.shape[-3] // value.shape[-3], -3)
    query = query * (width**-0.5 if scale is None else scale)
    if keys <= _LONGEST_STORED * width or queries == 0:
        return _attend(query, key, value, attn_mask, dropout_p, 0 if is_causal else None)

    if attn_mask is not None:
        attn_mask = attn_mask.expand(*attn_mask.shape[:-2], queries, keys)
    rows = _ROWS_PER_BLOCK * width
    blocks = []
    for index, block in enumerate(query.split(rows, -2)):
        first = index * rows
        visible = first + rows if is_causal else keys
        mask = None if attn_mask is None else attn_mask[..., first : first + rows, :visible]
        inputs = (block, key[..., :visible, :], value[..., :visible, :], mask, dropout_p)
        blocks.append(
            checkpoint(_attend, *inputs, first if is_causal else None, use_reentrant=False)
        )
    return torch.cat(blocks, -2)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    first_causal_row: int | None,
) -> Tensor:
    scores = query @ key.mT
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -torch.inf)
    if first_causal_row is not None:
        future = scores.new_full(scores.shape[-2:], -torch.inf).triu_(first_causal_row + 1)
        if mask is None:
            scores = scores.add_(future)
        else:
            mask = mask + future
    sees_a_key = None
    if mask is not None:
        # A row with every key masked must give zeros, as torch's kernel does, and not NaN.
        sees_a_key = (mask > -torch.inf).any(-1, keepdim=True)
        lowest = torch.finfo(scores.dtype).min
        scores = scores + mask.to(scores.dtype).clamp(min=lowest)
    weights = scores.softmax(-1)
    if dropout_p:
        is_cheap = weights.is_cpu and not torch.compiler.is_compiling()
        weights = (dropout if is_cheap else F.dropout)(weights, dropout_p)
    mixed = weights @ value
    return mixed if sees_a_key is None else mixed * sees_a_key
