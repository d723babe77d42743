"""What level "fast" chooses for each kind of model and loop, and when it hands control back."""

import copy

import pytest
import torch
import torch.nn.functional as F
from networks import small_resnet
from support import assert_same, pinned, sgd, weights_of
from torch import nn
from torch.optim import lr_scheduler

import sooner
from benchmarks.convergence.kinds import conv_block, mlp
from benchmarks.convergence.vision import UNet
from benchmarks.models import GPT, ViT
from sooner.methods import Schedule

SMOOTH = F.interpolate(torch.randn(16, 3, 4, 4, generator=torch.manual_seed(0)), 32, mode="bicubic")
TOKENS = torch.arange(512).view(8, 64) % 256
CHEAPER = {"resizing", "progressive_freezing"}


def classify(scores, **options):
    scores = scores.flatten(0, 1) if scores.dim() == 3 else scores
    labels = torch.zeros(scores[:, 0].shape, dtype=torch.long)
    return F.cross_entropy(scores, labels, **options)


def regress(values):
    return F.mse_loss(values, torch.ones_like(values))


def policy_gradient(scores):
    return -(scores.log_softmax(1)[:, 0] * torch.randn(len(scores))).mean()


def discriminate(scores):
    return F.binary_cross_entropy_with_logits(scores, torch.ones_like(scores))


def cnn_without_norms():
    layers = nn.Conv2d(3, 8, 3, 2), nn.ReLU(), nn.Conv2d(8, 8, 3, 2), nn.ReLU()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(392, 4))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.lstm, self.head = nn.Embedding(256, 8), nn.LSTM(8, 8), mlp(8, 8, 4)

    def forward(self, x):
        return self.head(self.lstm(self.table(x))[0])


class Loop:
    def __init__(self, model, *, kind=torch.optim.Adam, scheduled=False, level="fast", **options):
        self.model, self.optimizer = model, kind(model.parameters(), 1e-3)
        if scheduled:
            lr_scheduler.CosineAnnealingLR(self.optimizer, 500)
        options = {"total_steps": 500, "config": pinned(), **options}
        self.run = sooner.boost(model, self.optimizer, level, **options)

    def train(self, x=SMOOTH, loss=classify, updates=2, parts=1):
        for _ in range(updates):
            for part in x.chunk(parts):
                (loss(self.model(part)) / parts).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return set(self.run.applied)

    @property
    def report(self):
        return " ".join(self.run.report().split())


@pytest.mark.parametrize(
    ("make", "x", "loss", "options", "expected"),
    [
        (small_resnet, SMOOTH, classify, {"scheduled": True}, {"initialisation", *CHEAPER}),
        (
            small_resnet,
            SMOOTH,
            lambda scores: classify(scores, label_smoothing=0.1),
            {},
            {"progressive_freezing", "schedule"},
        ),
        (small_resnet, SMOOTH, classify, {"total_steps": None}, set()),
        (
            small_resnet,
            SMOOTH,
            classify,
            {"scheduled": True, "total_steps": 99},
            {"initialisation"},
        ),
        (lambda: ViT(16, 2, 2), SMOOTH, classify, {"scheduled": True}, {"resizing"}),
        (lambda: GPT(16, 2, 2), TOKENS, classify, {}, {"initialisation", "schedule"}),
        (lambda: UNet(3, 2), SMOOTH, classify, {"scheduled": True}, set()),
        (lambda: UNet(3, 3), SMOOTH, regress, {}, {"schedule"}),
        (lambda: UNet(3, 2), SMOOTH, lambda y: classify(y) + regress(y), {}, {"schedule"}),
        (
            small_resnet,
            SMOOTH,
            lambda y: classify(y) + regress(y),
            {"scheduled": True},
            {"initialisation", "progressive_freezing"},
        ),
        (cnn_without_norms, SMOOTH, classify, {}, {"schedule"}),
    ],
)
def test_fresh_weights_get_muon_and_what_suits_the_loop(make, x, loss, options, expected):
    loop = Loop(make(), **options)
    assert loop.train(x, loss) == {"muon", *expected}
    assert "count as fresh" in loop.report
    assert "pending" not in loop.report


@pytest.mark.parametrize(("scheduled", "turn"), [(True, 0.066 * 1.25**-0.4), (False, 0.016)])
def test_muon_turns_less_in_a_loop_that_may_stop_at_its_peak(scheduled, turn):
    loop = Loop(small_resnet(), scheduled=scheduled)
    weight = loop.model.layer1[0].conv1.weight
    before = weight.detach().clone()
    loop.train(updates=1)
    assert float((weight.detach() - before).norm() / before.norm()) == pytest.approx(
        turn / 1.1, rel=0.02
    )


def test_pretrained_weights_get_the_methods_for_fine_tuning():
    options = {"pretrained": True, "total_steps": 100}
    expected = {"norm_tuning", "short_momentum", "schedule", "solved_head"}
    assert Loop(small_resnet(), **options).train() == expected
    assert Loop(GPT(16, 2, 2), **options).train(TOKENS) == {"short_momentum"}


@pytest.mark.parametrize(
    ("make", "x", "loss", "options", "reason"),
    [
        (lambda: mlp(32, 32, 32, 4), SMOOTH.view(-1, 32), classify, {}, "transformers only"),
        (Recurrent, TOKENS, classify, {}, "transformers only"),
        (cnn_without_norms, SMOOTH, policy_gradient, {}, "this kind of loss"),
        (cnn_without_norms, SMOOTH, regress, {}, "this kind of loss"),
        (small_resnet, SMOOTH, discriminate, {"scheduled": True}, "this kind of loss"),
        (cnn_without_norms, SMOOTH, lambda y: classify(y) + regress(y), {}, "this kind of loss"),
        (small_resnet, SMOOTH, lambda y: classify(y) + discriminate(y), {}, "this kind of loss"),
        (small_resnet, SMOOTH, classify, {"kind": torch.optim.RMSprop}, "not RMSprop"),
        (small_resnet, SMOOTH, classify, {"total_steps": 49}, "under 50 updates"),
        (lambda: GPT(16, 2, 2), TOKENS[:1, :4], classify, {}, "so small a batch"),
        (lambda: GPT(16, 2, 2), TOKENS, classify, {"pretrained": True}, "are pretrained"),
    ],
)
def test_where_nothing_is_known_to_help_it_is_safe_and_says_so(make, x, loss, options, reason):
    loops = []
    for level in ("safe", "fast"):
        torch.manual_seed(0)
        loops.append(Loop(make(), level=level, **options))
        assert loops[-1].train(x, loss, updates=3) == set()
    assert_same(*(weights_of(loop.model) for loop in loops))
    assert reason in loops[1].report
    assert 'it is level "safe" here' in loops[1].report


def test_the_choice_follows_the_whole_update_and_no_stray_call():
    tokens, chosen = TOKENS[:, :16], {}
    for name, parts in (("whole", 1), ("accumulated", 8), ("after a stray call", 1)):
        loop = Loop(GPT(16, 2, 2), total_steps=199)
        if "stray" in name:
            loop.model(tokens[:1, :2])
        chosen[name] = "muon" in loop.train(tokens, parts=parts)
    chosen["one part alone"] = "muon" in Loop(GPT(16, 2, 2), total_steps=199).train(tokens[:1])
    assert list(chosen.values()) == [True, True, True, False]


@pytest.mark.parametrize("unscales", [False, True])
def test_under_a_scaler_a_fused_optimizer_takes_the_same_steps_and_none_on_overflow(unscales):
    def train(scaler, poisons):
        torch.manual_seed(0)
        loop = Loop(small_resnet(), kind=lambda *given: torch.optim.Adam(*given, fused=True))
        for poison in poisons:
            scaler.scale(poison * classify(loop.model(SMOOTH))).backward()
            if unscales:
                scaler.unscale_(loop.optimizer)
            scaler.step(loop.optimizer)
            scaler.update()
            loop.optimizer.zero_grad()
        assert (loop.run.updates, "muon" in loop.run.applied) == (4, True)
        return [p.detach() for p in loop.model.parameters()]

    plain = train(torch.amp.GradScaler("cpu", enabled=False), [1] * 4)
    for poisons in ([1] * 4, [1] * 4 + [torch.inf]):
        torch.testing.assert_close(train(torch.amp.GradScaler("cpu"), poisons), plain)


def test_a_resumed_run_keeps_its_choices_and_goes_on_exactly():
    first = Loop(small_resnet(), scheduled=True)
    chosen = first.train()
    second = Loop(small_resnet(), scheduled=True)
    second.model.load_state_dict(first.model.state_dict())
    second.optimizer.load_state_dict(copy.deepcopy(first.optimizer.state_dict()))
    assert first.train() == second.train() == chosen
    assert_same(weights_of(second.model), weights_of(first.model))


def test_resizing_leaves_fine_detail_alone_and_survives_validation():
    noisy = Loop(small_resnet(), scheduled=True)
    assert "resizing" not in noisy.train(torch.randn(16, 3, 32, 32))
    assert "of their variance" in noisy.report

    loop = Loop(small_resnet(), scheduled=True)
    assert "resizing" in loop.train()
    loop.model.eval()(SMOOTH)
    loop.model.train()
    assert "resizing" in loop.train()


@pytest.mark.parametrize(
    ("steps", "until", "start"),
    [(125, "20%", None), (200, "50%", "70%"), (400, "75%", "55%"), (7500, "50%", "70%")],
)
def test_cheaper_steps_fade_in_and_out_with_the_length_of_the_run(steps, until, start):
    loop = Loop(small_resnet(), scheduled=True, total_steps=steps)
    assert ("progressive_freezing" in loop.train()) == bool(start)
    assert f"full size from {until} on" in loop.report
    assert f"from {start} of the run on" in loop.report or not start


@pytest.mark.parametrize("by_size", [False, True])
def test_resizing_ends_early_where_small_images_teach_something_else(by_size):
    """The class is an image's brightness, or the length of its waves in pixels."""
    labels = torch.arange(16) % 2
    waves = (torch.arange(32) * torch.pi / 16 * (2 + 2 * labels * by_size)[:, None]).sin()
    images = (waves + 3 * labels[:, None] * (not by_size))[:, None, None].expand(-1, 3, 32, -1)
    blocks = conv_block(3, 4), conv_block(4, 4, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    loop = Loop(nn.Sequential(*blocks, nn.Linear(4, 2)), scheduled=True, total_steps=256)
    assert "resizing" in loop.train(images, lambda y: F.cross_entropy(y, labels), updates=16)
    applied = loop.train(images, lambda y: F.cross_entropy(y, labels), updates=49)
    assert ("resizing" in applied) != by_size
    assert ("back to full size at update" in loop.report) == by_size


def used_shares(change, steps=50):
    """Of the loop's learning rate, at each update. `change(optimizer, index)` comes before it."""
    model = nn.Sequential(conv_block(3, 4), conv_block(4, 4), nn.Conv2d(4, 2, 1)).double()
    optimizer, bias, shares = sgd(model, momentum=0), model[2].bias, []
    sooner.boost(model, optimizer, "O0", methods=[Schedule(use="auto")], total_steps=steps)
    for index in range(steps):
        change(optimizer, index)
        before, own = bias[0].item(), optimizer.param_groups[0]["lr"]
        optimizer.zero_grad()
        classify(model(SMOOTH[:2, :, :8, :8].double())).backward()
        optimizer.step()
        shares.append((before - bias[0].item()) / bias.grad[0].item() / own)
        assert optimizer.param_groups[0]["lr"] == own
    return shares


FITTED = [min(1, (50 - index) / 35) for index in range(50)]


def test_the_automatic_schedule_starts_at_the_loops_learning_rate():
    assert used_shares(lambda optimizer, index: None) == pytest.approx(FITTED)


@pytest.mark.parametrize("at", [1, 22, 42])
@pytest.mark.parametrize("how", ["up", "down", "scheduler"])
def test_any_change_of_the_learning_rate_hands_control_back_for_good(how, at):
    def change(optimizer, index):
        if index == at and how == "scheduler":
            lr_scheduler.StepLR(optimizer, 100)
        elif how != "scheduler":  # and back again at the next update
            optimizer.param_groups[0]["lr"] = (
                {"up": 0.1, "down": 0.01}[how] if index == at else 0.05
            )

    assert used_shares(change) == pytest.approx(FITTED[:at] + [1] * (50 - at))


@pytest.mark.parametrize(
    ("total_steps", "scheduled", "share"),
    [(100, 1, "70%"), (100, 0, "90%"), (1000, 1, "75%"), (3500, 1, "90%"), (None, 1, "90%")],
)
def test_the_advised_share_is_called_an_estimate_and_grows_with_the_run(
    total_steps, scheduled, share
):
    loop = Loop(small_resnet(), scheduled=scheduled, total_steps=total_steps)
    assert "usual" not in loop.report
    loop.train()
    for words in (f"try {share} of your usual steps", "estimate", "To check it", "sooner compare"):
        assert words in loop.report


@pytest.mark.parametrize("level", ["safe", "fast"])
@pytest.mark.parametrize(("has_patches", "share"), [(True, "60%"), (False, "70%")])
def test_a_vision_transformer_is_advised_fewer_steps_than_one_behind_convolutions(
    has_patches, share, level
):
    stem = nn.Identity() if has_patches else nn.Conv2d(3, 3, 1)
    model = nn.Sequential(stem, ViT(16, 2, 2))
    optimizer = torch.optim.AdamW(model.parameters())
    lr_scheduler.LinearLR(optimizer)
    run = sooner.boost(model, optimizer, level, total_steps=100)
    for _ in range(3):
        classify(model(SMOOTH)).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert f"{share} of your usual steps" in run.summary()


@pytest.mark.parametrize(
    ("skip", "classes", "share"),
    [([], 256, "50%"), (["initialisation"], 256, "60%"), (["initialisation"], 200, "80%")],
)
def test_a_language_model_is_advised_by_its_initialisation_and_its_head(skip, classes, share):
    model = GPT(16, 2, 2)
    model.head = nn.Linear(16, classes)
    loop = Loop(model, scheduled=True, total_steps=199, skip=skip)
    assert "muon" in loop.train(TOKENS[:, :16])
    assert f"try {share} of your usual steps" in loop.report


def test_at_level_safe_a_language_model_is_advised_as_fast_would_advise_it():
    model = GPT(16, 2, 2)
    lr_scheduler.LinearLR(optimizer := torch.optim.AdamW(model.parameters()))
    run = sooner.boost(model, optimizer, total_steps=199)
    for _ in range(3):
        classify(model(TOKENS[:, :16])).backward()
        optimizer.step()
    assert "50% of your usual steps" in run.summary()
