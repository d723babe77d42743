"""The state that replicas share, and a checksum that tells whether they still do."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sooner.distributed.collectives import decode, encode
from sooner.errors import ConfigTypeError, summarize
from sooner.ft.checkpoints.packing import split
from sooner.ft.loop.loop_setup import Setup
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
    for index, tensor in enumerate(tensors):
        part = tensor if type(tensor) in _PLAIN_TYPES else local(tensor)
        if part.layout == torch.strided:
            # Small ones are joined, since a call costs more than their bytes.
            is_small = part.numel() < _SMALL_ELEMENTS
            alike[0 if is_small else index + 1, part.device, part.dtype].append(part)
    sums: dict[Any, dict[Any, Tensor]] = defaultdict(dict)
    for (place, device, kind), parts in alike.items():
        part = torch.cat([p.ravel() for p in parts]) if len(parts) > 1 else parts[0]
        real = torch.view_as_real(part) if part.is_complex() else part
        dtype = _INTEGERS[real.element_size()]
        sums[device, dtype][place, kind] = real.view(dtype).sum(dtype=dtype)
    # Where a tensor lives must not count: a fused Adam keeps `step` on the GPU, a plain one not.
    totals: Counter[tuple[int, int]] = Counter()
    for (_, dtype), same in sums.items():
        for (place, _), number in zip(same, torch.stack([*same.values()]).tolist(), strict=True):
            totals[place, 8 * dtype.itemsize] += number
    terms = ((2 * place + 1) * (total % 2**bits) for (place, bits), total in totals.items())
    return sum(terms) % (2**63 - 25)


class Replica:
    """A model, its optimizer, and named objects that have a `state_dict`."""

    def __init__(
        self, model: nn.Module | None, optimizer: Optimizer, objects: Mapping[str, Any]
    ) -> None:
        self.model, self.optimizer = model, optimizer
        live = objects if isinstance(objects, MutableMapping) else dict(objects)
        self.setup = Setup(model, optimizer, live)
        # Equal for replicas that were built alike, whatever their loop has rearranged since.
        self.signature = self._signature()
        for name, item in self.setup.objects.items():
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
        weights = self.setup.parameters()
        trained = parameters_of(self.optimizer)
        states = (self.optimizer.state.get(parameter, {}) for parameter in trained)
        slots = (value for state in states for _, value in sorted(state.items()))
        return checksum([*weights, *(slot for slot in slots if isinstance(slot, Tensor))])

    def weights_checksum(self) -> int:
        return checksum(self.setup.parameters())

    def _signature(self) -> str:
        named = self.model.named_parameters() if self.model is not None else ()
        weights = [(name, tuple(p.shape), str(p.dtype)) for name, p in named]
        groups = [len(group["params"]) for group in self.optimizer.param_groups]
        facts = repr((weights, groups, sorted(self.setup.objects)))
        return hashlib.sha256(facts.encode()).hexdigest()[:16]

    def counterparts(self, skeleton: Mapping[str, Any]) -> dict[str, Tensor]:
        """By the start of a saved tensor's name: this rank's tensor, which it is cut like."""
        weights = self.model.state_dict() if self.model is not None else {}
        found = {f"model.{name}": t for name, t in weights.items() if isinstance(t, Tensor)}
        held = parameters_of(self.optimizer)
        if "outline" in skeleton:
            held = self.setup.named(
                name for group in skeleton["outline"]["groups"] for name in group
            )
        return found | {f"optimizer.state.{index}": p for index, p in enumerate(held)}

    def state(self) -> dict[str, Any]:
        """Without a model, its weights are those that the optimizer holds."""
        held = parameters_of(self.optimizer)
        return {
            "model": self.model.state_dict() if self.model is not None else dict(enumerate(held)),
            "optimizer": self.optimizer.state_dict(),
            "objects": self.setup.states(),
            "outline": self.setup.outline(),
        }

    @torch.no_grad()
    def load(self, state: Mapping[str, Any]) -> None:
        outline = state.get("outline") or self.setup.outline()
        self.setup.arrange(outline)
        held, weights = parameters_of(self.optimizer), state["model"]
        for index, slots in state["optimizer"]["state"].items():
            slots.update({key: as_shard_of(held[index], value) for key, value in slots.items()})
        if (runtime := runtime_of(self.optimizer)) is not None:
            # What this rank has decided and the state has not, it must decide again with all.
            runtime.restart()
            runtime.run_state.pretrained = None
        self.optimizer.load_state_dict(state["optimizer"])
        if self.model is None:
            torch._foreach_copy_(held, [weights[i].to(p.device) for i, p in enumerate(held)])
        else:
            for name, own in self.model.state_dict().items():
                if name in weights:
                    weights[name] = as_shard_of(own, weights[name])
            self.model.load_state_dict(weights)
        self.setup.load_objects(outline["kinds"], state["objects"])
