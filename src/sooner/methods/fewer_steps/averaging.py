"""A moving average of the weights, on `torch.optim.swa_utils`."""

import copy
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import swa_utils

from sooner._torch_private import is_batch_norm
from sooner.errors import ConfigError, real_number
from sooner.profile.pytree import map_tensors, tensors_in
from sooner.profile.randomness import seeded
from sooner.profile.sandbox import Inputs, device_of
from sooner.runtime.events import Call
from sooner.runtime.method import Method, Stage
from sooner.settings import (
    Part,
)

# Without a decay, the average reaches back over about this share of the updates so far.
_REACH = 0.1
_KEPT_BATCHES, _KEPT_BYTES = 16, 2**25


class _Caller(nn.Module):
    """Lets `update_bn`, which passes one tensor, run a model that takes any arguments."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Inputs) -> Any:
        return self.model(*inputs.args, **inputs.kwargs)


class Averaging(Method):
    """Keeps an exponential average beside the weights. `Run.averaged` makes a model of it."""

    name = "averaging"
    stage = Stage.AVERAGING
    fails_when_sharded = "a sharded model cannot be copied to hold the average"

    def __init__(self, decay: Part | None = None) -> None:
        if decay is not None and real_number("averaging's decay", decay) >= 1:
            raise ConfigError(f"averaging's decay must be below 1, got {decay!r}.")
        self.decay = decay

    def set_up(self) -> None:
        self._averages: dict[str, Tensor] = {}
        self._count = 0
        self._recent: deque[Inputs] = deque(maxlen=_KEPT_BATCHES)
        self.watches_forward = _has_batch_statistics(self.context.model)
        reach = f"decay {self.decay}" if self.decay else f"over the last {_REACH:.0%} of updates"
        self.report_applied(f"{reach}; run.averaged() returns it as a model")

    def before_forward(self, call: Call) -> None:
        if call.recomputing:
            return
        both = (call.args, call.kwargs)
        self._recent.append(Inputs(*map_tensors(lambda tensor: tensor.detach().clone(), both)))
        size = sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(both))
        while len(self._recent) > max(1, _KEPT_BYTES // max(size, 1)):
            self._recent.popleft()

    def after_update(self) -> None:
        weights = {name: p.detach() for p, name in self.context.trained_parameters().items()}
        for name in weights.keys() - self._averages.keys():
            self._averages[name] = _precise(weights[name]).clone()
        decay = self.decay or self._count / (self._count + 1 / _REACH)
        # Until the decay can take over, the mean of all updates forgets the first weights sooner.
        decay = min(decay, self._count / (self._count + 1))
        if weights:
            averages = [self._averages[name] for name in weights]
            swa_utils.get_ema_multi_avg_fn(decay)(averages, [*map(_precise, weights.values())], 0)
        self._count += 1

    @torch.no_grad()
    def averaged_model(self, batches: Iterable[Any] | None) -> nn.Module:
        model = copy.deepcopy(self.context.model)
        for name, parameter in model.named_parameters():
            parameter.grad = None
            if name in self._averages:
                parameter.copy_(self._averages[name])
        if _has_batch_statistics(model):
            self._renew_statistics(model, batches)
        return model.eval()

    def _renew_statistics(self, model: nn.Module, batches: Iterable[Any] | None) -> None:
        device, seen = device_of(model), 0

        def inputs() -> Iterable[Inputs]:
            nonlocal seen
            for batch in self._recent if batches is None else map(_as_inputs, batches):
                seen += 1
                yield Inputs(
                    *map_tensors(lambda t: t.to(device), (batch.args, batch.kwargs))
                ).copy()

        with seeded(model, self.context.seed):
            swa_utils.update_bn(inputs(), _Caller(model))
        if not seen:
            raise ValueError(
                "The averaged weights need BatchNorm statistics of their own, and there is no "
                "batch to compute them from. Call run.averaged(loader)."
            )

    def state_dict(self) -> dict[str, Any]:
        return {"count": self._count, "averages": dict(self._averages)}

    def check_state(self, state: dict[str, Any]) -> None:
        shapes = {name: p.shape for name, p in self.context.model.named_parameters()}
        misfits = [name for name, t in state["averages"].items() if shapes.get(name) != t.shape]
        if misfits or not isinstance(state["count"], int):
            raise ValueError(
                f"The checkpoint's weight average does not fit this model ({misfits[:1]}). "
                "Build and boost the model as in the run that saved it."
            )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        named = dict(self.context.model.named_parameters())
        self._count = state["count"]
        self._averages = {
            name: average.to(named[name].device, copy=True)
            for name, average in state["averages"].items()
        }


def _precise(weight: Tensor) -> Tensor:
    """In half precision, an average's small steps would be rounded away."""
    return weight.to(torch.promote_types(weight.dtype, torch.float32))


def _has_batch_statistics(model: nn.Module) -> bool:
    return any(is_batch_norm(m) and m.track_running_stats for m in model.modules())


def _as_inputs(batch: Any) -> Inputs:
    if isinstance(batch, Mapping):
        return Inputs(kwargs=dict(batch))
    return Inputs((batch[0] if isinstance(batch, tuple | list) else batch,))
