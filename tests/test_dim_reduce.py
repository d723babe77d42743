"""Dimension-reduced training: snapshots, their basis, and the quasi-Newton stage."""

import copy
import functools
import io
import shutil
import warnings

import filelock
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from contract import batch
from networks import Hybrid
from safetensors.torch import save_file
from support import (
    assert_matches,
    assert_same,
    assert_values,
    error_of,
    load_values,
    manual,
    on_ranks,
    parameters_in,
    random_states,
    sgd,
    vectors,
    weights_of,
)
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parameters_to_vector

import sooner
from sooner import compat
from sooner import methods as m
from sooner.errors import ConfigError, SoonerWarning
from sooner.functional import pca_basis
from sooner.functional.subspace import bfgs_inverse
from sooner.methods.mindspore.dim_reduce import basis as basis_files

CASES = vectors("dim_reduce")["cases"]


def assert_same_rows_up_to_sign(actual, expected):
    signs = (actual * expected).sum(1, keepdim=True).sign()
    torch.testing.assert_close(actual * signs, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("case", vectors("pca")["cases"])
def test_reference_bases_in_memory_and_block_by_block(case, tmp_path, monkeypatch):
    snapshots, count = torch.tensor(case["snapshots"]), case["n_components"]
    assert_same_rows_up_to_sign(pca_basis(snapshots, count), torch.tensor(case["basis"]))
    monkeypatch.setattr(basis_files, "_BLOCK_ELEMENTS", 7 * len(snapshots))
    monkeypatch.setattr(basis_files, "_PIECE_ELEMENTS", 3 * len(snapshots))
    for index, row in enumerate(snapshots):
        torch.save({"a": row[:6].reshape(2, 3), "b": row[6:]}, tmp_path / f"{index}.pt")
    shapes = {"a": (2, 3), "b": (snapshots.shape[1] - 6,)}
    found = basis_files.find_basis(shapes, count, None, tmp_path, timeout=1)
    assert_same_rows_up_to_sign(found, torch.tensor(case["basis"]))


@pytest.mark.parametrize("seed", range(5))
def test_the_basis_is_orthonormal_and_bfgs_meets_the_secant_equation(seed):
    torch.manual_seed(seed)
    basis = pca_basis(5 + torch.randn(12, 300).cumsum(0) * torch.logspace(-3, 0, 300), 11)
    torch.testing.assert_close(basis @ basis.T, torch.eye(11))
    step = torch.randn(6, dtype=torch.float64)
    change, identity = step * (torch.rand(6) + 0.1), torch.eye(6, dtype=torch.float64)
    torch.testing.assert_close(bfgs_inverse(identity, step, change) @ change, step)
    assert bfgs_inverse(identity, step, -change) is identity


def mlp():
    return nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 2))


def step(network, optimizer, x, y, criterion=F.mse_loss):
    def closure():
        optimizer.zero_grad()
        loss = criterion(network(x), y)
        loss.backward()
        return loss

    return optimizer.step(closure).detach()


def _train_on_vectors(folder, rank, ranks=1):
    for case in CASES:
        np.save(path := folder / f"{case['name']}-{rank}.npy", np.array(case["basis"]))
        model = load_values(mlp(), case["params"])
        optimizer = sooner.LARS(sgd(model, weight_decay=0.5))
        options = {key: case[key] for key in ("n_components", "rho", "gamma", "alpha", "sigma")}
        method = m.DimReduce(**options, pca_mat_path=path)
        network = DistributedDataParallel(model) if ranks > 1 else model
        run = sooner.boost(network, optimizer, "O2", methods=[method])
        for expected in case["steps"]:
            x, y = (torch.tensor(expected[key]).chunk(ranks)[rank] for key in "xy")
            loss = step(network, optimizer, x, y)
            assert ranks > 1 or loss == pytest.approx(expected["loss"], abs=1e-4)
            assert method.step_size == pytest.approx(expected["step_size"])
            assert_matches(method.inverse_hessian.float(), expected["B"])
            assert_values(model, expected["params_after"])
        assert (run.applied, run.updates) == (["dim_reduce"], len(case["steps"]))
    return parameters_in(model)


def test_reference_training(tmp_path):
    _train_on_vectors(tmp_path, 0)


def _on_workers(folder, rank):
    def boost(**options):
        wrapper = DistributedDataParallel(Hybrid())
        sooner.boost(wrapper, sgd(wrapper), config=manual(dim_reduce=options))

    return {
        "weights": _train_on_vectors(folder, rank, 4),
        "errors": [
            error_of(boost, weight_load_dir=folder / "good", n_components=3),
            error_of(boost, weight_load_dir=folder / "good", n_components=6),
            error_of(
                boost, weight_load_dir=folder / ("odd" if rank == 2 else "good"), n_components=3
            ),
        ],
    }


@pytest.fixture(scope="module")
def first_stage(tmp_path_factory):
    folder = tmp_path_factory.mktemp("snapshots")
    torch.manual_seed(0)
    model, history = Hybrid(), []
    optimizer = sgd(model)
    sooner.boost(model, optimizer, "O0", config={"snapshots": {"dir": folder, "every": 2}})
    for index in range(12):
        step(model, optimizer, *batch(index % 2, 16), F.cross_entropy)
        history.append(parameters_in(model))
    saved = [torch.load(path, weights_only=True) for path in sorted(folder.iterdir())]
    assert_same(saved, history[1::2])
    return folder, weights_of(model)


def test_four_workers_match_the_reference_and_fail_together(first_stage, tmp_path):
    for name in ("good", "odd"):
        shutil.copytree(first_stage[0], tmp_path / name, ignore=shutil.ignore_patterns(".*"))
    np.save(tmp_path / "odd" / "stray.npy", np.zeros(7))
    first, *others = on_ranks(functools.partial(_on_workers, tmp_path), 4, tmp_path)
    for other in others:
        assert_same(other["weights"], first["weights"])
        assert other["errors"] == first["errors"]
    assert first["errors"][0] == "nothing was raised"
    assert "holds 6 snapshots, and n_components = 6 needs more" in first["errors"][1]
    assert "stray.npy' has the shape (7,)" in first["errors"][2]


def second_stage(first_stage, window=1, **options):
    model = Hybrid()
    model.load_state_dict(first_stage[1])
    optimizer = sgd(model)
    config = {
        "boost": {"mode": "enable_all"},
        "dim_reduce": {"weight_load_dir": first_stage[0], "n_components": 4, **options},
        "grad_accumulation": {"grad_accumulation_step": window},
    }
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*grad_accumulation_step is 1")
        return model, optimizer, sooner.boost(model, optimizer, "O0", config=config)


def train(model, optimizer, indices):
    losses = []
    for index in indices:
        torch.manual_seed(0)
        losses.append(step(model, optimizer, *batch(index % 2, 16), F.cross_entropy))
    return losses


@pytest.mark.parametrize("window", [1, 2])
def test_enable_all_lowers_the_loss_and_resumes_exactly(first_stage, window):
    model, optimizer, run = second_stage(first_stage, window)
    losses, file = train(model, optimizer, range(5)), io.BytesIO()
    torch.save((model.state_dict(), optimizer.state_dict()), file)
    losses += train(model, optimizer, range(5, 13))
    assert run.flush() == (window == 2)
    assert sum(losses[-2:]) < sum(losses[:2]) - 0.1
    assert run.updates == {1: 13, 2: 7}[window]
    assert "less_bn dim_reduce overrides it" in " ".join(run.report().split())

    file.seek(0)
    weights, state = torch.load(file, weights_only=True)
    resumed, optimizer, run = second_stage(first_stage, window)
    resumed.load_state_dict(weights)
    optimizer.load_state_dict(state)
    train(resumed, optimizer, range(5, 13))
    run.flush()
    assert_same(weights_of(resumed), weights_of(model))
    with pytest.raises(ValueError, match="another basis"):
        second_stage(first_stage, window, n_components=3)[1].load_state_dict(state)


def test_trials_leave_buffers_and_generators_as_one_pass_does(first_stage):
    model, optimizer, _ = second_stage(first_stage)
    plain = copy.deepcopy(model)
    train(model, optimizer, [0])
    after_step = random_states()
    torch.manual_seed(0)
    plain(batch(0, 16)[0])
    assert random_states() == after_step
    assert_same(dict(model.named_buffers()), dict(plain.named_buffers()))


def test_a_step_without_the_loss_changes_nothing(first_stage):
    model, optimizer, _ = second_stage(first_stage)
    before = parameters_in(model)
    model(batch(0)[0]).sum().backward()
    with pytest.raises(ConfigError, match=r"optimizer.step\(closure\)"):
        optimizer.step()
    with pytest.raises(ConfigError, match="must return the loss"):
        optimizer.step(lambda: None)
    answers = iter([1.0])
    with pytest.raises(StopIteration):  # in the line search
        optimizer.step(lambda: next(answers))
    assert_same(parameters_in(model), before)


def test_snapshots_as_people_save_them(tmp_path):
    models = [mlp() for _ in range(6)]
    flat = [parameters_to_vector(model.parameters()).detach() for model in models]
    states = [model.state_dict() for model in models]
    torch.save(states[0], tmp_path / "0.pth")
    torch.save(
        {"epoch": 1, "model": states[1], "optimizer": sgd(models[1]).state_dict()},
        tmp_path / "1.ckpt",
    )
    torch.save({f"module._orig_mod.{k}": v for k, v in states[2].items()}, tmp_path / "2.PT")
    torch.save(flat[3], tmp_path / "3.pt")
    np.save(tmp_path / "4.npy", flat[4].double().numpy())
    save_file(states[5], tmp_path / "5.safetensors")
    (tmp_path / ".DS_Store").write_text("")
    options = {
        "weight_load_dir": tmp_path,
        "pca_mat_path": tmp_path / "basis.npy",
        "n_components": 5,
    }
    boost = compat.AutoBoost("O1", manual(dim_reduce=options))
    boost.network_auto_process_train(models[0], sgd(models[0]))
    assert boost.run.applied == ["dim_reduce"]
    assert_same_rows_up_to_sign(
        torch.tensor(np.load(tmp_path / "basis.npy")), pca_basis(torch.stack(flat), 5)
    )


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: path.write_bytes(b"cut off"), "cannot be read"),
        (lambda path: torch.save(mlp(), path), "cannot be read"),
        (
            lambda path: torch.save(nn.Sequential(nn.Linear(3, 5)).state_dict(), path),
            r"shape \(5, 3\) for '0.weight'",
        ),
        (lambda path: torch.save([1], path), "nothing for '0.weight'"),
        (lambda path: torch.save(torch.full((26,), torch.nan), path), "NaN"),
        (lambda path: shutil.copy(path.with_name("0.pt"), path), "differ in only 1 directions"),
    ],
)
def test_a_bad_snapshot_is_named(tmp_path, write, message):
    for index in range(2):
        torch.save(mlp().state_dict(), tmp_path / f"{index}.pt")
    write(tmp_path / "last.pt")
    model = mlp()
    with pytest.raises(ValueError, match=message):
        sooner.boost(
            model, sgd(model), methods=[m.DimReduce(n_components=2, weight_load_dir=tmp_path)]
        )
    assert not list(tmp_path.rglob("*.npy*.partial"))


def test_a_bad_basis_and_a_slow_builder(tmp_path):
    model, path = mlp(), tmp_path / "basis.npy"

    def boost(**options):
        method = m.DimReduce(n_components=2, pca_mat_path=path, **options)
        return sooner.boost(model, sgd(model), methods=[method])

    for matrix, message in (
        (np.eye(2, 25), r"shape \(2, 25\)"),
        (np.ones((2, 26)), "not orthonormal"),
    ):
        np.save(path, matrix)
        with pytest.raises(ConfigError, match=message):
            boost()
    path.unlink()
    for index in range(3):
        torch.save(mlp().state_dict(), tmp_path / f"{index}.pt")
    with (
        filelock.FileLock(tmp_path / ".basis.npy.lock"),
        pytest.raises(TimeoutError, match="in 1 s"),
    ):
        boost(weight_load_dir=tmp_path, timeout=1)
    (tmp_path / "notes.txt").write_text("")
    with pytest.warns(SoonerWarning, match="notes.txt"):
        assert "dim_reduce" in boost(weight_load_dir=tmp_path).applied
