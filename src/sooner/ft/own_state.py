"""What each rank has for itself: random generators, buffers, and its place in the data."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from sooner.distributed.buckets import pieces_of
from sooner.ft.batches import Batches
from sooner.graph.randomness import Generators
from sooner.shards import local

# A larger buffer that the model does not save is taken to be a constant, such as a mask.
_LARGEST_UNSAVED_BUFFER = 1 << 16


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
            "random": self.generators.states(),
            "buffers": joined,
            "data": (self.batches.previous, self.batches.position),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.generators.restore(state["random"])
        self.restore_buffers(state)
        self.batches.previous, position = state["data"]
        self.batches.seek(position)

    @torch.no_grad()
    def restore_buffers(self, state: dict[str, Any]) -> None:
        for buffers, flat in zip(self._buffers(), state["buffers"], strict=True):
            if sum(buffer.numel() for buffer in buffers) != len(flat):
                raise RuntimeError(
                    "A buffer of the model has changed its size, so it cannot be restored. Keep "
                    "such a cache in a plain attribute."
                )
            torch._foreach_copy_(buffers, pieces_of(flat.to(buffers[0].device), buffers))
