"""Small networks for the tests, among them those of the reference vectors."""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks.models import TransformerBlock
from sooner.demo.resnet import BasicBlock, ResNet


def named(**modules):
    return nn.Sequential(OrderedDict(modules))


def mlp6():
    layers = {}
    for index in range(5):
        layers |= {f"fc{index}": nn.Linear(3, 3), f"tanh{index}": nn.Tanh()}
    return named(**layers, fc5=nn.Linear(3, 2))


def bn_mlp():
    layers = {}
    for index in range(2):
        layers[f"fc{index}"] = nn.Linear(3, 3, bias=False)
        layers |= {f"bn{index}": nn.BatchNorm1d(3), f"tanh{index}": nn.Tanh()}
    return named(**layers, fc2=nn.Linear(3, 2))


VECTOR_MODELS = {"mlp6": mlp6, "bn_mlp": bn_mlp}


def parameter_bag(values):
    """A module with nothing but these parameters, under their dotted names and in this order."""
    root = nn.Module()
    for name, value in values.items():
        *path, leaf = name.split(".")
        owner = root
        for part in path:
            if not hasattr(owner, part):
                owner.add_module(part, nn.Module())
            owner = getattr(owner, part)
        owner.register_parameter(leaf, nn.Parameter(torch.tensor(value)))
    return root


def _conv_bn_relu6(inputs, outputs, kernel=1, stride=1, groups=1):
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return named(conv=conv, bn=nn.BatchNorm2d(outputs), act=nn.ReLU6())


class _Inverted(nn.Module):
    def __init__(self, inputs, outputs, stride, expansion):
        super().__init__()
        hidden = inputs * expansion
        self.skip = stride == 1 and inputs == outputs
        self.expand = _conv_bn_relu6(inputs, hidden) if expansion > 1 else nn.Identity()
        self.depthwise = _conv_bn_relu6(hidden, hidden, 3, stride, hidden)
        self.project = nn.Conv2d(hidden, outputs, 1, bias=False)
        self.project_bn = nn.BatchNorm2d(outputs)

    def forward(self, x):
        y = self.project_bn(self.project(self.depthwise(self.expand(x))))
        return x + y if self.skip else y


def _classifier(features):
    return {"pool": nn.AdaptiveAvgPool2d(1), "flat": nn.Flatten(), "fc": nn.Linear(features, 5)}


def mobilenet(stages):
    blocks, features = [], 4
    for expansion, width, repeats, stride in stages:
        for index in range(repeats):
            blocks.append(_Inverted(features, width, 1 if index else stride, expansion))
            features = width
    stem, last = _conv_bn_relu6(3, 4, 3, 2), _conv_bn_relu6(features, 16)
    return named(stem=stem, blocks=nn.Sequential(*blocks), last=last, **_classifier(16))


class _DenseLayer(nn.Module):
    def __init__(self, inputs):
        super().__init__()
        self.norm1, self.conv1 = nn.BatchNorm2d(inputs), nn.Conv2d(inputs, 8, 1)
        self.norm2, self.conv2 = nn.BatchNorm2d(8), nn.Conv2d(8, 2, 3, padding=1)

    def forward(self, x):
        new = self.conv2(F.relu(self.norm2(self.conv1(F.relu(self.norm1(x))))))
        return torch.cat([x, new], 1)


def densenet(blocks):
    first, second = (nn.Sequential(*(_DenseLayer(4 + 2 * i) for i in range(n))) for n in blocks)
    return named(
        conv0=nn.Conv2d(3, 4, 3),
        norm0=nn.BatchNorm2d(4),
        relu0=nn.ReLU(),
        block1=first,
        tnorm=nn.BatchNorm2d(4 + 2 * blocks[0]),
        trelu=nn.ReLU(),
        tconv=nn.Conv2d(4 + 2 * blocks[0], 4, 1),
        tpool=nn.AvgPool2d(2),
        block2=second,
        norm5=nn.BatchNorm2d(4 + 2 * blocks[1]),
        relu5=nn.ReLU(),
        **_classifier(4 + 2 * blocks[1]),
    )


def small_resnet():
    return ResNet((2, 2, 2), width=4)


class Hybrid(nn.Module):
    """Has something for every method: residual blocks, attention, dropout and a linear head."""

    def __init__(self, width=8):
        super().__init__()
        self.head = nn.Linear(width, 5)  # registered first, and run last
        self.stem = nn.Conv2d(3, 4, 3, padding=1)
        self.blocks = nn.Sequential(BasicBlock(4, 4, 1), BasicBlock(4, width, 2))
        self.attention = TransformerBlock(width, 2, causal=False)
        self.dropout = nn.Dropout(0.1)

    def forward(self, x):
        tokens = self.blocks(self.stem(x)).flatten(2).transpose(1, 2)
        return self.head(self.dropout(self.attention(tokens).mean(1)))


class Checkpointed(nn.Module):
    """Equal shapes throughout, which is when a wrong recomputation goes unnoticed."""

    def __init__(self, reentrant=None, make_block=None):
        super().__init__()
        self.reentrant = reentrant
        self.stem = nn.Linear(8, 8)
        self.blocks = nn.ModuleList(
            make_block()
            if make_block
            else nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
            for _ in range(4)
        )
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            if self.reentrant is None:
                x = block(x)
            else:
                x = checkpoint(block, x, use_reentrant=self.reentrant)
        return self.head(x)
