"""`ft.Job` in a single process: its loop, its checkpoints, and what it refuses."""

import copy
import enum
import errno
import json
import pickle
import random
import shutil
import signal
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from chaos import Noisy
from support import assert_same, sgd, weights_of
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from sooner import ft
from sooner.distributed.collectives import decode, encode
from sooner.errors import ConfigError, SoonerWarning
from sooner.ft.checkpoints import checkpoint_format
from sooner.ft.checkpoints.packing import join, split
from sooner.ft.loop.replica import checksum
from sooner.ft.loop.votes import Standing, trusted

SAMPLE = Path(__file__).parent / "samples" / "job-v1"


def build(folder, seed=0, width=4, **options):
    for set_seed in (torch.manual_seed, random.seed, np.random.seed):
        set_seed(seed)
    model = nn.Sequential(
        nn.Flatten(),
        nn.Linear(64, width),
        nn.BatchNorm1d(width),
        nn.Dropout(),
        nn.Linear(width, 10),
    )
    optimizer = sgd(model)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [4, 8])
    loader = DataLoader(Noisy(), 10, shuffle=True)
    return ft.Job(
        model, optimizer, loader, state={"sched": scheduler}, dir=folder, **options
    ), scheduler


def train(job, scheduler, steps, stop_at=None):
    for step in job.steps(steps):
        with step:
            for x, y, _ in step.batches:
                F.cross_entropy(job.model(x), y).backward()
            if step.index == stop_at:
                signal.raise_signal(signal.SIGTERM)
            if step.commit():
                scheduler.step()
    return weights_of(job.model)


def names(folder):
    return sorted(path.name for path in folder.glob("step-*"))


def test_a_job_equals_the_plain_loop_with_averaged_micro_batches():
    model, data = nn.Linear(3, 2), TensorDataset(torch.randn(8, 3), torch.randn(8, 2))
    plain, loader = copy.deepcopy(model), DataLoader(data, 2)
    job, optimizer = ft.Job(model, sgd(model), loader, micro_batches=2), sgd(plain)
    for step in job.steps(5):
        with step:
            for x, y in step.batches:
                F.mse_loss(job.model(x), y).backward()
            assert step.commit(clip_norm=0.1)
        x, y = data[step.index % 2 * 4 :][0][:4], data[step.index % 2 * 4 :][1][:4]
        optimizer.zero_grad()
        F.mse_loss(plain(x), y).backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
        optimizer.step()
    torch.testing.assert_close(weights_of(model), weights_of(plain))


def test_sigterm_saves_and_a_differently_seeded_process_resumes(tmp_path):
    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit, match="143"):
        train(*build(tmp_path), 12, stop_at=6)
    assert (names(tmp_path), signal.getsignal(signal.SIGTERM)) == (["step-000000007"], handler)
    assert_same(train(*build(tmp_path, seed=5), 12), train(*build(None), 12))


def test_the_stored_sample_resumes(tmp_path):
    """It was saved after 6 steps."""
    shutil.copytree(SAMPLE, tmp_path, dirs_exist_ok=True)
    job, scheduler = build(tmp_path, seed=5)
    assert (job.step, scheduler.last_epoch) == (6, 6)
    expected = torch.load(SAMPLE.with_name("job-v1-after-12.pt"), weights_only=True)
    torch.testing.assert_close(train(job, scheduler, 12), expected, atol=1e-4, rtol=1e-4)


def _cut(folder):
    path = next(folder.glob("*.distcp"))
    path.write_bytes(path.read_bytes()[:-9])


def _alter(folder):
    path = folder / "manifest.json"
    path.write_text(path.read_text().replace('"world_size": 1', '"world_size": 2'))


class _Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


def _plant_code(folder):
    (folder / ".metadata").write_bytes(pickle.dumps(_Trap(folder.parent / "ran")))
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["files"][".metadata"] = checkpoint_format._digest(folder / ".metadata")
    manifest["sha256"] = checkpoint_format._seal(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize(
    "damage", [_cut, _alter, _plant_code, lambda folder: (folder / "manifest.json").unlink()]
)
def test_a_damaged_checkpoint_gives_way_to_an_older_one(tmp_path, damage):
    train(*build(tmp_path, every=3), 8)
    assert names(tmp_path) == ["step-000000006", "step-000000008"]
    damage(tmp_path / "step-000000008")
    with pytest.warns(SoonerWarning, match="step-000000008' is damaged"):
        job, scheduler = build(tmp_path)
    assert job.step == 6
    assert_same(train(job, scheduler, 10), train(*build(None), 10))
    for name in names(tmp_path):
        damage(tmp_path / name)
    with pytest.raises(ConfigError, match="No checkpoint can be used"):
        build(tmp_path)
    assert len(names(tmp_path)) == 2
    assert not (tmp_path / "ran").exists()


def test_a_checkpoint_of_a_python_that_pickles_enums_by_name_resumes(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(enum.Enum, "__reduce_ex__", lambda e, _: (getattr, (type(e), e.name)))
        train(*build(tmp_path), 2)
    assert b"getattr" in (tmp_path / "step-000000002" / ".metadata").read_bytes()
    assert_same(train(*build(tmp_path), 4), train(*build(None), 4))


@pytest.mark.parametrize("owner", ["Metadata", "_MEM_FORMAT_ENCODING"])
def test_metadata_can_read_no_other_attribute_than_an_enums_member(owner, tmp_path):
    owner = f"ctorch.distributed.checkpoint.metadata\n{owner}\n"
    (tmp_path / ".metadata").write_text(f"cbuiltins\ngetattr\n({owner}V__init__\ntR.")
    with pytest.raises(ValueError, match="reads the attribute '__init__'"):
        checkpoint_format.Reader(tmp_path).read_metadata()


def test_a_foreign_checkpoint_is_refused_and_kept(tmp_path):
    train(*build(tmp_path), 2)
    with pytest.raises(ConfigError, match="another model"):
        build(tmp_path, width=5)
    path = tmp_path / "step-000000002" / "manifest.json"
    manifest = json.loads(path.read_text()) | {"version": checkpoint_format.VERSION + 1}
    path.write_text(json.dumps(manifest | {"sha256": checkpoint_format._seal(manifest)}))
    with pytest.raises(ConfigError, match="Upgrade sooner"):
        build(tmp_path)
    assert names(tmp_path) == ["step-000000002"]


def test_a_full_disk_stops_no_training_and_harms_no_checkpoint(tmp_path, monkeypatch):
    train(*build(tmp_path, keep=1), 2)
    job, scheduler = build(tmp_path, keep=1, every=3)

    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    warning = pytest.warns(SoonerWarning, match="No space left")
    with warning, pytest.raises(OSError, match="earlier ones are intact"):
        train(job, scheduler, 5)
    assert job.step == 5
    assert build(tmp_path)[0].step == 2


def test_an_error_is_replayed_once_and_then_raised():
    job, attempts = build(None)[0], []

    def loop():
        for step in job.steps(3):
            with step:
                attempts.append((step.batches[0][0], torch.rand(1)))
                raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        loop()
    assert_same(*attempts)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"loader": [1]}, "takes a DataLoader"),
        ({"model": None}, "plain model"),
        ({"state": {"count": 3}}, r"state\['count'\] is a int"),
        ({"state": [1]}, "must be a dict"),
        ({"on_nan": "skipp"}, "Did you mean 'skip'"),
        ({"micro_batches": 0}, "at least 1"),
        ({"dir": __file__}, "cannot be written"),
    ],
)
def test_bad_arguments(change, message):
    model = nn.Linear(2, 2)
    with pytest.raises(ConfigError, match=message):
        ft.Job(**{"model": model, "optimizer": sgd(model), "loader": DataLoader([1]), **change})


def test_a_step_without_a_commit_is_an_error():
    with pytest.raises(RuntimeError, match=r"without step.commit"):
        list(build(None)[0].steps(2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.complex64])
def test_every_single_flip_changes_the_checksum(dtype):
    tensors = [torch.randn(size, dtype=dtype) for size in (1, 7, 1000)]
    before, chance = checksum(tensors), random.Random(0)
    for _ in range(200):
        raw = chance.choice(tensors).view(torch.uint8)
        index, bit = chance.randrange(len(raw)), 1 << chance.randrange(8)
        raw[index] ^= bit
        assert checksum(tensors) != before
        raw[index] ^= bit


@pytest.mark.parametrize(
    ("sums", "unchanged", "expected"),
    [
        ("aab", "001", [0, 1]),
        ("ab", "01", [1]),
        ("ab", "11", []),
        ("ab", "00", []),
        ("a", "0", [0]),
    ],
)
def test_votes(sums, unchanged, expected):
    standings = [Standing(r, 0, 1, ord(s), unchanged[r] == "1") for r, s in enumerate(sums)]
    assert [standing.rank for standing in trusted(standings)] == expected


def test_packing_keeps_ties_strides_arrays_and_counters():
    tied = torch.randn(2, 3, 4, 4).to(memory_format=torch.channels_last)
    state = {"a": tied, 1: (tied, np.arange(3), np.float64(0.5), torch.empty(0)), "c": Counter([1])}
    skeleton, tensors = split(state)
    assert len(tensors) == 3
    back = join(decode(encode(skeleton)), (tensor.contiguous() for tensor in tensors.values()))
    assert back["a"] is back[1][0]
    assert (back["a"].stride(), back["a"].tolist()) == (tied.stride(), tied.tolist())
    assert (type(back[1][1]), back[1][2], back["c"]) == (np.ndarray, 0.5, Counter([1]))
