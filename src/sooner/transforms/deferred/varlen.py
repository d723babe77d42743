"""Torch's variable-length flash attention, which takes packed rows as they are."""

import functools
import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from sooner._versions import varlen_attention
from sooner.transforms.deferred.visibility import Spans

# For the check: each example's queries and keys, and the error that 16 bits explain.
_QUERIES, _KEYS, _TOLERANCE = (2, 5), (7, 5), 0.05


def attend(query: Tensor, key: Tensor, value: Tensor, spans: Spans, scale: float) -> Tensor:
    kernel, repeats = varlen_attention(), query.shape[1] // key.shape[1]
    assert kernel is not None
    if repeats > 1:
        key, value = (tensor.repeat_interleave(repeats, 1) for tensor in (key, value))
    window = (-1, 0 if spans.is_causal else -1)
    tensors = (tensor.contiguous() for tensor in (query, key, value))
    mixed: Tensor = kernel(*tensors, *spans[:4], scale=scale, window_size=window)
    return mixed


def is_usable(device: torch.device, dtype: torch.dtype, width: int) -> bool:
    is_allowed = device.type == "cuda" and torch.backends.cuda.flash_sdp_enabled()
    return is_allowed and dtype.itemsize == 2 and passes_check(device, dtype, width)


@functools.cache
def passes_check(device: torch.device, dtype: torch.dtype, width: int) -> bool:
    """What the kernel accepts depends on the GPU and on the build of torch, so it is tried."""
    if varlen_attention() is None:
        return False
    with (
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        # These keep the check out of a checkpoint that encloses it.
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
    ):
        try:
            return all(
                _error(device, dtype, width, causal) < _TOLERANCE for causal in (False, True)
            )
        except RuntimeError:
            return False


def _error(device: torch.device, dtype: torch.dtype, width: int, is_causal: bool) -> float:
    generator, lengths = torch.Generator().manual_seed(0), (_QUERIES, _KEYS, _KEYS)
    inputs = [torch.randn(sum(own), 2, width, generator=generator) for own in lengths]
    inputs = [tensor.to(device, dtype).requires_grad_() for tensor in inputs]
    query_starts, key_starts = (
        torch.tensor([0, *itertools.accumulate(own)], dtype=torch.int32, device=device)
        for own in lengths[:2]
    )
    spans = Spans(query_starts, key_starts, max(_QUERIES), max(_KEYS), is_causal)
    parts = (t.transpose(0, 1).split(own, 1) for t, own in zip(inputs, lengths, strict=True))
    expected = []
    for query, key, value in zip(*parts, strict=True):
        sees = torch.ones(query.shape[1], key.shape[1], dtype=torch.bool, device=device)
        mask = sees.tril(key.shape[1] - query.shape[1]) if is_causal else sees
        expected.append(F.scaled_dot_product_attention(query, key, value, mask).transpose(0, 1))
    results = []
    for output in (
        torch.cat(expected),
        attend(inputs[0], inputs[1], inputs[2], spans, width**-0.5),
    ):
        gradients = torch.autograd.grad(output.square().sum(), inputs)
        results.append(torch.cat([output.detach(), *gradients]).float())
    return float((results[1] - results[0]).norm() / results[0].norm())
