"""`make gpu`, on the CPU and at toy sizes, so that it still works when a GPU comes."""

import json
import multiprocessing
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
from support import SLOW_IMPORTS

from benchmarks.gpu import __main__ as command
from benchmarks.gpu.measurements import ARMS, Setting
from benchmarks.gpu.session import Session
from benchmarks.gpu.workloads import WORKLOADS
from benchmarks.harness import Results


def test_the_toy_run_measures_everything(tmp_path):
    out = tmp_path / "gpu.json"
    arguments = f"--device cpu --toy --minutes 60 --out {out}"  # a busy machine must not fail it
    words = ["make", "gpu", f"PYTHON={sys.executable}", f"ARGS={arguments}"]
    done = subprocess.run(words, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    found = json.loads(out.read_text())["measurements"]
    assert "passed" in found["tests"]["summary"]
    assert all(found[f"step/{name}/{arm}"]["seconds"] > 0 for name in WORKLOADS for arm in ARMS)
    assert {key.split("/")[1] for key in found if "quality" in key} == {"plain", "tuned", "fast"}
    assert all(f"| {name} |" in done.stdout for name in WORKLOADS)


def _job(fate):
    if fate == "raises":
        raise MemoryError("too large")
    if fate == "crashes":
        os._exit(3)
    time.sleep(600 * (fate == "hangs"))
    yield {"fate": fate}


def test_it_goes_on_after_a_failure_and_a_second_run_retries_only_that(tmp_path):
    multiprocessing.set_forkserver_preload(SLOW_IMPORTS)  # other tests share the server

    def session(fates):
        session = Session(Results(tmp_path / "gpu.json", {}), Setting("cpu", toy=True), 0)
        for key, fate in fates.items():
            session._measure(key, partial(_job, fate), time.monotonic() + 120 * (fate != "hangs"))
        return json.loads((tmp_path / "gpu.json").read_text())["measurements"]

    fates = {"a": "raises", "b": "crashes", "c": "hangs", "d": "ends"}
    assert [found.get("error") for found in session(fates).values()] == [
        "MemoryError: too large",
        "its process ended with status 3",
        "it did not end in its share of the time",
        None,
    ]
    again = session({"a": "mended", "d": "repeated"})
    assert (again["a"], again["d"]) == ({"fate": "mended"}, {"fate": "ends"})


@pytest.mark.parametrize(
    ("words", "remedy"),
    [("--device cuda", "--device cpu --toy"), ("--device cpu --minutes nan", "above zero")],
)
def test_bad_arguments(words, remedy, capsys, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(SystemExit):
        command.main(words.split())
    assert remedy in capsys.readouterr().err
