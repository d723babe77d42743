"""TensorFloat-32 for float32 matrix products on CUDA."""

from contextlib import ExitStack

import torch

from sooner._versions import cuda_matmul_precision, tf32_matmuls
from sooner.autotune.method import Autotuned
from sooner.profile.trace import Trace
from sooner.runtime.dry_run import DryRun

_REFUSED = "you have asked torch for full float32 precision"


class TF32(Autotuned):
    """A setting of the whole process, since the backward pass runs outside the model's call."""

    name = "tf32"
    lowers_precision = True

    def obstacle(self, dry_run: DryRun, trace: Trace) -> str | None:
        device = dry_run.device
        if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 0):
            return "it needs a CUDA device, Ampere or newer"
        if cuda_matmul_precision() == "ieee":
            return _REFUSED
        if not self.is_on and cuda_matmul_precision() == "tf32":
            return "it is on already"
        return None

    def install(self, undo: ExitStack) -> None:
        if cuda_matmul_precision() != "ieee":
            undo.enter_context(tf32_matmuls())

    def begin_update(self, dry_run: DryRun) -> None:
        if self.is_on and cuda_matmul_precision() != "tf32":
            self.step_back(_REFUSED)
