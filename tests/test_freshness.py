"""Telling fresh weights from trained ones."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune

from benchmarks.models import GPT, ViT, mobilenet_v2
from sooner.profile.freshness import sign_of_training

INITIALISERS = {
    "default": lambda weight: weight,
    "normal": nn.init.kaiming_normal_,
    "uniform": nn.init.xavier_uniform_,
    "orthogonal": nn.init.orthogonal_,
    "cut": lambda weight: nn.init.trunc_normal_(weight, std=0.1, a=-0.2, b=0.2),
}
WRAPPERS = {
    "bare": lambda layer: layer,
    "weight_norm": parametrizations.weight_norm,
    "spectral_norm": parametrizations.spectral_norm,
    "pruned": lambda layer: prune.l1_unstructured(layer, "weight", 0.3),
}


def network(initialiser="default", bias=True):
    torch.manual_seed(0)
    layers = [nn.Linear(*sizes, bias=bias) for sizes in ((32, 64), (64, 64), (64, 1))]
    for layer in layers if initialiser != "default" else ():
        INITIALISERS[initialiser](layer.weight)
        if bias:
            nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2])


def train(model, optimizer, steps):
    for _ in range(steps):
        x = torch.randn(64, 32)
        F.mse_loss(model(x)[:, 0], x[:, :8].sum(1).abs()).backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("initialiser", INITIALISERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fresh_layers_of_any_size_show_no_sign(initialiser, dtype):
    torch.manual_seed(0)
    for _ in range(40):
        layer = nn.Linear(*(2 ** (8 * torch.rand(2))).long().tolist())
        INITIALISERS[initialiser](layer.weight)
        assert sign_of_training(layer.to(dtype)) is None


def test_fresh_models_show_no_sign():
    torch.manual_seed(0)
    others = nn.LSTM(16, 32), nn.ConvTranspose2d(8, 4, 3), nn.Embedding(9, 32, padding_idx=0)
    for model in (mobilenet_v2(), GPT(32, 1), ViT(32, 1, 2), *others, nn.LazyLinear(3)):
        assert sign_of_training(model) is None


def test_the_stray_value_of_trunc_normal_is_no_sign():
    layer = nn.Linear(256, 256)
    nn.init.trunc_normal_(layer.weight, std=0.02).data[3, 5] = -2
    assert sign_of_training(layer) is None


@pytest.mark.parametrize("initialiser", INITIALISERS)
def test_a_few_steps_of_sgd_show(initialiser):
    model = network(initialiser)
    train(model, torch.optim.SGD(model.parameters(), 0.002), 20)
    assert "not as an initialiser leaves it" in sign_of_training(model)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_training_shows_without_biases_and_through_wrappers(wrapper):
    fresh, trained = network(bias=False), network(bias=False)
    train(trained, torch.optim.SGD(trained.parameters(), 0.02), 150)
    for layer in (*fresh[::2], *trained[::2]):
        WRAPPERS[wrapper](layer)
    assert sign_of_training(fresh) is None
    assert sign_of_training(trained) is not None


def test_a_fixed_table_of_sinusoids_is_no_sign():
    waves = (torch.arange(64)[:, None] / 100 ** torch.linspace(0, 1, 32)).cos()
    assert sign_of_training(nn.Embedding.from_pretrained(waves, freeze=True)) is None
    assert sign_of_training(nn.Embedding.from_pretrained(waves, freeze=False)) is not None
