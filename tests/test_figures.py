"""How a summary adds up networks, and what it advises. No test reads a real clock."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from contract import batch
from networks import small_resnet
from scripted import wide_mlp
from support import pinned, sgd

import sooner
from sooner.autotune import tuner
from sooner.figures import Figures, Totals
from sooner.run import figures_behind
from sooner.runtime import stopwatch, updates, validation

NETWORK = Figures(100, 1, {"forward": 0.1, "backward": 0.2, "optimizer": 0.1}, 0.25)


def test_networks_add_up_and_untimed_ones_gain_as_the_others():
    totals = Totals([NETWORK, replace(NETWORK, saved=None)], 100, 100)
    assert totals.gain_line() == "Gain: 1.50× the speed of a plain update, an estimate."
    assert totals.time_line().endswith("data 20%, forward 20%, backward 40%, optimizer 20%.")


def test_a_bottleneck_does_not_hide_the_advice_on_steps():
    network = replace(NETWORK, phases=NETWORK.phases | {"validation": 0.5}, steps_advice="try 70%")
    assert Totals([network], 100, 100).next_line().startswith("Next: try 70%. Also, validation")


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    for module in (stopwatch, updates, validation):
        monkeypatch.setattr(module, "perf_counter", lambda: now[0])
    return now


def timed_loop(clock, **arguments):
    """A pass takes 1 s, and the loading of its batch another."""
    model = small_resnet()
    run = sooner.boost(model, optimizer := sgd(model), "O0", **arguments)

    def tick(*_):
        clock[0] += 1

    def call():
        tick()
        return model(batch(0)[0])

    [*model.modules()][-1].register_forward_hook(tick)
    for step in range(1, 42):
        model.train()
        call().sum().backward()
        optimizer.step()
        with torch.no_grad():
            for _ in range(0 if step % 10 else 10):
                model.eval()
                call()
    return run


def test_validation_has_its_own_share(clock):
    run = timed_loop(clock, config=pinned(channels_last=True))
    assert "data 25%, forward 25%, backward 0%, optimizer 0%, validation 49%" in run.summary()


def test_a_pinned_method_counts_and_only_a_summary_times_it(clock, monkeypatch):
    monkeypatch.setattr(tuner, "plain_pass_seconds", lambda profile: 3.0)
    run = timed_loop(clock, config=pinned(channels_last=True))
    assert figures_behind(run).saved is None
    assert run.summary().startswith("Gain: 1.51×")


@pytest.mark.parametrize(
    ("build", "loss", "kind", "acts"),
    [
        (small_resnet, F.cross_entropy, torch.optim.AdamW, True),
        (small_resnet, F.cross_entropy, torch.optim.RMSprop, False),
        (small_resnet, F.multi_margin_loss, torch.optim.AdamW, False),
        (lambda: wide_mlp(16, 10), F.cross_entropy, torch.optim.AdamW, False),
    ],
)
def test_fast_is_recommended_only_where_it_acts(build, loss, kind, acts):
    advice = {}
    for level in ("safe", "fast"):
        model, (x, y) = build(), batch(0)
        x, y = x.repeat(8, 1, 1, 1), y.repeat(8)  # or Muon would cost too much
        run = sooner.boost(model, optimizer := kind(model.parameters()), level)
        for _ in range(3):
            loss(model(x if build is small_resnet else x.flatten(1)[:, :16]), y).backward()
            optimizer.step()
        advice[level] = run.summary().splitlines()[-1]
    assert ("muon" in run.applied) == acts
    assert ('"fast"' in advice["safe"], "usual steps" in advice["fast"]) == (acts, acts)
