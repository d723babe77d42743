"""Refuses, by name, the kinds of model that the engine cannot drive."""

import sys

from torch import nn
from torch.jit import ScriptModule

from sooner.errors import ConfigError
from sooner.shards import sharded_modules


def refuse_unsupported(model: nn.Module) -> None:
    if isinstance(model, nn.DataParallel | ScriptModule):
        raise ConfigError(
            f"A {type(model).__name__} cannot be boosted. Pass the plain module; "
            "for several GPUs, wrap it in DistributedDataParallel."
        )
    if type(model).__module__.startswith("deepspeed"):
        raise ConfigError(
            "DeepSpeed takes over the optimizer, so it cannot be boosted. Use DDP or FSDP2."
        )
    fsdp = sys.modules.get("torch.distributed.fsdp")  # nothing is sharded unless it was imported
    if fsdp and any(isinstance(m, fsdp.FullyShardedDataParallel) for m in model.modules()):
        raise NotImplementedError(
            "FSDP1 (FullyShardedDataParallel) is not supported. Use FSDP2's fully_shard."
        )


def refuse_late_sharding(model: nn.Module) -> None:
    if sharded_modules(model):
        raise ConfigError(
            "The model was sharded after boost, so the optimizer holds parameters that it no "
            "longer has. Call fully_shard, then build the optimizer, then call boost."
        )
