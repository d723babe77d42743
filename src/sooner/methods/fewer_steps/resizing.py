"""Progressive resizing: most of a run trains on smaller, cheaper images."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sooner._torch_private import is_batch_norm
from sooner.errors import ConfigError, real_number, summarize
from sooner.functional.resizing import agreement, kept_variance, shrink_images
from sooner.methods.fewer_steps.base import UNPROVEN_WHEN_PRETRAINED, RuleBased
from sooner.methods.fewer_steps.fitted_positions import FittedPositions, Size
from sooner.profile.images import ImageEntry, find_image_entry
from sooner.profile.pytree import map_tensors, tensors_in
from sooner.profile.trace import Trace
from sooner.runtime.dry_run import DryRun
from sooner.runtime.events import Call, Update
from sooner.runtime.method import Stage
from sooner.settings import Part, PositiveShare

_NOT_AN_INPUT = "its images could not be found among its inputs"
_OTHER_TERMS = "the loss has further terms, whose targets may be measured in pixels"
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
# Meanwhile one update in so many has full size, which keeps validation scores meaningful.
_FULL_SIZE_INTERVAL = 10
_CATCH_UP_UPDATES = 10
# For the automatic choice: so many updates at the end have full size, however short the run is.
_LEAST_FULL_UPDATES = 100
# Muon's lead pays for what small images fail to teach, and it does not grow with the run.
_MOST_SMALL_UPDATES = 3750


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
        self.stay_out(self.reason_against_length())
        self._stopped: str | None = None
        self._checks, self._until = 0, self.until
        self._installed = self.context.until_removal()
        self._scales: tuple[float, ...] = ()
        # The present pass's scale, and the size that it gave.
        self._scale, self._size = 1.0, (0, 0)
        # In the dry runs of the automatic choice: the share of variance that the images keep.
        self._kept: float | None = None
        # Updates at full size since the last one on small images, while statistics catch up.
        self._since_small: int | None = None
        # For how many updates the present one stands in BatchNorm's statistics.
        self._weight = 1

    def plan(self, dry_run: DryRun, trace: Trace) -> str | None:
        self._installed.close()
        entry = self._stopped or find_image_entry(trace)
        if isinstance(entry, str):
            return entry
        if self.is_automatic and self.context.is_pretrained:
            return UNPROVEN_WHEN_PRETRAINED
        most = self.share_of_run(_MOST_SMALL_UPDATES) or 1
        self._until = min(self.until, most, 1 - self.share_of_run(_LEAST_FULL_UPDATES))
        if self._until <= 0:
            return f"the last {_LEAST_FULL_UPDATES} updates keep their size"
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
                    f"{', then '.join(map(_pixels, sizes))}; full size from {self._until:.0%} on"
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
        for norm in filter(is_batch_norm, self.context.model.modules()):
            self._installed.callback(intercept(norm, functools.partial(self._run_norm, norm)))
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
        reason = super().reason_against_loop(update)
        reason = reason or self.context.any_reason(_OTHER_TERMS * self._survey.has_other_terms)
        if reason or self._will_reach_its_end():
            return reason
        return "the loop has no schedule of its own, so it may stop while images are small"

    def _will_reach_its_end(self) -> bool:
        return self._own_schedule.is_planned or self.context.budget.total_seconds is not None

    def may_have_caused(self, error: Exception) -> bool:
        return self._scale < 1

    def take_blame(self, reason: str) -> None:
        """Leaves `failure` unset: one rank may stop alone, and must still plan with the rest."""
        self._stopped, self._weight = reason, 1
        self.stand_aside(reason)

    def begin_update(self, dry_run: DryRun) -> None:
        checks = int(_CHECKS * self.context.budget.progress)
        if self._verdict != "" or not self._is_early() or checks <= self._checks:
            return
        self._checks = checks
        reason = self.context.any_reason(self._stopped)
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
        return self.context.budget.progress < self._until

    def before_forward(self, call: Call) -> None:
        if not call.is_dry_run:
            self._scale, self._weight = self._scale_and_weight()
        call.is_temporary |= self._scale < 1 or self._weight != 1 or self._since_small is not None
        if self._scale < 1 and not self._at_first_layer:
            call.args, call.kwargs = map_tensors(self._smaller, (call.args, call.kwargs))

    def _scale_and_weight(self) -> tuple[float, int]:
        if not (self.applied and self._is_early()):
            return 1.0, 1
        if (self.context.updates + 1) % _FULL_SIZE_INTERVAL == 0:
            return 1.0, _FULL_SIZE_INTERVAL
        return self._scales[self.context.budget.progress >= _FIRST_STAGE * self._until], 0

    def _run_norm(self, norm: Any, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Its running statistics come from full-size images alone, as evaluation's are."""
        is_catching_up = self._since_small is not None and not (self.applied and self._is_early())
        if self._weight == 1 and not is_catching_up:
            return forward(*args, **kwargs)
        own = {"track_running_stats": norm.track_running_stats, "momentum": norm.momentum}
        if not self._weight:
            vars(norm)["track_running_stats"] = False
        elif isinstance(norm.momentum, float) and norm.momentum > 0:
            # At the end, they would take tens of steps to catch up, which a short run lacks.
            least = 1 / ((self._since_small or 0) + 1) if self._weight == 1 else 0
            vars(norm)["momentum"] = max(least, 1 - (1 - norm.momentum) ** self._weight)
        try:
            return forward(*args, **kwargs)
        finally:
            vars(norm).update(own)

    def after_update(self) -> None:
        was_early, self._weight = self._weight != 1, 1
        if was_early:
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
        if self.applied and self._since_small == 0:
            return f"on small images ({_pixels(self._size)})"
        return None


def _output_shapes(dry_run: DryRun, methods: Sequence[Resizing]) -> list[torch.Size]:
    return dry_run.forward(methods, lambda output: [tensor.shape for tensor in tensors_in(output)])


def _scores_in(output: Any) -> Tensor | None:
    matrices = (t for t in tensors_in(output) if t.dim() == 2 and t.is_floating_point())
    return next((matrix.detach() for matrix in matrices), None)


def _pixels(size: Sequence[int]) -> str:
    return f"{size[0]}×{size[1]}"
