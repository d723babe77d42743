"""Runs the user's `main` under a keeper, inside a process group that can be formed anew."""

import functools
import gc
import importlib
import os
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch.distributed import PrefixStore, Store, TCPStore  # type: ignore[attr-defined]

from sooner._torch_private import fork_has_broken_cuda
from sooner.distributed.collectives import is_distributed
from sooner.errors import ConfigError, ConfigTypeError, real_number
from sooner.ft import cluster
from sooner.ft.cluster import Cluster, Unrecoverable, is_communication_error, is_device_error
from sooner.ft.health import Health
from sooner.ft.launching.elastic import ElasticMembership
from sooner.ft.launching.keeper import Keeper
from sooner.ft.launching.membership import Membership
from sooner.ft.launching.roster import Member
from sooner.ft.loop.supervisor import Supervisor

_LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_CUDA_CAME_FIRST = (
    "CUDA was used before launch, which must fork. Even torch.cuda.is_available() does that, "
    "unless PYTORCH_NVML_BASED_CUDA_CHECK=1 is set. Move that code or import into main."
)


def launch(
    main: Callable[[], Any],
    *,
    backend: str | None = None,
    heartbeat_timeout: float = 60.0,
    step_timeout: float = 1800.0,
    timeout: float = 600.0,
    node_timeout: float = 2.0,
) -> None:
    """Set up the process group and call `main`, in a process that is replaced if it fails.

    A recovery may call `main` again, so build everything there. Without torchrun, `main` simply
    runs. If it fails for good, this raises `SystemExit`.

    Args:
        main: Builds the model and a `Job`, and trains.
        backend: By default gloo, with NCCL for CUDA tensors.
        heartbeat_timeout: Seconds after which a trainer whose threads stand still is replaced.
        step_timeout: Seconds that a step, and your code up to the next one, may take.
        timeout: Seconds that a collective may take, and that ranks wait for each other.
        node_timeout: Under `--nnodes MIN:MAX`, the seconds of silence after which the job goes on
            without a node.
    """
    if not callable(main):
        raise ConfigTypeError(
            f"launch takes the function to run, got {main!r}. Write launch(main)."
        )
    heartbeat_timeout = real_number("heartbeat_timeout", heartbeat_timeout)
    step_timeout = real_number("step_timeout", step_timeout)
    timeout = real_number("timeout", timeout)
    node_timeout = real_number("node_timeout", node_timeout)
    if is_distributed():
        raise ConfigError("launch sets up the process group. Remove your init_process_group.")
    if not all(name in os.environ for name in _LAUNCHER_VARIABLES):
        return _run(main, None)
    if not hasattr(os, "fork"):
        raise ConfigError("launch needs fork. On this system, use a Job without it.")
    if torch.cuda.is_initialized():
        raise ConfigError(_CUDA_CAME_FIRST)
    # torchrun turns this on, and NCCL's watchdog would then end the survivors of a failure.
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    # These import torchrun, which a script without it should not wait for.
    from sooner.ft.launching.rendezvous import elastic_agent, is_running
    from sooner.ft.launching.resident import StandIn

    def keep(join: Callable[..., Membership], is_abandoned: Callable[[], bool]) -> int:
        # By the silence limit a keeper would have replaced a trainer, so its host must be gone.
        join = functools.partial(join, timeout=timeout, silence_limit=2 * heartbeat_timeout + 3)
        keeper = Keeper(heartbeat_timeout, step_timeout, is_abandoned)
        return keeper.run(functools.partial(_train, main, backend, join))

    if (agent := elastic_agent()) is None:
        _import_for_trainers()
        status = _keep_in_place(keep, timeout)
    else:
        stand_in = StandIn(agent, timeout, node_timeout)
        if not stand_in.has_keeper:
            _import_for_trainers()

        def keep_member(member: Member) -> int:
            terms = (stand_in.connect, member, agent.min_nodes, node_timeout)
            # torchrun is the parent of the stand-in, not of the keeper.
            return keep(
                functools.partial(ElasticMembership, *terms), lambda: not is_running(agent.pid)
            )

        status = stand_in.run(keep_member)
    if status:
        raise SystemExit(status)


def _import_for_trainers() -> None:
    """The first optimizer imports this, which would be most of a replacement's start."""
    importlib.import_module("torch._dynamo")


def _keep_in_place(keep: Callable[..., int], timeout: float) -> int:
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    # Where torchrun does not share its own store, torch's rule is that rank 0 holds one.
    server = None
    if os.environ["RANK"] == "0" and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        server = TCPStore(*address, is_master=True, wait_for_workers=False)

    def connect() -> Store:
        return PrefixStore("sooner", TCPStore(*address, timeout=timedelta(seconds=timeout)))

    parent, is_torchrun = os.getppid(), "TORCHELASTIC_RUN_ID" in os.environ
    status = keep(
        functools.partial(Membership, connect), lambda: is_torchrun and os.getppid() != parent
    )
    del server
    return status


def _train(
    main: Callable[[], Any], backend: str | None, join: Callable[..., Membership], health: Health
) -> None:
    if fork_has_broken_cuda():
        raise ConfigError(_CUDA_CAME_FIRST)
    if has_cuda := torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    backend = backend or ("cpu:gloo,cuda:nccl" if has_cuda else "gloo")
    cluster.current = membership = join(backend=backend, health=health)
    membership.form()
    try:
        _run(main, membership)
    finally:
        membership.depart()


def _run(main: Callable[[], Any], workers: Cluster | None) -> None:
    supervisors: list[Supervisor] = []
    cluster.supervisors = supervisors
    try:
        while _is_cut_short(main, workers, supervisors):
            supervisors[0].close_loop()
            supervisors.pop().hand_over()
            # The old model must leave the device before the new one is built.
            gc.collect()
    finally:
        cluster.supervisors = None
        for supervisor in supervisors:
            supervisor.close_loop()
            progress = supervisor.progress
            if progress.rank == 0 and progress.step is not None:
                print(progress.journal.summary(progress.step), file=sys.stderr)


def _is_cut_short(
    main: Callable[[], Any], workers: Cluster | None, supervisors: list[Supervisor]
) -> bool:
    """Whether `main` has ended because a peer failed in a collective outside a step."""
    try:
        main()
    except BaseException as error:
        if workers is not None and is_device_error(error):
            workers.retire(error)
        can_recover = workers is not None and workers.can_regroup and len(supervisors) == 1
        if not (can_recover and is_communication_error(error)) or isinstance(error, Unrecoverable):
            raise
        supervisors[0].note_cut(error)
        return True
    return False
