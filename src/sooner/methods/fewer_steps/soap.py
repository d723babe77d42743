"""SOAP (Vyas et al., arXiv 2409.11321) for a dense network's matrices, inside the user's Adam."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim import Adam, Optimizer

from sooner.functional.eigenbases import Eigenbases
from sooner.methods.fewer_steps.base import InsideOptimizer
from sooner.methods.fewer_steps.dense_survey import NO_MATRIX, DenseSurvey, matrices_in
from sooner.optim.learning_rates import learning_rate_of
from sooner.optim.momentum import adam_state, hide_gradients
from sooner.optim.optimizers import Group, gradient_decay
from sooner.profile.pytree import map_tensors
from sooner.profile.trace import Trace
from sooner.runtime.dry_run import DryRun
from sooner.runtime.events import Update
from sooner.runtime.method import Stage

# SOAP gives the gradient's strongest direction no longer a step than any other, so at a low
# learning rate it falls far behind Adam. Adam's own step is added, at no more than this peak.
_MOST_ADAM_RATE = 1.5e-3


class Soap(InsideOptimizer):
    """Takes Adam's step, with the loop's own settings, in the eigenbases of each matrix."""

    name = "soap"
    stage = Stage.UPDATE
    survey_type = DenseSurvey
    fails_when_sharded = "each rank holds only a part of each matrix"

    def set_up(self) -> None:
        super().set_up()
        self._names: dict[Tensor, str] = {}
        self._kept: dict[str, Eigenbases] = {}
        self.enter_optimizer((Adam,), "Adam and AdamW")

    @property
    def must_skip_overflows(self) -> bool:
        return True

    @property
    def interval(self) -> int:
        """Between two refreshes of the bases. A checkpoint holds it with each matrix."""
        assert isinstance(self._survey, DenseSurvey)
        return next((kept.interval for kept in self._kept.values()), self._survey.refresh_interval)

    def plan(self, dry_run: DryRun, trace: Trace) -> str | None:
        if any(group["amsgrad"] for group in self._optimizer.param_groups):
            return "it has no form with amsgrad"
        trained = self.context.trained_parameters()
        self._names = {matrix: trained[matrix] for matrix in matrices_in(trace, trained)}
        if not self._names:
            return NO_MATRIX
        self.report_applied(f"{len(self._names)} matrices, with your Adam's own settings")
        return None

    @torch.no_grad()
    def before_update(self, update: Update, optimizer: Optimizer) -> None:
        super().before_update(update, optimizer)
        if not self.applied:
            return
        self._adam_share = min(1, _MOST_ADAM_RATE / self._peak.follow())
        with torch.autocast(next(iter(self._names)).device.type, enabled=False):
            for group in optimizer.param_groups:
                ours = [p for p in group["params"] if p.grad is not None and p in self._names]
                hide_gradients(update.scope, [p for p in ours if self._step(p, group)])

    def _step(self, matrix: Tensor, group: Group) -> bool:
        """False for a matrix's first gradient, with which the user's optimizer steps."""
        assert matrix.grad is not None
        decay = gradient_decay(self._optimizer, group)
        gradient = matrix.grad.add(matrix, alpha=decay) if decay else matrix.grad
        gradient = -gradient if group["maximize"] else gradient
        precise = torch.promote_types(matrix.dtype, torch.float32)
        bases = self._kept.get(self._names[matrix])
        if bases is None or not _fits(bases, matrix, precise):
            self._kept[self._names[matrix]] = Eigenbases.of(gradient.to(precise), self.interval)
            return False
        beta1, beta2 = map(float, group["betas"])
        # Adam's own slots stay up to date, so that a plain run can go on from a checkpoint.
        state = adam_state(self._optimizer, matrix, group)
        state["step"] += 1
        state["exp_avg"].lerp_(gradient, 1 - beta1)
        state["exp_avg_sq"].mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        momentum = state["exp_avg"].to(precise)
        direction = bases.direction(gradient.to(precise), momentum, beta2, group["eps"])
        scales = state["exp_avg_sq"].sqrt().div_(math.sqrt(1 - beta2 ** (bases.steps + 1)))
        direction.addcdiv_(momentum, scales.add_(group["eps"]), value=self._adam_share)
        learning_rate = learning_rate_of(group)
        if group["weight_decay"] and not decay:
            matrix.mul_(1 - learning_rate * group["weight_decay"])
        # A rotation would spread the step over entries that the loop masks.
        direction.masked_fill_(state["exp_avg"] == 0, 0)
        matrix.add_(direction, alpha=-learning_rate / (1 - beta1 ** (bases.steps + 1)))
        return True

    def state_dict(self) -> dict[str, Any]:
        kept = {name: dict(vars(bases)) for name, bases in self._kept.items()}
        return super().state_dict() | {"matrices": kept}

    def check_state(self, state: dict[str, Any]) -> None:
        super().check_state(state)
        if any(
            kept.keys() != Eigenbases.__annotations__.keys() for kept in state["matrices"].values()
        ):
            raise KeyError(self.name)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        devices = {name: p.device for name, p in self.context.model.named_parameters()}
        self._kept = {
            name: Eigenbases(**_copied(kept, devices[name]))
            for name, kept in state["matrices"].items()
            if name in devices
        }


def _fits(bases: Eigenbases, matrix: Tensor, dtype: torch.dtype) -> bool:
    squares = bases.squares
    return (squares.shape, squares.device, squares.dtype) == (matrix.shape, matrix.device, dtype)


def _copied(kept: dict[str, Any], device: torch.device) -> Any:
    return map_tensors(lambda tensor: tensor.to(device, copy=True), kept)
