"""Ties a job, its boosted run and its shards to the present process group."""

from torch import nn

from sooner._torch_private import reconnect_fsdp, release_fsdp_groups
from sooner.distributed.collectives import Collectives, gathered
from sooner.errors import ConfigError
from sooner.ft.cluster import Cluster
from sooner.runtime.core import Runtime
from sooner.shards import shard_index, sharded_modules


class Connection:
    def __init__(self, cluster: Cluster, model: nn.Module, runtime: Runtime | None) -> None:
        self._cluster, self._model, self._runtime = cluster, model, runtime
        self._sharded, self._has_groups = sharded_modules(model), True
        self.is_open = False
        # All workers, and those whose gradients the job averages.
        self.collectives: Collectives | None = None
        self.averagers: Collectives | None = None
        # For each rank, which state it holds. Ranks with the same number are replicas.
        self.parts = [0] * cluster.size
        # Whether the model and its methods can go on in these processes with another world size.
        self.can_resize = False

    @property
    def replicas(self) -> int:
        return self.parts.count(self.parts[self._cluster.rank])

    @property
    def update_has_collectives(self) -> bool:
        runtime = self._runtime
        if self.collectives is None or runtime is None:
            return bool(self._sharded)
        by_method = any(
            part and part.update_has_collectives for part in (*runtime.methods, runtime.tuner)
        )
        return len(set(self.parts)) > 1 or runtime.budget.total_seconds is not None or by_method

    def open(self, signature: str) -> None:
        """Makes the same collective calls that a replacement makes in `main` and here."""
        collectives, runtime, cluster = self._cluster.collectives(), self._runtime, self._cluster
        if self._sharded and not self._has_groups:
            reconnect_fsdp(self._sharded)
            self._has_groups = True
        self.collectives = collectives
        if runtime is not None and collectives is not None:
            # On a sharded model, `boost` has met the others already.
            if runtime.ranks.collectives is None:
                runtime.join(collectives)
            runtime.ranks.collectives = collectives
        node_size = (runtime and runtime.pipeline.node_size) or cluster.size
        part = shard_index(self._model) if self._sharded else cluster.rank // node_size
        parts, signatures = zip(*gathered(collectives, (part, signature)), strict=True)
        if len(set(signatures)) > 1:
            raise ConfigError(
                "The ranks have built different models, optimizers or state objects. Build the "
                "same on every rank."
            )
        self.parts = list(parts)
        self.can_resize = not self._sharded and not (runtime and runtime.pipeline.node_size)
        if collectives is not None and not self._sharded and node_size > 1:
            self.averagers = collectives.node(node_size)
        if self._sharded and self.replicas == 1 < cluster.size:
            cluster.can_regroup = cluster.health.is_replaceable = False
        self.is_open = True

    def close(self) -> None:
        """Lets go of every group: its sockets close, and so end the waits of its other members."""
        self.collectives, self.averagers, self.is_open = None, None, False
        if self._runtime is not None:
            self._runtime.ranks.collectives = None
        if self._sharded and self._has_groups:
            release_fsdp_groups(self._sharded)
            self._has_groups = False

    def restart_methods(self) -> None:
        """A rank that has just loaded a state prepares again, with collectives. So all must."""
        if (runtime := self._runtime) is not None:
            runtime.restart()
