"""The operators of one forward pass, as a graph.

Unlike `torch.fx`, a trace follows any Python control flow, and unlike module hooks it shows weights
that are used without their module being called, such as `MultiheadAttention.out_proj`.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from sooner.profile.tape import Tape


@dataclass(eq=False)
class ModuleCall:
    """One call of a module."""

    module: nn.Module
    parent: "ModuleCall | None"
    inputs: list["Op"] = field(default_factory=list)
    outputs: list["Op"] = field(default_factory=list)
    # Whether it returns an object that may hold tensors out of our reach, such as a distribution.
    returns_object: bool = False

    @property
    def stack(self) -> Iterator["ModuleCall"]:
        """This call, and those around it."""
        call: ModuleCall | None = self
        while call is not None:
            yield call
            call = call.parent


@dataclass(eq=False)
class Op:
    """One operator call. Parameters and the model's inputs appear as operators without inputs."""

    name: str
    call: ModuleCall = field(repr=False)  # of the innermost module that was running
    inputs: list["Op"] = field(repr=False)
    shape: tuple[int, ...]
    dtype: torch.dtype
    needs_gradient: bool = False
    parameter: nn.Parameter | None = field(default=None, repr=False)
    from_input: bool = False  # False for weights, and for values computed from weights alone
    from_weights: bool = False  # True for parameters, and for whatever one has gone into
    in_autocast_block: bool = False  # also one with `enabled=False`
    # Inside an `autograd.Function`, or an operator that is not one of torch's own.
    is_custom: bool = False
    # Whether its result shares the memory of an operand, as a view does.
    is_alias: bool = False
    is_random: bool = False
    # Whether the pass returns its result, and whether other code holds on to it.
    is_output: bool = False
    is_kept: bool = False
    # What has read its result and returned no tensor, such as `item` or `stride`.
    readers: set[str] = field(default_factory=set)
    users: list["Op"] = field(default_factory=list, repr=False)

    @property
    def module(self) -> nn.Module:
        return self.call.module

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def activations(self) -> list["Op"]:
        return [op for op in self.inputs if op.from_input]


@dataclass
class Trace:
    ops: list[Op] = field(default_factory=list)
    calls: list[ModuleCall] = field(default_factory=list)
    # Parameters at their first use and modules at their first call, in one sequence.
    timeline: list[nn.Parameter | nn.Module] = field(default_factory=list)
    # Names of the parameters that the forward pass itself overwrites.
    overwritten: set[str] = field(default_factory=set)
    # Modules that draw random numbers, such as dropout.
    stochastic: set[nn.Module] = field(default_factory=set)
    # Parameters inside reentrant checkpoints, which the outer autograd graph does not hold.
    reentrant: set[nn.Parameter] = field(default_factory=set)
    # Whether every use of a parameter was under autocast, as when `forward` is wrapped in it.
    is_autocast: bool | None = None
    # Whether the backward pass runs Python code of the model's own, which a change could break.
    has_custom_backward: bool = False
    # Of plain activation checkpoints: not reentrant, and without a `context_fn`.
    checkpoints: int = 0
    # Modules that hold a result of the pass in an attribute.
    holders: set[nn.Module] = field(default_factory=set)
    # One for each pass that can be replayed.
    tapes: list[Tape[Op]] = field(default_factory=list)

    def __or__(self, other: "Trace") -> "Trace":
        """Both passes, one after the other."""
        return Trace(
            self.ops + other.ops,
            self.calls + other.calls,
            list(dict.fromkeys(self.timeline + other.timeline)),
            self.overwritten | other.overwritten,
            self.stochastic | other.stochastic,
            self.reentrant | other.reentrant,
            self.is_autocast or other.is_autocast,
            self.has_custom_backward or other.has_custom_backward,
            self.checkpoints + other.checkpoints,
            self.holders | other.holders,
            self.tapes + other.tapes,
        )

    @property
    def parameters(self) -> list[nn.Parameter]:
        return [entry for entry in self.timeline if isinstance(entry, nn.Parameter)]

    def unlink(self) -> None:
        """Breaks its cycles when it is no longer needed, since they hold the model."""
        for op in self.ops:
            for member in (op, *op.inputs):
                member.users.clear()
        for call in self.calls:
            call.inputs, call.outputs = [], []

    def is_dropout(self, op: Op) -> bool:
        """Attention's own counts too."""
        is_random = op.name in ("dropout", "scaled_dot_product_attention")
        return is_random and op.module in self.stochastic

    def callers(self, matches: Callable[[Op], bool]) -> list[nn.Module]:
        """The modules whose own code calls a matching operator."""
        return list(dict.fromkeys(op.module for op in self.ops if matches(op)))


def nodes_behind(tensors: Sequence[Tensor]) -> Iterator[Any]:
    """The nodes of the autograd graph that leads to `tensors`, the nearest first."""
    pending: deque[Any] = deque(tensor.grad_fn for tensor in tensors)
    visited = set()
    while pending:
        node = pending.popleft()
        if node is not None and node not in visited:
            visited.add(node)
            yield node
            pending.extend(parent for parent, _ in node.next_functions)
