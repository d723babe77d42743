"""The benchmark's networks, written the way their usual implementations are."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.peers import import_peer
from sooner.demo.resnet import Bottleneck, ResNet


def logits_of(output: Any) -> Tensor:
    return getattr(output, "logits", output)


def loss_of(output: Any, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits_of(output).float().flatten(0, -2), targets.flatten())


def small_densenet() -> nn.Module:
    """torchvision's DenseNet, with a stem that suits 32 px images."""
    model = import_peer("torchvision.models").DenseNet(12, (3, 3, 3), 24, 2, num_classes=10)
    model.features.conv0, model.features.pool0 = nn.Conv2d(3, 24, 3, 1, 1), nn.Identity()
    return model


def resnet50() -> ResNet:
    return ResNet((3, 4, 6, 3), Bottleneck, width=64, classes=1000, large_images=True)


def _conv_bn(
    inputs: int, outputs: int, kernel: int = 1, stride: int = 1, groups: int = 1
) -> list[nn.Module]:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return [conv, nn.BatchNorm2d(outputs), nn.ReLU6(inplace=True)]


class InvertedResidual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, expansion: int) -> None:
        super().__init__()
        hidden = inputs * expansion
        self.has_skip = stride == 1 and inputs == outputs
        self.layers = nn.Sequential(
            *(_conv_bn(inputs, hidden) if expansion > 1 else []),
            *_conv_bn(hidden, hidden, 3, stride, groups=hidden),
            *_conv_bn(hidden, outputs)[:2],
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.layers(x) if self.has_skip else self.layers(x)


def mobilenet_v2() -> nn.Sequential:
    """Sandler et al., arXiv 1801.04381."""
    stages = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2)]
    stages += [(6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)]
    layers, features = _conv_bn(3, 32, 3, 2), 32
    for expansion, width, repeats, stride in stages:
        for index in range(repeats):
            layers.append(InvertedResidual(features, width, 1 if index else stride, expansion))
            features = width
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.2), nn.Linear(1280, 1000)]
    return nn.Sequential(*layers, *_conv_bn(features, 1280), *head)


class TransformerBlock(nn.Module):
    def __init__(self, width: int, heads: int, causal: bool) -> None:
        super().__init__()
        self.heads, self.causal = heads, causal
        self.norm1, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.projection = nn.Linear(width, width)
        self.norm2 = nn.LayerNorm(width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        batch, length, width = x.shape
        qkv = self.qkv(self.norm1(x)).view(batch, length, 3, self.heads, -1)
        query, key, value = qkv.permute(2, 0, 3, 1, 4).unbind()
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=self.causal)
        x = x + self.projection(mixed.transpose(1, 2).reshape(batch, length, width))
        return x + self.mlp(self.norm2(x))


class Adapted(nn.Module):
    """A linear layer with a low-rank adapter (Hu et al., arXiv 2106.09685)."""

    def __init__(self, base: nn.Linear, rank: int) -> None:
        super().__init__()
        self.base, self.down = base, nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.up(self.down(x))


def with_adapters(model: nn.Module, rank: int) -> nn.Module:
    """In place, on the linear layers of its transformer blocks."""
    for block in [module for module in model.modules() if isinstance(module, TransformerBlock)]:
        for name, layer in list(block.named_modules()):
            if isinstance(layer, nn.Linear):
                block.set_submodule(name, Adapted(layer, rank))
    return model


class ViT(nn.Module):
    """For 32 px images, in patches of 4."""

    def __init__(self, width: int = 192, layers: int = 6, heads: int = 3) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, width, 4, 4)
        self.positions = nn.Parameter(0.02 * torch.randn(1, 64, width))
        self.blocks = nn.Sequential(*(TransformerBlock(width, heads, False) for _ in range(layers)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = self.patches(x).flatten(2).transpose(1, 2) + self.positions
        return self.head(self.norm(self.blocks(x)).mean(1))


class GPT(nn.Module):
    """Predicts the next byte."""

    def __init__(self, width: int = 128, layers: int = 4, heads: int = 4) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, width), nn.Embedding(128, width)
        self.blocks = nn.Sequential(*(TransformerBlock(width, heads, True) for _ in range(layers)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 256, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = self.tokens(x) + self.positions(torch.arange(x.shape[1], device=x.device))
        return self.head(self.norm(self.blocks(x)))


class ByteMLP(nn.Sequential):
    """Predicts the byte that follows 16 others, after Bengio et al. (2003)."""

    def __init__(self, width: int = 128, layers: int = 4) -> None:
        super().__init__(nn.Embedding(256, width // 16), nn.Flatten())
        for _ in range(layers):
            self.extend([nn.Linear(width, width), nn.GELU()])
        self.append(nn.Linear(width, 256))
