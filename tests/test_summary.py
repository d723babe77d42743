"""The three lines of `run.summary()`, and a run's length in epochs. No test reads a real clock."""

import itertools

import pytest
import torch
from scripted import Loop, wide_mlp
from support import accumulating, sgd
from torch.utils.data import DataLoader, IterableDataset

import sooner
from sooner import methods as m
from sooner.autotune import tuner
from sooner.data import feed
from sooner.errors import ConfigError
from sooner.runtime import stopwatch, updates
from sooner.runtime.core import all_runtimes
from sooner.runtime.events import StepTimes

X = torch.ones(4, 16)


@pytest.fixture(autouse=True)
def _no_earlier_runs():
    """Their updates could fall among those of a made-up clock, and count as other networks'."""
    for runtime in all_runtimes():
        runtime.run_state.update_ends.clear()


def timed(*methods, **arguments):
    """A loop whose passes take 0.1 s, and whose fused step saves 0.05 s of 0.1."""
    loop = Loop(wide_mlp(), fused := m.FusedOptimizer(), *methods, **arguments)
    watch = loop.run._runtime.passes.stopwatch
    real, fused.saved_seconds = watch.end_update, lambda: 0.05
    watch.end_update = lambda: StepTimes(0.0, 0.1, 0.0, 0.05, real().size, 1)
    return loop


def ticking(monkeypatch, *seconds):
    """Updates take these times, in turn."""
    monkeypatch.setattr(
        updates, "perf_counter", itertools.accumulate(itertools.cycle(seconds)).__next__
    )


def test_the_gain_is_the_plain_time_over_the_present_one(monkeypatch):
    ticking(monkeypatch, 0.2)
    loop = timed().train(X, 200)
    gain, time, advice = loop.run.summary().splitlines()
    assert gain == "Gain: 1.25× the speed of a plain update, an estimate."
    assert time == "Time: 200 ms an update; data 25%, forward 50%, backward 0%, optimizer 25%."
    assert advice == "Next: sooner knows nothing more that would help this loop."
    assert loop.run.report().startswith(repr(loop.run.summary()))


def test_a_slow_loss_does_not_count_against_the_gain(monkeypatch):
    now = [0.0]
    for module in (stopwatch, updates):
        monkeypatch.setattr(module, "perf_counter", lambda: now[0])
    monkeypatch.setattr(tuner, "plain_pass_seconds", lambda profile: 0.3)
    model = wide_mlp()
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    model[0].weight.register_hook(lambda _: now.__setitem__(0, now[0] + 0.1))
    run = sooner.boost(model, optimizer, "O0", methods=[m.Bfloat16(True)])
    for _ in range(30):
        loss = model(X).square().mean()
        now[0] += 0.9
        loss.backward()
        optimizer.step()
    assert run.summary().startswith("Gain: 1.20×")


def test_no_gain_is_made_up_for_a_loop_with_second_derivatives():
    model = wide_mlp()
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    run = sooner.boost(model, optimizer, "O0", methods=[m.Bfloat16(True)])
    for _ in range(6):
        x = X.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        slope.square().mean().backward()
        optimizer.step()
    assert run.summary().startswith("Gain: not estimated")


def test_what_happens_every_few_updates_counts_and_one_pause_does_not(monkeypatch):
    ticking(monkeypatch, *[0.15] * 15, 4.15)
    loop = timed().train(X, 321)
    loop.run._runtime.run_state.update_ends[-1] += 3600
    _, time, advice = loop.run.summary().splitlines()
    assert 400 <= float(time.split()[1]) <= 425
    assert "of the time goes to data and the loop's own code" in advice


def test_networks_that_take_turns_are_not_called_data():
    first, second = (timed() for _ in range(2))
    assert "other networks" not in first.train(X, 4).run.summary()
    for _ in range(4):
        first.train(X, 1), second.train(X, 1)
    assert "data and other networks" in first.run.summary()


def test_a_starved_loop_is_told_what_to_set(monkeypatch):
    now = [0.0]
    for module in (feed, updates):
        monkeypatch.setattr(module, "perf_counter", lambda: now[0])

    class Slow(list):
        def __getitem__(self, index):
            now[0] += 1
            return X[0]

    monkeypatch.setattr(feed, "cores_of_this_rank", lambda: 1)
    loader = DataLoader(Slow(range(20)))
    loop = timed(m.Loader(), loader=loader)
    for x in loader:
        loop.train(x, 1)
    assert "waits for data; set num_workers=4 if the dataset keeps no state" in loop.run.summary()
    assert "Slow is not known to keep no state; the loop waits 1000.00 ms" in loop.run.report()


@pytest.mark.parametrize(("by_hand", "window"), [(1, 1), (4, 1), (1, 2), (2, 2)])
def test_epochs_give_the_number_of_updates_that_the_loop_makes(by_hand, window):
    model, loader = wide_mlp(), DataLoader(torch.ones(32, 16), 4)
    config = accumulating(window) if window > 1 else None
    run = sooner.boost(model, optimizer := sgd(model), "O0", config=config, epochs=3, loader=loader)
    finished = []
    for _ in range(3):
        for index, x in enumerate(loader, 1):
            model(x).sum().backward()
            if index % by_hand == 0:
                optimizer.step()
            finished.append(run.finished)
    assert finished == [False] * 23 + [True]


class Stream(IterableDataset):
    def __iter__(self):
        yield X


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"epochs": 2}, "epochs needs loader="),
        ({"epochs": 2, "loader": DataLoader(Stream())}, "Pass total_steps instead"),
        ({"epochs": 2, "loader": []}, "The loader is empty"),
        ({"epochs": 0, "loader": [X]}, "epochs"),
        ({"epochs": 2, "loader": [X], "total_steps": 2}, "Pass one of them"),
        ({"loader": 5}, "got 5"),
    ],
)
def test_a_wrong_length_is_refused(arguments, message):
    model = wide_mlp()
    with pytest.raises(ConfigError, match=message):
        sooner.boost(model, sgd(model), **arguments)
    assert "forward" not in vars(model)
