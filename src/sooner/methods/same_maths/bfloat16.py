"""Mixed precision: training passes run under bfloat16 autocast."""

import torch
from torch import Tensor

from sooner._torch_private import in_autocast_block
from sooner.autotune.hardware import has_native_bfloat16
from sooner.autotune.probe import Probe
from sooner.autotune.tunable import Tunable
from sooner.autotune.tuning import Tuner
from sooner.graph.nested import map_tensors
from sooner.graph.trace import Trace
from sooner.optim.optimizers import runs_line_search
from sooner.runtime.method import Call, Stage


def _to_float32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor


class Bfloat16(Tunable):
    """Weights, gradients and outputs stay float32. A user's own autocast block wins."""

    name = "bfloat16"
    stage = Stage.PRECISION

    _casting = False

    def obstacle(self, probe: Probe, trace: Trace) -> str | None:
        self._device_type = probe.device.type
        dtypes = {p.dtype for p in probe.model.parameters() if p.is_floating_point()}
        if others := dtypes - {torch.float32}:
            return f"the model has {others.pop()} weights, so its precision is left to it"
        if in_autocast_block() or trace.is_autocast:
            return "your own autocast block decides the precision"
        return None

    def decide(self, tuner: Tuner) -> None:
        """Only turns it on: the tuner judges a precision together with its best kernels."""
        if not tuner.probe.agree(has_native_bfloat16(tuner.probe.device)):
            self.drop(f"this {self._device_type} device has no native bfloat16")
        elif runs_line_search(self.engine.optimizer) or any(
            method.replaces_optimizer for method in self.engine.methods
        ):
            self.drop("a line search needs a precise loss")
        else:
            self.choose(True)

    def before_forward(self, call: Call) -> None:
        if not call.recomputing:  # checkpointing opens an autocast block of its own
            self._casting = self.is_on and self.is_installed and not in_autocast_block()
        if self._casting:
            call.scope.enter_context(torch.autocast(self._device_type, torch.bfloat16))

    def after_forward(self, call: Call) -> None:
        if self._casting:
            call.output = map_tensors(_to_float32, call.output)
