"""The state that replicas share, and a checksum that tells whether they still do."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sooner.distributed.collectives import decode, encode
from sooner.errors import ConfigTypeError, summarize
from sooner.ft.packing import split
from sooner.optim.optimizers import parameters_of
from sooner.runtime.core import runtime_of
from sooner.shards import as_shard_of, is_shard, local

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_PLAIN_TYPES = (Tensor, nn.Parameter)
_SMALL_ELEMENTS = 1 << 14


@torch.no_grad()
def checksum(tensors: Iterable[Tensor]) -> int:
    """The raw bits, summed as wrapping integers. Any single flip changes it; a norm misses most."""
    alike: dict[Any, list[Tensor]] = defaultdict(list)
    parts = []
    for tensor in tensors:
        part = tensor if type(tensor) in _PLAIN_TYPES else local(tensor)
        if part.layout != torch.strided:
            continue
        # Small ones are joined, since a call costs more than their bytes.
        if part.numel() < _SMALL_ELEMENTS:
            alike[part.device, part.dtype].append(part.ravel())
        else:
            parts.append(part)
    sums: dict[Any, list[Tensor]] = defaultdict(list)
    for part in (*parts, *map(torch.cat, alike.values())):
        real = torch.view_as_real(part) if part.is_complex() else part
        dtype = _INTEGERS[real.element_size()]
        sums[real.device, dtype].append(real.view(dtype).sum(dtype=dtype))
    numbers = [number for same in sums.values() for number in torch.stack(same).tolist()]
    return sum((2 * index + 1) * number for index, number in enumerate(numbers)) % (2**63 - 25)


class Replica:
    """A model, its optimizer, and named objects that have a `state_dict`."""

    def __init__(
        self, model: nn.Module | None, optimizer: Optimizer, objects: Mapping[str, Any]
    ) -> None:
        self.model, self.optimizer, self.objects = model, optimizer, dict(objects)
        held = set(parameters_of(optimizer))
        self._untrained = [] if model is None else [p for p in model.parameters() if p not in held]
        for name, item in self.objects.items():
            if not (hasattr(item, "state_dict") and hasattr(item, "load_state_dict")):
                raise ConfigTypeError(
                    f"state[{name!r}] is a {type(item).__name__}. Pass an object with state_dict "
                    "and load_state_dict, or a random generator."
                )
            try:
                decode(encode(split(item.state_dict())[0]))
            except Exception as error:
                raise ConfigTypeError(
                    f"The state of {name!r} could only be saved as a pickle ({summarize(error)}). "
                    "Let its state_dict return tensors, arrays and plain Python values."
                ) from None

    @property
    def is_sharded(self) -> bool:
        return any(map(is_shard, parameters_of(self.optimizer)))

    def checksum(self) -> int:
        trained = parameters_of(self.optimizer)
        states = (self.optimizer.state.get(parameter, {}) for parameter in trained)
        slots = (value for state in states for _, value in sorted(state.items()))
        return checksum(
            [*trained, *self._untrained, *(slot for slot in slots if isinstance(slot, Tensor))]
        )

    def signature(self) -> str:
        """Equal for replicas that can load each other's state."""
        named = self.model.named_parameters() if self.model is not None else ()
        weights = [(name, tuple(p.shape), str(p.dtype)) for name, p in named]
        groups = [len(group["params"]) for group in self.optimizer.param_groups]
        return hashlib.sha256(repr((weights, groups, sorted(self.objects))).encode()).hexdigest()[
            :16
        ]

    def state(self) -> dict[str, Any]:
        """Without a model, its weights are those that the optimizer holds."""
        held = parameters_of(self.optimizer)
        return {
            "model": self.model.state_dict() if self.model is not None else dict(enumerate(held)),
            "optimizer": self.optimizer.state_dict(),
            "objects": {name: item.state_dict() for name, item in self.objects.items()},
        }

    @torch.no_grad()
    def load(self, state: Mapping[str, Any]) -> None:
        held, weights = parameters_of(self.optimizer), state["model"]
        for index, slots in state["optimizer"]["state"].items():
            slots.update({key: as_shard_of(held[index], value) for key, value in slots.items()})
        if (runtime := runtime_of(self.optimizer)) is not None:
            # What this rank has decided and the state has not, it must decide again with all.
            runtime.restart()
            runtime.attachment.pretrained = None
        self.optimizer.load_state_dict(state["optimizer"])
        if self.model is None:
            torch._foreach_copy_(held, [weights[i].to(p.device) for i, p in enumerate(held)])
        else:
            for name, own in self.model.state_dict().items():
                if name in weights:
                    weights[name] = as_shard_of(own, weights[name])
            self.model.load_state_dict(weights)
        for name, item in self.objects.items():
            item.load_state_dict(state["objects"][name])
