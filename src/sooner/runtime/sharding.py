"""What FSDP2 changes: inside a forward pass, the model's parameters are gathered copies."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from sooner._torch_private import fsdp_compute_dtype
from sooner.profile.pytree import map_tensors
from sooner.profile.sandbox import Inputs, device_of
from sooner.shards import sharded_modules


class BeforeGathering:
    """A forward pre-hook that runs ahead of FSDP2's own, with every parameter sharded."""

    def __init__(self, model: nn.Module, act: Callable[[Inputs], None]) -> None:
        self._model, self._modules = model, sharded_modules(model)
        self._act = torch.compiler.disable(act)
        self.remove = model.register_forward_pre_hook(self, prepend=True, with_kwargs=True).remove

    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._act(Inputs(args, kwargs))

    def reshard(self) -> None:
        """After a pass without a backward pass, the root is still gathered."""
        for module in self._modules:
            module.reshard()

    def as_fsdp_moves(self, inputs: Inputs) -> Inputs:
        device = device_of(self._model)
        return Inputs(*map_tensors(lambda tensor: tensor.to(device), (inputs.args, inputs.kwargs)))

    def usual_precision(self) -> AbstractContextManager[Any]:
        """For dry runs, which run without FSDP2 and so without its mixed precision."""
        dtypes = {fsdp_compute_dtype(module) for module in self._modules}
        low = next((dtype for dtype in (torch.bfloat16, torch.float16) if dtype in dtypes), None)
        return torch.autocast(device_of(self._model).type, low) if low else nullcontext()
