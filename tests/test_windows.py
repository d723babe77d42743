"""What `sooner run` does where a process cannot be replaced."""

import subprocess
import sys

import pytest

AS_ON_WINDOWS = """
import sys, types
from sooner.cli import main, run
run.sys = types.SimpleNamespace(**vars(sys) | {"platform": "win32"})
sys.exit(main(["run", "train.py"]))
"""
SAVES_SLOWLY = """
import os, signal, time
try:
    os.killpg(0, signal.SIGINT)
    time.sleep(60)
except KeyboardInterrupt:
    time.sleep(0.6)
    print("saved")
"""


@pytest.mark.skipif(sys.platform == "win32", reason="a process group stands for the console")
def test_ctrl_c_leaves_the_script_time_to_save(tmp_path):
    (tmp_path / "train.py").write_text(SAVES_SLOWLY)
    handles = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    command = [sys.executable, "-c", handles + AS_ON_WINDOWS]
    options = {"cwd": tmp_path, "start_new_session": True, "capture_output": True, "text": True}
    done = subprocess.run(command, **options)
    assert (done.returncode, done.stdout) == (0, "saved\n")
