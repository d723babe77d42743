"""Lets cuDNN time its convolution algorithms for each input shape."""

import contextlib
from collections.abc import Iterator

import torch

from sooner.hardware.switches import Switch
from sooner.profile.products import CONVOLUTION_NAMES
from sooner.profile.profile import Profile
from sooner.profile.sandbox import Inputs
from sooner.runtime.events import Batch
from sooner.runtime.technique import AUTO
from sooner.runtime.wrappers import Kind
from sooner.transforms.base import Choice, Transform

# A search runs up to ten plans several times, so it costs dozens of steps for each shape.
_LEAST_UPDATES, _MOST_SHAPES = 1000, 4


@contextlib.contextmanager
def _benchmarking() -> Iterator[None]:
    cudnn = torch.backends.cudnn
    before, cudnn.benchmark = cudnn.benchmark, True
    try:
        yield
    finally:
        cudnn.benchmark = before and cudnn.benchmark


_SWITCH = Switch(_benchmarking)


class CudnnAutotune(Transform):
    """Sets `torch.backends.cudnn.benchmark` during each update."""

    name = "cudnn_autotune"

    def choose(self, profile: Profile) -> Choice:
        cudnn, length = torch.backends.cudnn, self.context.budget.expected_updates
        if profile.device.type != "cuda" or not cudnn.enabled:
            return self.off("it needs a CUDA device with cuDNN")
        if not any(op.name in CONVOLUTION_NAMES for op in profile.products):
            return self.off("the model has no convolution")
        if cudnn.deterministic or torch.are_deterministic_algorithms_enabled():
            return self.off("deterministic algorithms were asked for")
        if cudnn.benchmark and not _SWITCH.is_held:
            return self.off("it is on already")
        if self.must_pay and length is not None and length < _LEAST_UPDATES:
            return self.off(f"its search would not repay in {length:.0f} updates")
        return Choice(True, "cuDNN times its own algorithms")

    def apply(self, choice: Choice) -> None:
        self._batches: set[Batch] = set()
        self.hold_in_updates(_SWITCH)
        if self.use == AUTO:
            self.listen(self.context.wrappers.on_pass, self._count_shapes)

    def _count_shapes(self, kind: Kind, inputs: Inputs) -> None:
        if kind == Kind.TRAINING:
            self._batches.add(Batch.of(inputs))
        if len(self._batches) > _MOST_SHAPES:
            reason = "the batches keep changing shape, and each shape costs a search"
            self.stand_aside(reason, for_good=True)
