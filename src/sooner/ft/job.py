"""A training loop whose steps are transactions."""

import os
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from sooner.errors import ConfigError, ConfigTypeError, suggest, whole_number, writable_folder
from sooner.ft import cluster as clusters
from sooner.ft.cluster import Cluster
from sooner.ft.data.batches import Batches
from sooner.ft.journal import Journal
from sooner.ft.loop.commit import Committer
from sooner.ft.loop.connection import Connection
from sooner.ft.loop.own_state import OwnState
from sooner.ft.loop.progress import Progress
from sooner.ft.loop.replica import Replica
from sooner.ft.loop.saver import Saver
from sooner.ft.loop.step import Step
from sooner.ft.loop.steps import Loop
from sooner.ft.loop.supervisor import Supervisor
from sooner.ft.loop.update import Updater
from sooner.optim.optimizers import require_optimizer
from sooner.profile.randomness import is_generator

_NAN_POLICIES = ("stop", "skip")
# `sooner run` leaves their models alone.
job_optimizers: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()


class Job:
    """Trains `model` on all workers, and resumes by itself from a replica or from `dir`.

    Args:
        model: The plain or the sharded module, boosted or not. The job averages its gradients.
        optimizer: Its optimizer.
        loader: Any `DataLoader`. The job cycles it, and calls `set_epoch`.
        state: What else must survive: objects with a `state_dict`, which all ranks share, such as a
            scheduler or a `GradScaler`; and random generators, which are each rank's own.
            The job keeps this dict as `job.state`, and sees what you put there later.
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
        self._cluster = cluster = clusters.current or Cluster()
        self.model, self.optimizer = model, optimizer
        job_optimizers.add(optimizer)
        replica = Replica(model, optimizer, {} if state is None else state)
        self.state: dict[str, Any] = replica.setup.state
        syncs = any(isinstance(module, nn.SyncBatchNorm) for module in model.modules())
        self._batches = Batches(
            loader, self.rank, self.world_size, micro_batches, is_even=syncs or replica.is_sharded
        )
        updater = Updater(optimizer, self.state.values())
        own = OwnState(model, filter(is_generator, self.state.values()), self._batches)
        folder = None if dir is None else writable_folder("dir", dir)
        self._journal = Journal(folder, self.rank)
        self._progress = progress = Progress(replica, own, self._journal, cluster)
        connection, saver = (
            Connection(cluster, model, updater.runtime),
            Saver(progress, folder, keep),
        )
        self._supervisor = Supervisor(cluster, connection, progress, saver)
        committer = Committer(self._supervisor, updater, every, skips_nan=on_nan == "skip")
        self._loop = Loop(self._supervisor, committer)
        if clusters.supervisors is not None:
            clusters.supervisors.append(self._supervisor)
        self._supervisor.recover()

    @property
    def rank(self) -> int:
        """This worker's. It can change when a node leaves or joins, as `world_size` does."""
        return self._cluster.rank

    @property
    def world_size(self) -> int:
        return self._cluster.size

    @property
    def step(self) -> int:
        """How many steps are committed, counting from before a resume."""
        return self._loop.committed

    def summary(self) -> str:
        """What failed on which rank, how long each recovery took, and the share of useful time."""
        return self._journal.summary(self.step)

    def steps(self, total: int) -> Iterator[Step]:
        """The steps that are left until `total` are committed. One that fails comes again.

        However the loop is left, the last committed step is saved. After SIGTERM it raises
        `SystemExit`, and after Ctrl-C `KeyboardInterrupt`.
        """
        return self._loop.steps(whole_number("steps", total, minimum=0))
