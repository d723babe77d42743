"""Fine-tuning that leans on the norm layers, which adapt a trained network cheaply."""

from collections.abc import Sequence
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.optim import Adam, Optimizer

from sooner.errors import ConfigError, real_number
from sooner.methods.fewer_steps.base import InsideOptimizer
from sooner.optim.learning_rates import scale_step
from sooner.profile.roles import norm_layers, weights_in
from sooner.profile.trace import Trace
from sooner.runtime.dry_run import DryRun
from sooner.runtime.events import Update
from sooner.runtime.method import Stage
from sooner.settings import (
    BelowOne,
)
from sooner.shards import whole

# At the schedule's peak, a step moves a norm by at most this share of the usual scale.
_LARGEST_STEP = 0.03
# Where the learning rate may never fall, steps as large as that would end the run in their noise.
_LARGEST_LASTING_STEP = 0.005
# The early convolutions train on one update in this many.
_PERIOD = 4


class NormTuning(InsideOptimizer):
    """Trains norm layers at up to `factor` times Adam's rate, and early convolutions rarely.

    `depth` is the share of the model's arithmetic that counts as early.
    """

    name = "norm_tuning"
    stage = Stage.FREEZING
    freezes = saves_traffic = True

    def __init__(
        self,
        factor: Annotated[float, Field(ge=1)] = 20.0,
        depth: BelowOne = 0.6,
        *,
        use: Any = True,
    ) -> None:
        super().__init__(use)
        self.factor = real_number("norm_tuning's factor", factor)
        self.depth = real_number("norm_tuning's depth", depth, zero_allowed=True)
        if self.factor < 1 or self.depth >= 1:
            raise ConfigError(
                "norm_tuning's factor must be at least 1 and its depth below 1, "
                f"got {factor!r} and {depth!r}."
            )

    def set_up(self) -> None:
        super().set_up()
        self._resting: list[nn.Parameter] = []
        self._usual_scale: float | None = None
        self.enter_optimizer((Adam,), "Adam and AdamW")

    def plan(self, dry_run: DryRun, trace: Trace) -> str | None:
        if self.is_automatic and not self.context.is_pretrained:
            return "the weights are fresh"
        trained = self.context.trained_parameters()
        layers = [layer for layer in norm_layers(trace) if layer[0] in trained]
        if not layers:
            return "the model trains no norm layer"
        weights = weights_in(trace)
        if self.is_automatic and not self._survey.architecture.is_convolutional:
            return "it has shown a gain in convolutional networks only"
        self._norms = [p for layer in layers for p in layer if p in trained]
        if self._usual_scale is None:
            self._usual_scale = self.context.broadcast(
                _root_mean_square([layer[0] for layer in layers])
            )
        remaining, self._resting = self.depth * sum(w.flops for w in weights.values()), []
        for parameter, weight in weights.items():
            remaining -= weight.flops
            if remaining >= 0 and parameter in trained and parameter.dim() > 2:
                self._resting.append(parameter)
        resting = f"; {len(self._resting)} convolutions train on one update in {_PERIOD}"
        self.report_applied(
            f"{len(layers)} norm layers train at up to {self.factor:g}× the rate"
            f"{resting if self._resting else ''}"
        )
        return None

    def frozen_parameters(self) -> Sequence[nn.Parameter]:
        return self._resting if self.applied and self.context.updates % _PERIOD else ()

    def before_update(self, update: Update, optimizer: Optimizer) -> None:
        super().before_update(update, optimizer)
        if self.applied and self._usual_scale is not None:
            may_stay_high = self.is_automatic and not self._own_schedule.is_planned
            largest = _LARGEST_LASTING_STEP if may_stay_high else _LARGEST_STEP
            limit = largest * self._usual_scale / self._peak.follow()
            scale_step(update.scope, self._norms, max(1.0, min(self.factor, limit)))

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "usual_scale": self._usual_scale}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._usual_scale = state.get("usual_scale")


def _root_mean_square(scales: list[nn.Parameter]) -> float:
    values: Tensor = torch.cat([whole(scale.detach()).float().flatten().cpu() for scale in scales])
    return float(values.square().mean().sqrt())
