"""A boosted loop gets the batches of the plain one, whatever it changes and whoever loads them."""

import copy
import gc
import inspect
import multiprocessing
import os
import pickle
import random
import signal
import sys
import threading
import weakref

import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from support import assert_same, sgd
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset, get_worker_info

import sooner
from sooner.data import capacity, feed, known
from sooner.data.epoch import Epoch
from sooner.data.inputs import Inputs
from sooner.data.pace import Times, workers_that_pay
from sooner.errors import SoonerWarning
from sooner.hardware import devices

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only there are workers added")

UNTIMED = {"use": "untimed"}


@pytest.fixture(autouse=True)
def taken(monkeypatch):
    """For each batch that was asked of a worker, whether it was used. No worker may be left."""
    used, take = [], Epoch.take

    def noting(epoch, patience):
        used.append((batch := take(epoch, patience)) is not None)
        return batch

    monkeypatch.setattr(Epoch, "take", noting)
    monkeypatch.setattr(feed, "cores_of_this_rank", lambda: 3)
    before = set(multiprocessing.active_children())
    yield used
    for child in set(multiprocessing.active_children()) - before:
        child.join(10)
        assert not child.is_alive()
    assert "sooner loader" not in [thread.name for thread in threading.enumerate()]


@pytest.fixture
def vision(torchvision):
    return torchvision.transforms


@pytest.fixture
def folder(tmp_path, torchvision, vision):
    def build(*transforms):
        for index in range(48):
            (tmp_path / str(index % 3)).mkdir(exist_ok=True)
            paint(tmp_path / str(index % 3) / f"{index}.png", index)
        pipeline = vision.Compose([*transforms, vision.ToTensor(), vision.Normalize([0.0], [1.0])])
        return torchvision.datasets.ImageFolder(tmp_path, pipeline)

    return build


def paint(path, seed, size=8):
    Image.fromarray(
        np.random.default_rng(seed).integers(256, size=(size, size, 3), dtype="u1")
    ).save(path)


def train(loader, section=None, *, epochs=3, edit=lambda epoch, step: None):
    """Each batch, and a draw of the loop's own after it. With no `section`, the loop is plain."""
    model, seen, run = torch.nn.Linear(1, 1), [], None
    optimizer = sgd(model)
    if section is not None:
        run = sooner.boost(model, optimizer, "O0", config={"loader": section}, loader=loader)
    torch.manual_seed(1)
    try:
        for epoch in range(epochs):
            edit(epoch, None)
            for step, batch in enumerate(loader):
                model(torch.ones(1)).backward()
                optimizer.step()
                seen.append((batch, torch.rand(())))
                if edit(epoch, step) == "leave":
                    break
        train.detail = run and run.as_dict()["methods"]["loader"]["detail"]
    finally:
        run and run.remove()
    return seen


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 5, "shuffle": True},
        {"batch_size": 5, "shuffle": True, "drop_last": True, "generator": torch.Generator()},
        {"batch_sampler": [[3, 1], [7], [2, 2, 9], [4], [5], [6]]},
    ],
    ids=["shuffled", "own generator", "listed"],
)
def test_workers_change_neither_batches_nor_the_loops_random_numbers(folder, taken, options):
    data = folder()
    plain = train(DataLoader(data, **copy.deepcopy(options)))
    assert_same(train(DataLoader(data, **copy.deepcopy(options)), UNTIMED), plain)
    assert all(taken)
    assert len(taken) == len(plain) - 4
    assert train.detail.startswith("2 workers")


def _changing(seed, folder, torchvision, vision):
    """A loader of known parts, and a loop's edits to it, both drawn from the seed."""
    draw, images = random.Random(seed), folder()
    digits = object.__new__(torchvision.datasets.MNIST)  # its constructor would download
    digits.data = torch.arange(48 * 64).view(48, 8, 8).byte()
    digits.targets, digits.target_transform = torch.arange(48), None
    digits.transform = vision.Compose([vision.Grayscale(3), vision.ToTensor()])
    part = Subset(digits, list(range(48)))
    data = draw.choice([images, part, ConcatDataset([images, part])])
    loader = DataLoader(data, draw.choice([2, 3]), shuffle=draw.random() < 0.7)
    shift = [0]

    def relabel():
        images.samples = [(path, draw.randrange(9)) for path, _ in images.samples]
        digits.targets.numpy()[:] += 1

    def own_function():
        images.target_transform = digits.target_transform = draw.choice(
            [None, None, lambda label: label + shift[0]]
        )

    edits = [
        relabel,
        own_function,
        lambda: shift.__setitem__(0, draw.randrange(9)),
        lambda: digits.data.data[draw.randrange(48)].add_(1),
        lambda: draw.shuffle(part.indices),
        lambda: images.transform.transforms[1].mean.__setitem__(0, draw.random()),
        lambda: digits.transform.transforms.append(vision.Normalize([draw.random()], [2.0])),
        lambda: [paint(path, draw.randrange(99)) for path, _ in images.samples[::2]],
        lambda: setattr(loader.batch_sampler, "batch_size", draw.choice([2, 3])),
        lambda: next(iter(loader)),
        lambda: "leave",
    ]
    return loader, lambda _, step: draw.random() < (0.1 if step else 0.8) and draw.choice(edits)()


@pytest.mark.parametrize("seeds", [range(0, 10), range(10, 20)], ids=str)
def test_whatever_the_loop_changes_and_whenever(folder, torchvision, vision, taken, seeds):
    for seed in seeds:
        runs = []
        for section in (None, UNTIMED):
            loader, edit = _changing(seed, folder, torchvision, vision)
            runs.append(train(loader, section, edit=edit))
        assert_same(*runs)
    assert taken.count(True) > 100
    assert taken.count(False) > 3


@pytest.mark.parametrize("has_generator", [False, True])
def test_augmentation_is_fresh_and_does_not_depend_on_who_loads(
    folder, vision, taken, monkeypatch, has_generator
):
    data = folder(vision.ColorJitter(0.5, 0.5, 0.5), vision.RandomResizedCrop(8))
    order = torch.Generator() if has_generator else None

    def run(section, **options):
        loader = DataLoader(data, 4, shuffle=True, generator=order, **options)
        return train(
            loader, section, edit=lambda _, step: step is None and order and order.manual_seed(0)
        )

    helped, whims = run(UNTIMED), random.Random(0)
    assert all(taken)
    assert taken
    for count in (lambda *_: 0, lambda *_: whims.choice([0, 0, 0, 1, 3])):
        monkeypatch.setattr(feed, "workers_that_pay", count)
        assert_same(run({}), helped)
    assert len({x.numpy().tobytes() for (xs, _), _ in helped for x in xs}) == 3 * 48
    if not has_generator:
        by_hand = run(None, num_workers=1)
        assert_same(*([(y, draw) for (_, y), draw in seen] for seen in (helped, by_hand)))


def test_a_loop_that_seeds_each_step_gets_the_plain_augmentation(folder, vision):
    data = folder(vision.RandomResizedCrop(8))
    plain, ours = (
        train(
            DataLoader(data, 4), section, epochs=1, edit=lambda _, i: i and torch.manual_seed(9 + i)
        )
        for section in (None, UNTIMED)
    )
    assert_same(ours[2:], plain[2:])


@pytest.mark.parametrize("section", [{}, UNTIMED], ids=["timed", "untimed"])
def test_transforms_that_turn_random_in_an_epoch_act_as_in_plain(folder, vision, section):
    def run(section):
        data, flip = folder(), vision.RandomHorizontalFlip()
        add = data.transform.transforms.append
        return train(DataLoader(data, 4), section, epochs=1, edit=lambda _, i: i == 5 and add(flip))

    assert_same(run(section), run(None))


NO_FLOATS = ("JPEG", "RandomEqualize", "RandomPosterize")
ARGUMENTS = {
    "size": 200, "min_size": 200, "max_size": 210, "target_size": (200, 200), "padding": 2,
    "degrees": 20, "mean": [0.5], "std": [0.2], "kernel_size": 5, "bits": 4, "threshold": 0.5,
    "sharpness_factor": 2, "quality": (20, 90), "dtype": torch.float64,
}  # fmt: skip


@pytest.mark.filterwarnings("ignore:The transform `ToTensor")
def test_every_known_transform_is_stateless_and_rounds_alike_in_a_worker(vision, folder):
    from torchvision.transforms import v2

    names = {n.partition(".")[2] for n in known.CALLABLES if n.startswith("torchvision.")}
    data, pixels, threads = folder(), torch.rand(3, 211, 223), torch.get_num_threads()
    for name in sorted(names - {"Compose", "RandomApply", "RandomChoice", "RandomOrder"}):
        is_for_images = f"torchvision.{name}" in known.ONLY_ON_IMAGES | known.TO_TENSOR
        image = vision.ToPILImage()(pixels) if is_for_images or name in NO_FLOATS else pixels
        for kind in filter(None, (getattr(vision, name, None), getattr(v2, name))):
            needed = [
                k for k, p in inspect.signature(kind).parameters.items() if p.default is p.empty
            ]
            needed += ["size"] * (name == "Resize")
            transform, outputs = kind(**{key: ARGUMENTS[key] for key in needed}), []
            before = Inputs(data, transform)
            for count in (1, 3, threads):
                torch.set_num_threads(count)
                state = torch.manual_seed(0).get_state()
                outputs.append(np.asarray(transform(image)))
            assert np.array_equal(outputs[0], outputs[1]), name
            assert before.is_random or torch.equal(state, torch.get_rng_state()), name
            assert Inputs(data, transform).facts == before.facts, name


def test_a_hugging_face_table_with_its_collator(transformers, taken):
    datasets, tokenizers = map(pytest.importorskip, ("datasets", "tokenizers"))
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"[PAD]": 0, "a": 1}, "a"))

    def run(section):
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")
        rows = {"input_ids": [[1] * (1 + i % 5) for i in range(60)], "label": list(range(60))}
        table = datasets.Dataset.from_dict(rows)
        edits = {
            (0, 12): lambda: setattr(tokenizer, "padding_side", "left"),
            (1, 12): lambda: table.set_format(columns=["input_ids"]),
        }
        collate = transformers.DataCollatorWithPadding(tokenizer)
        loader = DataLoader(table, 3, shuffle=True, collate_fn=collate)
        return [dict(b) for b, _ in train(loader, section, edit=lambda *at: edits.get(at, int)())]

    assert_same(run(UNTIMED), run(None))
    assert (taken.count(False), len(taken)) == (2, 56)


class Records:
    """Keeps every kind of state that a worker would lose."""

    def __init__(self):
        self.labels, self.noise, self.phase = [0] * 24, np.random.default_rng(0), 0
        self.function = abs

    def __len__(self):
        return 24

    def __getitem__(self, index):
        info = get_worker_info()
        workers = info.num_workers if info else 0
        return self.function(self.labels[index]), self.noise.random(), self.phase, workers


@pytest.mark.parametrize("section", [{}, UNTIMED], ids=str)
@pytest.mark.parametrize(("workers", "persist"), [(0, False), (1, False), (1, True)])
def test_the_users_own_dataset_and_workers_are_left_alone(section, workers, persist):
    def run(section):
        data, now = Records(), [0]

        def edit(epoch, step):
            if step is None:
                now[0], data.labels[20], data.function = epoch, -epoch, (abs, int)[epoch % 2]

        def start(worker):
            get_worker_info().dataset.phase = now[0]

        options = {"num_workers": workers, "persistent_workers": persist, "worker_init_fn": start}
        return train(DataLoader(data, 4, shuffle=True, **options), section, edit=edit)

    assert_same(run(None), run(section))
    assert ("workers of its own" if workers else "Records is not known") in train.detail


def test_persistent_workers_end_with_their_loader_while_the_run_lives():
    loader = DataLoader(Records(), 4, num_workers=1, persistent_workers=True)
    model, dropped = torch.nn.Linear(1, 1), weakref.ref(loader)
    run = sooner.boost(model, optimizer := sgd(model), loader=loader, epochs=1)
    for _ in loader:
        model(torch.ones(1)).backward()
        optimizer.step()
    del loader
    assert dropped() is None
    assert "workers of its own" in run.report()
    run.remove()


def test_one_unknown_part_is_enough_and_the_report_names_it(folder, vision, taken):
    class Mine(vision.Resize):
        pass

    class Stream(IterableDataset):
        def __iter__(self):
            return iter(range(9))

    hooked, late = vision.Resize(4), folder()
    hooked.register_forward_hook(lambda *_: None)
    late.transform.transforms.append(vision.ColorJitter(contrast=0.5))
    loaders = {
        "Mine is not known": DataLoader(folder(Mine(4)), 8),
        "Lambda is not known": DataLoader(folder(vision.Lambda(copy.copy)), 8),
        "<lambda> is not known": DataLoader(folder(hooked), 8),
        "len is not known": DataLoader(folder(), 8, collate_fn=len),
        "ndarray is not known": DataLoader(folder(), 8, sampler=np.arange(48)),
        "ColorJitter rounds a tensor": DataLoader(late, 8),
        "iterable dataset": DataLoader(Stream()),
        "a list has its own way": [1, 2],
    }
    for reason, loader in loaders.items():
        assert_same(train(loader, epochs=1), train(loader, UNTIMED, epochs=1))
        assert reason in train.detail
    assert not taken


@pytest.mark.parametrize("size", [4, None])
def test_workers_that_are_asked_for_are_those_of_num_workers(size):
    class Noisy(Records):
        def __getitem__(self, index):
            return (*super().__getitem__(index), index), torch.rand(1)

    def build(**options):
        def start(worker):
            get_worker_info().dataset.phase = worker + 1

        return DataLoader(Noisy(), size, shuffle=True, worker_init_fn=start, **options)

    by_hand = train(build(num_workers=2))
    asked = train(build(), {"workers": 2})
    assert_same(*([(rest, draw) for (rest, _), draw in seen] for seen in (asked, by_hand)))
    assert len(torch.cat([noise for (_, noise), _ in asked]).unique()) == 3 * 24
    assert train.detail == "2 workers, as the config says"
    with pytest.warns(SoonerWarning, match="workers of its own"):
        assert_same(train(build(num_workers=2), {"workers": 1}), by_hand)


@pytest.mark.parametrize("section", [UNTIMED, {"workers": 1}], ids=str)
def test_kept_batches_hold_no_descriptor(folder, section):
    loader, before = DataLoader(folder(), 1), psutil.Process().num_fds()
    kept = train(loader, section, epochs=2)
    assert psutil.Process().num_fds() < before + 20 < before + len(kept)


def test_the_datasets_error_is_its_own_and_the_epoch_goes_on(folder, taken):
    data, model = folder(), torch.nn.Linear(1, 1)
    with open(data.samples[21][0], "wb") as file:
        file.write(b"no image")
    run = sooner.boost(
        model, sgd(model), "O0", config={"loader": UNTIMED}, loader=(loader := DataLoader(data, 4))
    )
    batches = iter(loader)
    for _ in range(5):
        next(batches)
    with pytest.raises(Image.UnidentifiedImageError) as caught:
        next(batches)
    assert caught.value.__context__ is None
    assert (len(list(batches)), taken[:4]) == (6, [True, True, True, False])
    run.remove()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP, signal.SIGUSR1])
def test_a_worker_that_dies_or_hangs_loses_no_batch(
    folder, vision, taken, monkeypatch, tmp_path, number
):
    before = set(multiprocessing.active_children())

    def strike(*at):
        for child in set(multiprocessing.active_children()) - before if at == (0, 3) else ():
            os.kill(child.pid, number)

    if number == signal.SIGSTOP:
        monkeypatch.setattr(feed, "_PATIENCE_SECONDS", 0.5)
    loader = DataLoader(folder(vision.Resize(150)), 1)  # too large for a socket's buffer
    handler = signal.signal(signal.SIGUSR1, lambda *_: (tmp_path / "saved").touch())
    try:
        assert_same(train(loader, UNTIMED, epochs=1, edit=strike), train(loader, epochs=1))
    finally:
        signal.signal(signal.SIGUSR1, handler)
    assert all(taken) == (number == signal.SIGUSR1)
    assert not (tmp_path / "saved").exists()


def test_workers_stay_within_the_free_memory(folder, taken, monkeypatch):
    own = psutil.Process().memory_info()
    monkeypatch.setattr(capacity, "free_memory", lambda _: own.rss - own.shared + (4 << 30))
    assert (capacity.workers_that_fit(200 << 20), capacity.workers_that_fit(1 << 30)) == (2, 0)
    monkeypatch.setattr(capacity, "free_memory", lambda _: 1 << 20)
    train(DataLoader(folder(), 4), UNTIMED, epochs=1)
    assert not taken
    assert "too little memory" in train.detail


def test_a_containers_limits_count(tmp_path, monkeypatch):
    files = {"cpu.max": "50000 100000", "memory.max": "900", "memory.stat": "anon 200\nshmem 100"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(capacity, "_CGROUP", tmp_path)
    monkeypatch.setattr(devices, "_CGROUP", tmp_path)
    assert (capacity.cores_of_this_rank(), devices.free_memory(torch.device("cpu"))) == (1, 600)


@pytest.mark.parametrize(
    ("times", "cores", "batches", "count"),
    [
        (Times(0.1, 0.02, 0.1, 0.02), 16, 100, 8),
        (Times(0.1, 0.02, 0.1, 0.0), 2, 100, 2),
        (Times(0.1, 0.02, 0.01, 0.0), 2, 100, 8),
        (Times(0.02, 0.1, 0.02, 0.1), 8, 100, 1),
        (Times(0.002, 0.1, 0.002, 0.1), 8, 1000, 0),
        (Times(0.02, 0.1, 0.02, 0.8), 8, 1000, 0),
        (Times(0.1, 0.1, 0.1, 0.1), 1, 1000, 0),
        (Times(0.01, 0.01, 0.01, 0.0), 8, 3, 0),
    ],
    ids=["starved", "two cores", "a disk", "light", "no wait", "busy cores", "one core", "short"],
)
def test_how_many_workers_pay(times, cores, batches, count):
    assert workers_that_pay(times, cores, batches) == count


@pytest.mark.parametrize("slowing", [0, 5])
def test_a_waiting_loop_gets_workers_and_loses_them_if_they_slow_it(folder, monkeypatch, slowing):
    now, load, before = [0.0], Epoch.load, set(multiprocessing.active_children())

    def slowly(epoch):
        now[0] += 1
        return load(epoch)

    def work(*_):
        now[0] += 1 + slowing * bool(set(multiprocessing.active_children()) - before)

    monkeypatch.setattr(Epoch, "load", slowly)
    monkeypatch.setattr(feed, "perf_counter", lambda: now[0])
    train(DataLoader(folder(), 1), {}, epochs=1, edit=work)
    gain = "2 workers; 0.00 ms of waiting for a batch, against 1000.00 ms"
    assert train.detail.startswith("workers made the loop slower" if slowing else gain)


def test_copies_of_a_loader_are_plain_and_removal_leaves_nothing(folder, taken, monkeypatch):
    monkeypatch.delattr(gc, "get_objects")
    loader, models = DataLoader(folder(), 4), [torch.nn.Linear(1, 1) for _ in range(2)]
    options = {"config": {"loader": UNTIMED}, "loader": loader, "epochs": 1}
    runs = [sooner.boost(model, optimizer := sgd(model), "O0", **options) for model in models]
    assert b"sooner" not in pickle.dumps(loader)
    twin = copy.copy(loader)
    twin.collate_fn = len
    assert (list(twin), len(list(copy.deepcopy(loader))), taken) == ([4] * 12, 12, [])
    runs[0].remove()
    for _ in loader:
        models[1](torch.ones(1)).backward()
        optimizer.step()
    assert len(taken) == 10
    assert runs[1].finished
    runs[1].remove()
    assert len(list(loader)) == 12
    assert len(taken) == 10
