"""What differs between releases of torch. `make older` runs these on the old ones."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from sooner import _versions as versions


class DoubledProducts(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is F.multi_head_attention_forward:
            with self:
                return versions.open_multi_head_attention(*args, **(kwargs or {}))
        func = torch.unflatten if func is torch.Tensor.unflatten else func  # for Dynamo
        result = func(*args, **(kwargs or {}))
        return result * 2 if func is F.linear else result


@pytest.mark.parametrize("compiled", [False, True])
def test_a_mode_sees_the_products_inside_multi_head_attention(compiled):
    layer, x = nn.MultiheadAttention(8, 2, bias=False), torch.randn(3, 2, 8)

    def doubled(x):
        with DoubledProducts():
            return layer(x, x, x, need_weights=False)[0]

    found = (torch.compile(doubled, backend="eager", fullgraph=True) if compiled else doubled)(x)
    with torch.no_grad():
        for weight in layer.parameters():
            weight *= 2
    torch.testing.assert_close(found, layer(x, x, x)[0])


def test_compiling_is_not_exporting():
    class Model(nn.Module):
        def forward(self, x):
            return x + versions.is_exporting()

    x = torch.zeros(1)
    assert torch.compile(Model(), backend="eager", fullgraph=True)(x) == 0
    assert torch.export.export(Model(), (x,)).module()(x) == 1


def test_tf32_is_put_back():
    before = versions.cuda_matmul_precision()
    with versions.tf32_matmuls():
        assert versions.cuda_matmul_precision() == "tf32"
        assert torch.backends.cuda.matmul.allow_tf32
    assert versions.cuda_matmul_precision() == before
    assert not torch.backends.cuda.matmul.allow_tf32
