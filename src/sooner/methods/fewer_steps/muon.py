"""Muon (Jordan et al., 2024) for hidden weights, inside the user's own SGD or Adam."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, Optimizer

from sooner.autotune.hardware import has_native_bfloat16
from sooner.errors import ConfigError, real_number
from sooner.functional.orthogonal import orthogonalization_flops, orthogonalize
from sooner.graph.roles import Weight, weights_in
from sooner.graph.trace import Trace
from sooner.methods.fewer_steps.base import UNPROVEN_WHEN_PRETRAINED, InsideOptimizer
from sooner.optim.learning_rates import learning_rate_of
from sooner.optim.optimizers import Group
from sooner.runtime.dry_run import DryRun
from sooner.runtime.events import Update
from sooner.runtime.method import Stage
from sooner.settings import (
    BelowOne,
    Positive,
)
from sooner.shards import laid_out_like, local, local_parts, whole

# The peak rates for a run of `_USUAL_UPDATES`. Longer runs do best with smaller steps.
_RATE, _NORMALIZED_RATE = 0.03, 0.066
_USUAL_UPDATES, _LENGTH_EXPONENT = 400, -0.4
_MOMENTUM = 0.8
# The root mean square of a typical Adam update, in units of its rate (Liu et al., 2502.16982).
_ADAM_STEP = 0.2
_LEAST_SIDE = 2
# Bounds the temporary memory of one batched orthogonalization.
_BATCH_ELEMENTS = 2**22
_MOST_EXTRA_FLOPS = 0.5
# On a CPU, smaller matrices take about half as long in float32 as in bfloat16.
_LEAST_BFLOAT16_SIDE = 128


class Muon(InsideOptimizer):
    """Steps each hidden weight along its orthogonalized Nesterov momentum.

    `rate` is the step at the peak of the user's schedule. By default it follows from the run's
    length, and for pretrained weights from the user's own rate.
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
        self._weights: dict[Tensor, Weight] = {}
        self.enter_optimizer((SGD, Adam), "SGD, Adam and AdamW")

    def plan(self, dry_run: DryRun, trace: Trace) -> str | None:
        trained, everything = self.context.trained_parameters(), weights_in(trace)
        self._weights = {
            parameter: weight
            for parameter, weight in everything.items()
            if weight.is_hidden and parameter in trained and parameter.is_floating_point()
            if min(_matrix_shape(parameter, weight)) >= _LEAST_SIDE
        }
        if not self._weights:
            return "the model trains no weight matrix between its first layer and its head"
        self._is_pretrained = self.context.is_pretrained
        if self.is_automatic and self._is_pretrained:
            return UNPROVEN_WHEN_PRETRAINED
        extra = sum(_flops(parameter, weight) for parameter, weight in self._weights.items()) / (
            3 * self.context.calls_per_update * max(1, sum(w.flops for w in everything.values()))
        )
        if self.is_automatic and extra > _MOST_EXTRA_FLOPS:
            return f"with so small a batch it would add {extra:.0%} to an update's arithmetic"
        self._has_bfloat16 = self.context.broadcast(has_native_bfloat16(dry_run.device))
        dtypes = {str(self._dtype_for(*pair)) for pair in self._weights.items()}
        share = sum(p.numel() for p in self._weights) / sum(p.numel() for p in trained)
        self.report_applied(
            f"{len(self._weights)} tensors, {share:.0%} of the trained parameters; "
            f"orthogonalized in {' and '.join(sorted(dtypes)).replace('torch.', '')}"
        )
        return None

    def _dtype_for(self, parameter: Tensor, weight: Weight) -> torch.dtype:
        is_small = parameter.is_cpu and min(_matrix_shape(parameter, weight)) < _LEAST_BFLOAT16_SIDE
        return torch.bfloat16 if self._has_bfloat16 and not is_small else torch.float32

    def before_update(self, update: Update, optimizer: Optimizer) -> None:
        if not self.applied:
            return
        peak = self._peak.follow()
        with torch.autocast(next(iter(self._weights)).device.type, enabled=False):
            for group in optimizer.param_groups:
                for batch in self._batches(group):
                    self._step(batch, group, peak)
                    # Without a gradient, the user's optimizer passes a tensor by.
                    for parameter in batch:
                        update.scope.callback(setattr, parameter, "grad", parameter.grad)
                        parameter.grad = None

    def _batches(self, group: Group) -> Iterator[list[Tensor]]:
        alike: dict[Any, list[Tensor]] = defaultdict(list)
        for p in group["params"]:
            if p.grad is not None and (weight := self._weights.get(p)):
                kind = (weight.output_axis, weight.blocks, weight.is_normalized)
                alike[p.shape, p.dtype, p.device, kind].append(p)
        for parameters in alike.values():
            size = max(1, _BATCH_ELEMENTS // parameters[0].numel())
            yield from (parameters[i : i + size] for i in range(0, len(parameters), size))

    def _step(self, batch: list[Tensor], group: Group, peak: float) -> None:
        weight = self._weights[batch[0]]
        on_sphere = weight.is_normalized and not self._is_pretrained
        directions = self._orthogonal(self._advance_momentum(batch, group), weight)
        rows, columns = _matrix_shape(batch[0], weight)
        share = learning_rate_of(group) / peak * (1 if group["maximize"] else -1)
        if on_sphere:
            return _turn(batch, directions, share * self._peak_rate(_NORMALIZED_RATE))
        if self.rate is None and self._is_pretrained and isinstance(self._optimizer, Adam):
            size = peak * _ADAM_STEP * math.sqrt(max(rows, columns))
        else:
            size = self._peak_rate(_RATE) * math.sqrt(max(1, rows / columns))
        if group["weight_decay"]:
            torch._foreach_mul_(
                local_parts(batch), 1 - learning_rate_of(group) * group["weight_decay"]
            )
        torch._foreach_add_(local_parts(batch), _own_parts(batch, directions), alpha=share * size)

    def _peak_rate(self, usual: float) -> float:
        if self.rate is not None:
            return self.rate
        budget = self.context.budget
        updates = max(budget.expected_updates or 2 * budget.updates, _USUAL_UPDATES / 2)
        return float(usual * (updates / _USUAL_UPDATES) ** _LENGTH_EXPONENT)

    def _advance_momentum(self, batch: list[Tensor], group: Group) -> Tensor:
        """Uses the optimizer's own slots, so that its checkpoints and a plain restart both work."""
        momentum = self.momentum
        gradients = [p.grad for p in batch if p.grad is not None]
        states = [self._state_of(parameter, group) for parameter in batch]
        if isinstance(self._optimizer, SGD):
            buffers, portion = [state["momentum_buffer"] for state in states], 1.0
        else:
            buffers, portion = [state["exp_avg"] for state in states], 1 - momentum
            squares, decay = [state["exp_avg_sq"] for state in states], float(group["betas"][1])
            torch._foreach_mul_(squares, decay)
            torch._foreach_addcmul_(squares, gradients, gradients, 1 - decay)
            torch._foreach_add_([state["step"] for state in states], 1)
        torch._foreach_mul_(buffers, momentum)
        torch._foreach_add_(buffers, gradients, alpha=portion)
        ahead = torch._foreach_mul(buffers, momentum)
        torch._foreach_add_(ahead, gradients, alpha=portion)
        return torch.stack([whole(tensor) for tensor in ahead])

    def _state_of(self, parameter: Tensor, group: Group) -> dict[str, Any]:
        state: dict[str, Any] = self._optimizer.state[parameter]
        if isinstance(self._optimizer, SGD):
            if state.get("momentum_buffer") is None:
                state["momentum_buffer"] = torch.zeros_like(parameter)
        elif not state:
            on_device = group["fused"] or group["capturable"]
            state["step"] = torch.zeros((), device=parameter.device if on_device else "cpu")
            slots = ["exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * group["amsgrad"]]
            state.update((slot, torch.zeros_like(parameter)) for slot in slots)
        return state

    def _orthogonal(self, stacked: Tensor, weight: Weight) -> Tensor:
        result = stacked.to(self._dtype_for(stacked[0], weight))
        if _has_taps(stacked[0]):
            # A kernel is so wide a matrix that its outputs alone would leave its inputs correlated.
            result = _orthogonal_along(result, 1 - weight.output_axis, 1)
        result = _orthogonal_along(result, weight.output_axis, weight.blocks)
        return result.to(stacked.dtype).contiguous()


def _matrix_shape(parameter: Tensor, weight: Weight) -> tuple[int, int]:
    outputs = parameter.shape[weight.output_axis]
    return outputs // weight.blocks, parameter.numel() // max(outputs, 1)


def _has_taps(parameter: Tensor) -> bool:
    return math.prod(parameter.shape[2:]) > 1


def _flops(parameter: Tensor, weight: Weight) -> int:
    once = weight.blocks * orthogonalization_flops(*_matrix_shape(parameter, weight))
    return once * (1 + _has_taps(parameter))


def _orthogonal_along(stacked: Tensor, axis: int, blocks: int) -> Tensor:
    """Makes each tensor's slices along `axis` orthogonal, within each of `blocks` equal parts."""
    by_slice = stacked.movedim(1 + axis, 1)
    matrices = by_slice.reshape(len(stacked) * blocks, by_slice.shape[1] // blocks, -1)
    return orthogonalize(matrices).reshape(by_slice.shape).movedim(1, 1 + axis)


def _own_parts(batch: list[Tensor], stacked: Tensor) -> list[Tensor]:
    pairs = zip(batch, stacked.unbind(), strict=True)
    return [local(laid_out_like(parameter, tensor)) for parameter, tensor in pairs]


def _turn(batch: list[Tensor], directions: Tensor, angle: float) -> None:
    """Move each weight by `angle` times its norm, and keep that norm.

    Behind a norm only a weight's direction counts, so this rate means the same in every layer.
    """
    if not angle:
        return
    axes = tuple(range(1, directions.dim()))

    def norms(stacked: Tensor) -> Tensor:
        lengths: Tensor = torch.linalg.vector_norm(stacked, dim=axes, keepdim=True)
        return lengths

    tiny = torch.finfo(directions.dtype).tiny
    weights = torch.stack([whole(weight) for weight in batch])
    radii = norms(weights)
    radii = radii.where(radii > 0, 1)  # a weight that starts at zero must be able to leave it
    weights.addcmul_(directions / norms(directions).clamp_min(tiny), radii, value=angle)
    weights.div_(norms(weights).clamp_min(tiny)).mul_(radii)
    torch._foreach_copy_(local_parts(batch), _own_parts(batch, weights))
