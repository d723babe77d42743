"""Watches a forward pass as it runs, and makes its trace."""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from sooner._torch_private import (
    deciding_checkpoints,
    in_autocast_block,
    in_autograd_function,
    library_of,
    without_torch_function,
)
from sooner._versions import open_multi_head_attention
from sooner.hardware.switches import Switch
from sooner.profile.operators import map_arguments, memory_of, name_of, operands_in, written_by
from sooner.profile.pytree import is_value, leaves, tensors_in
from sooner.profile.randomness import draws_random_numbers
from sooner.profile.tape import Slot, Step, Tape
from sooner.profile.trace import ModuleCall, Op, Trace, nodes_behind

# Compiled code would hide its operators, and be compiled again afterwards.
_EAGER = Switch(lambda: torch.compiler.set_stance("force_eager"))
# A tape may hold so much beyond the batch and the buffers, and one tensor of indices so much.
_MOST_HELD_BYTES, _MOST_INDICES = 1 << 28, 1 << 18
_LONGEST_SEARCHED, _DEEPEST_CACHE = 256, 3


class Recorder(TorchFunctionMode):
    """It changes nothing about the pass.

    For a private copy of a model, `originals` gives the module or parameter behind each stand-in.
    """

    def __init__(self, model: nn.Module, originals: Mapping[Any, Any] | None = None) -> None:
        super().__init__()
        self.trace, self._tape = Trace(), Tape[Op]()
        self._model, self._originals = model, originals or {}
        self._thread, self._numbers = threading.get_ident(), itertools.count()
        # Each call that is running, and whether it began inside an `autograd.Function`.
        self._running: list[tuple[ModuleCall, bool]] = []
        self._seen: set[Any] = set()
        # By a tensor's id: the tensor, what has made it, and its slot on the tape.
        self._known: dict[int, tuple[weakref.ref[Tensor], Op | None, int]] = {}
        self._weights_by_memory: dict[int, list[tuple[str, int]]] = {}
        self._room = _MOST_HELD_BYTES + sum(b.numel() * b.itemsize for b in model.buffers())

    def record(self, owner: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Calls `forward`, which is a method of the model or of its submodule `owner`."""
        root = self._begin_call(owner)
        self._note_weights(root)
        for tensor in tensors_in((args, kwargs)):
            root.inputs.append(source := _op("input", root, [], tensor))
            source.from_input = True
            self._room += tensor.numel() * tensor.itemsize
            self._hold(tensor, source)
        with self._watching():
            output = forward(*args, **kwargs)
        self._finish(root, output)
        return output

    def note_survivors(self) -> None:
        """Once the graph is freed: a result that is still alive has been kept by someone."""
        for reference, op, _ in self._known.values():
            if op is not None and _is_activation(op) and op.inputs and not op.is_output:
                op.is_kept |= reference() is not None
        self._known.clear()

    def _note_weights(self, root: ModuleCall) -> None:
        for name, weight in self._model.named_parameters():
            op = _op("parameter", root, [], weight)
            op.parameter, op.from_weights = self._originals.get(weight, weight), True
            self._tape.parameters[slot := self._note(weight, op)] = op.parameter
            self._weights_by_memory.setdefault(memory_of(weight), []).append((name, slot))

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            enter, leave = _Hook(self._enter), _Hook(self._leave)
            for module in self._model.modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    first = module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True)
                    undo.enter_context(first)
                    undo.enter_context(module.register_forward_hook(leave, always_call=True))
            with _EAGER, deciding_checkpoints(self._count_checkpoint), self:
                yield

    def _count_checkpoint(self) -> bool:
        self.trace.checkpoints += 1
        return True

    def _begin_call(self, module: nn.Module) -> ModuleCall:
        parent = self._running[-1][0] if self._running else None
        call = ModuleCall(self._originals.get(module, module), parent)
        self.trace.calls.append(call)
        self._running.append((call, in_autograd_function()))
        return call

    def _end_call(self, output: Any) -> None:
        call, _ = self._running.pop()
        call.outputs = self._producers(tensors_in(output))
        call.returns_object = not all(map(is_value, leaves(output)))

    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if threading.get_ident() == self._thread:
            call = self._begin_call(module)
            call.inputs = self._producers(tensors_in((args, kwargs)))
            self._first_sight(call.module)

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        is_running = self._running[-1][0].module is self._originals.get(module, module)
        if threading.get_ident() == self._thread and is_running and len(self._running) > 1:
            self._end_call(output)

    def _finish(self, root: ModuleCall, output: Any) -> None:
        self._end_call(output)
        outputs = tensors_in(output)
        self._mark_outputs(output, outputs)
        self._tape.outputs = {i: self._slot_of(tensor).number for i, tensor in enumerate(outputs)}
        if self._room >= 0:
            self.trace.tapes.append(self._tape)
        nodes = list(nodes_behind(outputs))
        self.trace.has_custom_backward = any(isinstance(n, BackwardCFunction) for n in nodes)
        if not any("checkpoint" in node.name().lower() for node in nodes):
            self.trace.reentrant.clear()
        for module in self._model.modules():
            for op in self._producers(list(_tensors_in_attributes(module))):
                if op.parameter is None and op.dtype.is_floating_point:
                    op.is_kept = True
                    self.trace.holders.add(self._originals.get(module, module))

    def _mark_outputs(self, output: Any, outputs: list[Tensor]) -> None:
        """A key-value cache counts as an output, and so does whatever an output is a view of."""
        caches = [leaf for leaf in leaves(output) if type(leaf).__name__.endswith("Cache")]
        memory = set(map(memory_of, [*outputs, *_tensors_behind(caches)])) - {0}
        alive = (reference() for reference, _, _ in self._known.values())
        sharing = [tensor for tensor in alive if tensor is not None and memory_of(tensor) in memory]
        for op in self._producers([*outputs, *sharing]):
            op.is_output = True

    def _first_sight(self, entry: nn.Parameter | nn.Module) -> None:
        if entry not in self._seen:
            self._seen.add(entry)
            self.trace.timeline.append(entry)

    def _note(self, tensor: Tensor, op: Op | None) -> int:
        self._known[id(tensor)] = (weakref.ref(tensor), op, slot := next(self._numbers))
        return slot

    def _hold(self, tensor: Tensor, op: Op | None, *, as_it_is_now: bool = False) -> int:
        self._room -= tensor.numel() * tensor.itemsize
        slot = self._note(tensor, op)
        if self._room >= 0:
            self._tape.constants[slot] = tensor.clone() if as_it_is_now else tensor.detach()
        return slot

    def _entry(self, tensor: Tensor) -> tuple[weakref.ref[Tensor], Op | None, int] | None:
        entry = self._known.get(id(tensor))
        return entry if entry is not None and entry[0]() is tensor else None

    def _producers(self, tensors: Sequence[Tensor]) -> list[Op]:
        return [entry[1] for entry in map(self._entry, tensors) if entry and entry[1]]

    def _slot_of(self, tensor: Tensor) -> Slot:
        entry = self._entry(tensor)
        return Slot(self._hold(tensor, None) if entry is None else entry[2])

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.multi_head_attention_forward:
            with self:  # its own products would be out of this mode's sight
                return open_multi_head_attention(*args, **kwargs)
        name = name_of(func)
        written = written_by(name, args, kwargs)
        self._before_writing(written)
        result = func(*args, **kwargs)
        with without_torch_function():
            operands = operands_in((args, kwargs))
            if results := operands_in(result) or written:
                self._record(func, name, (tuple(args), kwargs), operands, results)
            else:
                for source in self._producers(operands):
                    source.readers.add(name)
        return result

    def _before_writing(self, targets: list[Tensor]) -> None:
        for target in targets:
            for name, slot in self._weights_by_memory.get(memory_of(target) or -1, ()):
                self.trace.overwritten.add(name)
                self._tape.overwritten.add(slot)

    def _record(
        self, func: Any, name: str, arguments: Any, operands: list[Tensor], results: list[Tensor]
    ) -> None:
        call, began_in_function = self._running[-1]
        op = _op(name, call, self._producers(operands), results[0])
        op.in_autocast_block, library = in_autocast_block(), library_of(func)
        op.is_custom = library != "aten" or (in_autograd_function() and not began_in_function)
        op.is_alias = memory_of(results[0]) in set(map(memory_of, operands)) - {0}
        self.trace.ops.append(op)
        for source in op.inputs:
            source.users.append(op)
            if source.parameter is not None:
                self._note_use(source.parameter)
        op.is_random = draws_random_numbers(name, *arguments)
        if op.is_random:
            self.trace.stochastic.add(call.module)
        is_index = all(map(_is_index, results)) and any(map(_is_activation, op.inputs))
        if is_index or "c10d" in library:
            # A replay must take the same branches in any precision, and talk to no other rank.
            for tensor in results:
                self._hold(tensor, op, as_it_is_now=is_index)
            return
        reads = [self._slot_of(tensor).number for tensor in operands]
        template = map_arguments(self._slot_of, Tensor, arguments)
        slots = [self._slot_after(tensor, op) for tensor in results]
        device = results[0].device.type
        is_cast = op.in_autocast_block and device != "meta" and torch.is_autocast_enabled(device)
        autocast = (device, torch.get_autocast_dtype(device)) if is_cast else None
        function = (
            _zeroing(func) if "empty" in name else _writing(func) if name == "setitem" else func
        )
        has_gradients = torch.is_grad_enabled()
        step = Step(op, function, template, reads, slots, has_gradients, autocast, op.is_random)
        self._tape.steps.append(step)

    def _slot_after(self, tensor: Tensor, op: Op) -> int:
        """A parameter stays one, even if an operator returns it."""
        entry = self._entry(tensor)
        if entry is not None and entry[1] is not None and entry[1].parameter is not None:
            return entry[2]
        return self._note(tensor, op)

    def _note_use(self, parameter: nn.Parameter) -> None:
        self._first_sight(parameter)
        device = parameter.device.type
        is_autocast = device != "meta" and torch.is_autocast_enabled(device)
        self.trace.is_autocast = is_autocast and self.trace.is_autocast is not False
        if not torch.is_grad_enabled():
            self.trace.reentrant.add(parameter)


class _Hook:
    """One that does nothing in a copy, should the model copy itself in the middle of a pass."""

    def __init__(self, function: Callable[..., None] | None = None) -> None:
        self._function = function

    def __call__(self, *args: Any) -> None:
        if self._function is not None:
            with without_torch_function():
                self._function(*args)

    def __reduce__(self) -> Any:
        return _Hook, ()


def _op(name: str, call: ModuleCall, sources: list[Op], result: Tensor) -> Op:
    shape = () if result.is_nested else tuple(result.shape)
    op = Op(name, call, sources, shape, result.dtype, result.requires_grad)
    op.from_input = any(source.from_input for source in sources)
    op.from_weights = any(source.from_weights for source in sources)
    return op


def _is_index(tensor: Tensor) -> bool:
    is_whole = not (tensor.is_floating_point() or tensor.is_complex())
    return is_whole and tensor.numel() <= _MOST_INDICES


def _is_activation(op: Op) -> bool:
    return op.from_weights and op.dtype.is_floating_point


def _zeroing(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For `empty`, whose result a kernel out of our sight may have filled."""
    return lambda *args, **kwargs: function(*args, **kwargs).zero_()


def _writing(function: Callable[..., Any]) -> Callable[..., Tensor]:
    """For `setitem`, which returns nothing."""
    return lambda target, *args: (function(target, *args), target)[1]


def _tensors_in_attributes(module: nn.Module) -> Iterator[Tensor]:
    for value in vars(module).values():
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple | dict) and 0 < len(value) <= _LONGEST_SEARCHED:
            yield from operands_in(list(value.values() if isinstance(value, dict) else value))


def _tensors_behind(value: Any, depth: int = 0) -> Iterator[Tensor]:
    for leaf in leaves(value):
        if isinstance(leaf, Tensor):
            yield leaf
        elif depth < _DEEPEST_CACHE and hasattr(leaf, "__dict__") and not callable(leaf):
            yield from _tensors_behind(vars(leaf), depth + 1)
