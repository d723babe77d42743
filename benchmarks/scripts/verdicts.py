"""How often `sooner compare` on a script names a winner among equal recipes.

Hundreds of runs would mostly import torch, so each is forked from this process instead.
"""

import argparse
import contextlib
import multiprocessing
import os
import runpy
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import sooner
from benchmarks.harness import Results, describe_machine
from sooner.comparing import scripts
from sooner.comparing.recipes import PLAIN_RECIPE
from sooner.script.start import start

_SCRIPT = str(Path(__file__).with_name("regression.py"))
_EQUAL = dict.fromkeys("ab", PLAIN_RECIPE)
_PLANTED = {"a": PLAIN_RECIPE, "b": {**PLAIN_RECIPE, "clip_norm": 1e9}}


def _forked(words: list[str], environment: dict[str, str], timeout: Any) -> tuple[Any, str]:
    def child() -> None:
        os.environ.update(environment)
        sys.argv = words[1:]
        start()
        with log, contextlib.redirect_stdout(log):
            runpy.run_path(words[1], run_name="__main__")

    with tempfile.TemporaryFile("w+") as log:
        (process := multiprocessing.get_context("fork").Process(target=child)).start()
        process.join()
        log.seek(0)
        return process.exitcode, log.read()


def _compare(world: int, recipes: dict[str, Any]) -> dict[str, Any]:
    command = [sys.executable, _SCRIPT, str(world), "{steps}", "{seed}"]
    with mock.patch.object(scripts, "_execute", _forked):
        result = sooner.compare(command, steps=10, goal="min", score="error=(.*)", recipes=recipes)
    return {"best": result.best, "interval": result.interval, "verdict": result.verdict}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.scripts.verdicts", description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="resumed if it exists")
    results = Results(parser.parse_args().out, describe_machine("cpu"))
    model = torch.nn.Linear(1, 1)
    sooner.boost(model, torch.optim.SGD(model.parameters()), "O0")  # so that no run imports
    for key, recipes, count in (("equal", _EQUAL, 20), ("planted", _PLANTED, 5)):
        found = [results.measure(f"{key}/{i}", _compare, i, recipes) for i in range(count)]
        print(f"{key}: winners {[result['best'] for result in found]}")


if __name__ == "__main__":
    main()
