"""Copies the next batch to the device while the present step runs."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from sooner._torch_private import LoaderIterator
from sooner.profile.pytree import map_tensors, tensors_in


class CopyAhead:
    """The loop gets the copy itself, so no edit of its own can go to a tensor that is dropped."""

    def __init__(
        self, source: Callable[[], Any], iterator: LoaderIterator, device: torch.device
    ) -> None:
        self._source, self._iterator, self._device = source, iterator, device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._next: tuple[Any, Exception | None] | None = None

    def __call__(self) -> Any:
        # Persistent workers have one iterator for all epochs, which may be left early.
        if self._next is None or not self._iterator.delivered:
            self._next = self._send()
        batch, error = self._next
        if self._stream is not None and error is None:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_stream(self._stream)
            for tensor in tensors_in(batch):
                tensor.record_stream(stream)
        if error is not None:
            self._next = None
            raise error
        self._next = self._send()
        return batch

    def _send(self) -> tuple[Any, Exception | None]:
        """An error waits for the turn of its batch."""
        try:
            batch = self._source()
            with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
                is_async = self._stream is not None
                return map_tensors(lambda t: t.to(self._device, non_blocking=is_async), batch), None
        except Exception as error:
            return None, error
