"""What is stored in `optimizer.state_dict()`."""

import copy
import json
from pathlib import Path

import pytest
import torch
from networks import mlp6
from support import accumulating, assert_same, manual, pinned, sgd, weights_of
from torch import nn

import sooner
from sooner.errors import SoonerWarning

SAMPLE = Path(__file__).parent / "samples" / "state-v1.pt"
SAMPLE_CONFIG = manual(
    grad_freeze={"param_groups": 3, "freeze_p": 0.2, "optimizer_state": "per_depth"},
    grad_accumulation={"grad_accumulation_step": 2},
)


def boosted(config, level="O0"):
    torch.manual_seed(0)
    model = mlp6()
    optimizer = sgd(model)
    return model, optimizer, sooner.boost(model, optimizer, level, config=config)


def train(model, optimizer, indices):
    for index in indices:
        model(torch.arange(12.0).view(4, 3).add(index).sin()).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def boosted_fast():
    torch.manual_seed(0)
    model = mlp6()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    names = ("muon", "progressive_freezing", "schedule", "averaging")
    config = {**pinned(), **{name: {} for name in names}}
    return model, optimizer, sooner.boost(model, optimizer, "fast", config=config, total_steps=14)


def test_the_stored_sample_of_level_fast_resumes(monkeypatch):
    """It was saved after 7 updates, and holds the average that its run had after 14."""
    monkeypatch.setattr("sooner.methods.fewer_steps.muon.has_native_bfloat16", lambda device: False)
    sample = torch.load(SAMPLE.with_name("state-v1-fast.pt"), weights_only=True)
    model, optimizer, run = boosted_fast()
    model.load_state_dict(sample["model"])
    optimizer.load_state_dict(sample["optimizer"])
    train(model, optimizer, range(7, 14))
    assert "muon" in run.applied
    torch.testing.assert_close(weights_of(run.averaged()), sample["average"], atol=1e-3, rtol=0)


def test_the_stored_sample_of_format_1_resumes():
    """It was saved after 7 calls, and holds the weights that its run had after 14."""
    sample = torch.load(SAMPLE, weights_only=True)
    model, optimizer, run = boosted(SAMPLE_CONFIG, "safe")
    model.load_state_dict(sample["model"])
    optimizer.load_state_dict(sample["optimizer"])
    assert run.updates == 3
    train(model, optimizer, range(7, 14))
    assert run.applied == ["grad_freeze", "grad_accumulation", "fused_optimizer"]
    torch.testing.assert_close(weights_of(model), sample["final"])


def test_the_choices_that_format_1_has_stored_still_hold():
    """Level "safe" of release 8560e97 saved it after one update, with its weights after six."""
    sample = torch.load(SAMPLE.with_name("state-v1-safe.pt"), weights_only=True)
    convolutions = nn.Conv2d(3, 16, 1), nn.ReLU(), nn.Conv2d(16, 16, 1)
    model = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(64, 2))
    optimizer = torch.optim.AdamW(model.parameters())
    run = sooner.boost(model, optimizer)
    model.load_state_dict(sample["model"])
    optimizer.load_state_dict(sample["optimizer"])
    for _ in range(5):
        model(torch.arange(96.0).view(8, 3, 2, 2).sin()).sub(1).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert {"bfloat16", "channels_last", "fused_optimizer"} <= set(run.applied)
    assert '"bfloat16": {"use": "products"}' in run.report()
    torch.testing.assert_close(weights_of(model), sample["final"], atol=2e-3, rtol=0)


def test_the_stored_sample_of_a_config_loads():
    _, _, run = boosted(SAMPLE.with_name("config-v1.yaml"), "safe")
    assert run.applied == ["grad_freeze", "grad_accumulation", "centralization", "bfloat16"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda entry: entry.update(version=3), "version 3.*Upgrade sooner"),
        (lambda entry: entry.pop("state"), "damaged"),
        (lambda entry: entry["state"][0]["methods"]["grad_accumulation"].clear(), "damaged"),
        (
            lambda entry: entry["state"][0]["methods"]["grad_accumulation"].update(window=3),
            "mid-window with grad_accumulation_step 3",
        ),
    ],
)
def test_state_that_does_not_fit_raises_and_changes_nothing(damage, message):
    model, optimizer, run = boosted(accumulating(2))
    train(model, optimizer, range(3))
    state = copy.deepcopy(optimizer.state_dict())
    damage(state["param_groups"][0]["sooner"])
    state["param_groups"][0]["lr"] = 9.0
    train(model, optimizer, range(3))
    momentum = copy.deepcopy(optimizer.state_dict()["state"])
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(state)
    assert (run.updates, optimizer.param_groups[0]["lr"]) == (3, 0.05)
    assert_same(optimizer.state_dict()["state"], momentum)


def test_checkpoints_pass_between_plain_and_boosted_optimizers():
    model, optimizer, _ = boosted(pinned(fused_optimizer="fused"), "safe")
    train(model, optimizer, range(2))
    plain = sgd(model)
    plain.load_state_dict(optimizer.state_dict())
    assert plain.param_groups[0]["fused"] is None
    assert_same(plain.state_dict()["state"], optimizer.state_dict()["state"])
    del plain.param_groups[0]["sooner"]
    _, fresh, run = boosted(None)
    fresh.load_state_dict(plain.state_dict())
    assert_same(fresh.state_dict()["state"], optimizer.state_dict()["state"])
    assert run.updates == 0


def test_a_checkpoint_loaded_before_the_call_is_picked_up():
    model, optimizer, _ = boosted(accumulating(2))
    train(model, optimizer, range(3))
    second = copy.deepcopy(model)
    late = sgd(second)
    late.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    sooner.boost(second, late, "O0", config=accumulating(2))
    train(model, optimizer, range(3))
    train(second, late, range(3))
    assert_same(weights_of(second), weights_of(model))


def test_state_that_only_one_side_has_is_reported():
    _, optimizer, _ = boosted(accumulating(2))
    with pytest.warns(SoonerWarning, match="grad_accumulation"):
        boosted(None)[1].load_state_dict(optimizer.state_dict())
    with pytest.warns(SoonerWarning, match="holds no state of grad_accumulation"):
        optimizer.load_state_dict(sgd(mlp6()).state_dict())


def test_saved_decisions_override_a_new_probe_and_pins_override_both():
    model, optimizer, _ = boosted(pinned(bfloat16=True), "safe")
    train(model, optimizer, range(1))
    for config, applied in ((None, ["bfloat16"]), ({"bfloat16": {"use": False}}, [])):
        second, resumed, run = boosted(config, "safe")
        train(second, resumed, range(1))
        resumed.load_state_dict(optimizer.state_dict())
        train(second, resumed, range(1))
        assert run.applied == applied
        assert "from the checkpoint" in run.report()


def test_the_report_holds_a_config_that_repeats_the_choices():
    model, optimizer, run = boosted(None, "safe")
    train(model, optimizer, range(3))
    second, repeated, repeat = boosted(json.loads(run.report().splitlines()[-1]), "safe")
    train(second, repeated, range(3))
    assert repeat.applied == run.applied
    assert_same(weights_of(second), weights_of(model))
