"""Logits that are computed only for the rows that a loss reads, and never all at once."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sooner.profile.pytree import map_tensors, tensors_in
from sooner.transforms.folding.head import Head, Recipe, Reduction
from sooner.transforms.folding.partial import partial_of
from sooner.transforms.folding.sweep import RowFunction
from sooner.transforms.stand_in import Modes, Promise, StandIn, stand_in, watched, whole

_VIEWS = {"getitem", "select", "narrow", "transpose", "permute", "movedim", "mT", "T", "t"}
_VIEWS |= {"squeeze", "unsqueeze", "unbind", "split", "chunk", "detach", "contiguous"}
_RESHAPES = {"view", "reshape", "flatten", "unflatten"}
_ELEMENTWISE = {"to", "float", "double", "half", "bfloat16", "clone", "tanh", "exp", "neg"}
_ELEMENTWISE |= {"mul", "rmul", "div", "truediv", "add", "sub", "clamp"}
_OVER_CLASSES = {"softmax", "log_softmax"}
_REDUCTIONS = {"logsumexp", "argmax", "amax", "sum", "mean"}
# These read their operands and return new tensors, so a temporary copy of a few rows will do.
_READERS = {"kl_div", "mse_loss", "topk", "max", "tolist", "item", "eq", "gather", "cross_entropy"}
_READERS |= {"mul", "rmul", "div", "truediv", "add", "sub", *_OVER_CLASSES, *_REDUCTIONS}


@dataclass(frozen=True)
class _Call:
    """A call that lacks its first argument."""

    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self, tensor: Tensor) -> Any:
        return self.func(tensor, *self.args, **self.kwargs)


class _Form(NamedTuple):
    """What a tensor holds of the head's logits."""

    # On the host, in the tensor's shape without its classes: the flat place of each row.
    rows: Tensor
    axis: int
    # Functions of a matrix that have been applied to the rows.
    chain: tuple[Callable[[Tensor], Tensor], ...]


def waiting_logits(head: Head) -> Tensor:
    shape = head.hidden.shape[:-1]
    recipe = Recipe(None, F.linear, Modes.now(head.device)._replace(autocast=None))
    form = _Form(torch.arange(head.rows, device="cpu").view(shape), len(shape), ())
    like = torch.empty(*shape, head.classes, dtype=head.hidden.dtype, device="meta")
    has_history = any(source.requires_grad for source in head.sources)
    return Logits(head, recipe, form, like, has_history and torch.is_grad_enabled()).stand_in()


class Logits(Promise):
    def __init__(
        self, head: Head, recipe: Recipe, form: _Form, like: Tensor, has_history: bool
    ) -> None:
        self._head, self._recipe, self._form, self._like = head, recipe, form, like
        self._has_history = has_history
        head.recipes.add(recipe)

    def stand_in(self) -> Tensor:
        sources = self._head.sources if self._has_history else ()
        return stand_in(self._like, self, sources, self._backward, self._head.device)

    def _backward(self, gradient: Tensor) -> Sequence[Tensor | None]:
        return self._head.gradients(self.whole(), gradient)

    @property
    def origin(self) -> Tensor | None:
        return next((source for source in self._head.sources if source.requires_grad), None)

    @property
    def is_kept(self) -> bool:
        return bool(self._head.tensors) and partial_of(self._expanded()) is None

    def _expanded(self) -> Tensor:
        return self._head.expanded(self._recipe)

    def whole(self) -> Tensor:
        return whole(self._expanded())

    def watched(self) -> Tensor:
        if self._has_history:
            self._head.watch()
        return watched(self._expanded())

    def shortcut(self, name: str, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        is_first = args and type(args[0]) is StandIn and args[0].promise is self
        is_alone = is_first and StandIn not in map(type, tensors_in((args[1:], kwargs)))
        result = NotImplemented
        if is_alone and not self._head.tensors and "out" not in kwargs:
            rest, options = map_tensors(Tensor.clone, (args[1:], kwargs))
            result = self._without_product(name, _Call(func, rest, options), args[0])
        if result is not NotImplemented:
            return result
        is_few = 2 * self._form.rows.numel() <= self._head.rows and not self._head.tensors
        is_few &= name in _READERS and not self._head.lacks(self._form.rows).any()
        own = self._computed() if is_few else self._expanded()

        def replaced(tensor: Tensor) -> Tensor:
            return own if type(tensor) is StandIn and tensor.promise is self else tensor

        return func(*map_tensors(replaced, args), **map_tensors(replaced, kwargs))

    def _without_product(self, name: str, call: _Call, tensor: Tensor) -> Any:
        """An error is left to the plain call, which raises it in its own words."""
        tensors = tensors_in((call.args, call.kwargs))
        if name in ("cross_entropy", "nll_loss"):
            return self._loss(call)
        if name in ("gather", *_REDUCTIONS):
            return self._reduced(name, call)
        try:
            if name == "getitem" and tensors:
                return self._picked(call)
            if name in _VIEWS | _RESHAPES and not tensors:
                return self._viewed(name, call, tensor)
            if name in _ELEMENTWISE | _OVER_CLASSES and all(map(self._is_per_class, tensors)):
                return self._mapped(name, call, tensor)
        except (RuntimeError, IndexError, TypeError, ValueError):
            pass
        return NotImplemented

    def _is_per_class(self, tensor: Tensor) -> bool:
        """A fixed number or bias, which is the same for all rows."""
        is_last = self._form.axis == self._form.rows.ndim and tensor.ndim <= min(2, self._like.ndim)
        is_bias = is_last and tensor.shape[-1:] == (tensor.numel(),) == (self._head.classes,)
        return not tensor.requires_grad and (is_bias or tensor.ndim == 0)

    def _child(self, function: Any, form: _Form, like: Tensor, has_history: bool = True) -> Tensor:
        has_history &= self._has_history and torch.is_grad_enabled()
        return Logits(self._head, self._followed_by(function), form, like, has_history).stand_in()

    def _followed_by(self, function: Callable[[Tensor], Any]) -> Recipe:
        return Recipe(self._recipe, function, Modes.now(self._head.device))

    def _viewed(self, name: str, call: _Call, tensor: Tensor) -> Any:
        (rows, axis, chain), like, classes = self._form, call(self._like), self._head.classes
        if like is self._like:
            return tensor
        if name in ("detach", "contiguous"):
            return self._child(call, self._form, like, name != "detach")
        if name in _RESHAPES:
            is_last = axis == rows.ndim and like.shape[-1:] == (classes,)
            if not is_last or like.dtype != self._like.dtype:
                return NotImplemented
            return self._child(
                call, _Form(rows.reshape(like.shape[:-1]), like.ndim - 1, chain), like
            )
        # The axis of the classes is the one without a stride.
        moved, children = call(rows.unsqueeze(axis).expand(self._like.shape)), []
        for index, (own, own_like) in enumerate(zip(*map(tensors_in, (moved, like)), strict=True)):
            axes = [i for i in range(own.ndim) if (own.shape[i], own.stride(i)) == (classes, 0)]
            if len(axes) != 1:
                return NotImplemented
            function = call if own is moved else functools.partial(_item, call, index)
            children.append(
                self._child(function, _Form(own.select(axes[0], 0), axes[0], chain), own_like)
            )
        return children[0] if isinstance(moved, Tensor) else tuple(children)

    def _picked(self, call: _Call) -> Any:
        """By masks or indices, which must not reach the classes."""
        (rows, axis, chain), (index,) = self._form, map_tensors(Tensor.cpu, call.args)
        index = index if type(index) is tuple else (index,)
        if axis != rows.ndim or any(own is Ellipsis or own is None for own in index):
            return NotImplemented
        is_all = type(index[-1]) is slice and index[-1] == slice(None)
        rows = rows[index[: len(index) - is_all]]
        if all(own.ndim == 0 for own in tensors_in(index)):  # which gives a view
            return NotImplemented
        like = self._like.new_empty(*rows.shape, self._head.classes)
        return self._child(call, _Form(rows, rows.ndim, chain), like)

    def _mapped(self, name: str, call: _Call, tensor: Tensor) -> Any:
        rows, axis, chain = self._form
        sample = torch.ones([1] * self._like.ndim, dtype=self._like.dtype, device=self._head.device)
        if (result := call(sample)) is sample:
            return tensor
        if result.device != sample.device or not result.is_floating_point():
            return NotImplemented
        if "memory_format" in call.kwargs or (name in _OVER_CLASSES and not self._is_along(call)):
            return NotImplemented
        on_rows = functools.partial(getattr(torch, name), dim=1) if name in _OVER_CLASSES else call
        chain = (*chain, functools.partial(_in_type, on_rows, result.dtype))
        layout = torch.contiguous_format if name in _OVER_CLASSES else torch.preserve_format
        like = torch.empty_like(self._like, dtype=result.dtype, memory_format=layout)
        return self._child(call, _Form(rows, axis, chain), like)

    def _is_along(self, call: _Call) -> bool:
        dim = call.args[0] if call.args else call.kwargs.get("dim")
        return type(dim) is int and dim in (self._form.axis, self._form.axis - self._like.ndim)

    def _reduction(self, function: Callable[..., Tensor], *per_row: Tensor) -> Reduction:
        return functools.partial(_for_rows, self._form.chain, function, per_row)

    def _reduced(self, name: str, call: _Call) -> Any:
        (rows, axis, _), indices = self._form, tensors_in((call.args, call.kwargs))
        one_class = rows.unsqueeze(axis).shape
        if not self._is_along(call) or call.kwargs.keys() - {"dim", "index", "keepdim"}:
            return NotImplemented
        if name == "gather":
            if [(own.shape, own.dtype) for own in indices] != [(one_class, torch.int64)]:
                return NotImplemented
            reduction, shape = self._reduction(_gathered, indices[0].flatten()), one_class
        else:
            sample = torch.ones(
                [1] * len(one_class), dtype=self._like.dtype, device=self._head.device
            )
            result, function = call(sample), functools.partial(getattr(torch, name), dim=1)
            reduction = self._reduction(functools.partial(_in_type, function, result.dtype))
            shape = one_class if result.ndim == sample.ndim else rows.shape
        rows = rows.reshape(shape)
        with torch.set_grad_enabled(self._is_differentiated and name != "argmax"):
            every = torch.ones_like(rows, dtype=torch.bool)
            return self._head.each(reduction, rows, every, self._followed_by(call))

    @property
    def _is_differentiated(self) -> bool:
        return self._has_history and torch.is_grad_enabled()

    def _loss(self, call: _Call) -> Any:
        (rows, axis, _), head, options = self._form, self._head, call.kwargs
        target, weight, kind = call.args[0], options.get("weight"), options.get("reduction")
        is_usual = options.get("size_average") is options.get("reduce") is None
        is_usual &= kind in ("mean", "sum", "none") and not (
            weight is not None and weight.requires_grad
        )
        if not is_usual or axis != 1 or (target.shape, target.dtype) != (rows.shape, torch.int64):
            return NotImplemented
        per_row = functools.partial(call.func, **options | {"reduction": "none"})
        sample = torch.ones(1, head.classes, dtype=self._like.dtype, device=head.device)
        dtype = per_row(sample, target.new_zeros(1)).dtype
        reduction = self._reduction(functools.partial(_in_type, per_row, dtype), target.flatten())
        is_labelled = (target != options["ignore_index"]).cpu()
        with torch.set_grad_enabled(self._is_differentiated):
            if kind == "none":
                return head.each(reduction, rows, is_labelled, self._followed_by(call))
            loss = head.total(reduction, rows, is_labelled)
            if kind == "mean" and not is_labelled.any():
                loss = loss + torch.nan  # with gradients of zero, as in torch
            elif kind == "mean" and weight is None:
                loss = loss / int(is_labelled.sum())
            elif kind == "mean":
                loss = loss / options["weight"][target[is_labelled]].sum()
            return head.watchable(loss.to(dtype), self._followed_by(call))

    def _computed(self) -> Tensor:
        (rows, axis, chain), head = self._form, self._head
        with (
            torch.set_grad_enabled(self._is_differentiated),
            torch.autocast(head.device.type, enabled=False),
        ):
            operands = head.operands(rows)
            head.spend(rows.numel() * (1 + sum(own.requires_grad for own in operands[:2])))
            logits = _through(chain, F.linear(*operands))
            return head.watchable(
                logits.view(*rows.shape, head.classes).movedim(-1, axis), self._recipe
            )


def _item(call: _Call, index: int, tensor: Tensor) -> Any:
    return call(tensor)[index]


def _in_type(
    function: Callable[..., Tensor], dtype: torch.dtype, rows: Tensor, *rest: Tensor
) -> Tensor:
    """As the call was made, where autocast or an argument may have chosen the type."""
    if not dtype.is_floating_point:
        return function(rows, *rest)
    return function(rows.to(torch.promote_types(rows.dtype, dtype)), *rest).to(dtype)


def _gathered(rows: Tensor, index: Tensor) -> Tensor:
    return rows.gather(1, index[:, None])[:, 0]


def _through(chain: Sequence[Callable[[Tensor], Tensor]], rows: Tensor) -> Tensor:
    for function in chain:
        rows = function(rows)
    return rows


def _for_rows(
    chain: Sequence[Callable[[Tensor], Tensor]],
    function: Callable[..., Tensor],
    per_row: Sequence[Tensor],
    places: Tensor,
) -> RowFunction:
    picked = [own[places.to(own.device, non_blocking=True)] for own in per_row]
    return lambda rows, part: function(_through(chain, rows), *[own[part] for own in picked])
