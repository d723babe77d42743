"""Progressive resizing: most of a run trains on smaller, cheaper images."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sooner._torch_private import is_batch_norm
from sooner.errors import ConfigError, real_number, summarize
from sooner.functional.resizing import agreement, kept_variance, shrink_images
from sooner.methods.fewer_steps.base import (
    UNPROVEN_WHEN_PRETRAINED,
    UPDATES_FOR_CHEAPER_STEPS,
    RuleBased,
)
from sooner.methods.fewer_steps.fitted_positions import FittedPositions, Size
from sooner.profile.images import ImageEntry, find_image_entry
from sooner.profile.pytree import map_tensors, tensors_in
from sooner.profile.sandbox import Inputs
from sooner.profile.trace import Trace
from sooner.runtime.dry_run import DryRun
from sooner.runtime.events import Call, Update
from sooner.runtime.method import Stage
from sooner.settings import Part, PositiveShare

_NOT_AN_INPUT = "its images could not be found among its inputs"
_EVALUATES = (
    "the loop evaluates in mid-run, and might act on the low scores that resizing gives; if it "
    'only logs them, pass config={"resizing": {}}'
)
_LEAST_PIXELS = 12
# Photographs and clean digits keep over 90% at half their size.
_LEAST_KEPT_VARIANCE = 0.8
# Of the model's scores for small and for full images. On photographs it stays above 0.9. Where
# objects always have one size, as digits do, it is 0.5 to 0.85, and resizing costs Muon's lead.
_LEAST_AGREEMENT = 0.85
# The ranks confer at so many points of a run, and the first few also measure that agreement.
_CHECKS, _AGREEMENT_CHECKS = 16, 4
# The share of the small-image time that the smallest size takes.
_FIRST_STAGE = 2 / 3
_CATCH_UP_UPDATES = 10


class Resizing(RuleBased):
    """Trains at `smallest` times the images' size, then halfway to it, and at last at full size.

    `until` is the share of the run after which images keep their size.
    """

    name = "resizing"
    stage = Stage.INPUTS
    follows_budget = True

    def __init__(
        self, smallest: Part = 0.5, until: PositiveShare = 0.75, *, use: Any = True
    ) -> None:
        super().__init__(use)
        self.smallest, self.until = real_number("smallest", smallest), real_number("until", until)
        if self.smallest >= 1 or self.until > 1:
            raise ConfigError(
                "resizing's smallest must be below 1 and its until at most 1, "
                f"got {smallest!r} and {until!r}."
            )

    def set_up(self) -> None:
        super().set_up()
        self.stay_out(self.reason_against_length(*UPDATES_FOR_CHEAPER_STEPS))
        self._stopped: str | None = None
        self._has_evaluated, self._checks = False, 0
        self._installed = self.context.until_removal()
        self._scales: tuple[float, ...] = ()
        # The present pass's scale, and the size that it gave.
        self._scale, self._size = 1.0, (0, 0)
        # In the dry runs of the automatic choice: the share of variance that the images keep.
        self._kept: float | None = None
        # Updates at full size since the last one on small images, while statistics catch up.
        self._since_small: int | None = None

    def plan(self, dry_run: DryRun, trace: Trace) -> str | None:
        self._installed.close()
        entry = self._stopped or find_image_entry(trace)
        if isinstance(entry, str):
            return entry
        if self.is_automatic and self.context.is_pretrained:
            return UNPROVEN_WHEN_PRETRAINED
        self._entry: ImageEntry = entry
        # The coarsest feature map keeps 2×2 cells, or its kernels' outer taps would stop learning.
        self._least_side = max(_LEAST_PIXELS * self.is_automatic, 2 * entry.total_stride)
        smallest = max(self.smallest, self._least_side / min(entry.size))
        if smallest > 0.9:
            return f"its {_pixels(entry.size)} images are as small as this model can use"
        self._scales = (smallest, (1 + smallest) / 2)
        full = _output_shapes(dry_run, [])
        reasons = []
        # The first layer comes after a model's own conversion of its input, and its size check.
        for at_first_layer in (False, True):
            self._at_first_layer = at_first_layer
            self._install()
            if not (reason := self._reason_against_sizes(dry_run, full)):
                sizes = dict.fromkeys(self._size_at(entry.size, scale) for scale in self._scales)
                self.report_applied(
                    f"{', then '.join(map(_pixels, sizes))}; full size from {self.until:.0%} on"
                )
                return None
            reasons.append(reason)
            # Only a position table is known to be all that such a check protects.
            if reason != _NOT_AN_INPUT and not entry.position_adders:
                break
        self._installed.close()
        return reasons[0]

    def _install(self) -> None:
        self._installed.close()
        intercept, entry = self.context.intercept, self._entry
        for module in entry.position_adders:
            self._installed.callback(intercept(module, self._with_fitted_positions))
        if self._at_first_layer:
            self._installed.callback(intercept(entry.layer, self._with_smaller_images))

    def _reason_against_sizes(self, dry_run: DryRun, full: list[torch.Size]) -> str | None:
        try:
            for scale in self._scales:
                self._scale, self._size = scale, (0, 0)
                self._kept = 1.0 if self.is_undecided else None
                if _output_shapes(dry_run, [self]) != full:
                    return "the shape of the model's output depends on the size of its images"
                if self._size == (0, 0):
                    return _NOT_AN_INPUT
                if self._kept is not None and self._kept < _LEAST_KEPT_VARIANCE:
                    return f"its images would lose {1 - self._kept:.0%} of their variance"
        except Exception as error:
            return f"the model does not run on smaller images ({summarize(error)})"
        finally:
            self._scale, self._kept = 1.0, None
        return None

    def can_judge_loop(self) -> bool:
        """A schedule that is set by hand shows at the second update."""
        return self._will_reach_its_end() or self.context.updates > 0

    def reason_against_loop(self, update: Update) -> str | None:
        if (reason := super().reason_against_loop(update)) or self._will_reach_its_end():
            return reason
        return "the loop has no schedule of its own, so it may stop while images are small"

    def _will_reach_its_end(self) -> bool:
        return self._own_schedule.is_planned or self.context.budget.total_seconds is not None

    def before_evaluation(self, inputs: Inputs) -> None:
        if self.is_automatic and self.applied and self._is_early():
            self._has_evaluated = True
            if not self.context.in_lockstep:
                self.take_blame(_EVALUATES)

    def may_have_caused(self, error: Exception) -> bool:
        return self._scale < 1

    def take_blame(self, reason: str) -> None:
        """Leaves `failure` unset: one rank may stop alone, and must still plan with the rest."""
        self._stopped = reason
        self.stand_aside(reason)

    def begin_update(self, dry_run: DryRun) -> None:
        checks = int(_CHECKS * self.context.budget.progress)
        if self._verdict != "" or not self._is_early() or checks <= self._checks:
            return
        self._checks = checks
        reason = self.context.any_reason(_EVALUATES if self._has_evaluated else self._stopped)
        if not reason and self.applied and checks <= _AGREEMENT_CHECKS:
            reason = self.context.any_reason(self._reason_against_learning(dry_run))
        if reason:
            self._verdict = reason
            self.take_blame(reason)

    def _reason_against_learning(self, dry_run: DryRun) -> str | None:
        """Whether what the model has learnt from small images holds for full ones."""
        self._scale = self._scales[0]
        try:
            small, full = (dry_run.forward(methods, _scores_in) for methods in ([self], []))
        except Exception as error:
            return f"it could not be checked ({summarize(error)})"
        finally:
            self._scale = 1.0
        if small is None or full is None:
            return "it could not be checked, since the model returns no scores"
        if (found := agreement(small, full)) >= _LEAST_AGREEMENT:
            return None
        return (
            f"back to full size at update {self.context.updates}, since the model's scores for "
            f"small and full images correlate by only {found:.2f}"
        )

    def _is_early(self) -> bool:
        return self.context.budget.progress < self.until

    def before_forward(self, call: Call) -> None:
        if not call.is_dry_run:
            self._scale = self._scale_at(self.context.budget.progress) if self.applied else 1.0
        call.is_temporary |= self._scale < 1
        if self._scale < 1 and not self._at_first_layer:
            call.args, call.kwargs = map_tensors(self._smaller, (call.args, call.kwargs))
        if self._scale == 1 and self._since_small is not None and not call.is_dry_run:
            self._forget_small_statistics(call, 1 / (self._since_small + 1))

    def _forget_small_statistics(self, call: Call, momentum: float) -> None:
        """BatchNorm would take tens of steps for that, which a short run does not have left."""
        call.is_temporary = True
        for norm in filter(is_batch_norm, self.context.model.modules()):
            if isinstance(own := norm.momentum, float) and 0 < own < momentum:
                call.scope.callback(setattr, norm, "momentum", own)
                vars(norm)["momentum"] = momentum

    def after_update(self) -> None:
        if self._scale < 1:
            self._since_small = 0
        elif self._since_small is not None:
            count = self._since_small + 1
            self._since_small = count if count < _CATCH_UP_UPDATES else None

    def state_dict(self) -> dict[str, Any]:
        own = {"since_small": self._since_small, "stopped": self._stopped}
        return super().state_dict() | own | {"checks": self._checks}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._since_small, self._stopped = state.get("since_small"), state.get("stopped")
        self._checks = state.get("checks", 0)

    def _scale_at(self, progress: float) -> float:
        if progress >= self.until:
            return 1.0
        return self._scales[progress >= _FIRST_STAGE * self.until]

    def _size_at(self, size: Sequence[int], scale: float) -> Size:
        step, scale = self._entry.size_step, max(scale, self._least_side / max(1, min(size)))
        if scale >= 1:
            return size[0], size[1]
        height, width = (min(side, max(1, round(side * scale / step)) * step) for side in size)
        return height, width

    def _smaller(self, tensor: Tensor) -> Tensor:
        is_image = tensor.dim() == 4 and tensor.shape[1] == self._entry.channels
        if self._scale == 1 or not is_image or not tensor.is_floating_point():
            return tensor
        self._size = self._size_at(tensor.shape[2:], self._scale)
        if self._size == tensor.shape[2:]:
            return tensor
        smaller = shrink_images(tensor, self._size)
        if self._kept is not None:
            self._kept = min(self._kept, kept_variance(tensor, smaller))
        return smaller

    def _with_smaller_images(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return forward(*map_tensors(self._smaller, args), **kwargs)

    def _with_fitted_positions(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._scale == 1:
            return forward(*args, **kwargs)
        entry = self._entry
        smaller = entry.grid_at(self._size_at(entry.size, self._scale))
        with FittedPositions(entry.grid_at(entry.size), smaller):
            return forward(*args, **kwargs)

    def unfinished(self) -> str | None:
        if self.applied and self._scale < 1:
            return f"on small images ({_pixels(self._size)})"
        return None


def _output_shapes(dry_run: DryRun, methods: Sequence[Resizing]) -> list[torch.Size]:
    return dry_run.forward(methods, lambda output: [tensor.shape for tensor in tensors_in(output)])


def _scores_in(output: Any) -> Tensor | None:
    matrices = (t for t in tensors_in(output) if t.dim() == 2 and t.is_floating_point())
    return next((matrix.detach() for matrix in matrices), None)


def _pixels(size: Sequence[int]) -> str:
    return f"{size[0]}×{size[1]}"
