"""TensorFloat-32 for float32 matrix products on CUDA."""

import torch

from sooner._versions import cuda_matmul_precision, tf32_matmuls
from sooner.hardware.switches import Switch
from sooner.profile.profile import Profile
from sooner.transforms.base import Choice, Transform

_SWITCH = Switch(tf32_matmuls)
_REFUSED = "you have asked torch for full float32 precision"


class TF32(Transform):
    """Only on request, since it also rounds the products that must stay in float32."""

    name = "tf32"

    def choose(self, profile: Profile) -> Choice:
        device = profile.device
        if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 0):
            return self.off("it needs a CUDA device, Ampere or newer")
        if cuda_matmul_precision() == "ieee":
            return self.off(_REFUSED)
        if self.must_pay:
            return self.off("it rounds every product of an update, so it is used only on request")
        return Choice(True, "for the whole process, during each update")

    def apply(self, choice: Choice) -> None:
        self.hold_in_updates(_SWITCH)
        self.listen(self.context.wrappers.on_pass, self._give_way)

    def _give_way(self, *_: object) -> None:
        if cuda_matmul_precision() == "ieee":
            self.stand_aside(_REFUSED)
