"""Lets cuDNN time its convolution algorithms for each input shape."""

from collections.abc import Sequence
from contextlib import ExitStack

import torch

from sooner.autotune.method import Autotuned, Conditions
from sooner.profile.trace import Trace
from sooner.runtime.dry_run import DryRun
from sooner.runtime.events import Batch, Call, StepTimes
from sooner.runtime.method import AUTO

# A search runs up to ten plans several times, so it costs dozens of steps for each shape.
_LEAST_UPDATES, _MOST_SHAPES = 1000, 4


class CudnnAutotune(Autotuned):
    """Sets `torch.backends.cudnn.benchmark`, for the whole process.

    It cannot take turns: cuDNN keeps a shape's first plan, whatever the flag says later.
    """

    name = "cudnn_autotune"
    phase = None

    def set_up(self) -> None:
        super().set_up()
        self._batches: set[Batch] = set()

    def obstacle(self, dry_run: DryRun, trace: Trace) -> str | None:
        if dry_run.device.type != "cuda" or not torch.backends.cudnn.enabled:
            return "it needs a CUDA device with cuDNN"
        if not any(op.name.startswith("conv") for op in trace.ops):
            return "the model has no convolution"
        if torch.backends.cudnn.deterministic or torch.are_deterministic_algorithms_enabled():
            return "deterministic algorithms were asked for"
        if not self.is_on and torch.backends.cudnn.benchmark:
            return "it is on already"
        return None

    def candidates(self, dry_run: DryRun, conditions: Conditions) -> Sequence[bool] | str:
        length = self.context.budget.expected_updates
        if conditions.is_timed and length is not None and length < _LEAST_UPDATES:
            return f"its search would not repay in {length:.0f} updates"
        return [True]

    def usually_wins(self, conditions: Conditions) -> bool:
        return True

    def judge(self, times: StepTimes) -> bool:
        if self.is_on:
            self.settle(True, "cuDNN has timed its own algorithms; it acts on the whole process")
        return True

    def before_forward(self, call: Call) -> None:
        if self.use == AUTO and self.applied and not (call.is_dry_run or call.is_temporary):
            self._batches.add(Batch.of(call.inputs))
            if len(self._batches) > _MOST_SHAPES:
                self.step_back("the batches keep changing shape, and each shape costs a search")

    def install(self, undo: ExitStack) -> None:
        cudnn = torch.backends.cudnn
        undo.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
        cudnn.benchmark = True
