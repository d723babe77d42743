"""What level "fast" does for a fresh transformer, and a method asked for by name does not."""

import copy

import pytest
import torch
from support import assert_same, pinned, weights_of
from torch.optim import lr_scheduler

import sooner
from benchmarks.models import GPT, loss_of
from benchmarks.peers import import_peer
from sooner.methods import Initialisation, Muon

TOKENS = torch.randint(256, (8, 64), generator=torch.manual_seed(0))
FEW_TOKENS = TOKENS[:1, :16]


def gpt2():
    library = import_peer("transformers")
    sizes = library.GPT2Config(vocab_size=256, n_positions=64, n_embd=16, n_layer=1, n_head=2)
    return library.GPT2LMHeadModel(sizes)


def bert():
    library = import_peer("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    return library.BertForMaskedLM(library.BertConfig(vocab_size=256, num_hidden_layers=1, **sizes))


def boosted(model, *, by_name=False, warm_up=1, total_steps=400):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, weight_decay=0)
    scheduler = lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / warm_up))
    level, methods = ("O0", [Initialisation(), Muon()]) if by_name else ("fast", [])
    run = sooner.boost(
        model, optimizer, level, methods=methods, total_steps=total_steps, config=pinned()
    )
    return run, optimizer, scheduler


def train(model, optimizer, scheduler=None, x=TOKENS):
    loss_of(model(x), x).backward()
    optimizer.step()
    optimizer.zero_grad()
    if scheduler:
        scheduler.step()


def step_sizes(updates, x=TOKENS, **options):
    """Of a square hidden matrix, over the full step of a run of 400 updates."""
    model = GPT(16, 2, 2)
    run, optimizer, scheduler = boosted(model, **options)
    weight, sizes = model.blocks[0].projection.weight, []
    for _ in range(updates):
        before = weight.detach().clone()
        train(model, optimizer, scheduler, x)
        step = weight.detach() - before
        if options.get("by_name"):
            sizes.append(float(torch.linalg.matrix_norm(step, 2)) / 0.03)
        else:
            sizes.append(float(step.norm() / before.norm()) / 0.066)
    return sizes, " ".join(run.report().split())


def likeness_of_neighbours(table):
    return float(torch.cosine_similarity(table[1:], table[:-1]).mean().detach())


@pytest.mark.parametrize(
    ("make", "name"),
    [(lambda: GPT(15, 1, 3), "positions"), (gpt2, "wpe"), (bert, "position_embeddings")],
)
def test_the_table_of_positions_alone_starts_as_sinusoids(make, name):
    model = make()
    run, optimizer, _ = boosted(model)
    train(model, optimizer)
    tables = {n: m.weight for n, m in model.named_modules() if isinstance(m, torch.nn.Embedding)}
    (smooth,) = [n for n, table in tables.items() if likeness_of_neighbours(table) > 0.7]
    assert name in smooth
    tokens = next(iter(tables.values()))
    assert 1.6 < tables[smooth].square().mean().sqrt() / tokens.std() < 2.4
    assert "sinusoids" in run.report()


@pytest.mark.parametrize("case", ["by name", "frozen"])
def test_positions_stay_random(case):
    model = GPT(16, 1, 2)
    model.positions.requires_grad_(case != "frozen")
    train(model, boosted(model, by_name=case == "by name")[1])
    assert abs(likeness_of_neighbours(model.positions.weight)) < 0.2


@pytest.mark.parametrize(("by_name", "steepness"), [(False, 8), (True, 1)])
def test_muon_warms_up_sooner_than_the_schedule(by_name, steepness):
    sizes, _ = step_sizes(6, by_name=by_name, warm_up=32)
    # A learning rate of 1e-4 gives half of the full step.
    expected = [0.5 * min(1, steepness * (index + 1) / 32) for index in range(6)]
    assert sizes == pytest.approx(expected, rel=0.22)


def test_on_a_small_batch_muon_steps_in_every_fourth_update():
    sizes, report = step_sizes(8, FEW_TOKENS)
    assert sizes == pytest.approx([0, 0, 0, 0.5 * 2**0.4] * 2, rel=0.22)
    assert report.count("once in 4 updates") == 1
    assert "try 90% of your usual steps" in report


@pytest.mark.parametrize("total_steps", [199, None])
def test_a_run_that_may_be_short_gets_no_muon_on_a_small_batch(total_steps):
    assert "so small a batch" in step_sizes(1, FEW_TOKENS, total_steps=total_steps)[1]


def test_a_run_resumes_between_two_of_those_steps():
    models = [GPT(16, 2, 2) for _ in range(2)]
    (_, first, _), (run, second, _) = map(boosted, models)
    for _ in range(2):
        train(models[0], first, x=FEW_TOKENS)
    models[1].load_state_dict(models[0].state_dict())
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    for _ in range(3):
        train(models[0], first, x=FEW_TOKENS)
        train(models[1], second, x=FEW_TOKENS)
    assert_same(*map(weights_of, models))
    assert "once in 4 updates" in " ".join(run.report().split())
