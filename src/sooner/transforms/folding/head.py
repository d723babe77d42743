"""One call of a wide head: its private operands, and the work that is done with them."""

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sooner.transforms.folding.partial import partial_of, record, values_of
from sooner.transforms.folding.sweep import RowFunction, products_of, sweep
from sooner.transforms.folding.tape import Snapshot, Step
from sooner.transforms.frozen_casts import cast_of, copy_on_write
from sooner.transforms.stand_in import Modes, attached, unrecorded, whole

# Makes the function for some of the logits' rows, which it is given by their flat places.
Reduction = Callable[[Tensor], RowFunction]


def private_operands(hidden: Tensor, layer: nn.Linear) -> list[Tensor] | None:
    """Copies in the type that the product would have, or None if it would raise an error."""
    weights = [layer.weight, *([] if layer.bias is None else [layer.bias])]
    device, dtypes = hidden.device, {own.dtype for own in (hidden, *weights)}
    if any(type(own) is not nn.Parameter or own.device != device for own in weights):
        return None
    if hidden.shape[-1] != layer.weight.shape[1]:
        return None
    dtype = hidden.dtype
    if torch.is_autocast_enabled(device.type) and torch.float64 not in dtypes:
        dtype = torch.get_autocast_dtype(device.type)
    elif len(dtypes) > 1:
        return None
    casts = [
        None,
        *(copy_on_write(own) if own.dtype == dtype else cast_of(own, dtype) for own in weights),
    ]
    return [
        own.to(dtype, copy=True) if cast is None else cast
        for own, cast in zip((hidden, *weights), casts, strict=True)
    ]


@dataclass(eq=False)
class Recipe:
    """How plain PyTorch gets a tensor from another, or with no parent from the head's operands."""

    parent: "Recipe | None"
    function: Callable[..., Any]
    modes: Modes


class _Watch:
    """The autograd graph holds it. It holds the head only once the logits have a hook."""

    head: "Head | None" = None

    def backward(self, recipe: Recipe, count: int, gradient: Tensor) -> Sequence[Tensor | None]:
        if self.head is None:
            return [gradient, *[None] * count]
        return [None, *self.head.gradients(values_of(self.head.expanded(recipe)), gradient)]


class Head:
    """`on_waste` is called if computing all the logits at once would have been cheaper."""

    def __init__(self, operands: list[Tensor], on_waste: Callable[[], None]) -> None:
        self.hidden, *self.weights = operands
        self.device, self._on_waste = self.hidden.device, on_waste
        self.classes, self.rows = len(self.weights[0]), self.hidden.shape[:-1].numel()
        self._partial = partial_of(self.hidden)
        if self._partial is not None:
            self._partial.used_otherwise()
        # Where the gradients go.
        self.sources = [values_of(self.hidden), *self.weights]
        self._products_left = self.rows * (1 + sum(own.requires_grad for own in self.sources[:2]))
        self._watch = _Watch()
        # Those that a stand-in or a result holds, and the tensors that have been made from them.
        self.recipes: weakref.WeakSet[Recipe] = weakref.WeakSet()
        self.tensors: dict[Recipe, Tensor] = {}

    def spend(self, products: int) -> None:
        self._products_left -= products
        if self._products_left < 0:
            self._on_waste()

    def expanded(self, recipe: Recipe) -> Tensor:
        """It may still lack the rows of padding. All come at once, since any may be written to."""
        if not self.tensors:
            self._on_waste()
            for other in list(self.recipes):
                self._make(other)
        return self._make(recipe)

    def _make(self, recipe: Recipe) -> Tensor:
        if recipe not in self.tensors:
            parent = recipe.parent
            operands = [self.hidden, *self.weights] if parent is None else [self._make(parent)]
            with recipe.modes.restored(), unrecorded():
                self.tensors[recipe] = recipe.function(*operands)
        return self.tensors[recipe]

    def watch(self) -> None:
        self._watch.head = self

    def watchable(self, result: Tensor, recipe: Recipe) -> Tensor:
        """If the logits get a hook, the gradient of `result` takes the way through them."""
        if not (result.requires_grad and torch.is_grad_enabled()):
            return result
        backward = functools.partial(self._watch.backward, recipe, len(self.sources))
        return attached(result.detach, [result, *self.sources], backward)

    def gradients(self, result: Tensor, gradient: Tensor) -> list[Tensor | None]:
        trained = [source for source in self.sources if source.requires_grad]
        options: Any = {"retain_graph": True, "create_graph": torch.is_grad_enabled()}
        found = iter(torch.autograd.grad(result, trained, gradient, allow_unused=True, **options))
        return [next(found) if source.requires_grad else None for source in self.sources]

    def lacks(self, rows: Tensor) -> Tensor:
        """On the host, for flat places among the hidden states."""
        if self._partial is None or self._partial.is_kept:
            return torch.zeros_like(rows, dtype=torch.bool)
        missing = self._partial.entry.missing.any(-1)
        return missing.expand(self.hidden.shape[:-1]).flatten()[rows]

    def operands(self, rows: Tensor) -> list[Tensor]:
        """Of the product for these rows. Any that were left out are computed now."""
        hidden = whole(self.hidden) if self.lacks(rows).any() else values_of(self.hidden)
        return [_picked(hidden, rows), *self.weights]

    def total(self, reduction: Reduction, rows: Tensor, is_wanted: Tensor) -> Tensor:
        places = is_wanted.flatten().nonzero()[:, 0]
        operands = self.operands(rows.flatten()[places])
        self.spend(len(places) * products_of(operands, is_summed=True))
        return sweep(reduction(places), operands, is_summed=True)

    def each(self, reduction: Reduction, rows: Tensor, is_wanted: Tensor, recipe: Recipe) -> Tensor:
        """A value for each of `rows`, in that shape. It is zero where it is not wanted."""
        lacking, operands = self.lacks(rows) & is_wanted, [values_of(self.hidden), *self.weights]
        is_computed = is_wanted & ~lacking
        self.spend(int(is_computed.sum()) * products_of(operands, is_summed=False))
        result = self.watchable(*_each(reduction, rows, is_computed, operands), recipe)
        if self._partial is None or not lacking.any():
            return result
        step = Step(functools.partial(_each, reduction, rows, is_wanted), Modes.now(self.device))
        given: list[Any] = [self.hidden, *map(Snapshot, self.weights)]
        return record(self._partial.tape, step, given, [result], {0: lacking}, None)[0]


def _picked(hidden: Tensor, rows: Tensor) -> Tensor:
    index = rows.flatten().to(hidden.device, non_blocking=True)
    return hidden.flatten(0, -2).index_select(0, index)


def _each(
    reduction: Reduction, rows: Tensor, is_computed: Tensor, operands: list[Tensor]
) -> tuple[Tensor]:
    places, (hidden, *weights) = is_computed.flatten().nonzero()[:, 0], operands
    picked = _picked(hidden, rows.flatten()[places])
    values = sweep(reduction(places), [picked, *weights], is_summed=False)
    if len(places) < rows.numel():
        index = places.to(values.device, non_blocking=True)
        values = values.new_zeros(rows.numel()).index_copy(0, index, values)
    return (values.view(rows.shape),)
