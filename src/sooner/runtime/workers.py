"""Finds the other workers, through DDP or FSDP2, and checks that all were set up alike."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from sooner._torch_private import active_ddp, compiled_module
from sooner.distributed.collectives import Collectives, is_distributed, subgroup
from sooner.errors import ConfigError
from sooner.runtime.method import Stage
from sooner.shards import is_shard

if TYPE_CHECKING:
    from sooner.runtime.core import Runtime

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
    """An error in this block reaches the workers that wait for this one in `Workers.meet`."""
    try:
        yield
    except Exception as error:
        if (collectives := collectives_of(model)) is not None:
            with contextlib.suppress(RuntimeError):  # the others may be gone already
                collectives.gather(str(error))
        raise


class Workers:
    def __init__(self, engine: Runtime) -> None:
        self._engine = engine
        # The wrapper that the user handed over, and the latest one that called the model.
        self.attached: DistributedDataParallel | None = None
        self.ddp: DistributedDataParallel | None = None
        self.collectives: Collectives | None = None

    def meet_at_set_up(self) -> None:
        """For a model that came wrapped or sharded. On an error, the run is taken down."""
        try:
            self.meet(self.attached or self._engine.model)
        except BaseException:
            self._engine.cleanup.close()
            raise

    def notice_wrapper(self) -> None:
        """Called in each training pass."""
        if (running := active_ddp()) is not None:
            self.meet(running)

    def meet(self, model: nn.Module | None) -> None:
        if model is self.ddp or (collectives := collectives_of(model)) is None:
            return
        self.join(collectives)
        if isinstance(model, DistributedDataParallel):
            self.ddp = model
            self._engine.exchange.connect(model, collectives)
        self._engine.passes.decide_anew()

    def join(self, collectives: Collectives) -> None:
        _require_same(collectives.gather(self._settings()))
        for method in self._engine.methods:
            method.meet_workers(collectives)
        self.collectives = collectives

    def _settings(self) -> dict[str, Any]:
        engine = self._engine
        settings: dict[str, Any] = {
            "the list of methods": [method.name for method in engine.methods],
            "gradient_split_groups": engine.exchange.bucket_starts,
        }
        for method in engine.methods:
            settings |= {f"{method.name}'s {k}": v for k, v in method.shared_settings().items()}
        if any(m.follows_budget or m.freezes or m.stage == Stage.UPDATE for m in engine.methods):
            budget = engine.budget
            settings |= {"total_steps": budget.total_steps, "total_seconds": budget.total_seconds}
        return settings

    @property
    def share_this_pass(self) -> bool:
        """False when a worker calls the bare model, which it may do on its own."""
        return self.collectives is not None and (
            self.ddp is None or self.attached is not None or active_ddp() is not None
        )

    def agree(self, value: Value) -> Value:
        """Rank 0's `value`, inside a pass. Every worker must call this at the same point."""
        return self.agree_between_passes(value) if self.share_this_pass else value

    def agree_between_passes(self, value: Value) -> Value:
        return value if self.collectives is None else self.collectives.broadcast_object(value)


def _require_same(messages: list[Any]) -> None:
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
