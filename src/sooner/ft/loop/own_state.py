"""What each rank has for itself: random generators, buffers, and its place in the data."""

from array import array
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from sooner.distributed.buckets import pieces_of
from sooner.ft.data.batches import Batches
from sooner.profile.randomness import Generators
from sooner.shards import local

# A larger buffer that the model does not save is taken to be a constant, such as a mask.
_LARGEST_UNSAVED_BUFFER = 1 << 16
# Python's and NumPy's generators each hold this many 32-bit words, or one more.
_TWISTER_WORDS, _PACKED = 624, "packed words"


def _packed(state: Any) -> Any:
    """Encoding the words one by one would be a third of what a commit costs."""
    if isinstance(state, dict):
        return {key: _packed(value) for key, value in state.items()}
    if not isinstance(state, list | tuple):
        return state
    if len(state) >= _TWISTER_WORDS and isinstance(state[0], int):
        return {_PACKED: array("I", state).tobytes().hex()}
    return type(state)(map(_packed, state))


def _unpacked(state: Any) -> Any:
    if isinstance(state, dict):
        if _PACKED in state:
            return tuple(array("I", bytes.fromhex(state[_PACKED])))
        return {key: _unpacked(value) for key, value in state.items()}
    return type(state)(map(_unpacked, state)) if isinstance(state, list | tuple) else state


class OwnState:
    def __init__(self, model: nn.Module, generators: Iterable[Any], batches: Batches) -> None:
        self.generators, self.batches = Generators(model, generators), batches
        saved = set(model.state_dict())
        self._places = [
            (module, name)
            for path, module in model.named_modules()
            for name, buffer in module.named_buffers(recurse=False)
            if f"{path}.{name}".removeprefix(".") in saved
            or buffer.nbytes <= _LARGEST_UNSAVED_BUFFER
        ]

    def _buffers(self) -> list[list[Tensor]]:
        """By device and dtype. Looked up each time, since a module may assign a new tensor."""
        alike: dict[Any, list[Tensor]] = defaultdict(list)
        for module, name in self._places:
            if (buffer := getattr(module, name)) is not None:
                alike[buffer.device, buffer.dtype].append(local(buffer))
        return list(alike.values())

    @torch.no_grad()
    def capture(self) -> dict[str, Any]:
        joined = [torch.cat([b.ravel() for b in buffers]).cpu() for buffers in self._buffers()]
        return {
            "random": _packed(self.generators.states()),
            "buffers": joined,
            "data": (self.batches.previous, self.batches.position),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.restore_generators(state)
        self.restore_buffers(state)
        self.batches.previous, position = state["data"]
        self.batches.seek(position)

    def restore_generators(self, state: dict[str, Any]) -> None:
        self.generators.restore(_unpacked(state["random"]))

    @torch.no_grad()
    def restore_buffers(self, state: dict[str, Any]) -> None:
        for buffers, flat in zip(self._buffers(), state["buffers"], strict=True):
            if sum(buffer.numel() for buffer in buffers) != len(flat):
                raise RuntimeError(
                    "A buffer of the model has changed its size, so it cannot be restored. Keep "
                    "such a cache in a plain attribute."
                )
            torch._foreach_copy_(buffers, pieces_of(flat.to(buffers[0].device), buffers))
