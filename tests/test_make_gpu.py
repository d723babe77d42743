"""`make gpu`, on the simulated device and at toy sizes, so that it still works when a GPU comes."""

import json
import multiprocessing
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import simulated
from support import SLOW_IMPORTS

from benchmarks.gpu import __main__ as command
from benchmarks.gpu.jobs import OUT_OF_TIME
from benchmarks.gpu.measurements import ARMS, Setting
from benchmarks.gpu.session import Session
from benchmarks.gpu.workloads import WORKLOADS
from benchmarks.harness import Results


@pytest.mark.skipif(bool(reason := simulated.why_unavailable()), reason=str(reason))
def test_the_toy_run_measures_everything(tmp_path, cache_folder):
    out = tmp_path / "gpu.json"
    arguments = f"--toy --minutes 60 --out {out}"  # a busy machine must not fail it
    words = ["make", "gpu", f"PYTHON={sys.executable}", f"ARGS={arguments}"]
    place = {"cwd": Path(__file__).parents[1], "env": simulated.environment("cuda")}
    done = subprocess.run(words, capture_output=True, text=True, **place)
    assert done.returncode == 0, done.stdout + done.stderr
    found = json.loads(out.read_text())["measurements"]
    assert "passed" in found["tests/smoke"]["summary"]
    assert list(found)[:3] == ["tests/smoke", "step/resnet20/expert", "step/resnet20/safe"]
    assert all(found[f"step/{name}/{arm}"]["seconds"] > 0 for name in WORKLOADS for arm in ARMS)
    assert {key.split("/")[1] for key in found if "quality" in key} == {"plain", "expert", "fast"}
    assert all(f"| {name} |" in done.stdout for name in WORKLOADS)
    for name in ("folded_decoder", "shared_prefix"):
        assert "applied  dead_rows" in "\n".join(found[f"step/{name}/safe"]["report"])
    assert "applied  cuda_graphs" in "\n".join(found["step/policy/graphs"]["report"])
    assert not list(cache_folder.iterdir())


def _job(fate):
    if fate == "raises":
        raise MemoryError("too large")
    if fate == "crashes":
        os._exit(3)
    yield {}
    time.sleep(600 * (fate == "hangs"))
    yield {"fate": fate}


def test_calls_end_in_time_go_on_where_the_last_stopped_and_retry_failures_last(tmp_path):
    multiprocessing.set_forkserver_preload(SLOW_IMPORTS)  # other tests share the server

    def call(seconds, **fates):
        results = Results(tmp_path / "gpu.json", {})
        stages = ({key: partial(_job, fate)} for key, fate in fates.items())
        left = Session(results, Setting("cpu", toy=True), seconds).run(stages)
        return left, json.loads(results.path.read_text())["measurements"]

    left, found = call(600, a="raises", b="crashes", c="ends")
    errors = ["MemoryError: too large", "its process ended with status 3", None]
    assert (left, [result.get("error") for result in found.values()]) == ([], errors)

    # The first to hang uses up its own time, and the second the rest of the call's.
    left, found = call(1.5, a="mended", d="hangs", e="hangs", f="ends")
    assert (left, list(found), found["d"]) == (["e", "f"], [*"abcd"], {"error": OUT_OF_TIME})

    left, found = call(600, a="mended", c="repeated", e="ends", f="ends")
    assert (left, list(found)) == ([], [*"bcdefa"])
    assert (found["a"], found["c"]) == ({"fate": "mended"}, {"fate": "ends"})


@pytest.mark.parametrize(
    ("words", "remedy"),
    [("--device cuda", "--device cpu --toy"), ("--device cpu --minutes nan", "above zero")],
)
def test_bad_arguments(words, remedy, capsys, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(SystemExit):
        command.main(words.split())
    assert remedy in capsys.readouterr().err
