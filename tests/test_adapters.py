"""Adapters give the library's results in fewer operators, whatever state the loop puts them in."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import sooner
from benchmarks.peers import import_peer
from sooner.errors import SoonerWarning
from sooner.methods import Adapters, Bfloat16, FrozenWeights
from sooner.profile.pytree import tensors_in

peft = import_peer("peft")


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.query, self.key = (nn.Linear(16, 16) for _ in range(3))

    def forward(self, x):
        x = self.first(x).tanh()
        return self.query(x) * self.key(x)


def with_peft(**options):
    names = ["first", "query", "key"]
    config = peft.LoraConfig(r=4, target_modules=names, init_lora_weights=False, **options)
    model = peft.get_peft_model(Network(), config)
    model.add_adapter("other", copy.deepcopy(config))
    return model


class ByHand(nn.Linear):
    def __init__(self, change=lambda x: x):
        super().__init__(16, 16)
        self.down, self.up = nn.Parameter(torch.randn(4, 16)), nn.Parameter(torch.randn(16, 4))
        self.change = change

    def forward(self, x):
        result = F.linear(x, self.weight, self.bias)
        result += self.change(x @ self.down.T @ self.up.transpose(0, 1)) * 0.5
        return result


class Sums(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        is_sum = func.overloadpacket in (torch.ops.aten.add, torch.ops.aten.add_)
        self.count += is_sum and getattr(args[1], "ndim", 0) > 1  # not a bias
        return func(*args, **(kwargs or {}))


def both(model, *others):
    models = [copy.deepcopy(model) for _ in range(2)]
    for own, methods in zip(models, ([], [Adapters(True), *others]), strict=True):
        sooner.boost(own, torch.optim.SGD(own.parameters(), 0.1), "O0", methods=methods)
        own(torch.ones(2, 3, 16))
    return models


def outcome(model, *, is_autocast=False):
    torch.manual_seed(1)
    x = torch.randn(2, 5, 16, requires_grad=True)
    with torch.autocast("cpu", enabled=is_autocast), Sums() as sums:
        output = model(x)
    trained = [x, *(p for p in model.parameters() if p.requires_grad)]
    return (output, torch.autograd.grad(output.sum(), trained, allow_unused=True)), sums.count


MODELS = {
    "peft": with_peft,
    "dropout": lambda: with_peft(lora_dropout=0.3, use_rslora=True),
    "by hand": lambda: nn.Sequential(ByHand()),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("is_autocast", [False, True])
def test_the_results_are_the_same_without_a_pass_for_the_sum(name, is_autocast):
    models = both(MODELS[name](), *[FrozenWeights(True)] * (name != "by hand"))
    outcome(models[1], is_autocast=is_autocast)
    (plain, sums), (ours, our_sums) = (outcome(own, is_autocast=is_autocast) for own in models)
    for actual, expected in zip(*map(tensors_in, (ours, plain)), strict=True):
        assert actual.dtype == expected.dtype
        assert (actual - expected).norm() < (0.02 if is_autocast else 1e-5) * expected.norm()
    assert our_sums == 0 < sums


def _scale(model):
    model.base_model.model.key.scaling["default"] = 7.0


def _replace(model):
    model.base_model.model.key.lora_A["default"].weight = nn.Parameter(torch.ones(4, 16))


def _hook(model):
    model.base_model.model.key.lora_B["default"].register_forward_hook(lambda *args: 2 * args[2])


CHANGES = {
    "disable": lambda model: model.disable_adapter(),
    "merge": lambda model: model.merge_adapter(),
    "switch": lambda model: model.set_adapter("other"),
    "both": lambda model: model.base_model.set_adapter(["default", "other"]),
    "scale": _scale,
    "replace": _replace,
    "hook": _hook,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_of_the_adapters_takes_effect_at_once(change):
    results = []
    for model in both(with_peft(), FrozenWeights(True)):
        before = outcome(model)[0]
        with CHANGES[change](model) or contextlib.nullcontext():
            results.append((before, outcome(model)[0]))
    assert_close(*results)


def _with_a_small_adapter():
    layer = ByHand()
    layer.bias = None
    with torch.no_grad():
        layer.weight.copy_(layer.weight.abs().bfloat16())
        layer.down.fill_(1), layer.up.fill_(2e-5)
    return layer


def test_an_adapter_that_is_smaller_than_the_rounding_still_counts():
    layer, x = _with_a_small_adapter(), torch.rand(4096, 16).bfloat16().float()
    exact, base = layer(x), F.linear(x, layer.weight)
    with torch.autocast("cpu"):
        plain, ours = (own(x).float() for own in both(nn.Sequential(layer)))
    added = (exact - base).mean()
    assert (plain - base).mean() < added / 2
    assert_close((ours - base).mean(), added, atol=0, rtol=0.1)


@pytest.mark.parametrize("precision", ["untimed", "products"])
def test_a_layer_runs_as_one_in_the_precision_that_sooner_chooses(precision):
    inner = nn.Sequential(ByHand(), nn.Tanh(), ByHand())
    model = nn.Sequential(nn.Linear(16, 16), inner, nn.Linear(16, 2))
    for layer in inner[::2]:
        layer.up.data *= 0.01
    expected = model(x := torch.randn(8, 5, 16))
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    run = sooner.boost(model, optimizer, "O0", methods=[Adapters("untimed"), Bfloat16(precision)])
    model(x).square().sum().backward()
    optimizer.step()
    model(x)
    with Sums() as sums:
        output = model(x)
    assert (run.applied, sums.count) == (["adapters", "bfloat16"], 0)
    assert 1e-4 < (output - expected).norm() / expected.norm() < 0.02


def test_an_input_that_changes_between_two_layers_is_cast_again():
    class Changing(nn.Sequential):
        def forward(self, x):
            first = self[0](x := x + 1)
            x.data.mul_(3)
            return first + self[1](x)

    (plain, _), (ours, _) = (
        outcome(own, is_autocast=True)[0] for own in both(Changing(ByHand(), ByHand()))
    )
    assert (ours - plain).norm() < 0.02 * plain.norm()


@pytest.mark.parametrize(
    "build",
    [
        lambda: with_peft(use_dora=True),
        lambda: with_peft(lora_bias=True),
        lambda: nn.Sequential(ByHand(torch.tanh)),
        lambda: nn.Sequential(ByHand(lambda x: x / len(x))),
    ],
)
def test_a_layer_that_computes_anything_else_runs_as_it_is(build):
    with pytest.warns(SoonerWarning, match="compute more than"):
        models = both(build())
    (plain, sums), (ours, our_sums) = map(outcome, models)
    assert_close(ours, plain, atol=0, rtol=0)
    assert our_sums == sums
