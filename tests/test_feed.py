"""A tuned loader gives the batches of the plain one, and an unsafe one is left alone."""

import copy
import functools
import multiprocessing
import os
import pathlib
import pickle
import random
import sqlite3
import threading
import time

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler, get_worker_info

from sooner._torch_private import stop_workers
from sooner.data import search as search_module
from sooner.data.feed import Feed
from sooner.data.randomness import draws_between, skip_draws
from sooner.data.safety import obstacle
from sooner.data.search import Search
from sooner.data.transfer import OneAhead, Staged
from sooner.data.workers import Setting

SCALE, LOWERED = {"now": 1}, []


class Numbers(Dataset):
    """A sample is its value, and whether a worker loaded it."""

    def __init__(self, load=lambda self, index: index, **attributes):
        vars(self).update(attributes, load=load)

    def __len__(self):
        return 50

    def __getitem__(self, index):
        return self.load(self, index), get_worker_info() is not None


@pytest.fixture
def feed():
    feeds = []

    def attach(loader, setting=Setting(2)):  # noqa: B008
        feeds.append(Feed(loader, setting))
        return feeds[-1]

    before = set(multiprocessing.active_children())
    yield attach
    for made in feeds:
        made.close()
    assert set(multiprocessing.active_children()) <= before


def epochs(loader, count=3, between=lambda epoch, step: None):
    """The values, with a draw of the loop's own after each batch, and the share from workers."""
    torch.manual_seed(1)
    seen, in_worker = [], []
    for epoch in range(count):
        between(epoch, None)
        for step, (values, flags) in enumerate(loader):
            seen.append((torch.as_tensor(values).tolist(), torch.rand(()).item()))
            in_worker.append(bool(torch.as_tensor(flags).all()))
            between(epoch, step)
    return seen, np.mean(in_worker)


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 4, "shuffle": True},
        {"batch_size": 4, "shuffle": True, "drop_last": True, "num_workers": 1},
        {"batch_size": 4, "shuffle": True, "num_workers": 1, "persistent_workers": True},
        {"batch_size": None, "shuffle": True},
        {"batch_sampler": [[3, 1], [7], [2, 2, 9], [4], [5], [6]]},
    ],
    ids=str,
)
def test_batches_order_and_the_loops_random_numbers_stay(feed, options):
    plain, _ = epochs(DataLoader(Numbers(), **options))
    feed(loader := DataLoader(Numbers(), **options))
    tuned, share = epochs(loader)
    assert tuned == plain
    assert share > 0.8


@pytest.mark.parametrize(("own", "persists"), [(0, False), (1, False), (1, True)])
def test_the_setting_may_change_at_any_batch(feed, own, persists):
    def build():
        return DataLoader(Numbers(), 4, shuffle=True, num_workers=own, persistent_workers=persists)

    tuned = feed(loader := build(), None)
    plan = {(0, 2): Setting(2), (1, 3): Setting(1, 8), (1, 11): None if not own else Setting(2)}

    def change(*at):
        tuned.search.setting = plan.get(at, tuned.search.setting)

    tuned.search.observe = lambda wait, work: None
    assert epochs(loader, between=change)[0] == epochs(build())[0]


def test_persistent_workers_are_replaced_and_no_epoch_repeats_its_augmentation(feed):
    data = Numbers(lambda *_: torch.tensor([torch.rand(()), get_worker_info().num_workers]))
    loader = DataLoader(data, 10, num_workers=1, persistent_workers=True)
    before = set(multiprocessing.active_children())
    next(iter(loader))
    tuned = feed(loader)
    noise, workers = np.concatenate([values for values, _ in epochs(loader)[0]]).T
    assert (len(set(noise)), set(workers)) == (150, {2})
    assert len(set(multiprocessing.active_children()) - before) == 2
    tuned.close()
    assert next(iter(loader))[0][0, 1] == 1
    stop_workers(loader)


def test_persistent_workers_that_hold_an_older_dataset_stay(feed):
    data = Numbers(lambda self, index: self.shift, shift=0)
    tuned = feed(loader := DataLoader(data, 25, num_workers=1, persistent_workers=True), None)
    list(loader)
    data.shift, tuned.search.setting = 1, Setting(2)
    assert [values for values, _ in epochs(loader, 1)[0]] == [[0] * 25] * 2
    assert "dataset.shift, which persistent workers do not see" in tuned.objection
    stop_workers(loader)


def test_two_iterators_and_an_abandoned_epoch(feed):
    def walk(loader):
        torch.manual_seed(0)
        seen = []
        for step, (values, _) in enumerate(loader):
            seen += [values.tolist(), next(iter(loader))[0].tolist() if step % 5 == 4 else None]
        return seen

    feed(loader := DataLoader(Numbers(), 4, shuffle=True))
    assert walk(loader) == walk(DataLoader(Numbers(), 4, shuffle=True))


def test_augmentation_keeps_its_distribution_and_the_order(feed):
    def noisy(self, index):
        return torch.tensor([index, torch.rand(()), np.random.rand(), random.random()])

    plain, _ = epochs(DataLoader(Numbers(noisy), 5, shuffle=True), 8)
    runs = []
    for workers in (1, 2):
        feed(loader := DataLoader(Numbers(noisy), 5, shuffle=True), Setting(workers))
        np.random.seed(0)
        random.seed(0)
        runs.append(epochs(loader, 8)[0])
    assert runs[0] == runs[1]
    assert [draw for _, draw in runs[0]] == [draw for _, draw in plain]
    samples, expected = (np.concatenate([v for v, _ in run]) for run in (runs[0], plain))
    assert (samples[:, 0] == expected[:, 0]).all()
    noise = samples[:, 1:]
    assert len(np.unique(noise)) == noise.size
    assert np.abs(noise.mean(0) - 0.5).max() < 0.06
    assert np.abs(np.corrcoef(noise.T) - np.eye(3)).max() < 0.2


@pytest.mark.parametrize("count", [1, 623, 624, 5000])
def test_skipped_draws_leave_the_generator_where_real_ones_do(count):
    before = torch.get_rng_state()
    torch.rand(count)
    after = torch.get_rng_state()
    assert draws_between(before, after) == count
    torch.set_rng_state(before)
    skip_draws(count)
    assert torch.equal(torch.get_rng_state(), after)


def cached(self, index):
    return self.cache.setdefault(index, index)


def read_raw(self, index):
    os.lseek(self.descriptor, index, os.SEEK_SET)
    return os.read(self.descriptor, 1)[0]


@functools.cache
def remembered(index):
    return index


UNSAFE = {
    "dataset.file is an open BufferedReader": lambda file: Numbers(file=file),
    "reads the open file": lambda file: Numbers(read_raw, descriptor=file.fileno()),
    "is an open Connection": lambda file: Numbers(parts=[{"db": sqlite3.connect(":memory:")}]),
    "is an open lock": lambda file: Numbers(lock=threading.Lock()),
    "loading changes dataset.cache": lambda file: Numbers(cached, cache={}),
    "loading changes test_feed.remembered": lambda file: Numbers(lambda _, i: remembered(i)),
    "loading changes dataset.own": lambda file: Numbers(
        lambda self, index: self.own.random(), own=np.random.default_rng(0)
    ),
    "weight'] is trained": lambda file: Numbers(model=torch.nn.Linear(1, 1, bias=False)),
}


@pytest.mark.parametrize("reason", UNSAFE)
def test_an_unsafe_dataset_is_left_alone_with_the_reason(feed, reason):
    with open(__file__, "rb") as file:
        tuned = feed(loader := DataLoader(UNSAFE[reason](file), 4))
        assert epochs(loader, 1)[1] == 0
    assert reason in tuned.objection


def test_paths_that_remember_their_text_are_no_change(feed):
    files = [pathlib.Path(f"{index}.jpg") for index in range(50)]
    feed(loader := DataLoader(Numbers(lambda s, i: len(str(s.files[i])), files=files), 4))
    assert epochs(loader, 1)[1] > 0.7


def test_loaders_that_cannot_be_tuned():
    class Stream(IterableDataset):
        def __iter__(self):
            yield 1

    class Own(DataLoader):
        def __iter__(self):
            yield from super().__iter__()

    assert "iterable" in obstacle(DataLoader(Stream()))
    assert "own way" in obstacle(Own(Numbers()))
    assert "no DataLoader" in obstacle([1, 2])
    assert obstacle(DataLoader(Numbers())) is None


@pytest.mark.parametrize("place", ["attribute", "array", "global"])
@pytest.mark.parametrize("when", ["between epochs", "on each step"])
def test_what_the_loop_changes_reaches_the_batches(feed, monkeypatch, place, when):
    def run(attach):
        monkeypatch.setitem(SCALE, "now", 1)
        data = Numbers(lambda s, i: i * SCALE["now"] + s.shift + s.labels[i], shift=0)
        data.labels = np.zeros(50)
        attach(loader := DataLoader(data, 4))

        def change(epoch, step):
            if (step is None) == (when == "between epochs"):
                data.shift += place == "attribute"
                data.labels += place == "array"
                SCALE["now"] += place == "global"

        return epochs(loader, between=change)

    tuned, share = run(feed)
    assert tuned == run(lambda loader: None)[0]
    assert (share > 0.8) if when == "between epochs" else (share == 0)


def test_a_sampler_that_follows_the_training_is_not_read_ahead(feed):
    class Hardest(Sampler):
        index = 0

        def __iter__(self):
            return (self.index for _ in range(20))

    tuned = feed(loader := DataLoader(Numbers(), 2, sampler=(sampler := Hardest())))
    seen, _ = epochs(loader, 1, lambda epoch, step: setattr(sampler, "index", step or 0))
    assert [values[0] for values, _ in seen] == [0, *range(9)]
    assert "cannot be read ahead" in tuned.objection


def test_the_datasets_error_is_raised_as_without_workers_and_the_epoch_goes_on(feed):
    feed(loader := DataLoader(Numbers(lambda _, index: 1 // (index - 30)), 4))
    batches = iter(loader)
    for _ in range(7):
        next(batches)
    with pytest.raises(ZeroDivisionError) as caught:
        next(batches)
    assert (str(caught.value), caught.value.__context__) == (
        "integer division or modulo by zero",
        None,
    )
    assert len(list(batches)) == 5


def test_a_dataset_that_fails_only_in_workers_loses_no_batch(feed):
    def at_home(self, index):
        assert get_worker_info() is None or index < 30
        return index

    tuned = feed(loader := DataLoader(Numbers(at_home), 4))
    assert epochs(loader)[0] == epochs(DataLoader(Numbers(), 4))[0]
    assert "its workers failed (AssertionError" in tuned.objection


def test_workers_yield_to_torchs_threads_unless_that_starves_them(feed, monkeypatch):
    def priority(self, index):
        if index == 40 and LOWERED:
            time.sleep(2)
        return index, bool(LOWERED)

    monkeypatch.setattr(os, "nice", LOWERED.append)
    monkeypatch.setattr("sooner.data.feed.cores_of_this_rank", lambda: 2)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    tuned = feed(loader := DataLoader(Numbers(priority), 4), None)
    tuned.search.setting, tuned.search.observe = Setting(1), lambda wait, work: None
    indices, yielded = map(torch.cat, zip(*(values for values, _ in loader), strict=True))
    assert (indices.tolist(), tuned.objection) == (list(range(50)), None)
    assert not yielded[40:].any()
    assert yielded[12]


def test_copies_of_a_tuned_loader_are_plain(feed):
    feed(loader := DataLoader(list(range(20)), 2))
    list(loader)
    assert b"sooner" not in pickle.dumps(loader)
    assert torch.cat(list(copy.deepcopy(loader))).tolist() == list(range(20))


def simulate(load, work, cores, own=0, contention=0.0, seed=0):
    """The setting after 2,000 batches, and the time over that of the best setting."""

    def pace(workers):
        busy = work * (1 + contention * min(workers, cores))
        return max(0, load / min(workers, cores) - busy) if workers else load, busy

    search, noise, total = Search(Setting(own), cores), random.Random(seed), 0.0
    search.most_batches = 1000
    for _ in range(2000):
        times = pace(search.setting.workers if search.setting else own)
        search.observe(*(seconds * noise.lognormvariate(0, 0.05) for seconds in times))
        total += sum(times)
    return search.best, total / 2000 / min(sum(pace(count)) for count in range(cores + 1))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "world",
    [
        {"load": 0.02, "work": 0.02, "cores": 8},
        {"load": 0.1, "work": 0.02, "cores": 8},
        {"load": 0.1, "work": 0.02, "cores": 2},
        {"load": 0.1, "work": 0.02, "cores": 8, "own": 1},
        {"load": 0.005, "work": 0.05, "cores": 2, "contention": 0.3},
    ],
    ids=str,
)
def test_the_search_comes_near_the_best_setting(world, seed):
    assert simulate(**world, seed=seed)[1] < 1.05


def test_workers_that_turn_out_to_slow_the_loop_are_given_up():
    search = Search(Setting(0), 2)
    search.most_batches, search.is_cpu_bound, used = 1000, True, []
    for batch in range(140):
        with_workers = (0.0, 0.021 if batch < 40 else 0.08)
        search.observe(*(with_workers if search.setting else (0.02, 0.02)))
        used.append(search.setting is not None)
    assert used[39]
    assert search.best is None


def test_workers_get_no_credit_for_what_another_method_gains():
    search = Search(Setting(0), 2)
    search.most_batches = 1000
    for _ in range(100):
        search.observe(0.02, 0.05 if search.has_tried else 0.1)
        assert search.best is None
    assert search.has_tried


def test_one_busy_core_gets_no_worker(feed, monkeypatch):
    monkeypatch.setattr("sooner.data.feed.cores_of_this_rank", lambda: 1)
    monkeypatch.setattr("sooner.data.safety.thread_time", time.perf_counter)
    tuned = feed(loader := DataLoader(Numbers(), 4), None)
    tuned.search.setting = Setting(1)
    assert (epochs(loader, 1)[1], tuned.objection) == (0, "no core is free for a worker")


def test_a_loop_that_hardly_waits_gets_no_workers():
    assert simulate(search_module._LEAST_WAIT * 0.02 / 2, 0.02, 8)[0] is None


def test_a_staged_batch_is_an_ordinary_one_until_it_is_moved():
    def batches():
        yield {"x": torch.ones(3), "name": "a"}
        yield {"x": torch.ones(3)}
        raise KeyError("mine")

    ahead = OneAhead(batches(), torch.device("meta"))
    first, second = next(ahead), next(ahead)
    sent = first["x"].sent[0]
    assert (isinstance(first["x"], Staged), first["name"]) == (True, "a")
    assert type(first["x"] * 2) is type(pickle.loads(pickle.dumps(first["x"]))) is torch.Tensor
    assert first["x"].to("meta", non_blocking=True) is sent
    stale = second["x"].sent[0]
    second["x"].add_(1)
    assert second["x"].to("meta") is not stale
    assert second["x"].tolist() == [2, 2, 2]
    with pytest.raises(KeyError, match="mine"):
        next(ahead)
