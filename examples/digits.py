"""The data and the network that the examples for other trainers share."""

from torch import nn
from torch.utils.data import TensorDataset

from sooner.demo import data, training
from sooner.demo.resnet import ResNet

DIGITS = data.load(None)


def train_set() -> TensorDataset:
    return TensorDataset(training.to_inputs(DIGITS.train.images), DIGITS.train.labels)


def network() -> nn.Module:
    return ResNet((1, 1, 1), width=8, channels=1)


def print_accuracy(model: nn.Module) -> None:
    print(f"accuracy {training.accuracy(model, DIGITS.test):.1%}")
