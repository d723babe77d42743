"""Examines one call of a block, and says how calls like it can leave rows out."""

import contextlib
import functools
import gc
import itertools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sooner._torch_private import base_of
from sooner.profile.randomness import PrivateRandomness
from sooner.transforms.folding.axes import OWN, Axis, Role, Source, Unfoldable, axis, roles_of
from sooner.transforms.folding.flow import Facts, Flow
from sooner.transforms.folding.masks import LATER, Premise, premises_about
from sooner.transforms.folding.operators import Attention, Operators
from sooner.transforms.folding.outline import flatten, unflatten


class Dims(NamedTuple):
    """Where a tensor has its examples, positions and keys. Each may have size 1."""

    example: int | None
    position: int | None
    key: int | None


class Mask(NamedTuple):
    premise: Premise
    dims: Dims


class Part(NamedTuple):
    """A submodule that computes each row from that row alone."""

    name: str
    reads_memory: bool
    is_after_attention: bool
    weights: int


@dataclass(eq=False)
class Anatomy:
    """Tensors are named by their place among the arguments or the outputs."""

    stream: int
    is_time_first: bool
    # Another sequence that the block attends to, if that has left its own padding out.
    memory: int | None
    arguments: dict[int, Dims]
    # None where the block has no such attention.
    masks: list[Mask] | None
    memory_masks: list[Mask] | None
    is_causal: bool
    # Whether a position that sees no key gets zeros from attention, in whatever shapes.
    zeroes_blind_rows: bool
    can_fold: bool
    can_share: bool
    is_random: bool
    parts: list[Part]
    weights: int
    # The outputs: the new hidden states, other activations, and arguments that are handed on.
    result: int
    by_products: dict[int, Dims]
    handed_on: dict[int, int]

    @functools.cached_property
    def row_arguments(self) -> list[int]:
        masks = (*(self.masks or ()), *(self.memory_masks or ()))
        return sorted({*self.arguments, *(mask.premise.argument for mask in masks)})

    @functools.cached_property
    def layout_key(self) -> str:
        """Equal for anatomies that find one layout in the same arguments."""
        masks = self.masks, self.memory_masks, self.is_causal, self.is_time_first
        return repr((masks, self.arguments, self.can_share, self.zeroes_blind_rows))

    def check_sizes(self, tensors: list[Tensor], shape: tuple[int, ...]) -> None:
        """A table that the block cuts to length may have had just that length when examined."""
        own = {mask.premise.argument: mask.dims for mask in self.masks or ()}
        for index, dims in (self.arguments | own if self.memory is None else own).items():
            for dim, size in zip(dims, (*shape, shape[1]), strict=True):
                if dim is not None and tensors[index].shape[dim] not in (1, size):
                    raise Unfoldable("an argument has other positions than its hidden states")


@contextlib.contextmanager
def observing(flow: Flow | None) -> Iterator[None]:
    """Nothing is saved for a backward pass, and the loop's random numbers stay as they are."""
    operators = Operators(flow)
    with (
        PrivateRandomness(0),
        torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0)),
        Attention(operators),
        operators,
    ):
        yield


def examine(
    make_block: Callable[[], nn.Module],
    outline: Hashable,
    tensors: list[Tensor],
    stream: int,
    memory: int | None,
) -> Anatomy:
    """`make_block` gives a private copy of the block, whose weights need no gradient."""
    reasons = []
    for is_time_first in (False, True):
        try:
            return _examine(make_block(), outline, tensors, stream, memory, is_time_first)
        except Unfoldable as reason:
            reasons.append(str(reason))
    raise Unfoldable(reasons[0])


def _examine(
    block: nn.Module,
    outline: Hashable,
    tensors: list[Tensor],
    stream: int,
    memory: int | None,
    is_time_first: bool,
) -> Anatomy:
    flow, tensors = Flow(), [tensor.detach() for tensor in tensors]
    if tensors[stream].shape[not is_time_first] == 1:
        raise Unfoldable("its examples have one position each")
    for index, tensor in enumerate(tensors):
        if index in (stream, memory):
            roles = [Role.EXAMPLE, Role.POSITION if index == stream else Role.MEMORY]
            tags = zip(tensor.shape, reversed(roles) if is_time_first else roles, strict=False)
            facts = Facts([*itertools.starmap(axis, tags), axis(tensor.shape[2])], True)
        else:
            facts = Facts([axis(size, Source(index, dim)) for dim, size in enumerate(tensor.shape)])
            facts.known = premises_about(index, tensor) if tensor.shape[-1:] > (1,) else {}
        facts.serial = next(flow.serials)
        flow.facts[tensor] = facts
    args, kwargs = unflatten(outline, tensors)
    outputs: list[Tensor] = []
    sequences = {Role.POSITION: stream, Role.MEMORY: memory}
    rows = {role: flow.of(tensors[i]).axes[:2] for role, i in sequences.items() if i is not None}
    with _PartFinder(block, flow, rows) as finder, observing(flow):
        flatten(block.forward(*args, **kwargs), outputs)
    if flatten((args, kwargs), list(tensors)) != outline:
        raise Unfoldable("it changes a container that it is given")

    seen = [flow.of(output) for output in outputs]
    result = next(
        (i for i, f in enumerate(seen) if f.is_activation and f.axes[:-1] == rows[Role.POSITION]),
        None,
    )
    if result is None:
        raise Unfoldable("it returns no row for each position")
    places = {id(tensor): index for index, tensor in enumerate(tensors)}
    handed_on = {i: places[id(t)] for i, t in enumerate(outputs) if id(t) in places and i != result}
    others = {i: f for i, f in enumerate(seen) if i != result and i not in handed_on}
    by_products = {index: _dims_of(f) for index, f in others.items() if f.is_activation}
    _refuse_kept_activations(flow, [*tensors, *outputs])

    arguments, are_regular = _arguments(flow, tensors, (stream, memory))
    masks, memory_masks = (_masks(flow, role, tensors) for role in (Role.KEY, Role.MEMORY))
    own = flow.roles[OWN]
    is_alone = are_regular and memory is None and Role.EXAMPLE not in own
    can_fold = is_alone and bool(masks) and not own & {Role.POSITION, Role.KEY}
    can_fold &= others.keys() == by_products.keys()
    can_fold &= all(len(own) == 1 for f in others.values() for own in f.axes if roles_of(own))
    can_fold &= all(
        dims.example is not None and dims.position is not None for dims in arguments.values()
    )
    return Anatomy(
        stream=stream,
        is_time_first=is_time_first,
        memory=memory,
        arguments=arguments,
        masks=masks,
        memory_masks=memory_masks,
        is_causal=LATER in flow.hiding.get(Role.KEY, ()),
        zeroes_blind_rows=not flow.has_finite_mask,
        can_fold=can_fold,
        can_share=is_alone and not flow.is_random,
        is_random=flow.is_random,
        parts=finder.parts(),
        weights=_weights_of(block),
        result=result,
        by_products=by_products,
        handed_on=handed_on,
    )


def _weights_of(module: nn.Module) -> int:
    """Multiplications for each row. A quantized layer holds fewer elements than it applies."""
    return sum(
        part.in_features * part.out_features
        if isinstance(part, nn.Linear)
        else sum(weight.numel() for weight in part.parameters(False) if weight.ndim > 1)
        for part in module.modules()
    )


def _refuse_kept_activations(flow: Flow, visible: list[Tensor]) -> None:
    allowed = {id(tensor) for own in visible for tensor in (own, base_of(own))}

    def keeps_one() -> bool:
        return any(f.is_activation and id(t) not in allowed for t, f in list(flow.facts.items()))

    if keeps_one() and (gc.collect(), keeps_one())[1]:
        raise Unfoldable("it keeps activations that it does not return")


def _dims_of(facts: Facts) -> Dims:
    dims = {role: dim for dim, own in enumerate(facts.axes) for role in roles_of(own)}
    return Dims(dims.get(Role.EXAMPLE), dims.get(Role.POSITION), dims.get(Role.KEY))


def _arguments(
    flow: Flow, tensors: list[Tensor], activations: tuple[int | None, ...]
) -> tuple[dict[int, Dims], bool]:
    """Those that vary by row, and whether all of them can be gathered and compared by row."""
    found, are_regular = {}, True
    for index, tensor in enumerate(tensors):
        roles = [flow.roles[Source(index, dim)] for dim in range(tensor.ndim)]
        if index in activations or not any(own - {None} for own in roles):
            continue
        dims = _argument_dims(tensor, roles)
        is_reworked = any(
            Source(index, dim) in flow.reworked for dim in dims or () if dim is not None
        )
        if dims is None or is_reworked or dims.position is dims.key is None:
            are_regular = False
        else:
            found[index] = dims
    return found, are_regular


def _argument_dims(tensor: Tensor, roles: list[set[Role | None]]) -> Dims | None:
    dims = {role: dim for dim, own in enumerate(roles) for role in own if role}
    if any(len(own) > 1 for own in roles) or len(dims) < sum(bool(own - {None}) for own in roles):
        return None
    example, position = dims.get(Role.EXAMPLE), dims.get(Role.POSITION)
    key = dims.get(Role.KEY, dims.get(Role.MEMORY))
    if example is None and tensor.shape[0] == 1:
        example = 0
    if position is None and key is not None and key > 1 and tensor.shape[key - 1] == 1:
        position = key - 1
    return Dims(example, position, key)


def _masks(flow: Flow, role: Role, tensors: list[Tensor]) -> list[Mask] | None:
    if role not in flow.hiding:
        return None
    masks = []
    for premise in sorted(flow.hiding[role] - {LATER}):
        if premise.argument >= 0:
            tensor = tensors[premise.argument]
            roles = [flow.roles[Source(premise.argument, dim)] for dim in range(tensor.ndim - 1)]
            if dims := _argument_dims(tensor, [*roles, {role}]):
                masks.append(Mask(premise, dims))
    return masks


class _PartFinder(contextlib.ExitStack):
    def __init__(self, block: nn.Module, flow: Flow, rows: dict[Role, list[Axis]]) -> None:
        super().__init__()
        self._rows = rows
        self._flow, self._names = flow, {m: name for name, m in block.named_modules() if name}
        self._running: list[tuple[int, int, int]] = []
        # For each call: the role of its rows, if it works row by row, and the attentions before it.
        self._calls: dict[nn.Module, list[tuple[Role | None, int]]] = {}
        for module in self._names:
            self.enter_context(module.register_forward_pre_hook(self._enter))
            self.enter_context(module.register_forward_hook(self._leave, with_kwargs=True))

    def _enter(self, module: nn.Module, args: Any) -> None:
        flow = self._flow
        self._running.append((flow.irregular, len(flow.read), next(flow.serials)))

    def _leave(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        flow, (irregular, first_read, first_serial) = self._flow, self._running.pop()
        facts: list[Any] = [
            flow.facts.get(v) if isinstance(v, Tensor) else None for v in (*args, output)
        ]
        role = None
        if flow.irregular == irregular and args and not kwargs and None not in facts:
            # It reads no activation but its arguments, and overwrites none of those.
            older = {serial for serial in flow.read[first_read:] if serial < first_serial}
            is_pure = older == {own.serial for own in facts[:-1]}
            for candidate, rows in self._rows.items():
                if is_pure and all(own.axes[:-1] == rows and own.is_activation for own in facts):
                    role = candidate
        self._calls.setdefault(module, []).append((role, flow.attentions))

    def parts(self) -> list[Part]:
        """The outermost ones that multiply by a matrix."""
        parts: list[Part] = []
        for module, name in self._names.items():
            roles = {role for role, _ in self._calls.get(module, [(None, 0)])}
            is_inner = any(name.startswith(f"{part.name}.") for part in parts)
            if len(roles) == 1 and None not in roles and not is_inner and _weights_of(module):
                is_late = self._calls[module][0][1] == self._flow.attentions
                parts.append(Part(name, Role.MEMORY in roles, is_late, _weights_of(module)))
        return parts
