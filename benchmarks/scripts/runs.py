"""One whole run of a script, timed from outside."""

import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

_SITE = Path(__file__).parent / "site"


def whole_run(
    words: Sequence[str],
    folder: Path,
    *,
    boosted: bool,
    core: int | None = None,
    path: Sequence[Path] = (),
    variables: dict[str, str] | None = None,
) -> tuple[dict[str, Any], str]:
    """Its figures and its output."""
    folder.mkdir(parents=True, exist_ok=True)
    search = [_SITE, *path, *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    environment = {**os.environ, **(variables or {}), "STEP_TIMES": str(folder / "steps.json")}
    environment["PYTHONPATH"] = os.pathsep.join(str(entry) for entry in search if entry)
    command = [sys.executable, *["-m", "sooner", "run"] * boosted, *words]
    if core is not None:
        command = ["taskset", "--cpu-list", str(core), *command]
        environment["OMP_NUM_THREADS"] = "1"
    start = time.time()
    with subprocess.Popen(
        command, cwd=folder, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as process:
        assert process.stdout is not None
        output = process.stdout.read().decode(errors="replace")
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.time() - start
    (folder / "output.txt").write_text(output, "utf-8")
    if status:
        raise RuntimeError(f"{' '.join(words)} failed:\n{output[-3000:]}")
    steps = json.loads((folder / "steps.json").read_text())
    later = steps[len(steps) // 2 :]
    return {
        "seconds": seconds,
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "until_first_update": steps[0] - start,
        "updates": len(steps),
        # The mean of the second half, by when autotuning has usually settled.
        "update_seconds": (later[-1] - later[0]) / (len(later) - 1),
        "stated_gains": [
            float(gain or 1) for gain in re.findall(r"Gain: (?:([0-9.]+)×|none)", output)
        ],
        "applied": list(dict.fromkeys(re.findall(r"(?m)^ +applied +(\S+)", output))),
    }, output
