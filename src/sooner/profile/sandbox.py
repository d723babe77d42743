"""Runs a model, backward pass included, and leaves no trace of it."""

import contextlib
import copy
import functools
import inspect
import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from sooner._torch_private import hooks_without_fsdp, local_batch_norm
from sooner.profile.pytree import leaves, map_tensors, tensors_in
from sooner.profile.randomness import seeded
from sooner.profile.snapshot import Attributes
from sooner.shards import can_gather, is_shard, whole

Result = TypeVar("Result")


@dataclass(frozen=True)
class Inputs:
    """The arguments of one forward pass."""

    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)

    @property
    def tensors(self) -> list[Tensor]:
        return tensors_in((self.args, self.kwargs))

    def copy(self) -> "Inputs":
        """Inputs that a forward pass may overwrite and a backward pass stops at."""
        both = (self.args, self.kwargs)
        copies: dict[int, Any] = {
            id(leaf): _detached(leaf).clone() if isinstance(leaf, Tensor) else leaf
            for leaf in leaves(both)
            if isinstance(leaf, Tensor | nn.Module) or inspect.isroutine(leaf)
        }
        try:
            # Deep, for batches that are objects of their own, such as graphs and caches.
            return Inputs(*copy.deepcopy(both, dict(copies)))
        except Exception:
            return Inputs(*map_tensors(lambda tensor: copies[id(tensor)], both))


def _detached(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)


def device_of(model: nn.Module) -> torch.device:
    return next((parameter.device for parameter in model.parameters()), torch.device("cpu"))


def run_sandboxed(
    model: nn.Module,
    action: Callable[[], Result],
    *,
    weights: Callable[[str, Tensor], Tensor] = lambda name, weight: weight,
) -> Result:
    """Call `action` while `model` holds stand-ins for its parameters and copies of its buffers.

    Gradients land on the stand-ins, so neither DDP nor a user's gradient hook sees them.
    They share memory with the real parameters unless `weights` returns a copy.
    Under FSDP2 they are gathered, so every worker must call this. If the whole model would not
    fit, they are zeros that take no memory: good for a trace, and for nothing else.
    """
    is_sharded = any(map(is_shard, model.parameters()))
    gathers = not is_sharded or can_gather(model)
    stand_ins: dict[str, Tensor] = {}
    for name, parameter in model.named_parameters():
        value = whole(parameter.data) if gathers else _zeros_like(parameter)
        stand_ins[name] = nn.Parameter(weights(name, value), parameter.requires_grad)
        vars(stand_ins[name]).update(vars(parameter))
    stand_ins.update((name, buffer.detach().clone()) for name, buffer in model.named_buffers())
    with (
        contextlib.redirect_stdout(io.StringIO()),
        _restored_modules(model),
        seeded(model, 0),
        _without_autocast_cache(model),
    ):
        for module in model.modules() if is_sharded else ():
            vars(module).update(hooks_without_fsdp(module))
        result: Result = torch.func.functional_call(
            _Holder(model, action), {f"model.{name}": value for name, value in stand_ins.items()}
        )
    return result


def _zeros_like(tensor: Tensor) -> Tensor:
    return torch.zeros((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)


class _Holder(nn.Module):
    """Keeps the stand-ins in place through the backward pass, where checkpointing needs them."""

    def __init__(self, model: nn.Module, action: Callable[[], Any]) -> None:
        super().__init__()
        self.model, self.action = model, action

    def forward(self) -> Any:
        with torch.inference_mode(False), torch.enable_grad():
            return self.action()


@contextlib.contextmanager
def _restored_modules(model: nn.Module) -> Iterator[None]:
    """Undo what a pass does to plain attributes: counters, caches, modes, logged values."""
    attributes = Attributes(model)
    # A model can reach its real parameters through references that no stand-in replaces.
    gradients = [(parameter, parameter.grad) for parameter in model.parameters()]
    for parameter, _ in gradients:
        parameter.grad = None
    for module in model.modules():
        own = vars(module)
        # Tensors kept as plain attributes, such as a carried state or a generated weight.
        own.update({k: _detached(v).clone() for k, v in own.items() if isinstance(v, Tensor)})
        if isinstance(module, nn.SyncBatchNorm):  # a rank must be able to run the model alone
            own["forward"] = functools.partial(local_batch_norm, module)
    try:
        yield
    finally:
        for parameter, gradient in gradients:
            parameter.grad = gradient
        attributes.restore()


@contextlib.contextmanager
def _without_autocast_cache(model: nn.Module) -> Iterator[None]:
    """Inside a user's autocast block, casts of the stand-ins would pile up until it ends."""
    in_users_block = torch.is_autocast_enabled(device_of(model).type)
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(was_enabled and not in_users_block)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)
