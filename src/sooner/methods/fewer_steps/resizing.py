"""Progressive resizing: most of a run trains on smaller, cheaper images."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sooner._torch_private import is_batch_norm
from sooner.errors import ConfigError, real_number, summarize
from sooner.functional.resizing import shrink_images, shrink_positions
from sooner.graph.images import ImageEntry, find_image_entry
from sooner.graph.pytree import map_tensors, tensors_in
from sooner.graph.trace import Trace
from sooner.methods.fewer_steps.base import UNPROVEN_WHEN_PRETRAINED, RuleBased
from sooner.runtime.dry_run import DryRun
from sooner.runtime.events import Call
from sooner.runtime.method import Stage
from sooner.settings import (
    Part,
    PositiveShare,
)

Size = tuple[int, int]

_ADDITIONS = (Tensor.add, Tensor.add_, Tensor.__add__, Tensor.__iadd__, Tensor.__radd__, torch.add)
_NOT_AN_INPUT = "its images could not be found among its inputs"
_LEAST_PIXELS = 12
# The share of the small-image time that the smallest size takes.
_FIRST_STAGE = 2 / 3
_CATCH_UP_UPDATES = 10


class _FittedPositions(TorchFunctionMode):
    """Shrinks a position table at the moment it is added to fewer patches than it has."""

    def __init__(self, grid: Size, smaller: Size) -> None:
        super().__init__()
        self._grid, self._smaller = grid, smaller

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func in _ADDITIONS and len(args) == 2:
            args = (self._fitted(args[0], args[1]), self._fitted(args[1], args[0]))
        return func(*args, **(kwargs or {}))

    def _fitted(self, table: Any, tokens: Any) -> Any:
        if not all(isinstance(value, Tensor) and value.dim() >= 2 for value in (table, tokens)):
            return table
        surplus = math.prod(self._grid) - math.prod(self._smaller)
        if surplus and table.shape[-2] - tokens.shape[-2] == surplus:
            return shrink_positions(table, self._grid, self._smaller)
        return table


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
        self.context.budget.require(self.name)
        self._installed = self.context.until_removal()
        self._scales: tuple[float, ...] = ()
        # The present pass's scale, and the size that it gave.
        self._scale, self._size = 1.0, (0, 0)
        # Updates at full size since the last one on small images, while statistics catch up.
        self._since_small: int | None = None

    def plan(self, dry_run: DryRun, trace: Trace) -> str | None:
        self._installed.close()
        entry = find_image_entry(trace)
        if isinstance(entry, str):
            return entry
        if self.is_automatic and self.context.is_pretrained:
            return UNPROVEN_WHEN_PRETRAINED
        self._entry: ImageEntry = entry
        # The coarsest feature map keeps 2×2 cells, or its kernels' outer taps would stop learning.
        least = max(_LEAST_PIXELS * self.is_automatic, 2 * entry.total_stride) / min(entry.size)
        smallest = max(self.smallest, least)
        if smallest > 0.9:
            return f"its {_pixels(entry.size)} images are as small as this model can use"
        self._scales = (smallest, (1 + smallest) / 2)
        full = _output_shapes(dry_run, [])
        objections = []
        # The first layer comes after a model's own conversion of its input, and its size check.
        for at_first_layer in (False, True):
            self._at_first_layer = at_first_layer
            self._install()
            if not (objection := self._objection(dry_run, full)):
                sizes = dict.fromkeys(self._size_at(entry.size, scale) for scale in self._scales)
                self.report_applied(
                    f"{', then '.join(map(_pixels, sizes))}; full size from {self.until:.0%} on"
                )
                return None
            objections.append(objection)
            # Only a position table is known to be all that such a check protects.
            if objection != _NOT_AN_INPUT and not entry.position_adders:
                break
        self._installed.close()
        return objections[0]

    def _install(self) -> None:
        self._installed.close()
        intercept, entry = self.context.intercept, self._entry
        for module in entry.position_adders:
            self._installed.callback(intercept(module, self._with_fitted_positions))
        if self._at_first_layer:
            self._installed.callback(intercept(entry.layer, self._with_smaller_images))

    def _objection(self, dry_run: DryRun, full: list[torch.Size]) -> str | None:
        try:
            for scale in self._scales:
                self._scale, self._size = scale, (0, 0)
                if _output_shapes(dry_run, [self]) != full:
                    return "the shape of the model's output depends on the size of its images"
                if self._size == (0, 0):
                    return _NOT_AN_INPUT
        except Exception as error:
            return f"the model does not run on smaller images ({summarize(error)})"
        finally:
            self._scale = 1.0
        return None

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
        return {"since_small": self._since_small}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._since_small = state.get("since_small")

    def _scale_at(self, progress: float) -> float:
        if progress >= self.until:
            return 1.0
        return self._scales[progress >= _FIRST_STAGE * self.until]

    def _size_at(self, size: Sequence[int], scale: float) -> Size:
        step = self._entry.size_step
        height, width = (min(side, max(1, round(side * scale / step)) * step) for side in size)
        return height, width

    def _smaller(self, tensor: Tensor) -> Tensor:
        is_image = tensor.dim() == 4 and tensor.shape[1] == self._entry.channels
        if self._scale == 1 or not is_image or not tensor.is_floating_point():
            return tensor
        self._size = self._size_at(tensor.shape[2:], self._scale)
        return shrink_images(tensor, self._size)

    def _with_smaller_images(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return forward(*map_tensors(self._smaller, args), **kwargs)

    def _with_fitted_positions(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._scale == 1:
            return forward(*args, **kwargs)
        entry = self._entry
        smaller = entry.grid_at(self._size_at(entry.size, self._scale))
        with _FittedPositions(entry.grid_at(entry.size), smaller):
            return forward(*args, **kwargs)

    def unfinished(self) -> str | None:
        if self.applied and self._scale < 1:
            return f"on small images ({_pixels(self._size)})"
        return None


def _output_shapes(dry_run: DryRun, methods: Sequence[Resizing]) -> list[torch.Size]:
    return dry_run.forward(methods, lambda output: [tensor.shape for tensor in tensors_in(output)])


def _pixels(size: Sequence[int]) -> str:
    return f"{size[0]}×{size[1]}"
