"""Stored timings spare a second run its measurements, and a bad cache is at worst a miss."""

import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from sooner.hardware import timings
from sooner.hardware.timings import Timing, time_operators

CPU = torch.device("cpu")


def timed(subject="a job"):
    """The seconds, and how often anything ran."""
    runs = []
    ways = {name: lambda: runs.append(None) for name in ("one", "other")}
    return time_operators(CPU, subject, ways), len(runs)


def test_a_second_call_measures_nothing():
    (first, runs), second = timed(), timed()
    assert (first.keys(), runs, second) == ({"one", "other"}, 6, (first, 0))


@pytest.mark.parametrize("change", ["subject", "processor", "threads", "torch"])
def test_timings_hold_only_where_they_were_made(change, monkeypatch):
    timed()
    if change == "processor":
        monkeypatch.setattr(timings, "device_name", lambda device: "another")
    elif change == "threads":
        monkeypatch.setattr(torch, "get_num_threads", lambda: 77)
    elif change == "torch":
        monkeypatch.setattr(torch, "__version__", "2.99.0")
    assert timed("another job" if change == "subject" else "a job")[1] == 6


def _with_seconds(one):
    return json.dumps({"version": 1, "seconds": {"one": one, "other": 1.0}}).encode()


@pytest.mark.parametrize(
    "content",
    [
        *(b"", b"\xff\x00", b"[]", b'{"version": 1', pickle.dumps({"version": 1}), b" " * 10**6),
        *map(_with_seconds, (0.0, -1.0, float("nan"), "1", None)),
        b'{"version": 2, "seconds": {"one": 1.0, "other": 1.0}}',
        b'{"version": 1, "seconds": {"one": 1.0}}',
    ],
    ids=lambda content: repr(content[:48]),
)
def test_a_damaged_file_is_a_miss_and_is_replaced(content, cache_folder):
    timed()
    next(cache_folder.rglob("*.json")).write_bytes(content)
    assert [timed()[1], timed()[1]] == [6, 0]


@pytest.mark.parametrize("fault", ["a file", "read-only", "full", "a folder for a file"])
def test_a_folder_that_takes_nothing_gives_no_timing_and_no_error(fault, cache_folder, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError if fault == "read-only" else OSError(28, "No space left on device")

    if fault == "a file":
        (cache_folder / "timings").touch()
    elif fault == "a folder for a file":
        timed()
        (path := next(cache_folder.rglob("*.json"))).unlink()
        path.mkdir()
    else:
        monkeypatch.setattr(Path, "mkdir" if fault == "read-only" else "write_text", refuse)
    assert timed()[0] is None


def test_of_many_writers_all_get_what_the_first_has_stored():
    def store(seconds):
        return Timing(CPU, "shared", ["way"]).store({"way": float(seconds)})["way"]

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(store, range(1, 17)))) == 1


def test_the_oldest_files_go_once_there_are_too_many(cache_folder, monkeypatch):
    monkeypatch.setattr(timings, "MOST_FILES", 3)
    for subject in range(6):
        timed(subject)
    assert len(list(cache_folder.rglob("*.json"))) == 3


def test_format_1_is_read(cache_folder):
    timed()
    sample = Path(__file__).parent / "samples" / "timing-v1.json"
    shutil.copy(sample, next(cache_folder.rglob("*.json")))
    assert timed() == ({"one": 0.25, "other": 0.5}, 0)
