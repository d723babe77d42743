"""The tensor subclass. What it does with each operator is entered in the tables below."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from sooner._torch_private import never_compiled, without_torch_function, wrapper_tensor
from sooner.transforms.cast_weight import CastWeight
from sooner.transforms.deferred.layout import Form, Geometry, Layout, Placement, place
from sooner.transforms.deferred.ledger import Ledger
from sooner.transforms.deferred.record import Node, evaluate
from sooner.transforms.deferred.rows import RowMap, Rows, every, image, take

Rule = TypeVar("Rule", bound=Callable[..., Any])


class Rules:
    """A rule takes the function and its arguments. After `NotImplemented`, `otherwise` runs."""

    otherwise: Callable[..., Any]

    def __init__(self) -> None:
        self._rules: dict[Any, list[Callable[..., Any]]] = {}
        self._kinds: list[tuple[Callable[[Any], bool], Callable[..., Any]]] = []

    def of(self, *functions: Any) -> Callable[[Rule], Rule]:
        """An ATen operator's name stands for all its overloads that have no `out`."""
        chosen = {f for f in functions if not isinstance(f, str)}
        for packet in (getattr(torch.ops.aten, f) for f in functions if isinstance(f, str)):
            names = (n for n in packet.overloads() if "out" not in n and n != "grad_input")
            chosen.update(getattr(packet, name) for name in names)
        return self.where(chosen.__contains__)

    def where(self, applies: Callable[[Any], bool]) -> Callable[[Rule], Rule]:
        def enter(rule: Rule) -> Rule:
            self._kinds.append((applies, rule))
            return rule

        return enter

    def apply(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if (rules := self._rules.get(function)) is None:
            rules = self._rules[function] = [r for applies, r in self._kinds if applies(function)]
        for rule in rules:
            if (result := rule(function, *args, **kwargs)) is not NotImplemented:
                return result
        return self.otherwise(function, *args, **kwargs)


# Torch's Python functions, above autograd, and ATen's operators, below it.
FUNCTIONS, OPERATORS = Rules(), Rules()


class Memory:
    """What a tensor and its views share in place of a storage."""

    __slots__ = ("__weakref__", "layout", "ledger", "node", "real", "result", "values")

    def __init__(self, node: Node, result: int, layout: Layout, ledger: Ledger) -> None:
        self.ledger = ledger
        ledger.memories.add(self)
        # Once something may write to it unseen, it has real memory, and the node is void.
        self.real: Tensor | None = None
        self.hold(node, result, layout)

    def hold(self, node: Node, result: int, layout: Layout) -> None:
        self.node, self.values, self.result, self.layout = node, node.values(), result, layout

    def flat(self, rows: Rows) -> Tensor:
        """Right on at least `rows`. Not to be written to."""
        if self.real is not None:
            return self.real
        evaluate([(self.node, rows or 1)])
        matrix, count = self.values.matrices[self.result], self.node.count
        whole = take(matrix, self.values.rows, RowMap.identity(count), every(count))
        return self.layout.to_memory(whole)

    def make_real(self) -> None:
        if self.real is None:
            with torch.inference_mode(False):
                self.real = self.flat(every(self.node.count)).clone()
            self.hold(Node(self.node.count, None), 0, self.layout)


class Deferred(Tensor):
    """It has the shape, strides and autograd history of the plain tensor that it stands for."""

    memory: Memory
    # Its own, since torch takes far longer to tell.
    form: Form

    @staticmethod
    def __new__(
        cls: Any, memory: Memory, geometry: Geometry, dtype: torch.dtype, device: torch.device
    ) -> "Deferred":
        if torch.is_inference_mode_enabled():  # a view of a normal tensor must be one too
            with torch.inference_mode(False):
                return Deferred(memory, geometry, dtype, device)
        tensor: Deferred = wrapper_tensor(cls, geometry, dtype, device)
        tensor.memory, tensor.form = memory, Form(geometry, dtype)
        return tensor

    @classmethod
    @never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if CastWeight in types:  # which calls again with a plain weight
            return NotImplemented
        return FUNCTIONS.apply(func, args, kwargs or {})

    @classmethod
    @never_compiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_torch_function():
            return OPERATORS.apply(func, args, kwargs or {})


def placement_of(tensor: Any) -> Placement | None:
    """None for anything whose rows cannot be taken apart."""
    if type(tensor) is not Deferred:
        return None
    return place(tensor.memory.layout, tensor.form.geometry)


def is_sparse(tensor: Any) -> bool:
    """Whether it is a gradient whose rows of zeros are known."""
    return type(tensor) is Deferred and tensor.memory.node.support != -1


def is_waiting(tensor: Any) -> bool:
    """Whether it is a gradient that is too wide to be stored unless it must be."""
    return is_sparse(tensor) and tensor.memory.node.recipe is not None


def unpack(tensor: Tensor, rows: Rows | None = None) -> Tensor:
    """A plain tensor without history, right on `rows` of its memory or on all that it views."""
    if not isinstance(tensor, Deferred):
        return tensor
    if rows is None:
        rows = every(tensor.memory.node.count)
        if placement := placement_of(tensor):
            dims = placement.row_dims
            sizes, strides = ([each[d] for d in dims] for each in (tensor.shape, placement[0]))
            viewed = RowMap.of(sizes, strides, placement.row_offset)
            rows = image(viewed, every(torch.Size(sizes).numel()))
    flat = tensor.memory.flat(rows)
    offset = flat.storage_offset() + tensor.storage_offset()
    return flat.as_strided(tensor.shape, tensor.stride(), offset)


def made_real(tensor: Tensor) -> Tensor:
    """A plain alias, through which writes reach the tensor and its views."""
    if isinstance(tensor, Deferred):
        tensor.memory.make_real()
    return unpack(tensor)


def map_arguments(function: Callable[[Any], Any], value: Any) -> Any:
    """Applies it to the tensors among an operator's arguments."""
    if isinstance(value, Tensor):
        return function(value)
    if type(value) in (tuple, list):
        return type(value)(map_arguments(function, item) for item in value)
    if type(value) is dict:
        return {key: map_arguments(function, item) for key, item in value.items()}
    return value
