"""The solved head is linear discriminant analysis, and acts only under plain cross-entropy."""

import pytest
import torch
import torch.nn.functional as F
from padded import CLASSES, LOSSES, Tagger, padded_batch
from support import assert_same, on_two_ranks, pinned, weights_of
from torch import nn
from torch.testing import assert_close

import sooner
from benchmarks.models import TransformerBlock
from sooner.errors import ConfigError, SoonerWarning
from sooner.functional.discriminant import class_moments, discriminant
from sooner.methods import DeadRows, SolvedHead

MEANS = torch.tensor([[0.0, 0, 5], [2, 0, 5], [0, 2, 6]])
SHARES = torch.tensor([0.8, 0.15, 0.05])


def gaussians(count):
    labels = torch.multinomial(SHARES, count, replacement=True)
    return MEANS[labels] + torch.randn(count, 3), labels


def test_it_finds_the_posterior_of_unbalanced_gaussians():
    x, labels = gaussians(100_000)
    weight, bias = discriminant(class_moments(x, labels, 3), 1.0)
    posterior = (SHARES.log() - torch.cdist(x, MEANS).square() / 2).softmax(1)
    assert ((x.double() @ weight.T + bias).softmax(1) - posterior).abs().max() < 0.05


def train(methods, loss=F.cross_entropy, steps=5, learning_rate=1e-3):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 8), nn.Linear(8, 3))
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate)
    sooner.boost(model, optimizer, "O0", methods=methods)
    for _ in range(steps):
        x, labels = gaussians(64)
        loss(model(x), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def test_it_fits_a_head_in_a_few_updates():
    plain, ours, (x, labels) = train([]), train([SolvedHead(scale=1)]), gaussians(2000)
    assert F.cross_entropy(ours(x), labels) < 0.4 < 0.6 < F.cross_entropy(plain(x), labels)


def test_the_optimizer_takes_the_head_back():
    two, four, five = (
        weights_of(train([SolvedHead(updates=4)], steps=n, learning_rate=0)) for n in (2, 4, 5)
    )
    assert not four["1.weight"].equal(two["1.weight"])
    assert_same(five, four)


@pytest.mark.parametrize(
    "loss",
    [
        lambda y, labels: F.mse_loss(y, MEANS[labels]),
        lambda y, labels: F.binary_cross_entropy_with_logits(y, F.one_hot(labels, 3).float()),
        lambda y, labels: F.cross_entropy(y, labels, label_smoothing=0.1),
        lambda y, labels: F.cross_entropy(y, labels, weight=1 / SHARES),
    ],
)
def test_under_another_loss_it_steps_back_before_it_changes_anything(loss):
    with pytest.warns(SoonerWarning, match="not cross-entropy"):
        ours = train([SolvedHead()], loss)
    assert_same(weights_of(ours), weights_of(train([], loss)))


def test_in_tagging_it_counts_the_labelled_rows_alone_and_reads_no_dead_one():
    heads = []
    for others in ([], [DeadRows(True)]):
        torch.manual_seed(0)
        model, (tokens, live, labels), method = Tagger(), padded_batch(), SolvedHead()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        run = sooner.boost(model, optimizer, "O0", methods=[method, *others])
        LOSSES["tokens"](model(tokens, live), live, labels).backward()
        optimizer.step()
        counts = method.state_dict()["moments"][-CLASSES:, -1]
        assert counts.tolist() == labels[live].bincount(minlength=CLASSES).tolist()
        heads.append(model.head.weight)
    assert_close(*heads)
    assert "dead_rows" in run.applied


class Classifier(nn.Module):
    def __init__(self, classes=20, pools=True):
        super().__init__()
        self.table, self.block = nn.Embedding(50, 16), TransformerBlock(16, 2, causal=False)
        self.head, self.pools = nn.Linear(16, classes), pools

    def forward(self, tokens):
        features = self.block(self.table(tokens))
        return self.head(features.mean(1) if self.pools else features)


def _average_by_hand(rank):
    torch.manual_seed(0)
    model = Classifier()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    sooner.boost(model, optimizer, "fast", pretrained=True, total_steps=100)
    torch.manual_seed(rank)
    for _ in range(3):
        F.cross_entropy(model(torch.randint(50, (32, 8))), torch.arange(32) % 20).backward()
        for weight in (weight for weight in model.parameters() if weight.grad is not None):
            torch.distributed.all_reduce(weight.grad)
        optimizer.step()
        optimizer.zero_grad()
    return weights_of(model)


def test_workers_that_average_their_gradients_by_hand_stay_equal(tmp_path):
    assert_same(*on_two_ranks(_average_by_hand, tmp_path))


def with_trained_head():
    model = Classifier()
    nn.init.uniform_(model.head.bias, 1, 2)
    return model


@pytest.mark.parametrize(
    ("make", "options", "smoothing", "reason"),
    [
        (Classifier, {}, 0, None),
        (Classifier, {"pretrained": False}, 0, "the weights are fresh"),
        (Classifier, {}, 0.1, "hard labels"),
        (lambda: Classifier(classes=5), {}, 0, "10 to 1,000 classes"),
        (lambda: Classifier(pools=False), {}, 0, "a label for each token"),
        (with_trained_head, {}, 0, "trained already"),
    ],
)
def test_fast_solves_only_a_fresh_head_of_many_classes_on_pretrained_text(
    make, options, smoothing, reason
):
    results = []
    for skip in (["solved_head"], []):
        torch.manual_seed(0)
        model, tokens = make(), torch.randint(50, (32, 8))
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
        settings = {"pretrained": True, "total_steps": 100, "config": pinned(), **options}
        run = sooner.boost(model, optimizer, "fast", skip=skip, **settings)
        for _ in range(3):
            logits = model(tokens).flatten(0, -2)
            labels = torch.arange(len(logits)) % logits.shape[1]
            F.cross_entropy(logits, labels, label_smoothing=smoothing).backward()
            optimizer.step()
            optimizer.zero_grad()
        results.append(weights_of(model))
    if reason is None:
        assert "solved_head" in run.applied
        assert not results[0]["head.weight"].equal(results[1]["head.weight"])
    else:
        assert reason in run.as_dict()["methods"]["solved_head"]["detail"]
        assert_same(*results)


class Dropping(Classifier):
    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(self.block, nn.Dropout(0.5), TransformerBlock(16, 2, False))


@pytest.mark.parametrize(
    ("config", "steps", "smoothing", "is_quiet", "is_frozen"),
    [
        ({"use": "auto"}, 100, 0, True, False),
        ({"use": "auto"}, 100, 0.1, False, False),
        ({"use": "auto", "dropout": True}, 100, 0, False, False),
        ({}, 100, 0, False, False),
        ({"dropout": False, "depth": 0.5}, 400, 0, True, True),
    ],
)
def test_while_it_solves_dropout_is_off_and_it_freezes_only_when_asked(
    config, steps, smoothing, is_quiet, is_frozen
):
    model, tokens, dropped = Dropping(), torch.randint(50, (32, 8)), []
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    config = {**pinned(), "solved_head": {"updates": 3, **config}}
    sooner.boost(model, optimizer, "fast", pretrained=True, total_steps=steps, config=config)
    model.block[1].register_forward_hook(lambda *args: dropped.append(not args[2].all()))
    moved = []
    for _ in range(4):
        before = weights_of(model)
        F.cross_entropy(model(tokens), torch.arange(32) % 20, label_smoothing=smoothing).backward()
        optimizer.step()
        optimizer.zero_grad()
        moved.append(
            {name for name, now in weights_of(model).items() if not now.equal(before[name])}
        )
    assert dropped[-4:] == [True, not is_quiet, not is_quiet, True]
    assert all(module.training for module in model.modules())
    assert all("block.2.qkv.weight" in names for names in moved)
    for name in ("table.weight", "block.0.mlp.2.weight"):
        assert [name in names for names in moved] == [True, not is_frozen, not is_frozen, True]


@pytest.mark.parametrize(
    ("steps", "config", "solved"),
    [
        (100, {}, 200),
        (300, {}, 300),
        (501, {}, 499),
        (900, {}, 200),
        (300, {"solved_head": {}}, 200),
    ],
)
def test_fast_solves_a_short_run_to_its_end(steps, config, solved):
    model, tokens = Classifier(), torch.randint(50, (20, 2))
    optimizer, config = torch.optim.AdamW(model.parameters(), 0.0), {**pinned(), **config}
    run = sooner.boost(model, optimizer, "fast", pretrained=True, total_steps=steps, config=config)
    for _ in range(202 if steps == 300 else 1):
        before = model.head.weight.clone()
        F.cross_entropy(model(tokens), torch.randint(20, (20,))).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert f"first {solved} updates" in run.as_dict()["methods"]["solved_head"]["detail"]
    assert model.head.weight.equal(before) == (steps == 300 and solved == 200)


def test_bad_settings_are_refused():
    with pytest.raises(ConfigError, match="depth must be below 1, got 1"):
        SolvedHead(depth=1)
    with pytest.raises(ConfigError, match="dropout must be True or False, got 'off'"):
        SolvedHead(dropout="off")
    with pytest.raises(ConfigError, match="updates must be at least 1, got 0"):
        SolvedHead(updates=0)
