"""Sends float32 matrix products on a CPU to oneDNN, where that is quicker and as exact."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import nn

from sooner._versions import cpu_name, onednn_matmuls
from sooner.hardware.switches import ONEDNN, user_has_set_precision
from sooner.hardware.timings import time_operators
from sooner.profile.products import CONVOLUTION_NAMES, Product
from sooner.profile.profile import Profile
from sooner.profile.sandbox import Inputs, device_of
from sooner.runtime.events import Batch
from sooner.runtime.technique import AUTO
from sooner.runtime.wrappers import Kind
from sooner.transforms.base import Choice, Transform

# The two libraries are either level or far apart, so this line is never near.
_LEAST_SPEED_UP = 1.35
# For each thread, a call of oneDNN costs as much as it saves on so many multiplications.
_BREAK_EVEN = 1 << 20
# Between float32's error, which is near 1e-7, and TensorFloat-32's, which is near 1e-4.
_MOST_ERROR = 5e-6
# Before there is a profile, a linear layer with so many weights shows that products are large.
_LARGE_WEIGHT = 1 << 18
_CPU, _SIDE, _REPEATS = torch.device("cpu"), 256, 12


class OneDnn(Transform):
    """Torch calls oneDNN for float32 only if it may round. Without AMX, it then does not."""

    name = "onednn"

    def reopen(self) -> None:
        """The first update and its replays are in float32, and can decide a short run's time."""
        super().reopen()
        model = self.context.model
        layers = (module for module in model.modules() if isinstance(module, nn.Linear))
        is_large = any(own.in_features * own.out_features >= _LARGE_WEIGHT for own in layers)
        pays = self.applied is None and self.must_pay and is_large and _is_known_to_pay()
        if pays and not (_refusal(device_of(model)) or _inexactness()):
            self.hold_in_updates(ONEDNN)

    def choose(self, profile: Profile) -> Choice:
        if reason := _refusal(profile.device):
            return self.off(reason)
        matrices = {op: p for op, p in profile.products.items() if op.name not in CONVOLUTION_NAMES}
        in_float32 = [p for op, p in matrices.items() if not profile.runs_in_16_bits(op)]
        self._is_in_updates = self.use != AUTO or _pays(in_float32)
        size = Batch.of(profile.inputs).size
        self._least_size = size * _cost_over_gain(matrices.values()) if self.use == AUTO else 0.0
        if self.must_pay and not (self._is_in_updates or _pays(matrices.values())):
            return self.off("the model has no matrix products that are large enough")
        # Only now, since other threads' products meet the setting while this is measured.
        if reason := _inexactness():
            return self.off(reason)
        if not self.must_pay:
            return Choice(True)
        where = "in training and evaluation" if self._is_in_updates else "in evaluation"
        if _is_known_to_pay():
            return Choice(True, where)
        if (speed_up := _speed_up()) is None:
            return self.off("it is not known to pay here, and no timing can be kept")
        detail = f"a float32 product is {speed_up:.1f}× as fast with it"
        return (
            Choice(True, f"{where}; {detail}")
            if speed_up > _LEAST_SPEED_UP
            else self.off(f"no gain: {detail}")
        )

    def apply(self, choice: Choice) -> None:
        with_switch = functools.partial(_with_switch, self._least_size)
        self.wrap_passes(with_switch, [Kind.EVALUATION])
        if self._is_in_updates:
            self.hold_in_updates(ONEDNN)
            self.wrap_passes(with_switch, [Kind.WITHOUT_GRADIENTS])


def _refusal(device: torch.device) -> str | None:
    if device.type != "cpu":
        return "it is for a CPU"
    if torch.cuda.is_available():
        return "torch's setting for it would also round products on the GPU"
    if user_has_set_precision():
        return "you have set the precision of float32 products yourself"
    return None


def _is_known_to_pay() -> bool:
    """There, torch's default library leaves AVX-512 unused."""
    is_amd = any(word in cpu_name() for word in ("AMD", "EPYC", "Ryzen"))
    return is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512"


def _cost_over_gain(products: Collection[Product]) -> float:
    cost = _BREAK_EVEN * torch.get_num_threads() * max(1, len(products))
    return cost / max(1, sum(product.multiplications for product in products))


def _pays(products: Collection[Product]) -> bool:
    return _cost_over_gain(products) < 1


def _with_switch(least_size: float, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Not for a batch far smaller than training's, as when a model writes text token by token."""
    if torch.compiler.is_compiling() or _size(args, kwargs) < least_size:
        return forward(*args, **kwargs)
    with ONEDNN:
        return forward(*args, **kwargs)


def _size(args: Any, kwargs: Any) -> int:
    return Batch.of(Inputs(args, kwargs)).size


@contextlib.contextmanager
def _scratch() -> Iterator[torch.Tensor]:
    with torch.autocast("cpu", enabled=False):
        generator = torch.Generator().manual_seed(0)
        yield torch.randn(_SIDE, _SIDE, generator=generator, dtype=torch.float32, device=_CPU)


@functools.cache
def _inexactness() -> str | None:
    """Measured in each process, and never stored."""
    with _scratch() as matrix, ONEDNN:
        exact = matrix[:16].double() @ matrix.double()
        error = float(((matrix @ matrix)[:16] - exact).norm() / exact.norm())
    return None if error < _MOST_ERROR else "on this processor it would round float32 products"


def _speed_up() -> float | None:
    def multiply(is_on: bool) -> None:
        with onednn_matmuls(is_on):
            torch.mm(matrix, matrix)

    with _scratch() as matrix:
        ways = {"default": False, "onednn": True}
        timed: Any = {name: functools.partial(multiply, is_on) for name, is_on in ways.items()}
        seconds = time_operators(_CPU, ["float32 product", _SIDE], timed, _REPEATS)
    return None if seconds is None else seconds["default"] / seconds["onednn"]
