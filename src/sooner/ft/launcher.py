"""Runs the user's `main` under a keeper, inside a process group that can be formed anew."""

import functools
import importlib
import os
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from sooner.distributed.collectives import is_distributed
from sooner.errors import ConfigError, ConfigTypeError, real_number
from sooner.ft import cluster
from sooner.ft.keeper import Keeper
from sooner.ft.membership import Membership
from sooner.ft.vitals import Vitals

_LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def launch(
    main: Callable[[], Any],
    *,
    backend: str | None = None,
    heartbeat_timeout: float = 60.0,
    step_timeout: float = 1800.0,
    timeout: float = 600.0,
) -> None:
    """Set up the process group and call `main`, in a process that is replaced if it fails.

    A replacement calls `main` again, so build everything there. Without torchrun, `main` simply
    runs. If it fails for good, this raises `SystemExit`.

    Args:
        main: Builds the model and a `Job`, and trains.
        backend: By default gloo, with NCCL for CUDA tensors.
        heartbeat_timeout: Seconds after which a trainer whose threads stand still is replaced.
        step_timeout: Seconds that a step, and your code up to the next one, may take.
        timeout: Seconds that a collective may take, and that ranks wait for each other.
    """
    if not callable(main):
        raise ConfigTypeError(
            f"launch takes the function to run, got {main!r}. Write launch(main)."
        )
    heartbeat_timeout = real_number("heartbeat_timeout", heartbeat_timeout)
    step_timeout, timeout = (
        real_number("step_timeout", step_timeout),
        real_number("timeout", timeout),
    )
    if is_distributed():
        raise ConfigError("launch sets up the process group. Remove your init_process_group.")
    if not all(name in os.environ for name in _LAUNCHER_VARIABLES):
        return _run(main)
    if not hasattr(os, "fork"):
        raise ConfigError("launch needs fork. On this system, use a Job without it.")
    if torch.cuda.is_initialized():
        raise ConfigError("CUDA was used before launch, which must fork. Move that code into main.")
    # The first optimizer imports it, which would be most of a replacement's start.
    importlib.import_module("torch._dynamo")
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    connect = functools.partial(TCPStore, os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    # Where torchrun does not share its own store, torch's rule is that rank 0 holds one.
    server = None
    if rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        server = connect(is_master=True, wait_for_workers=False)

    def train(vitals: Vitals) -> None:
        if has_cuda := torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
        cluster.current = membership = Membership(
            functools.partial(connect, timeout=timedelta(seconds=timeout)),
            *(rank, size, backend or ("cpu:gloo,cuda:nccl" if has_cuda else "gloo"), vitals),
            timeout=timeout,
            # By then a keeper would have replaced it, so the whole host must be gone.
            silence_limit=2 * heartbeat_timeout + 3,
        )
        membership.form()
        _run(main)

    status = Keeper(heartbeat_timeout, step_timeout).run(train)
    del server
    if status:
        raise SystemExit(status)


def _run(main: Callable[[], Any]) -> None:
    summaries: list[Callable[[], str]] = []
    cluster.summaries = summaries
    try:
        main()
    finally:
        cluster.summaries = None
        for summary in summaries:
            print(summary(), file=sys.stderr)
