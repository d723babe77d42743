"""Skips the model's activation checkpoints in passes whose activations fit."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from sooner._torch_private import deciding_checkpoints, in_backward
from sooner.hardware.devices import free_memory
from sooner.profile.profile import Profile
from sooner.profile.sandbox import Inputs
from sooner.runtime.events import Batch, Update
from sooner.transforms.base import Choice, Transform

# The rest is for the backward pass, for fragmentation and for errors of the estimate.
_SHARE_OF_FREE_MEMORY = 0.5
# A loss on the outputs holds their logarithms and a gradient.
_COPIES_OF_OUTPUTS = 2


class KeptActivations(Transform):
    """Each pass is judged by its own batch, and by the memory that is free when it begins."""

    name = "kept_activations"
    fails_when_sharded = "a sharded model seldom has memory to spare"

    def choose(self, profile: Profile) -> Choice:
        trace = profile.trace
        if trace.reentrant and not trace.checkpoints:
            return self.off("the model's checkpoints are reentrant; pass them use_reentrant=False")
        if not trace.checkpoints:
            return self.off("the model has no activation checkpoint")
        if self.context.has_compiled_modules:
            return self.off("you compile the model yourself")
        if any(isinstance(module, nn.SyncBatchNorm) for module in profile.model.modules()):
            return self.off("all ranks would have to repeat SyncBatchNorm alike")
        outputs = sum(op.size * op.dtype.itemsize for op in trace.ops if op.is_output)
        self._device, self._batch = profile.device, Batch.of(profile.inputs)
        self._bytes = profile.activation_bytes + _COPIES_OF_OUTPUTS * outputs
        self._trained_bytes = sum(p.nbytes for p in self.context.trained_parameters())
        # Workers on a CPU may all draw on one memory, and at the same moment.
        workers = self.context.collectives
        self._sharers = 1 if workers is None or self._device.type == "cuda" else workers.size
        size = f"{self._bytes >> 20:,} MiB"
        if self.is_automatic and not self._fits(self._batch):
            return self.off(f"the activations would take {size}, which is too much to spare")
        return Choice(True, f"up to {size} are kept, in each pass that has room")

    def apply(self, choice: Choice) -> None:
        self._is_keeping = self._is_recomputed = False
        self._retries = self._count_retries()
        self.wrap_passes(self._run)
        self.listen(self.context.wrappers.on_gradients, self._check)

    def _fits(self, batch: Batch) -> bool:
        has_state = all(optimizer.state for optimizer in self.context.optimizers)
        needed = self._bytes * _growth(self._batch, batch)
        needed += self._trained_bytes * (1 if has_state else 3)
        return needed * self._sharers <= _SHARE_OF_FREE_MEMORY * free_memory(self._device)

    def _run(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return forward(*args, **kwargs)
        if in_backward():  # the loop checkpoints the whole model, which must run as before
            self._is_recomputed = True
        else:
            self._is_keeping = self._fits(Batch.of(Inputs(args, kwargs)))
        if not self._is_keeping:
            return forward(*args, **kwargs)
        with deciding_checkpoints(lambda: False):
            return forward(*args, **kwargs)

    def may_have_caused(self, error: Exception) -> bool:
        is_full = isinstance(error, torch.OutOfMemoryError) or "allocate memory" in str(error)
        return self._is_keeping and is_full

    def _count_retries(self) -> int:
        """How often CUDA's allocator has had to empty its cache to find room."""
        is_cuda = self._device.type == "cuda"
        return int(torch.cuda.memory_stats(self._device)["num_alloc_retries"]) if is_cuda else 0

    def _check(self, update: Update) -> None:
        if self._is_recomputed:
            self.stand_aside("your loop checkpoints the whole model", for_good=True)
        elif self._is_keeping and self._count_retries() > self._retries:
            self.stand_aside("the device ran short of memory", for_good=True)


def _growth(planned: Batch, batch: Batch) -> float:
    """An upper bound for the activations' ratio. Attention grows with the square of a length."""
    if list(map(len, planned.shapes)) != list(map(len, batch.shapes)):
        return math.inf
    pairs = zip(planned.shapes, batch.shapes, strict=True)
    ratios = [[n / max(m, 1) for m, n in zip(old, new, strict=True)] for old, new in pairs]
    return max((math.prod(own) * max([1, *own[1:]]) for own in ratios), default=1)
