"""Muon (Jordan et al., 2024) for hidden weights, inside the user's own SGD or Adam."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, Optimizer

from sooner.errors import ConfigError, real_number
from sooner.hardware.devices import has_native_bfloat16
from sooner.methods.fewer_steps.base import UNPROVEN_WHEN_PRETRAINED, InsideOptimizer
from sooner.methods.fewer_steps.hidden_weights import (
    NO_HIDDEN_WEIGHT,
    Stack,
    batches_of,
    hidden_weights,
    matrix_shape,
    members,
    orthogonalized,
    turning_steps,
    unscale,
)
from sooner.optim.learning_rates import learning_rate_of
from sooner.optim.momentum import advance_momentum, hide_gradients
from sooner.optim.optimizers import Group
from sooner.profile.roles import Weight
from sooner.profile.trace import Trace
from sooner.runtime.dry_run import DryRun
from sooner.runtime.events import Update
from sooner.runtime.method import Stage
from sooner.settings import (
    BelowOne,
    Positive,
)
from sooner.shards import local_parts, whole

# The peak rates for a run of `_USUAL_UPDATES`. Longer runs do best with smaller steps.
_RATE, _NORMALIZED_RATE = 0.03, 0.066
# For the automatic choice: larger turns harm a classifier that stops before any decay.
_LARGEST_LASTING_TURN = 0.016
_USUAL_UPDATES, _LENGTH_EXPONENT = 400, -0.4
# The automatic choice expects at most this multiple of the updates so far, or else this many:
# in a loop with a schedule of its own, and in any other.
_PLANNED_HORIZON, _OPEN_HORIZON = (8, 1000), (2, _USUAL_UPDATES)
_MOMENTUM = 0.8
# The root mean square of a typical Adam update, in units of its rate (Liu et al., 2502.16982).
_ADAM_STEP = 0.2
# Where the user's optimizer would move a typical entry by this much at its peak, Muon takes half
# of its full step. Under Adam, that is a learning rate of 1e-4.
_HALVING_STEP = 2e-5
# For the automatic choice: below this share of the leading rate, a group's own steps are larger.
_LEAST_SHARE = 0.05
# For the automatic choice: in a transformer, Muon warms up this many times as fast as the schedule.
_WARM_UP_STEEPNESS = 8
# On a CPU, smaller matrices take about half as long in float32 as in bfloat16.
_LEAST_BFLOAT16_SIDE = 128


class Muon(InsideOptimizer):
    """Steps each hidden weight along its orthogonalized Nesterov momentum.

    `rate` is the step at the peak of the user's schedule. By default it follows from the run's
    length and the user's own learning rate.
    """

    name = "muon"
    stage = Stage.UPDATE

    def __init__(
        self, rate: Positive | None = None, momentum: BelowOne = _MOMENTUM, *, use: Any = True
    ) -> None:
        super().__init__(use)
        self.rate = None if rate is None else real_number("muon's rate", rate)
        self.momentum = real_number("muon's momentum", momentum, zero_allowed=True)
        if self.momentum >= 1:
            raise ConfigError(f"muon's momentum must be below 1, got {momentum!r}.")

    def set_up(self) -> None:
        super().set_up()
        self._weights: dict[Tensor, Weight] = {}
        # Hidden weights move once in this many updates. Their momentum follows every gradient.
        self.interval = 1
        # The root mean square of the first gradients, which SGD's learning rate multiplies.
        self._gradient_size = 0.0
        self.enter_optimizer((SGD, Adam), "SGD, Adam and AdamW")

    def plan(self, dry_run: DryRun, trace: Trace) -> str | None:
        trained = self.context.trained_parameters()
        self._weights = hidden_weights(trace, trained)
        if not self._weights:
            return NO_HIDDEN_WEIGHT
        self._is_pretrained = self.context.is_pretrained
        if self.is_automatic and self._is_pretrained:
            return UNPROVEN_WHEN_PRETRAINED
        self._leading_groups = self._find_leading_groups()
        self._has_bfloat16 = self.context.broadcast(has_native_bfloat16(dry_run.device))
        dtypes = {str(self._dtype_for(*pair)) for pair in self._weights.items()}
        share = sum(p.numel() for p in self._weights) / sum(p.numel() for p in trained)
        self.report_applied(
            f"{len(self._weights)} tensors, {share:.0%} of the trained parameters; "
            f"orthogonalized in {' and '.join(sorted(dtypes)).replace('torch.', '')}; "
            + self._note_on_units()
            + self._note_on_interval()
        )
        return None

    def _turns(self, weight: Weight) -> bool:
        """In a transformer too, a fixed norm makes the gain last (Hyperball, arXiv 2606.16899)."""
        is_transformer = self.architecture is not None and self.architecture.is_transformer
        is_chosen = is_transformer and self.rate is None
        return (weight.is_normalized or is_chosen) and not self._is_pretrained

    def _note_on_units(self) -> str:
        if self._is_pretrained and self.rate is None and isinstance(self._optimizer, Adam):
            return "its steps have the size of Adam's at your learning rate"
        units = dict.fromkeys(
            "as shares of each weight's norm" if self._turns(weight) else "in spectral norm"
            for weight in self._weights.values()
        )
        scaling = (
            "its rate" if self.rate else "a rate of its own, which a low learning rate shrinks"
        )
        return f"it steps {' or '.join(units)}, at {scaling}"

    def _dtype_for(self, parameter: Tensor, weight: Weight) -> torch.dtype:
        is_small = parameter.is_cpu and min(matrix_shape(parameter, weight)) < _LEAST_BFLOAT16_SIDE
        return torch.bfloat16 if self._has_bfloat16 and not is_small else torch.float32

    def _find_leading_groups(self) -> list[int]:
        """Those whose learning rate stands for Muon's own: they hold a fair part of its weights."""
        sizes = [
            sum(p.numel() for p in group["params"] if p in self._weights)
            for group in self._optimizer.param_groups
        ]
        mean = sum(sizes) / max(1, sum(map(bool, sizes)))
        return [index for index, size in enumerate(sizes) if size >= mean / 4]

    def reason_against_loop(self, update: Update) -> str | None:
        reason = super().reason_against_loop(update)
        self.interval = self._survey.muon_interval
        self._planned_detail += self._note_on_interval()
        return reason

    def _note_on_interval(self) -> str:
        note = f"; once in {self.interval} updates, since the batch is small"
        return note if self.interval > 1 else ""

    def before_update(self, update: Update, optimizer: Optimizer) -> None:
        super().before_update(update, optimizer)
        if not self.applied:
            return
        groups, peak = optimizer.param_groups, self._peak.follow(self._leading_groups)
        leading = max(learning_rate_of(groups[index]) for index in self._leading_groups)
        own_step = peak * self._step_per_learning_rate()
        self._boldness = own_step / (own_step + _HALVING_STEP)
        if self._peak.is_climbing and self.architecture and self.architecture.is_transformer:
            peak = max(leading, peak / _WARM_UP_STEEPNESS)
        flag = None if self.needs_gradients else getattr(optimizer, "found_inf", None)
        with torch.autocast(next(iter(self._weights)).device.type, enabled=False):
            for group in groups:
                learning_rate = learning_rate_of(group)
                if self.is_automatic and learning_rate < _LEAST_SHARE * leading:
                    continue
                taken = [p for p in group["params"] if p.grad is not None and p in self._weights]
                for stacks in batches_of(taken, self._weights):
                    if flag is not None:
                        unscale(stacks, getattr(optimizer, "grad_scale", None), flag)
                    self._step(stacks, group, learning_rate, peak)
                hide_gradients(update.scope, taken)

    @property
    def must_skip_overflows(self) -> bool:
        is_measuring = isinstance(self._optimizer, SGD) and not self._gradient_size
        return self.context.is_sharded or (is_measuring and self.rate is None)

    def _step_per_learning_rate(self) -> float:
        if isinstance(self._optimizer, Adam) or self.rate is not None:
            return _ADAM_STEP
        if not self._gradient_size:
            gradients = [p.grad for p in self._weights if p.grad is not None]
            norm = float(whole(torch.nn.utils.get_total_norm(gradients)))
            count = sum(gradient.numel() for gradient in gradients)
            self._gradient_size = norm / math.sqrt(count) if 0 < norm < math.inf else 0.0
        momentum = self._optimizer.param_groups[self._leading_groups[0]]["momentum"]
        return self._gradient_size / max(1 - float(momentum), 0.01)

    def _step(self, stacks: list[Stack], group: Group, learning_rate: float, peak: float) -> None:
        batch = [parameter for stack in stacks for parameter in stack.parameters]
        momentum = self.momentum ** (1 / self.interval)
        momenta = advance_momentum(self._optimizer, group, batch, momentum)
        if (self.context.updates + 1) % self.interval:
            return
        directions = self._directions(stacks, momenta)
        if not learning_rate:
            return
        sign = 1 if group["maximize"] else -1
        share, decaying = sign * min(1, learning_rate / peak), []
        turning = [index for index, stack in enumerate(stacks) if self._turns(stack.weight)]
        turned = {}
        if turning:
            chosen = [stacks[i] for i in turning], [directions[i] for i in turning]
            angle = share * self._peak_turn()
            turned = dict(zip(turning, turning_steps(*chosen, angle), strict=True))
        steps = []
        for index, (stack, direction) in enumerate(zip(stacks, directions, strict=True)):
            if index in turned:
                steps += stack.own_parts(turned[index])
                continue
            rows, columns = matrix_shape(stack.parameters[0], stack.weight)
            if self.rate is None and self._is_pretrained and isinstance(self._optimizer, Adam):
                size = sign * learning_rate * _ADAM_STEP * math.sqrt(max(rows, columns))
            else:
                size = share * self._peak_rate(_RATE) * math.sqrt(max(1, rows / columns))
            step = stack.new_empty(stack.parameters[0].dtype).copy_(direction)
            steps += stack.own_parts(step.mul_(size))
            decaying += stack.parameters
        if decaying and group["weight_decay"]:
            kept = (1 - learning_rate * group["weight_decay"]) ** self.interval
            torch._foreach_mul_(local_parts(decaying), kept)
        torch._foreach_addcmul_(local_parts(batch), steps, self._movable(batch))

    def _movable(self, batch: list[Tensor]) -> list[Tensor]:
        """0 for each masked entry, over which orthogonalization would spread the step, else 1.

        A gradient may also be zero by chance, and the published method then moves that entry. So
        where Muon was asked for, an entry counts as masked only if the weight is zero as well.
        """
        signs = torch._foreach_abs(local_parts(p.grad for p in batch if p.grad is not None))
        if not self.is_automatic:
            torch._foreach_add_(signs, torch._foreach_abs(local_parts(batch)))
        torch._foreach_sign_(signs)
        return list(signs)

    def _directions(self, stacks: list[Stack], momenta: Sequence[Tensor]) -> list[Tensor]:
        stacked = [s.new_empty(self._dtype_for(s.parameters[0], s.weight)) for s in stacks]
        torch._foreach_copy_(members(stacked), list(map(whole, momenta)))
        return orthogonalized(stacked, [stack.weight for stack in stacks])

    def _peak_turn(self) -> float:
        turn = self._peak_rate(_NORMALIZED_RATE)
        model = self.architecture
        is_classifier = model is not None and not (model.is_dense or model.is_transformer)
        if is_classifier and self.rate is None and not self._own_schedule.is_planned:
            return min(turn, self._boldness * _LARGEST_LASTING_TURN)
        return turn

    def _peak_rate(self, usual: float) -> float:
        if self.rate is not None:
            return self.rate
        budget = self.context.budget
        length = budget.expected_updates or 2 * budget.updates
        if self.is_automatic:
            # The budget may be a mere cap, and the small steps of a long run lose in a short one.
            is_planned = self._own_schedule.is_planned
            stretch, least = _PLANNED_HORIZON if is_planned else _OPEN_HORIZON
            length = min(budget.expected_updates or math.inf, max(stretch * budget.updates, least))
        steps = max(length / self.interval, _USUAL_UPDATES / 2)
        return float(self._boldness * usual * (steps / _USUAL_UPDATES) ** _LENGTH_EXPONENT)

    def state_dict(self) -> dict[str, Any]:
        own = {"interval": self.interval, "gradient_size": self._gradient_size}
        return super().state_dict() | own

    def check_state(self, state: dict[str, Any]) -> None:
        super().check_state(state)
        interval = state.get("interval", 1)
        is_size = isinstance(state.get("gradient_size", 0.0), float)
        if not (isinstance(interval, int) and interval >= 1 and is_size):
            raise KeyError(self.name)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.interval = state.get("interval", 1) if self.is_automatic else 1
        self._gradient_size = state.get("gradient_size", 0.0)
