"""Finds the other ranks, through DDP or FSDP2, and checks that all were set up alike."""

import contextlib
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from sooner._torch_private import active_ddp, compiled_module, is_joining
from sooner.distributed.collectives import Collectives, gathered, is_distributed, subgroup
from sooner.errors import ConfigError
from sooner.shards import is_shard

Value = TypeVar("Value")


def collectives_of(model: Any) -> Collectives | None:
    """The workers that train `model` together, if it is wrapped in DDP or sharded."""
    if not is_distributed() or not isinstance(model, nn.Module):
        return None
    if isinstance(model, DistributedDataParallel):
        return Collectives(model.process_group, model.device)
    if (inner := compiled_module(model)) is not None:
        return collectives_of(inner)
    shard: Any = next(filter(is_shard, model.parameters()), None)
    if shard is None:
        return None
    mesh = shard.device_mesh
    ranks = sorted(mesh.mesh.flatten().tolist())
    group = mesh.get_group() if mesh.ndim == 1 else subgroup(dist.group.WORLD, ranks)
    return Collectives(group, torch.device(mesh.device_type))


@contextlib.contextmanager
def announcing_errors(model: Any) -> Iterator[None]:
    """An error in this block reaches the workers that wait for this one in `require_same`."""
    try:
        yield
    except Exception as error:
        if (collectives := collectives_of(model)) is not None:
            with contextlib.suppress(RuntimeError):  # the others may be gone already
                collectives.gather(str(error))
        raise


class Ranks:
    """The processes that train one model together. A single process is its only rank."""

    def __init__(self) -> None:
        # The wrapper that the user handed over, and the latest one that called the model.
        self.attached: DistributedDataParallel | None = None
        self.ddp: DistributedDataParallel | None = None
        self.collectives: Collectives | None = None
        self._has_joined = False

    @property
    def share_this_pass(self) -> bool:
        """False when a rank calls the bare model, which it may do on its own."""
        return self.collectives is not None and (
            self.ddp is None or self.attached is not None or active_ddp() is not None
        )

    @property
    def bypasses_wrapper(self) -> bool:
        return self.ddp is not None and active_ddp() is None

    @property
    def in_lockstep(self) -> bool:
        """Whether other ranks make the same updates. After a `Join` block their counts differ."""
        self._has_joined |= self.ddp is not None and is_joining(self.ddp)
        return self.collectives is not None and not self._has_joined

    def broadcast(self, value: Value) -> Value:
        """Rank 0's `value`, inside a pass. Every rank must call this at the same point."""
        return self.broadcast_between_passes(value) if self._can_talk() else value

    def gather(self, value: Value) -> list[Value]:
        """Every rank's `value`, inside a pass."""
        return gathered(self.collectives if self._can_talk() else None, value)

    def broadcast_between_passes(self, value: Value) -> Value:
        return value if self.collectives is None else self.collectives.broadcast_object(value)

    def _can_talk(self) -> bool:
        return self.share_this_pass and self.in_lockstep


def require_same(messages: list[Any]) -> None:
    for rank, message in enumerate(messages):
        if isinstance(message, str):
            error = ConfigError(message)
            error.add_note(f"This happened on rank {rank}.")
            raise error
    first = messages[0]
    for rank, other in enumerate(messages):
        for key in {**first, **other}:
            if first.get(key) != other.get(key):
                raise ConfigError(
                    f"The workers have different configs: {key} is {first.get(key)!r:.200} on rank "
                    f"0 and {other.get(key)!r:.200} on rank {rank}. Call boost with the same "
                    "arguments on every rank."
                )
