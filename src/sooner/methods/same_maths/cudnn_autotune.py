"""Lets cuDNN time its convolution algorithms for each input shape."""

from contextlib import ExitStack

import torch

from sooner.autotune.method import Autotuned, Conditions
from sooner.graph.trace import Trace
from sooner.runtime.dry_run import DryRun


class CudnnAutotune(Autotuned):
    """Sets `torch.backends.cudnn.benchmark`, for the whole process."""

    name = "cudnn_autotune"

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

    def usually_wins(self, conditions: Conditions) -> bool:
        return True

    def install(self, undo: ExitStack) -> None:
        cudnn = torch.backends.cudnn
        undo.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
        cudnn.benchmark = True
