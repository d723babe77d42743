"""PoLoRA finds adapters by what a model computes, and descends as far as Adam would."""

import pytest
import torch
import torch.nn.functional as F
from support import pinned
from torch import nn
from torch.testing import assert_close

import sooner
from benchmarks.models import GPT, loss_of, with_adapters
from benchmarks.peers import import_peer
from sooner.errors import ConfigError, SoonerWarning
from sooner.functional.low_rank import Factor, low_rank_steps, spectral_norm
from sooner.methods import PoLoRA


def factor(features, rank=4):
    values, momentum = torch.randn(2, 3, rank, features, dtype=torch.float64)
    curvature = torch.rand(3, 1, features, dtype=torch.float64) + 0.1
    return Factor(values, momentum, curvature, momentum.sign())


@pytest.mark.parametrize("scale", [1e-20, 1.0, 1e15])
def test_the_spectral_norm_is_a_close_upper_bound(scale):
    matrices = torch.cat([torch.randn(9, 64, 200), torch.eye(64, 200)[None]])
    ratios = (
        spectral_norm(matrices * scale).flatten() / scale / torch.linalg.matrix_norm(matrices, 2)
    )
    assert 0.9999 < ratios.min() < ratios.max() < 1.07


@pytest.mark.parametrize("seed", range(10))
def test_a_step_is_balanced_and_descends_as_far_as_the_usual_one(seed):
    torch.manual_seed(seed)
    down, up = factor(20), factor(9)
    down = down._replace(values=down.values * 10.0 ** (seed - 5))
    pairs = list(zip(low_rank_steps(down, up), (down, up), strict=True))
    descent = sum((step * own.momentum).sum() for step, own in pairs)
    assert_close(descent, down.momentum.abs().sum() + up.momentum.abs().sum())
    sizes = sum(torch.linalg.matrix_norm(own.values, 2) for own in (down, up))
    changes = torch.cat([torch.linalg.matrix_norm(step, 2) * sizes for step, _ in pairs])
    assert changes.max() < 1.05 * changes.min()


def test_a_first_step_lowers_the_loss_as_much_as_adams():
    falls = []
    for methods in ([], [PoLoRA()]):
        model, x = ByHand("linear").double(), torch.randn(32, 8).double()
        optimizer = torch.optim.Adam(model.parameters(), 1e-6)
        sooner.boost(model, optimizer, "O0", methods=methods)
        (before := model(x).square().mean()).backward()
        optimizer.step()
        falls.append((before - model(x).square().mean()).item())
    assert falls[1] == pytest.approx(falls[0], rel=1e-3)


def test_the_gradients_scale_does_not_matter():
    factors = factor(20), factor(9)
    scaled = (Factor(f.values, f.momentum * 1e-6, f.curvature * 1e-12, f[3]) for f in factors)
    assert_close(low_rank_steps(*scaled), low_rank_steps(*factors))


def test_at_the_start_only_the_factor_of_zeros_moves():
    down, up = factor(20), factor(9)
    down = Factor(down.values, *(tensor * 0 for tensor in down[1:]))
    of_down, of_up = low_rank_steps(down, up._replace(values=up.values * 0))
    assert not of_down.any()
    assert torch.linalg.matrix_rank(of_up).tolist() == [4] * 3


class ByHand(nn.Module):
    def __init__(self, style):
        super().__init__()
        torch.manual_seed(0)
        self.style, down, up = style, torch.randn(2, 8), torch.randn(6, 2)
        if style == "inputs first":
            down, up = down.T.contiguous(), up.T.contiguous()
        self.down, self.up = nn.Parameter(down), nn.Parameter(up)

    def forward(self, x):
        if self.style == "inputs first":
            return x @ self.down @ self.up
        if self.style == "transposed":
            return (x @ self.down.T * 1.0) @ self.up.t()
        between = F.linear(x, self.down)
        return F.linear(between.relu() if self.style == "bottleneck" else between, self.up)


def trained(style):
    model, x = ByHand(style), torch.randn(32, 8)
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    run = sooner.boost(model, optimizer, "O0", methods=[PoLoRA()])
    for _ in range(3):
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model(x), run


@pytest.mark.parametrize("style", ["transposed", "inputs first"])
def test_each_way_to_write_an_adapter_trains_alike(style):
    (expected, _), (actual, run) = trained("linear"), trained(style)
    assert run.applied == ["polora"]
    assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_a_bottleneck_with_an_activation_is_no_adapter():
    with pytest.warns(SoonerWarning, match="no low-rank adapter"):
        assert trained("bottleneck")[1].applied == []


def _peft():
    transformers, peft = map(import_peer, ("transformers", "peft"))
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    base = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=256, num_hidden_layers=1, **sizes)
    )
    return peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules="all-linear"))


def _lora():
    return with_adapters(GPT(16, 1, 2).requires_grad_(False), 4)


def boosted(model, config, is_split=False):
    weights, tokens = [p for p in model.parameters() if p.requires_grad], torch.randint(256, (4, 8))
    groups = [{"params": weights[::2]}, {"params": weights[1::2]}] if is_split else weights
    optimizer = torch.optim.AdamW(groups, 1e-2)
    run = sooner.boost(model, optimizer, "fast", pretrained=True, config=pinned() | config)
    loss_of(model(tokens), tokens).backward()
    optimizer.step()
    return run


@pytest.mark.parametrize(("make", "count"), [(_lora, 4), (_peft, 7)])
def test_it_takes_every_adapter_if_it_is_asked_for(make, count):
    assert "polora" not in boosted(make(), {}).applied
    run = boosted(make(), {"polora": {}})
    assert run.as_dict()["methods"]["polora"]["detail"] == f"{count} adapters"


def test_it_leaves_factors_with_learning_rates_of_their_own():
    with pytest.warns(SoonerWarning, match="different parameter groups"):
        assert "polora" not in boosted(_lora(), {"polora": {}}, is_split=True).applied


def test_a_bad_scale_is_refused():
    with pytest.raises(ConfigError, match="polora's scale"):
        PoLoRA(scale=0)
