"""One whole run of a command, timed from outside. A boosted one starts from empty caches."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

_SITE = Path(__file__).parent / "site"


def whole_run(
    words: Sequence[str],
    folder: Path,
    seed: int,
    *,
    boosted: bool,
    core: int,
    variables: Mapping[str, str] | None = None,
) -> tuple[dict[str, Any], str]:
    """Returns its figures and its output. `words` are what would follow `sooner run`."""
    with tempfile.TemporaryDirectory() as caches:
        path = os.pathsep.join(filter(None, (str(_SITE), os.environ.get("PYTHONPATH"))))
        environment = {**os.environ, **(variables or {}), "PYTHONPATH": path}
        environment |= {"SOONER_CACHE_DIR": caches, "TORCHINDUCTOR_CACHE_DIR": caches}
        environment |= {"BENCHMARK_SEED": str(seed), "OMP_NUM_THREADS": "1"}
        record, python = Path(caches, "run.json"), [sys.executable]
        if boosted:
            start_words = [*python, "-m", "sooner", "run", "--json", str(record)]
        elif words[0].endswith(".ipynb"):
            start_words = [*python, "-m", "IPython", "--"]
        else:
            start_words = python * words[0].endswith(".py")
        start = time.perf_counter()
        with subprocess.Popen(
            ["taskset", "--cpu-list", str(core), *start_words, *words],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        ) as process:
            assert process.stdout is not None
            output = process.stdout.read().decode(errors="replace")
            _, status, usage = os.wait4(process.pid, 0)
        figures = {
            "seconds": time.perf_counter() - start,
            "cpu_seconds": usage.ru_utime + usage.ru_stime,
            "peak_mebibytes": usage.ru_maxrss / 1024,
        }
        if status:
            raise RuntimeError(f"{' '.join(words)} failed:\n{output[-3000:]}")
        if boosted:
            stored = json.loads(record.read_bytes())
            figures |= {key: stored[key] for key in ("updates", "gain", "script_gain")}
            figures["applied"] = sorted({m for n in stored["networks"] for m in n["applied"]})
    return figures, output


def side_by_side(run: Callable[[bool, int], dict[str, Any]], seed: int) -> dict[str, Any]:
    """`run(boosted, core)` for both arms at once, so that the machine's drift hits them alike."""
    with ThreadPoolExecutor(2) as pool:
        plain, boosted = pool.map(run, (False, True), (seed % 2, 1 - seed % 2))
    return {"plain": plain, "boosted": boosted}
