"""Under channels-last, a model's own code and its hooks see what they see in plain PyTorch."""

import copy
import random

import pytest
import torch
from scripted import Loop
from support import weights_of
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import sooner
from sooner import methods as m
from sooner._versions import onednn_matmuls
from sooner.functional.im2col import im2col_conv2d

X = torch.randn(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))


class Layouts(TorchDispatchMode):
    """Whether each convolution's input is channels-last."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.convolution.default:
            self.seen.append(not args[0].is_contiguous())
        return func(*args, **(kwargs or {}))


class WritesThroughView(nn.Module):
    def forward(self, x):
        x = x.clone()
        x.view(len(x), -1)[:, :9] = 0
        return x


class WritesThroughReshape(nn.Module):
    def forward(self, x):
        x = x * 2
        x.reshape(len(x), -1)[:, 3:20].zero_()
        return x


class WritesThroughContiguous(nn.Module):
    def forward(self, x):
        x = x + 1
        x.contiguous().mul_(0.5)
        return x


class WritesOnALaterBranch(nn.Module):
    is_late = False

    def forward(self, x):
        x = x * 2
        if self.is_late:
            _zero_some(x)
        return x


def _zero_some(x):
    x.flatten(1)[:, :9] = 0


class ReadsStrides(nn.Module):
    def forward(self, x):
        return x * x.stride(1) / 36 + x.as_strided(x.shape, (144, 36, 6, 1))


class Keeps(nn.Module):
    is_late, features = False, torch.zeros(4, 1)

    def forward(self, x):
        if self.is_late:
            self.features = x.detach()
        return x


class _ViewsInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].view(-1)[1]


class OwnFunction(nn.Module):
    def forward(self, x):
        return _ViewsInBackward.apply(x)


def network(middle):
    start = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True)
    return nn.Sequential(*start, middle, nn.Conv2d(4, 4, 3), nn.AvgPool2d(2), nn.Flatten())


@pytest.mark.parametrize(
    "kind",
    [
        *(WritesThroughView, WritesThroughReshape, WritesThroughContiguous, WritesOnALaterBranch),
        *(ReadsStrides, Keeps, OwnFunction, nn.Identity),
    ],
)
def test_code_that_depends_on_strides_trains_as_in_plain_pytorch(kind):
    model = network(kind())
    loops = Loop(copy.deepcopy(model)), Loop(model, m.ChannelsLast())
    for loop in loops:
        loop.train(X, 3).model[3].is_late = True
        loop.train(X, 3)
        getattr(loop.model[3], "features", X).view(4, -1)
    torch.testing.assert_close(*(weights_of(loop.model) for loop in loops))
    with Layouts() as layouts, torch.no_grad():
        torch.testing.assert_close(model.eval()(X), loops[0].model.eval()(X))
    assert layouts.seen == [True, True, False, False]


@pytest.mark.parametrize("when", [0, 1, 25])
@pytest.mark.parametrize("index", [0, 2, 4])
def test_features_that_a_hook_collects_keep_their_layout(index, when):
    loop, features = Loop(network(nn.Identity()), m.ChannelsLast()).train(X, when), []
    loop.model[index].register_forward_hook(
        lambda _, args, output: features.extend([*args, output])
    )
    loop.train(X, 3)
    with torch.no_grad():
        loop.model.eval()(X)
    assert [feature.is_contiguous() for feature in features] == [True] * 8
    assert loop.applied == ["channels_last"]


@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v3_small", "shufflenet_v2_x0_5"])
def test_a_library_model_is_channels_last_nearly_throughout(torchvision, name):
    model, x = getattr(torchvision.models, name)(num_classes=4), torch.randn(2, 3, 64, 64)
    loop = Loop(model, m.ChannelsLast()).train(x, 1)
    with Layouts() as layouts, torch.no_grad():
        output = model.eval()(x)
    torch.testing.assert_close(output, copy.deepcopy(model)(x), atol=1e-4, rtol=1e-3)
    assert loop.applied == ["channels_last"]
    assert sum(layouts.seen) > 0.6 * len(layouts.seen)


@pytest.mark.parametrize("seed", range(20))
def test_a_convolution_as_a_product_equals_torchs(seed):
    rng = random.Random(seed)
    kernel, stride, padding = ([rng.randint(low, low + 2) for _ in "hw"] for low in (2, 1, 0))
    layer = nn.Conv2d(3, 5, kernel, stride, padding, bias=seed % 2).double()
    x = torch.randn(2, 3, rng.randint(4, 7), rng.randint(4, 7)).double()
    x = x.contiguous(memory_format=torch.channels_last) if seed % 3 else x
    loops = Loop(copy.deepcopy(layer)), Loop(layer, m.Im2col(True))
    with Layouts() as layouts:
        outputs = [loop.train(x, 2).model(x) for loop in loops]
    assert len(layouts.seen) == 3 + 1  # the second loop has one dry run
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(weights_of(loop.model) for loop in loops))
    assert len({output.is_contiguous() for output in outputs}) == 1


@pytest.mark.parametrize(
    ("pixels", "seconds", "is_chosen"), [(2, 1, True), (2, 2, False), (8, 1, False)]
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_it_is_chosen_for_few_pixels_if_it_is_quicker(
    pixels, seconds, is_chosen, dtype, monkeypatch
):
    def measure(device, ways, repeats):
        return {
            name: way() or {"conv2d": 2.0, "im2col": seconds}[name] for name, way in ways.items()
        }

    def convolve(maps, *arguments):
        seen.add(maps.dtype)
        return im2col_conv2d(maps, *arguments)

    seen, lowering = set(), m.Bfloat16(dtype == torch.bfloat16)
    monkeypatch.setattr("sooner.hardware.timings.measure", measure)
    monkeypatch.setattr("sooner.transforms.im2col.im2col_conv2d", convolve)
    loop = Loop(nn.Conv2d(256, 256, 3, padding=1), lowering, m.Im2col())
    assert ("im2col" in loop.train(torch.ones(5, 256, pixels, pixels), 1).applied) == is_chosen
    assert seen == ({dtype} if pixels == 2 else set())  # it is timed in the pass's own precision


def test_a_float32_convolution_does_not_become_a_product_that_may_round(monkeypatch):
    monkeypatch.setattr("sooner.transforms.im2col._is_quicker", lambda profile, op: True)
    loops = [Loop(nn.Conv2d(256, 256, 3, padding=1), m.Im2col()) for _ in range(2)]
    assert "im2col" in loops[0].train(torch.ones(5, 256, 2, 2), 1).applied
    with onednn_matmuls():
        assert "im2col" not in loops[1].train(torch.ones(5, 256, 2, 2), 1).applied
        # The permission may also come after the plan.
        monkeypatch.setattr("sooner.transforms.im2col.im2col_conv2d", None)
        assert "im2col" in loops[0].train(torch.ones(5, 256, 2, 2), 1).applied


@pytest.mark.parametrize(("groups", "dtype"), [(16, torch.float32), (2, torch.bfloat16)])
def test_a_norm_of_narrow_groups_avoids_the_slow_kernel(groups, dtype):
    class Seen(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.native_group_norm.default:
                seen.append((args[0].dtype, args[0].is_contiguous()))
            return func(*args, **(kwargs or {}))

    seen, model = [], nn.Sequential(nn.Conv2d(3, 32, 3), nn.GroupNorm(groups, 32))
    plain, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), 0)
    sooner.boost(model, optimizer, "O0", methods=[m.ChannelsLast(use=True)])
    with torch.autocast("cpu"):
        model(X)
        with Seen():
            output = model(X)
        torch.testing.assert_close(output, plain(X), atol=0.05, rtol=0.02)
    assert seen == [(dtype, False)]
