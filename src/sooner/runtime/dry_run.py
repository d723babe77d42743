"""Runs the model on a real batch and leaves no trace, to see what it does or to check a method."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn

from sooner.distributed.collectives import is_distributed
from sooner.errors import summarize
from sooner.profile.pytree import map_tensors
from sooner.profile.sandbox import Inputs, device_of, run_sandboxed
from sooner.profile.trace import Trace, trace_forward
from sooner.runtime.events import Batch, Call, EntryPoint
from sooner.runtime.wrappers import Kind, Wrappers

Result = TypeVar("Result")

# A pass whose operators put out fewer elements is not worth cutting down to one row in eight.
_LARGE_PASS, _ROWS_PER_SAMPLED_ROW = 1 << 23, 8


class PassListener(Protocol):
    @property
    def name(self) -> str: ...

    def before_forward(self, call: Call) -> None: ...

    def after_forward(self, call: Call) -> None: ...


class DryRun:
    """Nothing that it does shows in weights, buffers, attributes, gradients or generators."""

    def __init__(
        self,
        model: nn.Module,
        entry: EntryPoint,
        inputs: Inputs,
        wrappers: Wrappers,
    ) -> None:
        self.model, self.entry, self.inputs = model, entry, inputs
        self._wrappers = wrappers
        self.failure = ""
        # Of the loop's batch.
        self.share = 1.0

    def of(self, entry: EntryPoint, inputs: Inputs) -> "DryRun":
        """One like it, for another pass."""
        return DryRun(self.model, entry, inputs, self._wrappers)

    @functools.cached_property
    def device(self) -> torch.device:
        return device_of(self.model)

    @functools.cached_property
    def batch(self) -> Batch:
        return Batch.of(self.inputs)

    @functools.cached_property
    def trace(self) -> Trace | None:
        """None, with the cause in `failure`, if the model cannot be run on the side."""
        try:
            with ExitStack() as scope:
                self._wrappers.enter(scope, Kind.PLAIN)
                entry = self.entry
                return trace_forward(self.model, entry.function, self.inputs, owner=entry.owner)
        except Exception as error:
            self.failure = f"a dry run of the model failed ({summarize(error)})"
            return None

    @functools.cached_property
    def sample(self) -> "DryRun | None":
        """One on a few rows of a large batch. What fails on it must be tried on the whole.

        Not on a GPU, where passes are quick and an index out of range would end the process, nor
        with other ranks, which would have to agree on it.
        """
        tensors = [tensor for tensor in self.inputs.tensors if tensor.dim()]
        is_plain = all(type(t) is Tensor and t.layout == torch.strided for t in tensors)
        if self.trace is None or self.device.type != "cpu" or is_distributed() or not is_plain:
            return None
        sizes = {0 if tensor.is_nested else len(tensor) for tensor in tensors}
        is_large = sum(math.prod(op.shape) for op in self.trace.ops) >= _LARGE_PASS
        if len(sizes) != 1 or (size := sizes.pop()) < 4 or not is_large:
            return None
        step = min(_ROWS_PER_SAMPLED_ROW, size // 2)
        both = map_tensors(
            lambda t: t[::step] if t.dim() else t, (self.inputs.args, self.inputs.kwargs)
        )
        sample = self.of(self.entry, Inputs(*both))
        sample.trace, sample.share, sample.sample = self.trace, math.ceil(size / step) / size, None
        return sample

    def forward(self, methods: Sequence[PassListener], read: Callable[[Any], Result]) -> Result:
        """What `read` finds in the output of a forward pass, with only `methods` at work."""

        def passed() -> Result:
            with self.passing(methods) as output:
                return read(output)

        return self.sandboxed(passed)

    def sandboxed(
        self,
        action: Callable[[], Result],
        weights: Callable[[Tensor], Tensor] = lambda weight: weight,
    ) -> Result:
        """Calls `action` while the model holds stand-ins, which are `weights` of its parameters."""
        overwritten = self.trace.overwritten if self.trace else set()

        def stand_in(name: str, weight: Tensor) -> Tensor:
            return weights(weight.clone() if name in overwritten else weight)

        return run_sandboxed(self.model, action, weights=stand_in)

    @contextmanager
    def passing(
        self, methods: Sequence[PassListener], pack: Callable[[Tensor], Tensor] = Tensor.detach
    ) -> Iterator[Any]:
        """Inside `sandboxed`: yields the output of a pass. `pack` sees each saved tensor.

        The backward pass belongs inside the block, since checkpointing repeats parts of the pass.
        """
        wrappers, inputs = self._wrappers, self.inputs.copy()
        with ExitStack() as scope:
            wrappers.enter(scope, Kind.TRAINING)
            scope.callback(setattr, wrappers, "left_out", wrappers.left_out)
            wrappers.left_out = tuple(wrappers.owners - {method.name for method in methods})
            function = wrappers.around_entry(self.entry.owner, self.entry.function)
            call = Call(function, inputs.args, inputs.kwargs, is_dry_run=True)
            # The hooks also keep this pass out of a checkpoint that encloses the model.
            with torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved), call.scope:
                for method in methods:
                    method.before_forward(call)
                call.output = call.function(*call.args, **call.kwargs)
                for method in reversed(methods):
                    method.after_forward(call)
            yield call.output
