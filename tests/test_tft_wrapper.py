"""MindSpore's `OptTFTWrapper`, in an ordinary DDP loop."""

import functools
import signal
import sys
import warnings

import pytest
import torch
from networks import mlp6
from support import assert_same, on_ranks, sgd, weights_of
from torch.nn.parallel import DistributedDataParallel

from sooner.compat import OptTFTWrapper
from sooner.errors import SoonerWarning


def test_switches(monkeypatch):
    monkeypatch.delenv("MS_ENABLE_TFT", raising=False)
    with pytest.raises(TypeError, match="Optimizer"):
        OptTFTWrapper(mlp6(), ttp=True)
    with pytest.raises(ValueError, match="MS_ENABLE_TFT"):
        OptTFTWrapper(sgd(mlp6()))
    monkeypatch.setenv("MS_ENABLE_TFT", "'{TTP: 1, UCE:1}'")
    wrapper = OptTFTWrapper(sgd(mlp6()), uce=False)
    assert (wrapper.ttp, wrapper.uce, wrapper.arf) == (True, False, False)
    monkeypatch.setenv("MS_ENABLE_TFT", "{TTP:1,RSC:1}")
    with pytest.warns(SoonerWarning, match="RSC"):
        OptTFTWrapper(sgd(mlp6()))
    monkeypatch.setenv("MS_ENABLE_TFT", "{TTP=yes}")
    with pytest.raises(ValueError, match="Write it as"):
        OptTFTWrapper(sgd(mlp6()))


def step(network, optimizer):
    optimizer.zero_grad()
    network(torch.randn(4, 3)).square().mean().backward()
    optimizer.step()


def _flip_and_stop(folder, rank):
    model = mlp6()
    network = DistributedDataParallel(model)
    optimizer = OptTFTWrapper(sgd(model), ttp=True, uce=True, model=network, dir=folder / "saved")

    def train():
        for index in range(9):
            if (index, rank) == (2, 0):
                model[0].weight.data.view(torch.int32)[0, 0] ^= 1
            if (index, rank) == (5, 1):
                signal.raise_signal(signal.SIGTERM)
            step(network, optimizer)

    with warnings.catch_warnings(record=True, action="always") as caught, pytest.raises(SystemExit):
        train()
    fresh = mlp6()
    resumed = OptTFTWrapper(sgd(fresh), ttp=True, model=fresh, dir=folder / "saved")
    assert resumed.resume() == optimizer.steps == 4
    assert_same(resumed.state_dict()["state"], optimizer.state_dict()["state"])
    assert_same(weights_of(fresh), weights_of(model))
    assert "ranks [0] were corrupted" in str(caught[0].message)
    return weights_of(model)


def test_a_corrupted_rank_is_repaired_and_sigterm_on_one_saves_and_stops_all(tmp_path):
    first, *others = on_ranks(functools.partial(_flip_and_stop, tmp_path), 3, tmp_path)
    assert_same(others, [first, first])


def test_an_uncaught_error_saves_the_last_whole_update(tmp_path, monkeypatch):
    shown, model = [], mlp6()
    monkeypatch.setattr(sys, "excepthook", lambda kind, error, trace: shown.append(error))
    optimizer = OptTFTWrapper(sgd(model), ttp=True, model=model, dir=tmp_path)
    step(model, optimizer)
    sys.excepthook(RuntimeError, RuntimeError("Connection closed by peer"), None)
    optimizer.close()
    assert len(shown) == 1
    assert [path.name for path in tmp_path.glob("step-*")] == ["step-000000001"]
