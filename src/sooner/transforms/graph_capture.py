"""One training pass, captured by `make_graphed_callables` and replayed without its traps."""

import contextlib
import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sooner._torch_private import own_buffers, own_children, own_parameters, version_of
from sooner.profile.pytree import is_value, leaves, map_tensors, tensors_in
from sooner.profile.randomness import Generators, default_generators
from sooner.profile.trace import nodes_behind


class CaptureError(Exception):
    """A replay would not do what the pass does. The message says why."""


class ModelState:
    """What a graph has built in: each module's attributes, and the memory of its tensors."""

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        kinds = (vars, own_parameters, own_buffers, own_children)
        self._tables = [table(module) for module in modules for table in kinds]
        self._contents = [dict(table) for table in self._tables]
        self._values = list(self._present_values())
        self._tensors = [*model.parameters(), *model.buffers()]
        self._memory = self._present_memory()

    def _present_values(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(map(dict.values, self._tables))

    def _present_memory(self) -> Any:
        return [(tensor.data_ptr(), tensor.requires_grad) for tensor in self._tensors]

    @property
    def holds(self) -> bool:
        values = list(self._present_values())
        is_same = len(values) == len(self._values) and all(map(operator.is_, values, self._values))
        return is_same and self._memory == self._present_memory()

    def restore(self) -> None:
        for table, contents in zip(self._tables, self._contents, strict=True):
            table.clear()
            table.update(contents)


@contextlib.contextmanager
def _without_trace(model: nn.Module) -> Iterator[None]:
    """Puts the buffers and the device's generator back, unseen by autograd."""
    buffers = [buffer.data for buffer in model.buffers()]
    copies, generator = [b.clone() for b in buffers], default_generators(model.parameters())[-1]
    earlier = generator.clone_state()
    try:
        yield
    except BaseException:
        generator.graphsafe_set_state(earlier)  # a failed capture leaves its own in capture mode
        raise
    else:
        generator.set_state(earlier.get_state())
    finally:
        for buffer, copy in zip(buffers, copies, strict=True):
            buffer.copy_(copy)


class GraphedPass:
    """A replay overwrites the memory of the one before, so outputs and gradients are copied out."""

    def __init__(
        self, model: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any
    ) -> None:
        """Whether or not it raises, the model and all generators stay as they were."""
        self._model, self.state = model, ModelState(model)
        self._weights = [weight for weight in model.parameters() if weight.requires_grad]
        self._generator = default_generators(self._weights)[-1]
        # The node whose activations the graph holds, until a backward pass has used them up.
        self._owner: Callable[[], Any] | None = None
        generators = Generators(model)
        states = generators.states()
        try:
            with _without_trace(model), torch.cuda.device(self._weights[0].device):
                self._capture(forward, (args, kwargs))
            if not self.state.holds:
                raise CaptureError(
                    "the pass sets an attribute of the model, and a replay would not"
                )
            if not all(map(_is_equal, states, generators.states())):
                raise CaptureError("the pass draws random numbers on the host")
        finally:
            if not self.state.holds:
                self.state.restore()
            generators.restore(states)

    def _capture(self, forward: Callable[..., Any], call: Any) -> None:
        inputs = [tensor.clone() for tensor in tensors_in(call)]
        # They have none of the weights' hooks, and no autograd node on another stream.
        aliases = {weight: weight.detach().requires_grad_() for weight in self._weights}
        is_cast, dtype = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")

        def run(*tensors: Tensor) -> tuple[Tensor, ...]:
            args, kwargs = _filled(call, tensors)
            cast = torch.autocast("cuda", dtype, cache_enabled=False)
            with cast if is_cast else contextlib.nullcontext():
                output = forward(*args, **kwargs)
            torch.clear_autocast_cache()  # a cast of the warm-up must not stand in for the graph's
            self._note_output(output, list(aliases.values()))
            return tuple(tensors_in(output))

        for table in map(own_parameters, self._model.modules()):
            table.update({name: aliases.get(weight, weight) for name, weight in table.items()})
        with contextlib.ExitStack() as undo:
            undo.callback(_put_back, self._model, aliases)
            undo.enter_context(torch.cuda.stream(torch.cuda.current_stream()))
            if is_cast:  # the backward pass runs outside the user's block
                undo.enter_context(torch.autocast("cuda", enabled=False))
            arguments = (*inputs, *aliases.values())
            self._graphed: Any = torch.cuda.make_graphed_callables(
                run, arguments, allow_unused_input=True
            )
        if any(map(version_of, inputs)):
            raise CaptureError("the pass writes to its input")

    def _note_output(self, output: Any, aliases: list[Tensor]) -> None:
        if not all(map(is_value, leaves(output))):
            raise CaptureError(
                "the model returns an object, whose tensors a replay would overwrite"
            )
        self._output = map_tensors(Tensor.detach, output)
        places = {id(alias): place for place, alias in enumerate(aliases)}
        # For each output, the places of the weights that it depends on.
        self._reach: list[set[int]] = []
        for tensor in tensors_in(output):
            ends = (node.variable for node in nodes_behind([tensor]) if hasattr(node, "variable"))
            self._reach.append({places.get(id(end), -1) for end in ends})
        if any(-1 in reach for reach in self._reach):
            raise CaptureError("a tensor that needs a gradient is neither an input nor a weight")

    @property
    def is_awaited(self) -> bool:
        """Whether the last replay may yet be backpropagated for the first time."""
        return self._owner is not None and self._owner() is not None

    def __call__(self, args: Any, kwargs: Any) -> Any:
        inputs, draws = tensors_in((args, kwargs)), self._generator.get_state()
        outputs = self._graphed(*inputs, *self._weights)
        if node := next((output.grad_fn for output in outputs if output.grad_fn), None):
            self._owner = owner = weakref.ref(node)
            node.register_prehook(functools.partial(self._before_backward, owner, inputs, draws))
            node.register_hook(self._copy_gradients)
        # The graph's function makes every result need a gradient.
        pairs = zip(outputs, self._reach, strict=True)
        return _filled(self._output, [(t if reach else t.detach()).clone() for t, reach in pairs])

    def _before_backward(self, owner: Any, inputs: list[Tensor], draws: Tensor, _: Any) -> None:
        if torch.is_grad_enabled():
            raise RuntimeError('A CUDA graph has no second derivative. Pass skip=["cuda_graphs"].')
        if self._owner is not owner:  # a second backward pass, as with `retain_graph`
            with _without_trace(self._model):
                self._generator.set_state(draws)
                self._graphed(*inputs, *self._weights)
        self._owner = None

    def _copy_gradients(self, gradients: Sequence[Any], incoming: Sequence[Any]) -> tuple[Any, ...]:
        """A weight that only unused outputs depend on gets none, as in plain PyTorch."""
        used = (reach for reach, g in zip(self._reach, incoming, strict=True) if g is not None)
        first, reached = len(gradients) - len(self._weights), set[int]().union(*used)
        kept = {i: g for i, g in enumerate(gradients) if g is not None and i - first in reached}
        copies = torch._foreach_mul(list(kept.values()), 1) if kept else ()
        return tuple(map(dict(zip(kept, copies, strict=True)).get, range(len(gradients))))


def _filled(template: Any, tensors: Sequence[Tensor]) -> Any:
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), template)


def _put_back(model: nn.Module, aliases: dict[Any, Tensor]) -> None:
    weights = {alias: weight for weight, alias in aliases.items()}
    for table in map(own_parameters, model.modules()):
        table.update({name: weights.get(alias, alias) for name, alias in table.items()})


def _is_equal(first: Any, second: Any) -> bool:
    return bool(first.equal(second) if isinstance(first, Tensor) else first == second)
