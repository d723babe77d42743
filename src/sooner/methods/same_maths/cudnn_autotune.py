"""Lets cuDNN time its convolution algorithms for each input shape."""

from contextlib import ExitStack

import torch

from sooner.autotune.probe import Probe
from sooner.autotune.tunable import Tunable
from sooner.graph.trace import Trace


class CudnnAutotune(Tunable):
    """Sets `torch.backends.cudnn.benchmark`, for the whole process."""

    name = "cudnn_autotune"

    def obstacle(self, probe: Probe, trace: Trace) -> str | None:
        if probe.device.type != "cuda" or not torch.backends.cudnn.enabled:
            return "it needs a CUDA device with cuDNN"
        if not any(op.name.startswith("conv") for op in trace.ops):
            return "the model has no convolution"
        if torch.backends.cudnn.deterministic or torch.are_deterministic_algorithms_enabled():
            return "deterministic algorithms were asked for"
        if not self.is_on and torch.backends.cudnn.benchmark:
            return "it is on already"
        return None

    def install(self, undo: ExitStack) -> None:
        cudnn = torch.backends.cudnn
        undo.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
        cudnn.benchmark = True
