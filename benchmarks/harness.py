"""Separate processes for the arms, and a results file that lets a run resume."""

import json
import multiprocessing
import platform
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from sooner._system import write_whole
from sooner._versions import cpu_name
from sooner.hardware.devices import has_native_bfloat16


@dataclass(frozen=True)
class Options:
    quick: bool
    compile: bool
    device: str
    # The images, decoded once and saved as tensors for the arms' processes.
    images: Path
    # For whole runs. A rate replaces the search for one.
    seeds: tuple[int, ...] = (0,)
    arms: tuple[str, ...] = ()
    rate: float | None = None
    # For the headline. An arm's length replaces the search for one.
    tasks: tuple[str, ...] = ()
    lengths: tuple[tuple[str, int], ...] = ()
    fashion: Path | None = None
    searches_expert: bool = True


def new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    with new_process() as process:
        return process.submit(function, *args).result()


def clock(device: str) -> float:
    if device != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()


def peak_mebibytes(device: str) -> float:
    if device != "cpu":
        return torch.cuda.max_memory_allocated() / 2**20
    if platform.system() != "Linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    # On Linux, getrusage would count the peak of the parent that this process was forked from.
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 2**10


def reset_peak() -> float:
    """On Linux: makes the present resident size the peak, and returns it."""
    Path("/proc/self/clear_refs").write_text("5")
    return peak_mebibytes("cpu")


def describe_machine(device: str) -> dict[str, Any]:
    on_cpu = device == "cpu"
    return {
        "processor": cpu_name() if on_cpu else torch.cuda.get_device_name(),
        "native_bfloat16": has_native_bfloat16(torch.device(device)),
        "instruction_set": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
    }


class Results:
    """Saves each measurement as it comes, and does not repeat those that it has."""

    def __init__(self, path: Path, setting: dict[str, Any]) -> None:
        self.path, self.setting = path, setting
        self.measurements: dict[str, Any] = {}
        if path.exists():
            saved = json.loads(path.read_text())
            if saved.get("version") != 1 or saved.get("setting") != setting:
                raise SystemExit(
                    f"{path} was measured on {saved.get('setting')}, not {setting}. "
                    "Pass another --out, or delete the file."
                )
            self.measurements = saved["measurements"]

    def measure(self, key: str, function: Callable[..., Any], *args: Any) -> Any:
        if key not in self.measurements:
            print(f"measuring {key}", flush=True)
            self.measurements[key] = function(*args)
            self._save()
        return self.measurements[key]

    def _save(self) -> None:
        content = {"version": 1, "setting": self.setting, "measurements": self.measurements}
        self.path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(self.path, json.dumps(content, indent=1))


def table(headings: list[str], rows: list[list[Any]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
