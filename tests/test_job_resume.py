"""`ft.Job` in a single process: every way out, streams, and resumes with something changed."""

import contextlib
import itertools
import json
import random
import signal
import sys

import pytest
import torch
from support import assert_same, sgd, weights_of
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler, get_worker_info

from sooner import ft
from sooner.errors import ConfigError, SoonerWarning
from sooner.ft.data import data_plan
from sooner.ft.journal import Journal

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital", "ignore:.*worker processes in total")


def build(folder, loader=None, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(1, 2), nn.Linear(2, 1))
    optimizer = sgd(model[1], lr=1e-4)
    loader = DataLoader(range(32), 4, shuffle=True) if loader is None else loader
    state = {"scheduler": lr_scheduler.StepLR(optimizer, 1, 0.9)}
    return ft.Job(model, optimizer, loader, state=state, dir=folder, **options)


def train(job, steps, hook=lambda place, step: False):
    """Returns the samples in their order. A `hook` that returns true breaks out."""
    seen = []
    for step in job.steps(steps):
        with step:
            for batch in step.batches:
                samples = batch["x"] if isinstance(batch, dict) else batch
                job.model(samples[:, None].float()).sum().backward()
                seen += samples.tolist()
            if hook("before commit", step.index):
                break
            if step.commit():
                hook("after commit", step.index)
                job.state["scheduler"].step()
        if hook("between steps", step.index):
            break
    return seen


def _raise(error):
    raise error


@pytest.mark.parametrize("place", ["before commit", "after commit", "between steps"])
@pytest.mark.parametrize(
    ("action", "error"),
    [
        (lambda: _raise(KeyError()), KeyError),
        (sys.exit, SystemExit),
        (lambda: _raise(KeyboardInterrupt()), KeyboardInterrupt),
        (lambda: signal.raise_signal(signal.SIGTERM), SystemExit),
    ],
    ids=["error", "exit", "Ctrl-C", "SIGTERM"],
)
def test_every_way_out_saves_the_last_committed_step(tmp_path, place, action, error):
    job = build(tmp_path)
    with pytest.raises(error):
        train(job, 9, lambda *now: now == (place, 3) and action())
    resumed, unbroken = build(tmp_path), build(None)
    assert resumed.step == job.step >= 3
    train(resumed, 9), train(unbroken, 9)
    assert_same(weights_of(resumed.model), weights_of(unbroken.model))


@pytest.mark.parametrize(("place", "saved"), [("before commit", 3), ("between steps", 4)])
def test_a_break_saves_at_once(tmp_path, place, saved):
    train(job := build(tmp_path), 9, lambda *now: now == (place, 3))
    assert build(tmp_path).step == job.step == saved


@pytest.mark.parametrize("kind", ["CosineAnnealingLR", "LambdaLR"])
def test_a_new_group_and_scheduler_are_resumed(tmp_path, kind):
    def successor(job):
        shape = 5 if kind == "CosineAnnealingLR" else lambda step: 1 / (1 + step)
        job.state["scheduler"] = getattr(lr_scheduler, kind)(job.optimizer, shape)

    def run(job, steps):
        def rearrange(*now):
            if now == ("between steps", 2):
                job.optimizer.add_param_group({"params": job.model[0].parameters()})
                successor(job)

        train(job, steps, rearrange)
        return weights_of(job.model)

    run(build(tmp_path), 5)
    job = build(tmp_path)
    if kind == "LambdaLR":
        with pytest.raises(ConfigError, match=r"was a LambdaLR.*job.state\['scheduler'\]"):
            run(job, 9)
        successor(job := build(tmp_path))
    assert_same(run(job, 9), run(build(None), 9))


@pytest.mark.parametrize("clips", [False, True])
def test_weights_that_were_swapped_in_for_a_failed_validation_are_not_saved(tmp_path, clips):
    def validate(*now):
        if clips and now[0] == "after commit":
            job.model[1].weight.data.mul_(0.9)
        if now == ("between steps", 4):
            job.model.train(not clips)
            job.model[1].weight.data.zero_()
            raise MemoryError

    job = build(tmp_path, every=3)
    with pytest.raises(MemoryError), pytest.warns(SoonerWarning, match="did not save step 5"):
        train(job, 9, validate)
    resumed, unbroken = build(tmp_path), build(None)
    assert resumed.step == 3
    assert resumed.model[1].weight.any()
    if not clips:
        train(resumed, 9), train(unbroken, 9)
        assert_same(weights_of(resumed.model), weights_of(unbroken.model))


def test_a_loop_that_edits_its_weights_after_each_commit_is_saved(tmp_path):
    def shrink(place, step):
        if place == "after commit":
            job.model[1].weight.data.mul_(0.9)
        return (place, step) == ("between steps", 4)

    train(job := build(tmp_path), 9, shrink)
    assert_same(weights_of(build(tmp_path).model), weights_of(job.model))


class Relabelled:
    label = phase = 0

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return 10 * self.label + self.phase


@pytest.mark.parametrize("is_persistent", [False, True])
def test_a_loaders_workers_last_as_long_as_in_a_plain_loop(is_persistent):
    def start(worker):
        get_worker_info().dataset.phase = data.label

    def relabel(place, step):
        data.label += place == "between steps" and step % 3 == 2

    data = Relabelled()
    options = {"num_workers": 1, "persistent_workers": is_persistent, "worker_init_fn": start}
    seen = train(build(None, DataLoader(data, 2, **options)), 9, relabel)
    assert seen == ([0] * 18 if is_persistent else [0] * 6 + [11] * 6 + [22] * 6)


def test_a_scheduler_that_is_replaced_in_a_variable_alone_is_found(tmp_path, monkeypatch):
    monkeypatch.delattr("gc.get_objects")

    def run(job, steps):
        scheduler = job.state["scheduler"]
        for step in job.steps(steps):
            with step:
                job.model(step.batches[0][:, None].float()).sum().backward()
                if step.commit():
                    scheduler.step()
                    if job.step == 3:
                        scheduler = lr_scheduler.ExponentialLR(job.optimizer, 0.5)
        return weights_of(job.model)

    with pytest.warns(SoonerWarning, match="steps a new ExponentialLR"):
        expected, _ = run(build(None), 9), run(build(tmp_path), 6)
    assert_same(run(build(tmp_path), 9), expected)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("loader", "message"),
    [
        (DataLoader(range(40), 4, shuffle=True), "dataset length was 32 but is 40"),
        (DataLoader(range(32), 3, shuffle=True), "batch size was 4 but is 3"),
        (DataLoader(range(32), 4), "sampler was RandomSampler but is SequentialSampler"),
        (DataLoader(range(32), 4, sampler=WeightedRandomSampler([1] * 32, 32)), "is Weighted"),
    ],
)
def test_another_loader_is_refused_and_the_folder_untouched(tmp_path, loader, message):
    train(build(tmp_path), 3)
    before = contents(tmp_path)
    with pytest.raises(ConfigError, match=message):
        build(tmp_path, loader)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(("batch", "micro_batches", "steps"), [(2, 2, 8), (4, 5, 4)])
def test_other_micro_batches_finish_the_epoch(tmp_path, batch, micro_batches, steps):
    seen = train(build(tmp_path), 3)
    job = build(tmp_path, DataLoader(range(32), batch, shuffle=True), micro_batches=micro_batches)
    assert sorted(seen + train(job, steps)) == list(range(32))


def test_any_number_of_workers_covers_a_step_once():
    chance = random.Random(0)
    for _ in range(500):
        batches, size, length, largest = (chance.randint(1, 12) for _ in range(4))
        options = {"batch_size": length, "largest": largest, "is_even": chance.random() < 0.5}
        shares = [data_plan.share(batches, rank, size, **options) for rank in range(size)]
        cuts = [(p.batch, p.of(range(length))) for pieces in shares for p in pieces]
        samples = sorted((batch, index) for batch, indices in cuts for index in indices)
        assert samples == list(itertools.product(range(batches), range(length)))
        assert max(len(indices) for _, indices in cuts) <= largest
        assert not options["is_even"] or len(set(map(len, shares))) == 1


class Plain(IterableDataset):
    def __iter__(self):
        yield from range(22)


class Stateful(IterableDataset):
    def __init__(self):
        self.taken, self.reads = 0, 0

    def __iter__(self):
        worker = get_worker_info()
        own = range(worker.id, 22, worker.num_workers) if worker else range(22)
        while self.taken < len(own):
            self.taken, self.reads = self.taken + 1, self.reads + 1
            yield own[self.taken - 1]
        self.taken = 0

    def state_dict(self):
        return {"taken": self.taken}

    def load_state_dict(self, state):
        self.taken = state["taken"]


def hugging_face():
    datasets = pytest.importorskip("datasets")
    return datasets.Dataset.from_dict({"x": range(22)}).to_iterable_dataset(4)


@pytest.mark.parametrize("stop", [4, 6, 8])
@pytest.mark.parametrize(
    ("stream", "workers", "warning"),
    [
        (Stateful, 0, None),
        (Stateful, 2, None),
        (Plain, 0, "has no state_dict"),
        (hugging_face, 0, None),
        (lambda: hugging_face().shuffle(0, buffer_size=5).map(dict), 0, "shuffle buffer"),
    ],
    ids=["state", "workers", "no state", "datasets", "shuffled"],
)
def test_a_stream_resumes_at_its_sample(tmp_path, stream, workers, warning, stop):
    def run(folder, steps):
        return train(build(folder, DataLoader(stream(), 4, num_workers=workers)), steps)

    with pytest.warns(SoonerWarning, match=warning) if warning else contextlib.nullcontext():
        expected, seen = run(None, 14), run(tmp_path, stop) + run(tmp_path, 14)
    assert seen == expected
    assert sorted(seen[:22]) == sorted(seen[22:44]) == list(range(22))


def test_a_stream_with_a_state_is_not_read_again(tmp_path):
    train(build(tmp_path, DataLoader(Stateful(), 4)), 4)
    train(build(tmp_path, DataLoader(stream := Stateful(), 4)), 5)
    assert stream.reads == 4


def test_a_torn_line_is_removed_by_the_next_event(tmp_path):
    (tmp_path / "events.jsonl").write_text('{"event": "start"}\n{"eve')
    Journal(tmp_path, 0).log("resume")
    lines = (tmp_path / "events.jsonl").read_text().splitlines()
    assert [json.loads(line)["event"] for line in lines] == ["start", "resume"]


@pytest.mark.skipif(sys.platform == "win32", reason="it limits the size of files")
def test_an_event_that_fits_only_in_part_is_left_out(tmp_path, caplog):
    import resource

    journal, limits = Journal(tmp_path, 0), resource.getrlimit(resource.RLIMIT_FSIZE)
    journal.log("start", padding="-" * 10**7)
    before = contents(tmp_path)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(max(before.values())) + 9, limits[1]))
    try:
        journal.log("resume")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == before
    assert "cannot be written" in caplog.text
