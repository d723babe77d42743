"""AdaSum (Maleki et al., arXiv 2006.02924): nodes step apart, then merge their weight changes."""

import itertools
import os
import socket
from collections.abc import Collection, Sequence
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from sooner.distributed.buckets import cut_into_buckets, pieces_of
from sooner.distributed.collectives import Collectives, is_distributed
from sooner.errors import ConfigError, warn, whole_number
from sooner.methods.mindspore.adasum.halving import HalvingPlan
from sooner.optim.optimizers import parameters_of, runs_line_search
from sooner.runtime.events import Update
from sooner.runtime.method import Method, Stage
from sooner.settings import (
    Count,
    Section,
)

# Large, since every bucket makes the workers wait for each other three times a level.
_BUCKET_BYTES = 1 << 28
_ALONE = "this is a single process, with no other node to merge with, so O2 runs as O1"


class AdaSumSection(Section):
    device_number: Count = 8


class AdaSum(Method):
    """Averages gradients within each node of `device_number` workers, and merges across nodes.

    By default a node is what the launcher started on one machine.
    """

    name = "adasum"
    stage = Stage.WORKERS
    levels, gives_way_to = ("O2",), ("dim_reduce",)
    section, has_switch = AdaSumSection, True
    saves_traffic = True
    fails_when_sharded = "each node must hold all weights. Use DistributedDataParallel"
    detail = "waits for the DDP wrapper"

    @classmethod
    def from_config(
        cls, config: Any, *, in_level: bool, switched_on: Collection[str]
    ) -> Self | None:
        is_given = "device_number" in config.common.model_fields_set
        size = config.common.device_number if is_given else None
        return cls(size) if cls.name in switched_on else None

    def __init__(self, device_number: int | None = None) -> None:
        if device_number is not None:
            device_number = whole_number("device_number", device_number, minimum=1)
        self.device_number = device_number

    def set_up(self) -> None:
        self._place: list[int] | None = None
        self._saved_place: list[int] | None = None
        # During an update: runs of weights, each with a flat copy of their old values.
        self._buckets: list[tuple[list[Tensor], Tensor]] = []
        self._buffers: dict[Any, Tensor] = {}
        self._plans: dict[tuple[int, ...], HalvingPlan] = {}
        self.node_size, self.detail = None, AdaSum.detail
        if runs_line_search(self.context.optimizer):
            raise ConfigError(
                'AdaSum cannot merge the steps of a line search. Use skip=["adasum"].'
            )
        if not is_distributed() or dist.get_world_size() == 1:
            self.stand_aside(_ALONE)
        elif self.device_number and self.context.ddp is None:
            _require_whole_nodes(dist.get_world_size(), self.device_number)

    def meet_workers(self, collectives: Collectives) -> None:
        if collectives.size == 1:
            return self.stand_aside(_ALONE)
        size = self.device_number or _launched_together(collectives)
        _require_whole_nodes(collectives.size, size)
        if size == collectives.size:
            return self.stand_aside(f"all {size} workers form one node, which is plain DDP")
        self.node_size, self._plans = size, {}
        self._place = [collectives.rank // size, collectives.size // size]
        self.report_applied(
            f"merges the changes of {collectives.size // size} nodes of {size} workers"
        )
        self._warn_of_foreign_state()

    def gradients_ready(self, update: Update) -> None:
        if self.applied is None:
            raise ConfigError(
                "AdaSum has not seen a DistributedDataParallel wrapper. Wrap the model after "
                "boost, and hand the wrapper over with run.attach(ddp)."
            )

    def before_update(self, update: Update, optimizer: Optimizer) -> None:
        if not self.applied:
            return
        frozen = set(self.context.frozen_parameters())
        trained = [
            _real(p) for p in parameters_of(optimizer) if p.requires_grad and p not in frozen
        ]
        self._buckets = []
        for index, weights in enumerate(cut_into_buckets(trained, most_bytes=_BUCKET_BYTES)):
            flat = self._buffer(index, weights[0], sum(weight.numel() for weight in weights))
            torch._foreach_copy_(pieces_of(flat, weights), weights)
            self._buckets.append((weights, flat))

    def _buffer(self, role: int | str, like: Tensor, length: int) -> Tensor:
        """Kept from one update to the next, since fresh memory costs more than the arithmetic."""
        key = (role, like.dtype, like.device)
        if key not in self._buffers or len(self._buffers[key]) < length:
            self._buffers.pop(key, None)
            self._buffers[key] = like.new_empty(length)
        return self._buffers[key][:length]

    def after_update(self) -> None:
        buckets, self._buckets = self._buckets, []
        for weights, flat in buckets:
            collectives, sizes = (
                self.context.collectives,
                tuple(weight.numel() for weight in weights),
            )
            assert collectives is not None
            assert self.node_size is not None
            if sizes not in self._plans:
                self._plans[sizes] = HalvingPlan(
                    collectives.rank, collectives.size, self.node_size, sizes
                )
            plan, pieces = self._plans[sizes], pieces_of(flat, weights)
            old = self._buffer("old", flat, len(plan.last_held))
            old.copy_(flat[plan.last_held.start : plan.last_held.stop])
            torch._foreach_sub_(pieces, weights)
            spare = self._buffer("spare", flat, len(flat) // (2 * self.node_size) + 1)
            merged = plan.reduce(collectives, flat, spare)
            # Each new weight is computed by one worker, so all get the same bits.
            torch.sub(old, merged, out=merged)
            plan.spread(collectives, flat)
            torch._foreach_copy_(weights, pieces)

    def state_dict(self) -> dict[str, Any]:
        return {"node": self._place}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved_place = state.get("node")
        self._warn_of_foreign_state()

    def _warn_of_foreign_state(self) -> None:
        if self._place and self._saved_place and self._place != self._saved_place:
            warn(
                "this optimizer state is that of node {} of {}, but this is node {} of {}. ".format(
                    *self._saved_place, *self._place
                )
                + "Under AdaSum each node has its own: to resume exactly, save one for each."
            )


def _real(parameter: Tensor) -> Tensor:
    weight = parameter.detach()
    return torch.view_as_real(weight) if weight.is_complex() else weight


def _launched_together(collectives: Collectives) -> int:
    places = collectives.gather((os.environ.get("LOCAL_WORLD_SIZE", ""), socket.gethostname()))
    sizes: Sequence[int]
    if all(size.isdigit() for size, _ in places):
        sizes = [int(size) for size, _ in places]
    else:
        sizes = [len(list(run)) for _, run in itertools.groupby(host for _, host in places)]
    if len(set(sizes)) > 1:
        raise ConfigError(
            f"The machines run different numbers of workers ({sorted(set(sizes))}). Set "
            "device_number to a number that divides them all."
        )
    return sizes[0]


def _require_whole_nodes(workers: int, device_number: int) -> None:
    if workers % device_number:
        raise ConfigError(
            f"The world size {workers} is no multiple of device_number {device_number}. Set "
            "device_number to the number of workers on each node."
        )
