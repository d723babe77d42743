"""Skips the model's activation checkpoints in passes whose activations fit."""

import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sooner._torch_private import deciding_checkpoints
from sooner.autotune.hardware import free_memory
from sooner.autotune.method import Autotuned, Conditions
from sooner.profile.pytree import tensors_in
from sooner.profile.trace import Trace, memory_of
from sooner.runtime.dry_run import DryRun
from sooner.runtime.events import Batch, Call, StepTimes

# The rest is for the backward pass, for fragmentation and for errors of the estimate.
_SHARE_OF_FREE_MEMORY = 0.5
# A loss on the outputs holds them, their logarithms and a gradient.
_COPIES_OF_OUTPUTS = 3


class KeptActivations(Autotuned):
    """Each pass is judged by its own batch, and by the memory that is free when it begins."""

    name = "kept_activations"
    least_gain = 0.05
    changes_rounding, spends_memory = False, True
    fails_when_sharded = "a sharded model seldom has memory to spare"

    def set_up(self) -> None:
        super().set_up()
        self._is_keeping = self._is_recomputed = False
        self._passes = self._passes_kept = 0

    def obstacle(self, dry_run: DryRun, trace: Trace) -> str | None:
        if not trace.checkpoints:
            if trace.reentrant:
                return "the model's checkpoints are reentrant; pass them use_reentrant=False"
            return "the model has no activation checkpoint"
        if self.context.has_compiled_modules:
            return "you compile the model yourself"
        if any(isinstance(module, nn.SyncBatchNorm) for module in dry_run.model.modules()):
            return "all ranks would have to repeat SyncBatchNorm alike"
        self._device, self._batch = dry_run.device, dry_run.batch
        self._bytes, self._retries = _bytes_without_checkpoints(dry_run), self._count_retries()
        self._trained_bytes = sum(p.nbytes for p in self.context.trained_parameters())
        # Workers on a CPU may all draw on one memory, and at the same moment.
        workers = self.context.collectives
        self._sharers = 1 if workers is None or self._device.type == "cuda" else workers.size
        return None

    def candidates(self, dry_run: DryRun, conditions: Conditions) -> Sequence[bool] | str:
        if self._fits(self._batch):
            return [True]
        return f"the activations would take {self._bytes >> 20:,} MiB, which is too much to spare"

    @property
    def scope(self) -> str:
        is_known = self.applied and self._passes
        return f"{self._passes_kept} of {self._passes} passes had room" if is_known else ""

    def _fits(self, batch: Batch) -> bool:
        has_state = all(optimizer.state for optimizer in self.context.optimizers)
        needed = self._bytes * _growth(self._batch, batch)
        needed += self._trained_bytes * (1 if has_state else 3)
        return needed * self._sharers <= _SHARE_OF_FREE_MEMORY * free_memory(self._device)

    def before_forward(self, call: Call) -> None:
        if call.recomputing:  # the loop checkpoints the whole model, which must run as before
            self._is_recomputed = True
        else:
            is_on = self.is_on and self.is_installed and not self.context.is_compiled_by_user
            self._is_keeping = is_on and self._fits(Batch.of(call.inputs))
            self._passes += is_on and not call.is_dry_run
            self._passes_kept += self._is_keeping and not call.is_dry_run
        if self._is_keeping:
            call.scope.enter_context(deciding_checkpoints(lambda: False))

    def may_have_caused(self, error: Exception) -> bool:
        is_full = isinstance(error, torch.OutOfMemoryError) or "allocate memory" in str(error)
        return self._is_keeping and is_full

    def _count_retries(self) -> int:
        """How often CUDA's allocator has had to empty its cache to find room."""
        is_cuda = self._device.type == "cuda"
        return int(torch.cuda.memory_stats(self._device)["num_alloc_retries"]) if is_cuda else 0

    def end_update(self, times: StepTimes | None) -> None:
        super().end_update(times)
        if self._is_recomputed and self.failure is None and self.applied is not False:
            self.step_back("your loop checkpoints the whole model")
        elif self._is_keeping and self._count_retries() > self._retries:
            self.step_back("the device ran short of memory")
        self._is_keeping = False


def _growth(planned: Batch, batch: Batch) -> float:
    """An upper bound for the activations' ratio. Attention grows with the square of a length."""
    if list(map(len, planned.shapes)) != list(map(len, batch.shapes)):
        return math.inf
    pairs = zip(planned.shapes, batch.shapes, strict=True)
    ratios = [[n / max(m, 1) for m, n in zip(old, new, strict=True)] for old, new in pairs]
    return max((math.prod(own) * max([1, *own[1:]]) for own in ratios), default=1)


def _bytes_without_checkpoints(dry_run: DryRun) -> int:
    """It counts what the backward pass would need, and keeps none of it."""
    counted: weakref.WeakSet[Any] = weakref.WeakSet()
    sizes: list[int] = []

    def count(saved: Tensor) -> Tensor:
        if not memory_of(saved):
            sizes.append(saved.numel() * saved.itemsize)
        elif (storage := saved.untyped_storage()) not in counted:
            counted.add(storage)
            sizes.append(storage.nbytes())
        return torch.empty(0)

    def passed() -> int:
        counted.update(p.untyped_storage() for p in dry_run.model.parameters() if memory_of(p))
        with deciding_checkpoints(lambda: False), dry_run.passing((), count) as output:
            outputs = sum(t.numel() * t.itemsize for t in tensors_in(output) if t.requires_grad)
        return sum(sizes) + _COPIES_OF_OUTPUTS * outputs

    return dry_run.sandboxed(passed)
