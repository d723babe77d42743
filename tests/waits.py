"""Finds, on any machine, the calls that would make the host wait for a device."""

import contextlib
import traceback
from unittest import mock

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from sooner.profile.pytree import tensors_in

_READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Waits(TorchDispatchMode):
    """`tensors`, and all that is computed from them, count as being on the device."""

    def __init__(self, tensors):
        super().__init__()
        self._on_device = {StorageWeakRef(t.untyped_storage()) for t in tensors}
        self.found = []

    def _is_on_device(self, tensor):
        return StorageWeakRef(tensor.untyped_storage()) in self._on_device

    def _note(self, what):
        frames = [frame for frame in traceback.extract_stack() if "/src/sooner/" in frame.filename]
        self.found += [f"{what} at {frame.filename}:{frame.lineno}" for frame in frames[-1:]]

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, operands = func(*args, **(kwargs or {})), tensors_in((args, kwargs))
        if any(map(self._is_on_device, operands)):
            self._on_device |= {StorageWeakRef(t.untyped_storage()) for t in tensors_in(result)}
            has_mask = any(operand.dtype == torch.bool for operand in operands[1:])
            if _READS & set(func.tags) and (has_mask or func is not torch.ops.aten.index.Tensor):
                self._note(func)
        return result

    def _noting(self, owner, name, waits):
        real = getattr(owner, name)

        def noted(*args, **kwargs):
            if waits(*args, **kwargs):
                self._note(name)
            return real(*args, **kwargs)

        return mock.patch.object(owner, name, noted)

    @contextlib.contextmanager
    def watching(self):
        """On a CPU, copies to and from the host reach no dispatcher. Both kinds wait."""
        with contextlib.ExitStack() as stack:
            for name in ("tolist", "numpy", "cpu"):
                stack.enter_context(self._noting(Tensor, name, self._is_on_device))
            stack.enter_context(self._noting(Tensor, "new_tensor", lambda *_, **__: True))
            stack.enter_context(self._noting(torch, "tensor", lambda *_, **k: "device" in k))
            yield stack.enter_context(self)
