"""Looks through the wrappers that it knows, and refuses the kinds of model that it cannot drive."""

import sys

from torch import nn
from torch.jit import ScriptModule
from torch.nn.parallel import DistributedDataParallel

from sooner._torch_private import compiled_module
from sooner.errors import ConfigError
from sooner.runtime.run_state import RunState
from sooner.shards import sharded_modules


def unwrapped(model: nn.Module) -> tuple[nn.Module, DistributedDataParallel | None, bool]:
    """The bare model, the DDP wrapper around it, and whether it is compiled."""
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"Expected a torch.nn.Module, got {type(model).__name__}. "
            "The order is boost(model, optimizer)."
        )
    if isinstance(model, DistributedDataParallel):
        bare, _, is_compiled = unwrapped(model.module)
        return bare, model, is_compiled
    if (inner := compiled_module(model)) is not None:
        return *unwrapped(inner)[:2], True
    if isinstance(model, nn.DataParallel) and len(model.device_ids) <= 1:
        return unwrapped(model.module)  # it only passes calls on
    _refuse_unsupported(model)
    return model, None, False


def _refuse_unsupported(model: nn.Module) -> None:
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


def refuse_late_sharding(run_state: RunState) -> None:
    if not run_state.is_sharded and sharded_modules(run_state.network):
        raise ConfigError(
            "The model was sharded after boost, so the optimizer holds parameters that it no "
            "longer has. Call fully_shard, then build the optimizer, then call boost."
        )
