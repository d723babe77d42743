"""Makes each part of one pass's backward graph carry its own loss scale.

A node belongs to the last group of parameters that its value depends on. Where a gradient passes
from one group's node to another's, it is multiplied by the ratio of their scales. So shortcuts that
cross a boundary are right, and no boundary has to be a single tensor.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

_KEY = "sooner_scale_group"


class _Marker(torch.autograd.Function):
    """The identity, but for the dtype, whose gradient is scaled before it is rounded."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
        ctx.scale = scale
        return tensor.to(dtype, copy=True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient * ctx.scale, None, None


def _rescale(ratios: Sequence[float], gradients: Sequence[Tensor | None], _: Any) -> Any:
    pairs = zip(gradients, ratios, strict=True)
    return tuple(g if g is None or ratio == 1 else g * ratio for g, ratio in pairs)


def _sources(node: Any) -> Iterator[Any]:
    return (source for source, _ in node.next_functions if source is not None)


class ScaledPass:
    """Parameters and the model's `inputs` get their true gradients."""

    def __init__(
        self, groups: Mapping[Tensor, int], scales: Sequence[float], inputs: Iterable[Tensor]
    ) -> None:
        self._groups, self._scales = groups, list(scales)
        self._outside: set[Any] = {
            tensor.grad_fn for tensor in inputs if tensor.grad_fn is not None
        }
        # The groups whose nodes use each parameter. A tied weight has several.
        self.users: dict[Tensor, set[int]] = defaultdict(set)

    def mark(self, output: Tensor) -> Tensor:
        if output.grad_fn is None or not output.is_floating_point():
            return output
        self._visit(output.grad_fn)
        # The loss is not scaled, so its gradient must not pass through half precision.
        widens = torch.is_autocast_enabled(output.device.type)
        dtype = torch.promote_types(output.dtype, torch.float32) if widens else output.dtype
        marker: Any = _Marker.apply
        marked: Tensor = marker(output, self._scale_of(output.grad_fn), dtype)
        self._outside.add(marked.grad_fn)
        return marked

    def _is_known(self, node: Any) -> bool:
        return node in self._outside or hasattr(node, "variable") or _KEY in node.metadata

    def _facts(self, node: Any) -> tuple[int, float, Tensor | None]:
        """Its group or −1, its gradient's scale, and the parameter that is its only source."""
        if node in self._outside:
            return -1, 1.0, None
        if hasattr(node, "variable"):
            return self._groups.get(node.variable, -1), 1.0, node.variable
        facts: tuple[int, float, Tensor | None] = node.metadata[_KEY]
        return facts

    def _scale_of(self, node: Any) -> float:
        return 1.0 if node is None else self._facts(node)[1]

    def _visit(self, root: Any) -> None:
        pending = [root]
        while pending:
            node = pending.pop()
            if self._is_known(node):
                continue
            if unknown := [source for source in _sources(node) if not self._is_known(source)]:
                pending += [node, *unknown]
            else:
                self._hook(node)

    def _hook(self, node: Any) -> None:
        sources = [self._facts(source) for source in _sources(node)]
        group = max((group for group, _, _ in sources), default=-1)
        scale = self._scales[group] if group >= 0 else 1.0
        node.metadata[_KEY] = (group, scale, sources[0][2] if len(sources) == 1 else None)
        for _, _, parameter in sources if len(sources) > 1 else ():
            if parameter is not None:
                self.users[parameter].add(group)
        ratios = [
            self._scale_of(source) / scale if source else 1 for source, _ in node.next_functions
        ]
        if any(ratio != 1 for ratio in ratios):
            node.register_hook(functools.partial(_rescale, ratios))
