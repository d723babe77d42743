"""Runs a function on several gloo workers of this machine, over loopback."""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.harness import in_new_process


def on_ranks(count: int, function: Callable[..., Any], *arguments: Any) -> list[Any]:
    """Each worker's result. Each has one thread."""
    return in_new_process(_launch, count, function, arguments)


def timed(action: Callable[[], Any]) -> float:
    """Seconds until the last worker is done."""
    dist.barrier()
    start = time.perf_counter()
    action()
    dist.barrier()
    return time.perf_counter() - start


def _launch(count: int, function: Callable[..., Any], arguments: tuple[Any, ...]) -> list[Any]:
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_work, (count, folder, function, arguments), count)
        return [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(count)]


def _work(
    rank: int, count: int, folder: str, function: Callable[..., Any], arguments: tuple[Any, ...]
) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=count, rank=rank)
    Path(folder, f"{rank}.json").write_text(json.dumps(function(*arguments)))
    dist.barrier()
    dist.destroy_process_group()
