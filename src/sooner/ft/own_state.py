"""What each rank has for itself: random generators, buffers, and its place in the data."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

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

    def _buffers(self) -> list[Tensor]:
        """Looked up each time, since a module may assign a new tensor."""
        buffers = (getattr(module, name) for module, name in self._places)
        return [
            local(buffer.detach()) for buffer in buffers if buffer is not None and buffer.numel()
        ]

    def capture(self) -> dict[str, Any]:
        by_device: dict[torch.device, list[Tensor]] = {}
        for buffer in self._buffers():
            by_device.setdefault(buffer.device, []).append(
                buffer.contiguous().view(-1).view(torch.uint8)
            )
        return {
            "random": self.generators.states(),
            "buffers": [torch.cat(parts).cpu() for parts in by_device.values()],
            "data": self.batches.position,
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.generators.restore(state["random"])
        self.restore_buffers(state)
        self.batches.seek(state["data"])

    def restore_buffers(self, state: dict[str, Any]) -> None:
        by_device: dict[torch.device, list[Tensor]] = {}
        for buffer in self._buffers():
            by_device.setdefault(buffer.device, []).append(buffer)
        for buffers, raw in zip(by_device.values(), state["buffers"], strict=True):
            sizes = [buffer.nbytes for buffer in buffers]
            if sum(sizes) != len(raw):
                raise RuntimeError(
                    "A buffer of the model has changed its size, so it cannot be restored. Keep "
                    "such a cache in a plain attribute."
                )
            for buffer, part in zip(buffers, raw.split(sizes), strict=True):
                buffer.copy_(part.clone().view(buffer.dtype).view(buffer.shape))
