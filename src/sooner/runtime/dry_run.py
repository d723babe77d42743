"""A pass of the loop as methods see it: they can run it on a private copy of the model."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import torch
from torch import nn

from sooner.errors import summarize
from sooner.profile.sandbox import Inputs, PrivateCopy, device_of, trace_forward
from sooner.profile.trace import Trace
from sooner.runtime.events import Batch, Call, EntryPoint
from sooner.runtime.wrappers import Wrappers

Result = TypeVar("Result")


class PassListener(Protocol):
    @property
    def name(self) -> str: ...

    def before_forward(self, call: Call) -> None: ...

    def after_forward(self, call: Call) -> None: ...


class DryRun:
    """Nothing that it does shows in weights, buffers, attributes, gradients or generators."""

    def __init__(
        self, model: nn.Module, entry: EntryPoint, inputs: Inputs, wrappers: Wrappers
    ) -> None:
        self.model, self.entry, self.inputs = model, entry, inputs
        self._wrappers = wrappers
        # Of all the passes that the loop trains through, once the planner has set it.
        self.trace: Trace | None = None
        self.failure = ""

    @functools.cached_property
    def device(self) -> torch.device:
        return device_of(self.model)

    @functools.cached_property
    def batch(self) -> Batch:
        return Batch.of(self.inputs)

    @functools.cached_property
    def own_trace(self) -> Trace | None:
        """Of this pass. None, with the cause in `failure`, if a copy of the model cannot run it."""
        try:
            entry = self.entry
            return trace_forward(self.model, entry.function, self.inputs, owner=entry.owner)
        except Exception as error:
            self.failure = f"a dry run of the model failed ({summarize(error)})"
            return None

    @property
    def has_run(self) -> bool:
        return "own_trace" in vars(self)

    def forward(self, methods: Sequence[PassListener], read: Callable[[Any], Result]) -> Result:
        """What `read` finds in the output of a forward pass, with only `methods` at work."""
        private, inputs = PrivateCopy(self.model), self.inputs.copy()
        twins = {module: private.of(module) for module in self.model.modules()}
        self._wrappers.copy_to(twins, {method.name for method in methods})
        is_forward = self.entry.name == "forward"
        function = (
            twins[self.entry.owner].forward if is_forward else private.of(self.entry.function)
        )
        call = Call(function, inputs.args, inputs.kwargs, is_dry_run=True)
        with private.running(), call.scope:
            for method in methods:
                method.before_forward(call)
            call.output = call.function(*call.args, **call.kwargs)
            for method in reversed(methods):
                method.after_forward(call)
        return read(call.output)
