"""Variable-length attention is used only where it gives what the mask asks for."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from padded import LAYERS, LOSSES, PADDINGS, Tagger, deferring, padded_batch
from torch.testing import assert_close

from sooner._versions import torch_is_at_least
from sooner.transforms.deferred import varlen


def reference(query, key, value, query_starts, key_starts, *most, scale, window_size):
    """What torch documents of its kernel, which runs on CUDA alone."""
    assert query.shape[1] == key.shape[1]
    lengths = [starts.diff().tolist() for starts in (query_starts, key_starts, key_starts)]
    assert most == (max(lengths[0]), max(lengths[1]))
    parts = (
        t.transpose(0, 1).split(n, 1) for t, n in zip((query, key, value), lengths, strict=True)
    )
    mixed = []
    for q, k, v in zip(*parts, strict=True):
        sees = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool)
        sees = sees.tril(k.shape[1] - q.shape[1]) if window_size == (-1, 0) else sees
        mixed.append(F.scaled_dot_product_attention(q, k, v, sees, scale=scale))
    return torch.cat(mixed, 1).transpose(0, 1)


@pytest.fixture
def calls(monkeypatch):
    seen = []

    def kernel(*args, **kwargs):
        seen.append(kwargs["window_size"])
        return reference(*args, **kwargs)

    monkeypatch.setattr(varlen, "varlen_attention", lambda: kernel)
    monkeypatch.setattr(varlen, "is_usable", lambda *_: True)
    return seen


def gradients(model, batch, loss):
    model.zero_grad()
    LOSSES[loss](model(*batch[:2]), *batch[1:]).backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


FUSED = [name for name in LAYERS if name.startswith("fused")]
FUSED += ["encoder", "no mask", "causal only", "weak mask"]


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("layer", FUSED)
def test_any_mask_gives_what_plain_gives(layer, padding, calls):
    for loss, layers in itertools.product(("tokens", "first"), (1, 2)):
        model, batch = Tagger(["gelu", *[layer] * layers]).double(), padded_batch(padding)
        expected = gradients(model, batch, loss)
        deferring(model)
        assert_close(gradients(model, batch, loss), expected, equal_nan=True)


@pytest.mark.parametrize("padding", ["left", "right", "holes"])
@pytest.mark.parametrize(
    ("layer", "p", "windows"),
    [
        ("fused", 0.0, {(-1, -1)}),
        ("fused, -1e4", 0.0, {(-1, -1)}),
        ("fused, causal", 0.0, {(-1, 0)}),
        ("fused", 0.1, set()),
        ("weak mask", 0.0, set()),
    ],
)
def test_padding_and_causal_masks_reach_the_kernel(layer, p, windows, padding, calls):
    model, (tokens, live, _) = Tagger(["gelu", layer], p).double(), padded_batch(padding)
    deferring(model)
    (model(tokens, live) * live[..., None]).sum().backward()
    assert set(calls) == windows


def _broken(*args, **kwargs):
    raise RuntimeError("FlashAttention only supports Ampere GPUs or newer")


def _never_causal(*args, scale, window_size):
    return reference(*args, scale=scale, window_size=(-1, -1))


@pytest.mark.parametrize("kernel", [reference, _broken, _never_causal, None])
def test_the_kernel_is_tried_before_it_is_trusted(kernel, monkeypatch):
    monkeypatch.setattr(varlen, "varlen_attention", lambda: kernel)
    passes = varlen.passes_check.__wrapped__(torch.device("cpu"), torch.bfloat16, 16)
    assert passes == (kernel is reference)


@pytest.mark.skipif(not torch_is_at_least("2.11"), reason="torch has no such kernel")
def test_torchs_kernel_takes_the_arguments():
    query, starts = torch.empty(5, 4, 16, device="meta"), torch.empty(3, device="meta").int()
    spans = varlen.Spans(starts, starts, 3, 3, True)
    assert varlen.attend(query, query[:, :2], query[:, :2], spans, 0.25).shape == query.shape


@pytest.mark.skipif(not torch.cuda.is_available(), reason="the kernel needs CUDA")
@pytest.mark.skipif(not torch_is_at_least("2.11"), reason="torch has no such kernel")
def test_torchs_kernel_passes_the_check_on_a_recent_gpu():
    is_recent = torch.cuda.get_device_capability() >= (8, 0)
    assert varlen.is_usable(torch.device("cuda"), torch.float16, 64) == is_recent
