"""Dropout on a CPU from one random byte an element, where torch draws a 64-bit number."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sooner._versions import open_multi_head_attention
from sooner.autotune.method import Conditions
from sooner.functional.dropout import draw_seed, keep_mask
from sooner.profile.trace import Op, Trace
from sooner.runtime.dry_run import DryRun
from sooner.runtime.method import AUTO, Stage
from sooner.transforms.masks import OwnMasks

# Below this many elements, setting up a generator costs more than it saves.
_LEAST_ELEMENTS = 1 << 15


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    is_dense = input.layout == torch.strided and not input.is_nested and input.is_cpu
    if not (
        is_dense and input.is_floating_point() and training and isinstance(p, float) and 0 < p < 1
    ):
        return F.dropout(input, p, training, inplace)
    keep = keep_mask(input.shape, p, draw_seed(), input.device)
    return (input.mul_(keep) if inplace else input * keep).mul_(1 / (1 - p))


class _Masks(TorchFunctionMode):
    def __init__(self, least_elements: int) -> None:
        super().__init__()
        self.least_elements = least_elements

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.dropout and type(args[0]) is Tensor and args[0].numel() >= self.least_elements:
            return _dropout(*args, **kwargs)
        if func is F.multi_head_attention_forward:
            with self:
                return open_multi_head_attention(*args, **kwargs)
        return func(*args, **kwargs)


class Dropout(OwnMasks):
    """The masks have the distribution of torch's, and follow from its generator."""

    name = "dropout"
    # Outside the attention kernel, whose own dropout it then sees.
    stage = Stage.RUNTIME

    def obstacle(self, dry_run: DryRun, trace: Trace) -> str | None:
        self._least_elements = _LEAST_ELEMENTS if self.use == AUTO else 1

        def drops(op: Op) -> bool:
            return trace.is_dropout(op) and math.prod(op.shape) >= self._least_elements

        super().obstacle(dry_run, trace)
        self._callers = trace.callers(drops)
        if dry_run.device.type != "cpu":
            return f"on a {dry_run.device.type} device, torch's own dropout is cheap"
        if self.context.is_compiled_by_user:
            return "you compile the model yourself"
        return None if self._callers else "the model has no dropout on a large tensor"

    def usually_wins(self, conditions: Conditions) -> bool:
        return True

    def install(self, undo: ExitStack) -> None:
        for module in self._callers:
            undo.callback(self.context.intercept(module, self._with_cheap_masks))

    def _with_cheap_masks(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not self.is_acting:
            return forward(*args, **kwargs)
        with _Masks(self._least_elements):
            return forward(*args, **kwargs)
