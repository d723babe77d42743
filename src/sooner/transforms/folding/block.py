"""Sends each call of one block on its best route."""

import functools
import math
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from sooner._torch_private import in_autograd_function, version_of
from sooner.profile.pytree import map_tensors
from sooner.transforms.folding import cache as caches
from sooner.transforms.folding.anatomy import Anatomy
from sooner.transforms.folding.axes import Unfoldable
from sooner.transforms.folding.block_call import Call, Repeat
from sooner.transforms.folding.check import run_packed
from sooner.transforms.folding.examiner import Examiner
from sooner.transforms.folding.layout import Layout, guess_unread, layout_of, read_layout
from sooner.transforms.folding.outline import unflatten
from sooner.transforms.folding.partial import Uses, computed_values, partial_of, record, values_of
from sooner.transforms.folding.passes import Pass, Passes
from sooner.transforms.folding.route import Route, best_route
from sooner.transforms.folding.tape import Step
from sooner.transforms.module_state import State
from sooner.transforms.stand_in import whole

Around = Callable[[Callable[..., Any], Any, Any], Any]
Intercept = Callable[[nn.Module, Around], Any]
_NOTHING_TO_GAIN = "too few of its rows are padding or a shared prefix"
_LEAST_SHARE = 0.05
# Padding that waits needs a copy of the trained weights, which takes about as long as these rows.
_ROWS_FOR_A_COPY = 48


class Block:
    def __init__(
        self,
        name: str,
        module: nn.Module,
        examiner: Examiner,
        passes: Passes,
        intercept: Intercept,
        least_saving: float | None,
    ) -> None:
        self._name, self._module, self._examiner, self._passes = name, module, examiner, passes
        self._intercept, self._least_saving = intercept, least_saving
        self._wrapped_parts: set[str] = set()

    def around(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return forward(*args, **kwargs)
        current = self._passes.running.current
        if current is not None and not current.outcome.has_looked:
            return forward(*args, **kwargs)
        if current is not None:
            try:
                call = Call(args, kwargs)
                state, route, gathered = self._plan(current, call)
            except Unfoldable as reason:
                current.outcome.reasons[self._name] = str(reason)
                current.log.add(self._module, None)
            else:
                return self._fold(current, call, state, route, gathered, forward)
        elif repeated := self._passes.repeated_route(self._module):
            call = Call(args, kwargs)
            return unflatten(*self._run(repeated, forward, call, {}))
        args, kwargs = map_tensors(whole, (args, kwargs))
        return forward(*args, **kwargs)

    def _around_part(self, name: str, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return forward(*args, **kwargs)
        block, route = self._passes.running.route or (None, None)
        route = route if block is self._module else self._passes.repeated_route(self._module)
        if route is None or name not in route.parts:
            return forward(*args, **kwargs)
        return run_packed(forward, route.parts[name], route.anatomy.is_time_first, *args)

    def _plan(self, current: Pass, call: Call) -> tuple[State, Route, dict[int, Tensor]]:
        if in_autograd_function():
            raise Unfoldable("a reentrant checkpoint encloses it")
        tensors, is_waiting = call.tensors, self._takes_cache(current, call)
        lacking = [index for index, given in enumerate(call.given) if given is not tensors[index]]
        if any(
            type(tensor) not in (Tensor, nn.Parameter) or tensor.is_nested for tensor in tensors
        ):
            raise Unfoldable("it is given a special kind of tensor")
        sequences = [i for i, t in enumerate(tensors) if t.ndim == 3 and t.is_floating_point()]
        if not sequences or not tensors[sequences[0]].numel():
            raise Unfoldable("it is given no batch of sequences")
        for index in lacking:
            if not partial_of(call.given[index]) or index not in sequences:
                call.given[index] = tensors[index] = whole(call.given[index])
                return self._plan(current, call)
        stream = sequences[0]
        others = [index for index in lacking if index != stream]
        memory = others[0] if others else None
        if others[1:]:
            raise Unfoldable("it is given more than two sequences with padding")
        kinds = [(t.is_floating_point() or t.dtype, *[n == 1 for n in t.shape]) for t in tensors]
        signature = call.outline, tuple(kinds), memory, torch.is_grad_enabled()
        state = self._examiner.state()
        anatomy = self._examiner.anatomy(state, signature, call.outline, tensors, stream, memory)
        if anatomy.is_random and current.habits.keeps_masks:
            raise Unfoldable("the loop may repeat its dropout, after passes without gradients")
        layout = self._layout(current, call, state, anatomy)
        current.outcome.rows += layout.owners.size
        current.outcome.computed_rows += layout.owners.size
        while True:
            route, gathered = self._route(current, call, anatomy, layout)
            if not (lacking or is_waiting or self._repays(route)):
                kept = current.habits.keeps_padding
                raise Unfoldable(kept or _NOTHING_TO_GAIN)
            positions = (current.habits.positions or {}).get(self._name)
            if positions and not current.habits.keeps_padding:
                route = route.only_at(positions, tensors[stream].device)
                current.reading.has_picked = True
            reason = self._examiner.difference(state, route, call.outline, tensors)
            if reason is None:
                return state, route, gathered
            if route.folded is None:
                raise Unfoldable(reason)
            anatomy.can_fold = False

    def _takes_cache(self, current: Pass, call: Call) -> bool:
        """Whether the call's cache already waits for earlier blocks."""
        if call.cache is None:
            return False
        blocks = current.caches.get(id(call.cache)) if caches.is_put_off(call.cache) else None
        if current.habits.reads_cache or (
            call.cache.get_seq_length() if blocks is None else self._module in blocks
        ):
            raise Unfoldable("its cache of keys and values is in use")
        return blocks is not None

    def _repays(self, route: Route) -> bool:
        if self._least_saving is None:
            return route.folded is not None or bool(route.parts)
        saving = route.plain_cost - route.cost
        return saving >= max(self._least_saving, _LEAST_SHARE * route.plain_cost)

    def _layout(self, current: Pass, call: Call, state: State, anatomy: Anatomy) -> Layout:
        stream, tensors = call.tensors[anatomy.stream], call.tensors
        missing = _missing_rows(call.given[anatomy.stream], anatomy)
        newest, inherited = current.newest or (None, None)
        inherited = inherited if newest is not None and newest() is stream else None
        if anatomy.masks is None and anatomy.memory is None:
            if inherited is not None and (anatomy.can_share or not inherited.shares):
                return inherited
            return layout_of(~missing)
        indices, keeps_padding = anatomy.row_arguments, bool(current.habits.keeps_padding)
        arguments = [tensors[index] for index in indices]
        versions = tuple([(id(tensor), version_of(tensor)) for tensor in arguments])
        key = anatomy.layout_key, versions, missing.shape, keeps_padding
        layout, _ = current.layouts.get(key, (None, None))
        if layout is None or (layout.shares and not _is_same(layout, inherited)):
            anatomy.check_sizes(tensors, missing.shape)
            needs_each = any(len(t) > 1 and t.requires_grad for t in arguments)
            can_share = anatomy.can_share and not needs_each and len(missing) > 1
            is_free = self._least_saving is None or missing.any()
            least_rows = 0 if is_free else _ROWS_FOR_A_COPY * state.trained_share
            layout = read_layout(
                anatomy,
                tensors,
                least_rows=math.inf if keeps_padding else least_rows,
                guess=functools.partial(guess_unread, current.inputs, missing.shape, stream.device),
                lookups=current.lookups.behind(stream, anatomy.is_time_first)
                if can_share
                else None,
            )
            current.layouts[key] = layout, arguments
        is_lacking = (missing & ~layout.missing).any()
        if anatomy.memory is not None and layout.memory is not None:
            is_lacking |= (_missing_rows(call.given[anatomy.memory], anatomy) & layout.memory).any()
        if is_lacking:
            raise Unfoldable("it attends to padding")
        return layout

    def _route(
        self, current: Pass, call: Call, anatomy: Anatomy, layout: Layout
    ) -> tuple[Route, dict[int, Tensor]]:
        key = anatomy, anatomy.can_fold, layout, current.habits.needs_all
        if key not in current.routes:
            memory = None if layout.memory is None else layout_of(layout.memory)
            stream = call.tensors[anatomy.stream]
            current.routes[key] = best_route(anatomy, layout, stream, memory, key[-1]), {}
        return current.routes[key]

    def _run(
        self, route: Route, forward: Callable[..., Any], call: Call, gathered: dict[int, Tensor]
    ) -> tuple[Hashable, list[Tensor]]:
        for name in route.parts.keys() - self._wrapped_parts:
            self._wrapped_parts.add(name)
            self._intercept(
                self._module.get_submodule(name), functools.partial(self._around_part, name)
            )
        running = self._passes.running
        earlier, running.route = running.route, (self._module, route)
        try:
            return route.run(forward, call.outline, call.tensors, gathered)
        finally:
            running.route = earlier

    def _fold(
        self,
        current: Pass,
        call: Call,
        state: State,
        route: Route,
        gathered: dict[int, Tensor],
        forward: Callable[..., Any],
    ) -> Any:
        anatomy, layout = route.anatomy, route.layout
        current.log.add(self._module, route)
        outline, outputs = self._run(route, forward, call, gathered)
        current.outcome.computed_rows -= layout.owners.size - int(layout.computed.sum())
        current.outcome.shares |= layout.shares
        missing = {}
        if layout.missing.any():
            rows = layout.missing.T if anatomy.is_time_first else layout.missing
            missing[anatomy.result] = torch.from_numpy(rows)[..., None]
        if missing or route.folded or anatomy.memory is not None:
            for index in anatomy.by_products:
                missing[index] = torch.ones(
                    [1] * outputs[index].ndim, dtype=torch.bool, device="cpu"
                )
        for index, argument in anatomy.handed_on.items():
            outputs[index] = call.given[argument]
        if missing or call.cache is not None:
            outputs = self._record(current, call, state, outputs, missing)
        result = computed_values(outputs[anatomy.result])
        if result.grad_fn is not None:
            node: Any = result.grad_fn
            node.metadata["folding"] = current.log
            if layout.shares:
                owners = torch.from_numpy(layout.owners).to(result.device, non_blocking=True)
                current.lookups.add(result, owners.T if anatomy.is_time_first else owners)
        current.newest = weakref.ref(result), layout
        return unflatten(outline, outputs)

    def _record(
        self,
        current: Pass,
        call: Call,
        state: State,
        outputs: list[Tensor],
        missing: dict[int, Tensor],
    ) -> list[Tensor]:
        for partial in filter(None, map(partial_of, call.given)):
            partial.used_otherwise()
        modes, uses = state.modes(call.tensors), Uses()
        tape = current.tape(call.tensors[0].device)
        current.uses.append((self._name, uses))
        step = Step(Repeat(state, call), modes, is_block=True)
        outputs = record(tape, step, call.given, outputs, missing, uses, state.weights)
        if call.cache is not None:
            current.caches.setdefault(id(call.cache), set()).add(self._module)
            caches.put_off(call.cache, functools.partial(current.reading.fill_cache, tape))
        return outputs


def _is_same(layout: Layout, other: Layout | None) -> bool:
    return other is layout or (other is not None and np.array_equal(layout.owners, other.owners))


def _missing_rows(sequence: Tensor, anatomy: Anatomy) -> NDArray[np.bool_]:
    partial = partial_of(sequence)
    shape = values_of(sequence).shape[:2]
    rows = np.broadcast_to(
        False if partial is None else partial.entry.missing.numpy().any(2), shape
    )
    return rows.T if anatomy.is_time_first else rows
