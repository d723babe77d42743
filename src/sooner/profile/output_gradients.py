"""How strongly the loop's loss depends on each output of the model, update by update."""

import functools
import math
import threading
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from sooner._torch_private import backward_number, is_being_transformed, running_loss
from sooner.hardware.devices import Reading
from sooner.profile.pytree import tensors_in

# Of a larger gradient, evenly spaced rows are read.
_MOST_ELEMENTS, _LEAST_ROWS = 1 << 14, 64


@dataclass
class Sensitivity:
    """Of one update, summed over its backward passes."""

    # By each output's place in `tensors_in(output)`: the sum of its gradient's magnitudes.
    norms: dict[int, float] = field(default_factory=lambda: defaultdict(float))
    loss: float = 0.0


class OutputGradients:
    """The numbers stay on their device until they are taken."""

    def __init__(self) -> None:
        # For each gradient: the update, the backward pass, the place, and the rows' spacing.
        self._labels: list[tuple[int, int, int, int]] = []
        self._numbers: list[Any] = []
        self._sent: tuple[list[tuple[int, int, int, int]], Reading | None] = ([], None)
        self._update = self._count = 0

    def watch(self, output: Any) -> None:
        thread = threading.get_ident()
        for place, tensor in enumerate(tensors_in(output)):
            if (node := tensor.grad_fn) is not None and tensor.is_floating_point():
                node.register_prehook(
                    functools.partial(self._note, thread, place, tensor.output_nr, tensor.numel())
                )

    def _note(
        self, thread: int, place: int, slot: int, size: int, gradients: Sequence[Any]
    ) -> None:
        gradient, loss = gradients[slot], running_loss(thread)
        if gradient is None or loss is None or is_being_transformed():
            return
        if type(gradient) is not Tensor or gradient.layout != torch.strided or gradient.is_nested:
            return
        if gradient.numel() != size:  # logits that are never whole have no such gradient
            return
        gradient, spacing = gradient.detach() if gradient.requires_grad else gradient, 1
        if gradient.numel() >= 2 * _MOST_ELEMENTS and gradient.dim() > 1:
            rows = gradient.flatten(0, -2)
            spacing = min(gradient.numel() // _MOST_ELEMENTS, len(rows) // _LEAST_ROWS) | 1
            gradient = rows[::spacing]
        self._labels.append((self._update, backward_number(), place, spacing))
        norm = torch.linalg.vector_norm(gradient, 1)
        is_here = norm.is_cpu and loss.is_cpu
        self._numbers += [norm.item(), loss.item()] if is_here else [norm, loss.detach()]
        self._count += 1

    def end_update(self) -> int:
        """Returns how many gradients it had."""
        count, self._count, self._update = self._count, 0, self._update + 1
        return count

    def take(self) -> list[Sensitivity]:
        """Of all updates since the last call. It waits for the device."""
        labels, numbers, self._labels, self._numbers = self._labels, self._numbers, [], []
        return _by_update(labels, _stacked(numbers).tolist() if _has_tensor(numbers) else numbers)

    def exchange(self) -> list[Sensitivity]:
        """Like `take`, but one call late, by when the device has long since sent the numbers."""
        (labels, arrived), numbers = self._sent, self._numbers
        sending = Reading(_stacked(numbers)) if numbers else None
        self._sent, self._labels, self._numbers = (self._labels, sending), [], []
        return [] if arrived is None else _by_update(labels, arrived.take())


def _has_tensor(numbers: list[Any]) -> bool:
    return Tensor in map(type, numbers)


def _stacked(numbers: list[Any]) -> Tensor:
    tensors = [torch.as_tensor(number).reshape(1) for number in numbers]
    return torch.cat([tensor.to(tensors[0].device) for tensor in tensors])


def _by_update(labels: list[tuple[int, int, int, int]], numbers: list[float]) -> list[Sensitivity]:
    updates: dict[int, Sensitivity] = defaultdict(Sensitivity)
    counted = set()
    for index, (update, backward, place, spacing) in enumerate(labels):
        norm, loss = numbers[2 * index : 2 * index + 2]
        if math.isfinite(norm + loss):  # not so where a loss scale is too high
            updates[update].norms[place] += norm * spacing
            updates[update].loss += abs(loss) * (backward not in counted)
            counted.add(backward)
    return list(updates.values())
