"""Notices a loop that reads a number from the device on every update, and so waits for it."""

import collections
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# The first updates often log more than the later ones.
_FIRST_UPDATE, _WATCHED_UPDATES = 10, 4
_READS = ("item", "__float__")
_watching: "weakref.WeakSet[HostReads]" = weakref.WeakSet()


class HostReads:
    """On a CPU such a read costs nothing, so nothing is watched there."""

    def __init__(self, free_device: str = "cpu") -> None:
        self._free_device, self._updates = free_device, 0
        self._counts: collections.Counter[str] = collections.Counter()
        self._present: dict[str, None] = {}

    @property
    def place(self) -> str | None:
        """The file and line that read in each of the watched updates."""
        return next((at for at, count in self._counts.items() if count == _WATCHED_UPDATES), None)

    def note_update(self, optimizer: torch.optim.Optimizer) -> None:
        self._updates += 1
        if self._updates == _FIRST_UPDATE:
            weights = (p for group in optimizer.param_groups for p in group["params"])
            if any(weight.device.type != self._free_device for weight in weights):
                _watching.add(self)
                for name in set(_READS) - vars(Tensor).keys():
                    setattr(Tensor, name, _Noting(name))
        elif 0 < self._updates - _FIRST_UPDATE <= _WATCHED_UPDATES:
            self._counts.update(self._present.keys())
            self._present.clear()
            if self._updates == _FIRST_UPDATE + _WATCHED_UPDATES:
                self.stop()

    def note_read(self, tensor: Tensor, place: str) -> None:
        if tensor.device.type != self._free_device:
            self._present[place] = None

    def stop(self) -> None:
        _watching.discard(self)
        for name in () if _watching else _READS:
            if isinstance(vars(Tensor).get(name), _Noting):
                delattr(Tensor, name)


class _Noting:
    """Hands out torch's own method, so that it, its errors and its warnings stay as they are."""

    def __init__(self, name: str) -> None:
        self._method = getattr(Tensor, name)

    def __get__(self, tensor: Tensor | None, kind: type) -> Callable[..., Any]:
        if tensor is None:
            return self._method  # type: ignore[no-any-return]
        frame = sys._getframe(1)
        if frame.f_code.co_name == "__format__" and frame.f_back:
            frame = frame.f_back
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in ("torch", "sooner"):
            place = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
            for reads in _watching:
                reads.note_read(tensor, place)
        return self._method.__get__(tensor, kind)  # type: ignore[no-any-return]
