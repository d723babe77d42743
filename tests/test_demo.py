import gzip
import struct

import numpy as np
import pytest
from PIL import Image

from sooner.cli import main
from sooner.comparing.trials import Trial
from sooner.demo import race
from sooner.demo.data import DataError, load


def write_folder(root, count=6):
    for label, name in enumerate(("dark", "light")):
        (root / name).mkdir(parents=True)
        for index in range(count):
            Image.new("RGB", (40, 30), (255 * label,) * 3).save(root / name / f"{index}.png")
    return root


def write_idx(root, prefix, count, zipped=False, separator="-"):
    labels = np.arange(count, dtype=np.uint8) % 2
    images = np.broadcast_to(255 * labels[:, None, None], (count, 12, 12))
    for name, values in (("images", images), ("labels", labels)):
        raw = (
            struct.pack(f">4B{values.ndim}I", 0, 0, 8, values.ndim, *values.shape)
            + values.tobytes()
        )
        file = root / f"{prefix}-{name}{separator}idx{values.ndim}-ubyte{'.gz' * zipped}"
        file.write_bytes(gzip.compress(raw) if zipped else raw)


def assert_labels_match(data):
    for split in (data.train, data.test):
        assert (split.images.float().mean((1, 2, 3)) > 128).long().tolist() == split.labels.tolist()


def test_the_demo_runs_on_the_shipped_digits(tmp_path, capsys):
    assert main(["demo", "--steps", "3", "--plot", str(tmp_path / "plot.png")]) == 0
    output = capsys.readouterr().out
    assert all(
        word in output for word in ("4,000", "plain", "boosted", "test accuracy", "2 updates")
    )
    with Image.open(tmp_path / "plot.png") as plot:
        assert plot.width > 500


@pytest.mark.parametrize(("score", "ratio"), [(89.5, 2.0), (74.0, None)])
def test_the_demo_claims_no_gain_for_a_worse_score(score, ratio, monkeypatch):
    def run(self, name, recipe, steps, seed, reserve):
        is_boosted = name == "boosted"
        return Trial(name, steps, seed, score if is_boosted else 90.0, 5.0 if is_boosted else 10.0)

    monkeypatch.setattr(race.Ledger, "run", run)
    boosted = race._race(load(None), 60, "fast").arms[1]
    assert boosted.gain == ratio
    assert ("score not reached" in boosted.outcome) == (ratio is None)


def test_a_folder_name_is_shown_as_text(tmp_path, capsys):
    folder = write_folder(tmp_path / "[bold]\x1b[31m")
    assert main(["demo", "--data", str(folder), "--steps", "1", "--plot", f"{tmp_path}/p.svg"]) == 0
    assert "[bold]\\x1b[31m" in capsys.readouterr().out


def test_image_folders_as_people_have_them(tmp_path):
    train, _ = write_folder(tmp_path / "Train"), write_folder(tmp_path / "val", 2)
    Image.new("L", (9, 9), 255).save(train / "light" / "grey.JPG")
    Image.new("RGBA", (9, 9), (255,) * 4).save(train / "light" / "alpha.png")
    Image.fromarray(np.full((9, 9), 3000, np.uint16)).save(train / "dark" / "deep.png")
    for stray in (".DS_Store", "._0.png", "Thumbs.db"):
        (train / "dark" / stray).write_text("not an image")
    data = load(tmp_path)
    assert (data.train.images.shape, len(data.test), data.classes) == ((15, 3, 32, 32), 4, 2)
    assert_labels_match(data)
    assert "Left out 1 files" in data.notes[0]


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("Training", "Testing"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("a/train", "a/val2017"),
    ],
)
def test_splits_are_found_under_their_usual_names(tmp_path, train, test):
    write_folder(write_folder(tmp_path / train) / "dark" / ".ipynb_checkpoints")
    write_folder(tmp_path / test, 2)
    data = load(tmp_path)
    assert (len(data.train), len(data.test), data.classes) == (12, 4, 2)
    assert_labels_match(data)


def test_a_class_may_be_called_train_and_unknown_splits_are_refused(tmp_path):
    (write_folder(tmp_path / "a") / "light").rename(tmp_path / "a" / "train")
    assert_labels_match(load(tmp_path / "a"))
    write_folder(tmp_path / "b" / "first"), write_folder(tmp_path / "b" / "second")
    with pytest.raises(DataError, match="unclear which are the classes"):
        load(tmp_path / "b")


@pytest.mark.parametrize(
    ("dtype", "white"),
    [("float32", 1), ("float32", 900), ("<u2", 4095), (">u2", 65535), ("i4", 9e4)],
)
def test_deep_tiffs_keep_their_brightness(tmp_path, dtype, white):
    for label, share in enumerate((0.2, 1)):
        (tmp_path / str(label)).mkdir()
        for index in range(6):
            image = Image.fromarray(np.full((9, 9), share * white, dtype))
            image.save(tmp_path / str(label) / f"{index}.tif")
    train = load(tmp_path).train
    assert (train.images == 51 + 204 * train.labels.view(-1, 1, 1, 1)).all()
    Image.fromarray(np.full((9, 9), np.nan, "float32")).save(tmp_path / "0" / "void.tif")
    with pytest.raises(DataError, match=r"void\.tif.*not finite"):
        load(tmp_path)


def test_drawings_on_a_transparent_ground_stay_visible(tmp_path):
    for label, name in enumerate(("dark", "light")):
        (tmp_path / name).mkdir()
        pixels = np.full((32, 32, 4), 255 * label, np.uint8)
        pixels[:16, :, 3], pixels[16:, :, 3] = 255, 0
        for index in range(6):
            Image.fromarray(pixels).save(tmp_path / name / f"{index}.png")
    train = load(tmp_path).train
    assert train.images[:, 0, 0, 0].tolist() == (255 * train.labels).tolist()
    assert (train.images[:, :, 16:] == 128).all()


@pytest.mark.parametrize(("zipped", "separator"), [(False, "-"), (True, "-"), (False, ".")])
def test_idx_files(tmp_path, zipped, separator):
    write_idx(tmp_path, "train", 20, zipped, separator)
    assert len(load(next(tmp_path.glob("*images*"))).test) == 4
    write_idx(tmp_path, "t10k", 6, zipped, separator)
    data = load(tmp_path)
    assert (data.train.images.shape, len(data.test)) == ((20, 1, 12, 12), 6)
    assert_labels_match(data)
    assert len(load(tmp_path, limit=10).train) == 10


def test_bad_data_is_named(tmp_path, capsys):
    assert main(["demo", "--data", str(tmp_path / "absent")]) == 2
    assert "absent does not exist" in capsys.readouterr().err
    with pytest.raises(DataError, match="holds no images"):
        load(tmp_path)
    (write_folder(tmp_path / "images") / "dark" / "broken.png").write_text("not an image")
    with pytest.raises(DataError, match=r"broken\.png"):
        load(tmp_path / "images")
    write_idx(tmp_path, "train", 20)
    labels = tmp_path / "train-labels-idx1-ubyte"
    labels.write_bytes(labels.read_bytes()[:-1])
    with pytest.raises(DataError, match="not a whole IDX file"):
        load(tmp_path)
    labels.unlink()
    with pytest.raises(DataError, match="has no labels"):
        load(tmp_path)


@pytest.mark.parametrize(
    "arguments", [["--steps", "0"], ["--plot", "a.txt"], ["--plot", "no/a.png"]]
)
def test_bad_flags_stop_before_training(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["demo", *arguments])
    assert arguments[0] in capsys.readouterr().err
