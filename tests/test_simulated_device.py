"""Runs the tests that need a GPU on the simulated one, which needs a process of its own."""

import subprocess
import sys
from pathlib import Path

import pytest
import simulated

pytestmark = pytest.mark.skipif(bool(reason := simulated.why_unavailable()), reason=str(reason))

_ON_ANY_DEVICE = ["tests/gpu/test_levels.py", "tests/gpu/test_platforms.py", "-k", "not scaler"]
_CONTRACT = ["tests/test_contract.py", "tests/test_backward_work.py", "-k", "not two_ranks"]
SUITES = {
    "cuda": ["tests/gpu"],
    "cuda, contract": _CONTRACT,
    "mps": _ON_ANY_DEVICE,
    "xpu": _ON_ANY_DEVICE,
}


@pytest.mark.parametrize("name", SUITES)
def test_the_suite_passes(name):
    kind = name.partition(",")[0]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *SUITES[name]]
    place = {"cwd": Path(__file__).parents[1], "env": simulated.environment(kind)}
    done = subprocess.run(command, capture_output=True, text=True, **place)
    assert done.returncode == 0, done.stdout + done.stderr
