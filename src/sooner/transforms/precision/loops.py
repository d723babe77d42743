"""Recognises the loops that need float32, whatever their model."""

import itertools
from collections import deque

import torch
from torch import Tensor, nn

from sooner.profile.sandbox import Inputs
from sooner.profile.trace import Trace, nodes_behind

DERIVATIVES = "the loop takes derivatives with respect to the input, which need float32"
COMPARED = (
    "the loop passes the same inputs in evaluation mode, which runs in float32, and may compare "
    "the results"
)
_KEPT_EVALUATIONS, _HASHED_COLUMNS, _NODES_SEARCHED = 4096, 512, 16


def differentiates_inputs(inputs: Inputs) -> bool:
    """Whether one needs a gradient for its own sake, and not as another network's output."""
    for tensor in inputs.tensors:
        if tensor.requires_grad:
            nodes = itertools.islice(nodes_behind([tensor]), _NODES_SEARCHED)
            leaves = [node.variable for node in nodes if hasattr(node, "variable")]
            if any(
                not isinstance(leaf, nn.Parameter) for leaf in leaves or [tensor][: tensor.is_leaf]
            ):
                return True
    return False


def differentiates_itself(trace: Trace) -> bool:
    names = (op.name for op in trace.ops if op.name == "grad" or not op.from_weights)
    return not {"grad", "requires_grad_"}.isdisjoint(names)


class SharedRows:
    """Notices a training batch most of whose rows are also evaluated on the same weights."""

    def __init__(self) -> None:
        self._evaluated: deque[Tensor] = deque(maxlen=_KEPT_EVALUATIONS)
        self.trained: Tensor | None = None

    def note(self, rows: Tensor, *, is_training: bool) -> bool:
        if is_training:
            self.trained = rows
        else:
            self._evaluated.append(_row_hashes(rows))
        if self.trained is None or not self._evaluated:
            return False
        own = _row_hashes(self.trained)
        seen = torch.cat([hashes.to(own.device) for hashes in self._evaluated])
        return bool(torch.isin(own, seen).float().mean() > 0.5)

    def end_update(self) -> None:
        self._evaluated.clear()
        self.trained = None


@torch.no_grad()
def _row_hashes(tensor: Tensor) -> Tensor:
    """Exact, so that a row has the same one in any batch."""
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    if not is_dense or tensor.is_complex() or not tensor.numel():
        return torch.zeros(0, dtype=torch.long, device=tensor.device)
    rows = tensor.reshape(len(tensor) if tensor.dim() > 1 else 1, -1)
    rows = rows[:, :: rows.shape[1] // _HASHED_COLUMNS | 1]
    bits = rows.float().contiguous().view(torch.int32).long()
    factors = (torch.arange(rows.shape[1], device=rows.device) * 2 + 1) ** 3
    return (bits * factors).sum(1)
