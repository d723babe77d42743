"""Where plain tensors become deferred, and deferred ones plain, with their history."""

from typing import Any

import torch
from torch import Tensor

from sooner._torch_private import before_setting_data, without_autocast, without_torch_function
from sooner.profile.pytree import map_tensors, tensors_in
from sooner.transforms.deferred.layout import Geometry, Layout
from sooner.transforms.deferred.ledger import Ledger
from sooner.transforms.deferred.record import Node, evaluate
from sooner.transforms.deferred.rows import every
from sooner.transforms.deferred.rowwise import is_ordinary
from sooner.transforms.deferred.tensor import Deferred, Memory, made_real, unpack


def plain_copy(tensor: Tensor) -> Tensor:
    """Without history. A plain tensor is returned as it is."""
    if not isinstance(tensor, Deferred):
        return tensor
    with without_torch_function(), without_autocast():
        return unpack(tensor).clone()


class _Unpack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return plain_copy(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def unpacked(tensor: Tensor) -> Tensor:
    """A plain tensor through which gradients flow back to `tensor`."""
    if not isinstance(tensor, Deferred):
        return tensor
    plain: Tensor = _Unpack.apply(tensor)  # type: ignore[no-untyped-call]
    return plain


class _Defer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, ledger: Ledger) -> Tensor:
        layout = Layout(Geometry.dense(tensor.shape), tuple(range(tensor.ndim - 1)))
        matrix = layout.to_matrix(tensor.detach().clone(memory_format=torch.contiguous_format))
        node = Node.known(layout.count, every(layout.count), [matrix])
        ledger.watch(matrix.sum(dtype=torch.float32) * 0)  # an infinity soon becomes NaN
        ledger.most_rows = max(ledger.most_rows, layout.count)
        return Deferred(
            Memory(node, 0, layout, ledger), layout.geometry, tensor.dtype, tensor.device
        )

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return unpacked(gradient), None


def _lend_memory(tensor: Tensor, data: Tensor) -> None:
    if isinstance(data, Deferred) and not isinstance(tensor, Deferred):
        data.data = made_real(data)


def defer(tensor: Any, ledger: Ledger) -> Any:
    """A deferred copy of a batch of sequences, whose last dimension has the features."""
    if not isinstance(tensor, Tensor) or isinstance(tensor, Deferred) or not is_ordinary(tensor):
        return tensor
    if tensor.ndim < 3 or not tensor.is_floating_point() or not tensor.numel():
        return tensor
    before_setting_data(_lend_memory)
    with without_torch_function():
        return _Defer.apply(tensor, ledger)  # type: ignore[no-untyped-call]


def complete(ledger: Ledger) -> None:
    """Computes every missing row of the tensors that still exist."""
    nodes = [memory.node for memory in ledger.memories]
    with without_torch_function(), without_autocast():
        evaluate((node, every(node.count)) for node in nodes)


def hand_over(output: Any) -> Any:
    """A model's output, in plain tensors where deferring them could save nothing more."""

    def is_pooled(tensor: Deferred) -> bool:
        return tensor.ndim < 3 and tensor.memory.layout.count < tensor.memory.ledger.most_rows

    deferred = [tensor for tensor in tensors_in(output) if isinstance(tensor, Deferred)]
    if not all(t.memory.node.recipe is None or is_pooled(t) for t in deferred):
        return output
    plain = {id(tensor): unpacked(tensor) for tensor in deferred}
    return map_tensors(lambda tensor: plain.get(id(tensor), tensor), output)
