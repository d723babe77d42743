"""Records the operators of one real forward pass.

Unlike `torch.fx`, this follows any Python control flow, and unlike module hooks it sees weights
that are used without their module being called, such as `MultiheadAttention.out_proj`.
"""

import contextlib
import functools
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from sooner._torch_private import deciding_checkpoints, in_autocast_block
from sooner._versions import open_multi_head_attention
from sooner.profile.pytree import tensors_in
from sooner.profile.randomness import default_generators
from sooner.profile.sandbox import Inputs, run_sandboxed


@dataclass(eq=False)
class Op:
    """One operator call. Parameters and the model's inputs appear as operators without inputs."""

    name: str
    module: nn.Module  # the innermost module that was running
    inputs: list["Op"]
    shape: tuple[int, ...]
    needs_gradient: bool = False
    parameter: nn.Parameter | None = None
    from_input: bool = False  # False for weights, and for values computed from weights alone
    from_weights: bool = False  # True for parameters, and for whatever one has gone into
    in_autocast_block: bool = False  # also one with `enabled=False`
    users: list["Op"] = field(default_factory=list, repr=False)

    @property
    def activations(self) -> list["Op"]:
        return [op for op in self.inputs if op.from_input]


@dataclass
class Trace:
    ops: list[Op] = field(default_factory=list)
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

    def __or__(self, other: "Trace") -> "Trace":
        """Both passes, one after the other."""
        return Trace(
            self.ops + other.ops,
            list(dict.fromkeys(self.timeline + other.timeline)),
            self.overwritten | other.overwritten,
            self.stochastic | other.stochastic,
            self.reentrant | other.reentrant,
            self.is_autocast or other.is_autocast,
            self.has_custom_backward or other.has_custom_backward,
            self.checkpoints + other.checkpoints,
        )

    @property
    def parameters(self) -> list[nn.Parameter]:
        return [entry for entry in self.timeline if isinstance(entry, nn.Parameter)]

    def is_dropout(self, op: Op) -> bool:
        """Attention's own counts too."""
        is_random = op.name in ("dropout", "scaled_dot_product_attention")
        return is_random and op.module in self.stochastic

    def callers(self, matches: Callable[[Op], bool]) -> list[nn.Module]:
        """The modules whose own code calls a matching operator."""
        return list(dict.fromkeys(op.module for op in self.ops if matches(op)))


def trace_forward(
    model: nn.Module,
    forward: Callable[..., Any],
    inputs: Inputs,
    *,
    evaluating: bool = False,
    owner: nn.Module | None = None,
) -> Trace:
    """Trace `forward` in a sandbox. It is a method of the model, or of its submodule `owner`."""
    real = dict(model.named_parameters())

    def record() -> Trace:
        if evaluating:
            for module in model.modules():
                module.training = False
        copied = inputs.copy()
        recorder = _Recorder(model, model if owner is None else owner, real, copied)
        with recorder.watching():
            output = forward(*copied.args, **copied.kwargs)
        nodes = list(nodes_behind(tensors_in(output)))
        recorder.trace.has_custom_backward = any(isinstance(n, BackwardCFunction) for n in nodes)
        if not any("checkpoint" in node.name().lower() for node in nodes):
            recorder.trace.reentrant.clear()
        return recorder.trace

    return run_sandboxed(model, record)


class _Recorder(TorchFunctionMode):
    def __init__(
        self, model: nn.Module, owner: nn.Module, real: dict[str, nn.Parameter], inputs: Inputs
    ) -> None:
        super().__init__()
        self.trace = Trace()
        self._model = model
        self._running = [owner]
        self._seen: set[Any] = set()
        self._producers: dict[int, tuple[weakref.ref[Tensor], Op]] = {}
        self._names_by_memory: dict[int, list[tuple[str, Tensor]]] = {}
        self._undo = contextlib.ExitStack()
        for name, stand_in in model.named_parameters():
            op = Op("parameter", model, [], stand_in.shape, parameter=real[name], from_weights=True)
            self._note(stand_in, op)
            self._names_by_memory.setdefault(memory_of(stand_in), []).append((name, stand_in.data))
        for tensor in inputs.tensors:
            source = Op("input", model, [], tensor.shape, tensor.requires_grad, from_input=True)
            self._note(tensor, source)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with self._undo:
            # cuDNN keeps a shape's first plan. This flag is part of the plan's key, so the
            # training passes can still search for theirs.
            cudnn = torch.backends.cudnn
            self._undo.callback(setattr, cudnn, "deterministic", cudnn.deterministic)
            cudnn.deterministic = True
            for module in self._model.modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    enter = module.register_forward_pre_hook(self._enter, prepend=True)
                    self._undo.enter_context(enter)
                    leave = module.register_forward_hook(self._leave, always_call=True)
                    self._undo.enter_context(leave)
            # The identity hooks keep this pass out of a checkpoint that encloses the model.
            with (
                torch.compiler.set_stance("force_eager"),
                torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
                deciding_checkpoints(self._count_checkpoint),
                self,
            ):
                yield

    def _count_checkpoint(self) -> bool:
        self.trace.checkpoints += 1
        return True

    def _enter(self, module: nn.Module, args: Any) -> None:
        self._running.append(module)
        self._first_sight(module)

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        self._running.pop()

    def _first_sight(self, entry: nn.Parameter | nn.Module) -> None:
        if entry not in self._seen:
            self._seen.add(entry)
            self.trace.timeline.append(entry)

    def _note(self, tensor: Tensor, op: Op) -> None:
        self._producers[id(tensor)] = (weakref.ref(tensor), op)

    def _producer(self, tensor: Tensor) -> Op | None:
        reference, op = self._producers.get(id(tensor), (None, None))
        return op if reference is not None and reference() is tensor else None

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.multi_head_attention_forward:
            with self:
                return open_multi_head_attention(*args, **kwargs)
        name = _name_of(func)
        self._back_up_overwritten_weights(name, args, kwargs)
        operands = tensors_in((args, kwargs))
        sources = [op for tensor in operands if (op := self._producer(tensor))]
        random_state = _random_state(operands)
        result = func(*args, **kwargs)
        outputs = tensors_in(result)
        if outputs:
            self._record(name, sources, outputs)
            if not all(map(torch.equal, random_state, _random_state(operands))):
                self.trace.stochastic.add(self._running[-1])
        return result

    def _record(self, name: str, sources: list[Op], outputs: list[Tensor]) -> None:
        first = outputs[0]
        shape = () if first.is_nested else tuple(first.shape)
        op = Op(name, self._running[-1], sources, shape, first.requires_grad)
        op.from_input = any(source.from_input for source in sources)
        op.from_weights = any(source.from_weights for source in sources)
        op.in_autocast_block = in_autocast_block()
        self.trace.ops.append(op)
        for source in sources:
            source.users.append(op)
            if source.parameter is not None:
                self._first_sight(source.parameter)
                is_autocast = torch.is_autocast_enabled(source.parameter.device.type)
                self.trace.is_autocast = is_autocast and self.trace.is_autocast is not False
                if not torch.is_grad_enabled():
                    self.trace.reentrant.add(source.parameter)
        for tensor in outputs:
            producer = self._producer(tensor)
            if producer is None or producer.parameter is None:
                self._note(tensor, op)

    def _back_up_overwritten_weights(self, name: str, args: Sequence[Any], kwargs: Any) -> None:
        """The stand-ins share the real weights' memory, so writes to them must be undone."""
        if name in ("embedding", "embedding_bag") and kwargs.get("max_norm") is not None:
            targets = args[1]
        elif name in ("setitem", "iadd", "isub", "imul", "itruediv", "idiv") or (
            name.endswith("_") and name != "requires_grad_"
        ):
            targets = args[0] if args else kwargs.get("tensor")
        else:
            targets = kwargs.get("out")
        for target in tensors_in(targets):
            for weight_name, weight in self._names_by_memory.pop(memory_of(target), []):
                self.trace.overwritten.add(weight_name)
                self._undo.callback(functools.partial(weight.copy_, weight.clone()))


def memory_of(tensor: Tensor) -> int:
    """An identity for a tensor's memory, shared by its views. 0 for sparse and wrapper tensors."""
    try:
        return tensor.untyped_storage().data_ptr()
    except RuntimeError:
        return 0


def _name_of(func: Any) -> str:
    name: str = getattr(func, "__name__", "unknown")
    if name == "__get__":  # a property, such as `Tensor.T`
        name = getattr(func.__self__, "__name__", name)
    return name[2:-2] if name.startswith("__") and name.endswith("__") else name


def _random_state(operands: list[Tensor]) -> list[Tensor]:
    return [generator.get_state() for generator in default_generators(operands[:1])]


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
