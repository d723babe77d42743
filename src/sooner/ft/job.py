"""A training loop whose steps are transactions."""

import os
import signal
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from sooner.errors import ConfigError, ConfigTypeError, suggest, whole_number, writable_folder
from sooner.ft import cluster
from sooner.ft.batches import Batches
from sooner.ft.cluster import Cluster
from sooner.ft.commit import Committer
from sooner.ft.connection import Connection
from sooner.ft.journal import Journal
from sooner.ft.own_state import OwnState
from sooner.ft.progress import Progress
from sooner.ft.replica import Replica
from sooner.ft.step import Step
from sooner.ft.supervisor import Supervisor
from sooner.ft.update import Updater
from sooner.graph.randomness import is_generator
from sooner.optim.optimizers import require_optimizer

_NAN_POLICIES = ("stop", "skip")


class Job:
    """Trains `model` on all workers, and resumes by itself from a replica or from `dir`.

    Args:
        model: The plain or the sharded module, boosted or not. The job averages its gradients.
        optimizer: Its optimizer.
        loader: Any map-style `DataLoader`. The job cycles it, and calls `set_epoch`.
        state: What else must survive: objects with a `state_dict`, which all ranks share, such as a
            scheduler or a `GradScaler`; and random generators, which are each rank's own.
        dir: The folder for checkpoints and the event log.
        micro_batches: The batches of one step.
        every: Steps between periodic checkpoints.
        keep: How many checkpoints stay.
        on_nan: "stop" or "skip", for gradients that are not finite on the replay either.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        loader: DataLoader[Any],
        *,
        state: Mapping[str, Any] | None = None,
        dir: str | os.PathLike[str] | None = None,
        micro_batches: int = 1,
        every: int = 1000,
        keep: int = 2,
        on_nan: str = "stop",
    ) -> None:
        if not isinstance(model, nn.Module) or isinstance(model, DistributedDataParallel):
            raise ConfigTypeError(
                f"Job takes the plain model, got a {type(model).__name__}. It averages the "
                "gradients itself, so leave DDP out."
            )
        require_optimizer(optimizer)
        if not isinstance(state, Mapping | None):
            raise ConfigTypeError(
                f'state must be a dict, as in {{"sched": sched}}, got {state!r:.80}.'
            )
        if on_nan not in _NAN_POLICIES:
            raise ConfigError(f"Unknown on_nan {on_nan!r}. {suggest(on_nan, _NAN_POLICIES)}")
        micro_batches = whole_number("micro_batches", micro_batches, minimum=1)
        every, keep = whole_number("every", every, minimum=1), whole_number("keep", keep, minimum=1)
        self._cluster = cluster.current or Cluster()
        self.model, self.optimizer = model, optimizer
        self.rank, self.world_size = self._cluster.rank, self._cluster.size
        objects = {name: item for name, item in (state or {}).items() if not is_generator(item)}
        self._batches = Batches(loader, self.rank, micro_batches)
        updater = Updater(optimizer, objects.values(), micro_batches)
        own = OwnState(model, filter(is_generator, (state or {}).values()), self._batches)
        replica = Replica(model, optimizer, objects)
        folder = None if dir is None else writable_folder("dir", dir)
        self._journal = Journal(folder, self.rank)
        self._progress = Progress(replica, own, self._journal, self.rank)
        connection = Connection(self._cluster, model, updater.runtime)
        self._supervisor = Supervisor(self._cluster, connection, self._progress, folder, keep)
        self._committer = Committer(self._supervisor, updater, every, skips_nan=on_nan == "skip")
        self._supervisor.recover()
        if self.rank == 0 and cluster.summaries is not None:
            cluster.summaries.append(self.summary)

    @property
    def step(self) -> int:
        """How many steps are committed, counting from before a resume."""
        return self._progress.step or 0

    def summary(self) -> str:
        """What failed on which rank, how long each recovery took, and the share of useful time."""
        return self._journal.summary(self.step)

    def steps(self, total: int) -> Iterator[Step]:
        """The steps that are left until `total` are committed. One that fails comes again.

        After SIGTERM it ends the present step, saves a checkpoint and raises `SystemExit`.
        """
        return self._steps(whole_number("steps", total, minimum=0))

    def _steps(self, total: int) -> Iterator[Step]:
        progress, supervisor, vitals = self._progress, self._supervisor, self._cluster.vitals
        if not self.step:
            # The user may have set a seed since the job was built.
            progress.own_start = progress.own.capture()
        with ExitStack() as scope:
            scope.enter_context(self._cluster.noting_sigterm())
            scope.callback(self._leave_loop)
            vitals.is_stepping, vitals.is_replaceable = True, self._cluster.can_regroup
            while self.step < total or supervisor.is_broken or supervisor.ending:
                if self._committer.is_stopping:
                    supervisor.ending = "SIGTERM"
                if supervisor.is_broken:
                    supervisor.recover()
                elif self.step < total and supervisor.ending != "SIGTERM":
                    yield from self._hand_out_step()
                    supervisor.ending = "final" if self.step >= total else None
                else:
                    self._finish()

    def _hand_out_step(self) -> Iterator[Step]:
        progress, supervisor = self._progress, self._supervisor
        # Draws between two steps are taken back: a replacement could not repeat them.
        progress.own.generators.restore(progress.own_start["random"])
        self._cluster.vitals.progress += 1
        supervisor.step_began = time.monotonic()
        step = Step(self.step, self._batches, self._committer)
        yield step
        if step.committed is None:
            raise RuntimeError(
                f"Step {step.index} ended without step.commit(). Call it in every step."
            )
        if step.committed:
            began, supervisor.step_began = supervisor.step_began, time.monotonic()
            self._journal.tally["useful"] += supervisor.step_began - began

    def _finish(self) -> None:
        """The last update is checked too, and a worker that dies over the last save is replaced."""
        supervisor, journal = self._supervisor, self._journal
        if not supervisor.is_verified:
            return supervisor.recover()
        kind = supervisor.ending or "final"
        supervisor.save(kind)
        if kind == "SIGTERM" or supervisor.wait_for_all():
            supervisor.ending, count = None, journal.tally["recoveries"]
            journal.log_once(
                "end",
                step=self.step,
                kind=kind,
                recoveries=count,
                useful_share=journal.useful_share,
            )
        if kind == "SIGTERM":
            raise SystemExit(128 + signal.SIGTERM)

    def _leave_loop(self) -> None:
        self._cluster.vitals.is_stepping = self._cluster.vitals.is_replaceable = False
        self._supervisor.pause()
