"""The arithmetic of a commit: averaging, the check for NaN, clipping and the optimizer's step."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from sooner.distributed.buckets import Reduction, cut_into_buckets
from sooner.distributed.collectives import Collectives
from sooner.errors import ConfigError
from sooner.optim.optimizers import (
    clip_gradients,
    parameters_of,
    runs_line_search,
    scale_gradients,
    stored_values,
)
from sooner.runtime.core import runtime_of
from sooner.runtime.method import Stage
from sooner.shards import local

_BUCKET_BYTES = 25 * 2**20


class Updater:
    def __init__(self, optimizer: Optimizer, objects: Iterable[Any]) -> None:
        self._optimizer = optimizer
        self.runtime = runtime_of(optimizer)
        methods = self.runtime.methods if self.runtime else []
        if runs_line_search(optimizer) or (
            self.runtime and self.runtime.pipeline.replaces_optimizer
        ):
            raise ConfigError(
                "A line search, as in L-BFGS and dim_reduce, needs a closure, and a commit has "
                "none. Train that stage without a Job."
            )
        scalers = (item for item in objects if isinstance(item, torch.amp.GradScaler))
        self._scaler = next((scaler for scaler in scalers if scaler.is_enabled()), None)
        # Then an overflow is no fault.
        self.scales_loss = bool(self._scaler) or any(m.stage == Stage.OVERFLOW for m in methods)

    def _gradients(self) -> list[Tensor]:
        gradients = (p.grad for p in parameters_of(self._optimizer) if p.grad is not None)
        return [stored_values(g) for g in gradients]

    def is_finite(self) -> bool:
        parts = [part for part in map(local, self._gradients()) if part.numel()]
        if not parts:
            return True
        # A sum is the quicker test, but may overflow by itself.
        sums = torch.stack([part.sum().to(parts[0].device) for part in parts])
        return bool(sums.isfinite().all()) or all(bool(part.isfinite().all()) for part in parts)

    def average(self, collectives: Collectives | None, weight: float) -> None:
        """The layout depends on nothing but the model, so a replacement sums in the same order."""
        if weight != 1:
            scale_gradients(parameters_of(self._optimizer), weight)
        if collectives is not None:
            frozen = set(self.runtime.pipeline.frozen_parameters() if self.runtime else ())
            trained = [
                p for p in parameters_of(self._optimizer) if p.requires_grad and p not in frozen
            ]
            Reduction(collectives, cut_into_buckets(trained, most_bytes=_BUCKET_BYTES)).finish()

    def show_overflow(self) -> None:
        """Under AdaSum, another node's overflow has not reached these gradients."""
        for gradient in self._gradients()[-1:]:
            local(gradient).fill_(math.inf)

    def update(self, clip_norm: float | None) -> None:
        optimizer, scaler = self._optimizer, self._scaler
        if scaler is None:
            self._clip(clip_norm)
            optimizer.step()
            return
        scaler.unscale_(optimizer)
        try:
            self._clip(clip_norm)
            scaler.step(optimizer)
        except BaseException:
            scaler.update(scaler.get_scale())  # or it would refuse to unscale the replay
            raise
        scaler.update()

    def _clip(self, limit: float | None) -> None:
        if limit is not None:
            clip_gradients(parameters_of(self._optimizer), limit)
