"""Muon: its maths, the weights that it takes, and its rate."""

import copy

import pytest
import torch
from networks import Hybrid
from support import assert_same, sgd, weights_of
from torch import nn
from torch.nn.utils import prune
from torch.optim import lr_scheduler

import sooner
from benchmarks.costs.freezing import tied_gpt2
from benchmarks.costs.muon_operators import operators_in_step
from benchmarks.models import GPT, loss_of
from sooner.errors import SoonerWarning
from sooner.functional import orthogonalize
from sooner.functional.orthogonal import orthogonalize_together
from sooner.methods import Muon
from sooner.profile.roles import weights_in
from sooner.profile.sandbox import Inputs, trace_forward


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2))


def step(model, optimizer, seed=0, shape=(32, 6)):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    optimizer.zero_grad()
    model(x).sin().mean().backward()
    optimizer.step()


def with_muon(model, optimizer, *arguments, **options):
    return sooner.boost(model, optimizer, "O0", methods=[Muon(*arguments)], **options)


def roles(model, x):
    names = {p: name for name, p in model.named_parameters()}
    trace = trace_forward(model, model.forward, Inputs((x,)))
    return {names[p]: weight for p, weight in weights_in(trace).items()}


@pytest.mark.parametrize("seed", range(20))
def test_orthogonalize_keeps_singular_vectors_and_levels_the_values(seed):
    torch.manual_seed(seed)
    rows, columns = torch.randint(2, 40, (2,)).tolist()
    left, _, right = torch.linalg.svd(torch.randn(3, rows, columns), full_matrices=False)
    values = 10 ** (-1.5 * torch.rand(3, min(rows, columns))) * 10.0 ** (3 * seed - 30)
    diagonal = left.mT @ orthogonalize(left * values[:, None] @ right) @ right.mT
    levelled = diagonal.diagonal(dim1=1, dim2=2)
    assert 0.65 < levelled.min() <= levelled.max() < 1.25
    torch.testing.assert_close(diagonal, levelled.diag_embed(), atol=2e-3, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_orthogonalize_takes_zero_and_rank_one(dtype):
    assert not orthogonalize(torch.zeros(4, 9, dtype=dtype)).any()
    assert torch.linalg.matrix_norm(orthogonalize(torch.ones(8, 64, dtype=dtype)).float(), 2) > 0.6


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="torch has Muon from 2.9 on")
def test_steps_match_torchs_muon_and_other_weights_keep_their_optimizer():
    model, reference = mlp(), mlp()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0)
    run = with_muon(model, optimizer, 0.02, 0.9)
    hidden = reference[2].weight
    rest = torch.optim.AdamW(
        [p for p in reference.parameters() if p is not hidden], 1e-3, weight_decay=0
    )
    muon, start = torch.optim.Muon([hidden], 0.02, weight_decay=0, momentum=0.9), hidden.clone()
    for seed in range(3):
        step(model, optimizer, seed)
        muon.zero_grad()
        step(reference, rest, seed)
        muon.step()
        if seed == 0:
            assert_same(model[0].weight, reference[0].weight)
    # Torch orthogonalizes in bfloat16.
    assert (model[2].weight - hidden).norm() < 0.15 * (hidden - start).norm()
    assert model[2].weight.grad is not None
    assert "1 tensors, 55% of the trained parameters" in run.report()


def test_roles_come_from_structure():
    found = roles(Hybrid(), torch.randn(2, 3, 8, 8))
    assert [name for name, w in found.items() if not w.is_hidden] == ["stem.weight", "head.weight"]
    assert [name for name, w in found.items() if w.blocks == 3] == ["attention.qkv.weight"]
    assert all(w.is_normalized == name.startswith("blocks") for name, w in found.items())

    found = roles(GPT(8, 1, 2), torch.zeros(2, 4, dtype=torch.long))
    outer = [name for name, w in found.items() if not w.is_hidden]
    assert outer == ["tokens.weight", "positions.weight", "head.weight"]


def test_roles_in_library_models():
    found = roles(tied_gpt2(2), torch.zeros(2, 4, dtype=torch.long))
    assert not found["transformer.wte.weight"].is_hidden
    fused = found["transformer.h.0.attn.c_attn.weight"]
    assert (fused.is_hidden, fused.blocks, fused.output_axis) == (True, 3, 1)

    model = nn.Sequential(nn.Linear(4, 8), nn.TransformerEncoderLayer(8, 2, 24), nn.Linear(8, 2))
    found = roles(model, torch.randn(3, 2, 4))
    assert found["1.self_attn.in_proj_weight"].blocks == 3
    assert found["1.linear1.weight"].blocks == 1  # three times as wide, but never split


def step_sizes(rate, set_rate, steps=12):
    """The hidden weight's steps under a constant gradient, relative to Muon's peak rate."""
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters(), rate, weight_decay=0)
    with_muon(model, optimizer, 0.01)
    advance, sizes = set_rate(optimizer), []
    gradient = torch.randn(16, 8)
    for index in range(steps):
        before = model[2].weight.clone()
        model(torch.ones(1, 6))
        model[2].weight.grad = gradient.clone()
        optimizer.step()
        sizes.append((model[2].weight - before).norm().item())
        advance(index + 1)
    return torch.tensor(sizes) / (0.01 * 2**0.5 * orthogonalize(gradient).norm())


SHAPE = [0.25, 0.5, 0.75, 1, 1, 1, 0.8, 0.6, 0.4, 0.2, 0, 0.1, 0]


def by_hand(optimizer, peak=None):
    peak = peak or optimizer.param_groups[0]["lr"]

    def advance(index):
        optimizer.param_groups[0]["lr"] = peak * SHAPE[index]

    advance(0)
    return advance


def by_scheduler(optimizer):
    scheduler = lr_scheduler.LambdaLR(optimizer, SHAPE.__getitem__)
    return lambda index: scheduler.step()


@pytest.mark.parametrize("rate", [1e-5, 1e-2])
@pytest.mark.parametrize("set_rate", [by_hand, by_scheduler])
def test_a_given_rate_follows_the_schedules_shape_and_not_its_height(rate, set_rate):
    expected = torch.tensor(SHAPE[:12])
    torch.testing.assert_close(step_sizes(rate, set_rate), expected, atol=0.03, rtol=0)


@pytest.mark.parametrize("built_with", [0.0, 1e-2, 1.0])
def test_rate_recovers_when_the_optimizer_was_built_with_a_placeholder(built_with):
    sizes = step_sizes(built_with, lambda optimizer: by_hand(optimizer, 1e-4))
    torch.testing.assert_close(sizes[6:], torch.tensor(SHAPE[6:12]), atol=0.03, rtol=0)


@pytest.mark.parametrize("seed", range(5))
def test_a_wide_matrix_in_bfloat16_comes_out_as_in_float32(seed):
    torch.manual_seed(seed)
    left, _, right = torch.linalg.svd(torch.randn(32, 128), full_matrices=False)
    matrix = left * torch.arange(1.0, 33) ** (-seed / 4) @ right
    exact = orthogonalize(matrix)
    assert (orthogonalize(matrix.bfloat16()) - exact).norm() < 0.1 * exact.norm()


def test_fast_holds_a_transformers_norms_and_lets_a_small_weight_grow_to_the_usual_one():
    model, tokens = GPT(12, 1, 2), torch.randint(256, (8, 32))
    small, large = model.blocks[0].projection.weight, model.blocks[0].qkv.weight
    small.data.zero_(), large.data.mul_(3)
    optimizer, before = torch.optim.Adam(model.parameters(), 0.01), large.clone()
    sooner.boost(model, optimizer, "O0", methods=[Muon(use="auto")], pretrained=False)
    for _ in range(60):
        optimizer.zero_grad()
        loss_of(model(tokens), tokens).backward()
        optimizer.step()
    assert small.norm().item() == pytest.approx((12 / 3) ** 0.5)
    assert large.norm().item() == pytest.approx(before.norm().item(), rel=1e-4)
    assert not large.allclose(before)


def first_step(kind, rate, factor=1.0):
    model = mlp()
    optimizer, before = kind(model.parameters(), rate), model[2].weight.clone()
    run = with_muon(model, optimizer)
    (factor * model(torch.ones(4, 6)).sin().mean()).backward()
    optimizer.step()
    assert "steps in spectral norm" in " ".join(run.report().split())
    return (model[2].weight - before).norm().item()


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.SGD])
def test_a_higher_learning_rate_moves_further_and_a_tiny_one_little(kind):
    sizes = [first_step(kind, 10.0**power) for power in range(-7, -1)]
    assert sizes == sorted(set(sizes))
    assert sizes[1] == pytest.approx(10 * sizes[0], rel=0.1)
    assert sizes[1] < sizes[-1] / 50


def test_sgds_learning_rate_counts_in_units_of_its_gradients():
    summed, mean = first_step(torch.optim.SGD, 1e-6, 1000), first_step(torch.optim.SGD, 1e-3)
    assert summed == pytest.approx(mean, rel=0.01)


def test_normalized_weights_turn_by_the_rate_and_keep_their_norm():
    model = Hybrid()
    optimizer = sgd(model, weight_decay=0.1)
    with_muon(model, optimizer, 0.05)
    weight = model.blocks[0].conv2.weight
    before = weight.clone()
    step(model, optimizer, shape=(4, 3, 8, 8))
    torch.testing.assert_close(weight.norm(), before.norm())
    assert ((weight - before).norm() / before.norm()).item() == pytest.approx(0.05, rel=0.05)
    assert (weight.grad * (weight - before)).sum() < 0


@pytest.mark.parametrize(
    "make",
    [
        lambda parameters: torch.optim.SGD(parameters, 0.1),
        lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9, maximize=True),
        lambda parameters: torch.optim.Adam(parameters, amsgrad=True),
        lambda parameters: torch.optim.AdamW(parameters, torch.tensor(1e-3), fused=True),
    ],
)
def test_a_plain_optimizer_goes_on_from_muons_state(make):
    model = mlp()
    optimizer, before = make(model.parameters()), model[2].weight.clone()
    with_muon(model, optimizer)
    step(model, optimizer)
    climbs = (model[2].weight.grad * (model[2].weight - before)).sum() > 0
    assert climbs == optimizer.defaults["maximize"]
    clone = copy.deepcopy(model)
    plain = make(clone.parameters())
    plain.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    step(clone, plain, 1)
    assert 0 < (clone[2].weight - model[2].weight).abs().max() < 0.02


def test_it_says_when_it_cannot_act():
    model = mlp()
    with pytest.warns(SoonerWarning, match="not RMSprop"):
        with_muon(model, torch.optim.RMSprop(model.parameters()))
    shallow = nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 2))
    reference, optimizer = copy.deepcopy(shallow), sgd(shallow)
    with_muon(shallow, optimizer)
    with pytest.warns(SoonerWarning, match="no weight matrix between"):
        step(shallow, optimizer)
    step(reference, sgd(reference))
    assert_same(weights_of(shallow), weights_of(reference))


@pytest.mark.parametrize("seed", range(10))
def test_padding_matrices_to_one_shape_changes_no_result(seed):
    torch.manual_seed(seed)
    stacks = [torch.randn(1 + n % 2, *torch.randint(2, 30, (2,)).tolist()) for n in range(6)]
    together = orthogonalize_together(stacks, spare_flops=[0, 1e5, 1e12][seed % 3])
    torch.testing.assert_close(together, list(map(orthogonalize, stacks)), atol=2e-3, rtol=0)


def test_more_layers_take_no_more_operators():
    tokens = torch.zeros(2, 4, dtype=torch.long)
    shallow, deep = (operators_in_step(GPT(8, layers, 2), tokens) for layers in (2, 8))
    assert shallow == deep < 100


def hidden_step(hidden_rate, other_rate):
    model, extra = mlp(), nn.Parameter(torch.zeros(()))
    groups = [{"params": model.parameters()}, {"params": [extra], "lr": other_rate}]
    optimizer, before = torch.optim.Adam(groups, hidden_rate), model[2].weight.clone()
    with_muon(model, optimizer)
    step(model, optimizer)
    return model[2].weight - before


def test_a_group_without_hidden_weights_has_no_say_in_the_step():
    assert hidden_step(1e-3, 0.1).abs().max() > 1e-3
    assert_same(hidden_step(1e-3, 0.1), hidden_step(1e-3, 1e-3))
    assert not hidden_step(0.0, 0.1).any()


@pytest.mark.parametrize("use", [True, "auto"])
@pytest.mark.parametrize("how", ["pruned", "gradient hook", "overwritten"])
def test_masked_weights_stay_as_the_users_optimizer_leaves_them(how, use):
    model = GPT(8, 1, 2)
    layer = model.blocks[0].projection
    weight, mask = layer.weight, torch.rand(8, 8) > 0.5
    weight.data *= mask
    if how == "pruned":
        prune.custom_from_mask(layer, "weight", mask)
    elif how == "gradient hook":
        weight.register_hook(lambda gradient: gradient * mask)
    else:

        class Masked(nn.Linear):
            def forward(self, x):
                self.weight.data *= mask
                return super().forward(x)

        layer.__class__ = Masked
    optimizer, before = torch.optim.Adam(model.parameters()), weight.clone()
    run = sooner.boost(model, optimizer, "O0", methods=[Muon(use=use)], pretrained=False)
    tokens = torch.randint(256, (8, 32))
    loss_of(model(tokens), tokens).backward()
    optimizer.step()
    moved = (weight - before).abs()
    assert run.applied == ["muon"]
    assert moved[mask].all()
    # Where the pass itself applies the mask, Adam moves each entry by its learning rate.
    assert moved[~mask].max().item() == pytest.approx(1e-3 if how == "overwritten" else 0, abs=1e-5)
