"""Copies the next batch to the device while the present step runs."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from sooner._torch_private import version_of
from sooner.profile.pytree import map_tensors


class Staged(Tensor):
    """A batch's tensor, still on the host. The loop's own `.to(device)` finds the copy done."""

    host: Tensor
    # The copy, the event of its arrival, and the version of `host` that it shows.
    sent: tuple[Tensor, Any, int] | None

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        own = args[0] if func in (Tensor.to, Tensor.cuda) and isinstance(args[0], cls) else None
        args, kwargs = map_tensors(lambda t: t.host if isinstance(t, cls) else t, (args, kwargs))
        if own is not None and own.sent is not None:
            (copy, arrival, version), own.sent = own.sent, None
            # An empty tensor shows what the call asks for.
            wanted = func(own.host.new_empty(0), *args[1:], **kwargs or {})
            is_same = (wanted.device, wanted.dtype) == (copy.device, copy.dtype)
            is_whole = version == version_of(own.host) and "memory_format" not in (kwargs or {})
            if is_same and is_whole:
                return _arrived(copy, arrival)
        return func(*args, **kwargs or {})

    def numpy(self, *, force: bool = False) -> Any:
        self.sent = None  # a change through the array would go unnoticed
        return self.host.numpy(force=force)


def _arrived(copy: Tensor, arrival: Any) -> Tensor:
    if arrival is not None:
        stream = torch.cuda.current_stream(copy.device)
        stream.wait_event(arrival)
        copy.record_stream(stream)
    return copy


def staged(batch: Any, device: torch.device, stream: torch.cuda.Stream | None) -> Any:
    def stage(host: Tensor) -> Tensor:
        if type(host) is not Tensor or host.layout != torch.strided or host.is_nested:
            return host
        with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
            copy = host.to(device, non_blocking=True)
        tensor = host.as_subclass(Staged)
        tensor.host, tensor.sent = host, (copy, stream and stream.record_event(), version_of(host))
        return tensor

    return map_tensors(stage, batch)


class OneAhead:
    """Stages each batch a step early. An error waits for the turn of its batch."""

    def __init__(self, batches: Iterator[Any], device: torch.device) -> None:
        self._batches, self._device = batches, device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._next = self._take()

    def _take(self) -> tuple[Any, Exception | None]:
        try:
            return staged(next(self._batches), self._device, self._stream), None
        except Exception as error:
            return None, error

    def __iter__(self) -> "OneAhead":
        return self

    def __next__(self) -> Any:
        (batch, error), self._next = self._next, self._take()
        if error is not None:
            raise error
        return batch
