"""Shows that equal rows also have equal histories, so that one may take the gradient of all.

Equal values are not enough: a perturbation that starts at zero wants each example's own gradient.
"""

from typing import Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from sooner._torch_private import output_shape

_ROW_BY_ROW = {"Add", "Mul", "Div", "Sub", "ToCopy", "Clone", "Alias", "NativeLayerNorm"}
# FSDP2 puts the inputs of each block through this.
_ROW_BY_ROW |= {"RegisterPost"}


class Lookups:
    """The tensors of one pass whose rows are fixed by an index, such as an embedding's output."""

    def __init__(self) -> None:
        self._indices: dict[Any, Tensor] = {}

    def add(self, rows: Tensor, indices: Tensor) -> None:
        self._indices[rows if rows.grad_fn is None else rows.grad_fn] = indices

    def behind(self, stream: Tensor, is_time_first: bool) -> list[Tensor] | None:
        """The indices that the stream's history starts from, or None if it has another source."""
        if not stream.requires_grad:
            return []
        example_dim = int(is_time_first)
        found = []
        pending: list[Any] = [tuple(get_gradient_edge(stream))[:2]]
        while pending:
            node, output = pending.pop()
            shape = output_shape(node, output)
            if len(shape) < 3 - example_dim or shape[example_dim - 3] == 1:
                continue  # all examples have it
            indices = self._indices.get(getattr(node, "variable", node))
            if shape != stream.shape:
                return None
            if indices is not None:
                found.append(indices.T if example_dim else indices)
            elif node.name().partition("Backward")[0] in _ROW_BY_ROW:
                pending += [edge for edge in node.next_functions if edge[0] is not None]
            else:
                return None
        return found
