"""Ties a job, its boosted run and its shards to the present process group."""

from torch import nn

from sooner._torch_private import reconnect_fsdp, release_fsdp_groups
from sooner.engine.core import Engine
from sooner.engine.team import Team, gathered
from sooner.errors import ConfigError
from sooner.ft.cluster import Cluster
from sooner.shards import shard_index, sharded_modules


class Connection:
    def __init__(self, cluster: Cluster, model: nn.Module, engine: Engine | None) -> None:
        self._cluster, self._model, self._engine = cluster, model, engine
        self._sharded, self._has_groups = sharded_modules(model), True
        self.is_open = False
        # All workers, and those whose gradients the job averages.
        self.team: Team | None = None
        self.averagers: Team | None = None
        # For each rank, which state it holds. Ranks with the same number are replicas.
        self.parts = [0] * cluster.size

    @property
    def replicas(self) -> int:
        return self.parts.count(self.parts[self._cluster.rank])

    @property
    def update_has_collectives(self) -> bool:
        engine = self._engine
        if self.team is None or engine is None:
            return bool(self._sharded)
        return len(set(self.parts)) > 1 or engine.budget.total_seconds is not None

    def open(self, signature: str) -> None:
        """Makes the same collective calls that a replacement makes in `main` and here."""
        team, engine, cluster = self._cluster.team(), self._engine, self._cluster
        if self._sharded and not self._has_groups:
            reconnect_fsdp(self._sharded)
            self._has_groups = True
        self.team = team
        if engine is not None and team is not None:
            # On a sharded model, `boost` has met the others already.
            if engine.workers.team is None:
                engine.workers.join(team)
            engine.workers.team = team
        node_size = (engine and engine.exchange.node_size) or cluster.size
        part = shard_index(self._model) if self._sharded else cluster.rank // node_size
        parts, signatures = zip(*gathered(team, (part, signature)), strict=True)
        if len(set(signatures)) > 1:
            raise ConfigError(
                "The ranks have built different models, optimizers or state objects. Build the "
                "same on every rank."
            )
        self.parts = list(parts)
        if team is not None and not self._sharded and node_size > 1:
            self.averagers = team.node(node_size)
        if self._sharded and self.replicas == 1 < cluster.size:
            cluster.can_regroup = cluster.vitals.is_replaceable = False
        self.is_open = True

    def close(self) -> None:
        """Lets go of every group: its sockets close, and so end the waits of its other members."""
        self.team, self.averagers, self.is_open = None, None, False
        if self._engine is not None:
            self._engine.workers.team = None
        if self._sharded and self._has_groups:
            release_fsdp_groups(self._sharded)
            self._has_groups = False

    def restart_methods(self) -> None:
        """A rank that has just loaded a state prepares again, with collectives. So all must."""
        if (engine := self._engine) is not None:
            engine.budget.restart(engine.updates, engine.budget.seconds)
            engine.passes.restart(trains_in_eval=engine.passes.trains_in_eval)
