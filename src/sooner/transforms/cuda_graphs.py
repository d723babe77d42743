"""CUDA graphs through torch's mode "reduce-overhead", for steps that wait for kernel launches."""

import functools
import itertools
import math
import statistics
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from sooner._torch_private import has_cuda_graph_trees
from sooner.autotune.method import Conditions
from sooner.errors import summarize
from sooner.profile.pytree import leaves, map_tensors, tensors_in
from sooner.profile.snapshot import Attributes
from sooner.profile.trace import Trace, nodes_behind
from sooner.runtime.dry_run import DryRun
from sooner.runtime.events import Call, StepTimes
from sooner.runtime.interception import Around
from sooner.transforms.compiling import (
    Compiling,
    is_value,
    new_compiler,
    seconds_to_compile,
)

# At 2 TB/s, reading and writing so many float32 numbers takes about as long as a launch or two.
_MOST_MEAN_ELEMENTS = 1 << 22
_MOST_MISSES, _NODES_SEARCHED = 16, 64


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


class CudaGraphs(Compiling):
    """Replays the compiled forward pass, and the backward pass, with one launch each.

    A replay overwrites the memory of the one before. So outputs and gradients are copied out, and
    a pass runs eagerly while an earlier one may still be backpropagated.
    """

    name = "cuda_graphs"
    part_of = "compile"
    fails_when_sharded = "its graphs would hold the gathered weights"
    # Torch runs a graph's code once as it is, and records it on the next call.
    warm_updates = 2

    # The autograd node of the last replay. All graphs of a process share their memory.
    _last_node: ClassVar[Callable[[], Any] | None] = None

    def set_up(self) -> None:
        super().set_up()
        self._compiler: Around | None = None
        self._may_recompile, self._misses = True, 0

    def obstacle(self, dry_run: DryRun, trace: Trace) -> str | None:
        if not can_capture(dry_run.device):
            return "it needs a CUDA device"
        if self.context.collectives is not None:
            return "it is not used with several ranks"
        if self.context.has_freezing:
            return "every freezing depth would need a graph of its own"
        if CudaGraphs._last_node is None and has_cuda_graph_trees(dry_run.device):
            return "it would overwrite the outputs of your own CUDA graphs"
        self._mean_elements = statistics.fmean([0, *(math.prod(op.shape) for op in trace.ops)])
        self._may_recompile = True
        return super().obstacle(dry_run, trace) or dry_run.failure or _what_would_leak(dry_run)

    def ways(self, conditions: Conditions) -> Sequence[bool] | str:
        if conditions.is_timed and self._mean_elements > _MOST_MEAN_ELEMENTS:
            return "the model's kernels take longer than their launches"
        return [True]

    def seconds_to_try(self, choice: Any) -> float:
        return seconds_to_compile(self.operators)

    def before_forward(self, call: Call) -> None:
        if not self.may_compile(call) or self.shapes_change or call.recomputing:
            return
        if _is_needed(CudaGraphs._last_node) or (not call.is_dry_run and _saving_is_hooked()):
            return
        call.args, call.kwargs = (call.function, call.args, call.kwargs), {}
        call.function, call.is_compiled = functools.partial(self._replay, call.is_dry_run), True

    def _replay(self, is_dry_run: bool, *call: Any) -> Any:
        if self._compiler is None:
            # Between two graphs, the model's own code would be handed memory that is overwritten.
            self._compiler = new_compiler(mode="reduce-overhead", fullgraph=True, dynamic=False)
        if is_dry_run or self._may_recompile:
            output = self._compiler(*call)
        else:  # a model that has changed, as by a new hook, has not been checked
            with torch.compiler.set_stance("eager_on_recompile"):
                output = self._compiler(*call)
        self._may_recompile = is_dry_run
        nodes = itertools.islice(nodes_behind(tensors_in(output)), _NODES_SEARCHED)
        node = next((node for node in nodes if node.name() == "CompiledFunctionBackward"), None)
        self._misses = 0 if node else self._misses + 1
        if node:
            node.register_hook(_copy_gradients)
            CudaGraphs._last_node = weakref.ref(node)
        return map_tensors(Tensor.clone, output)

    def may_have_caused(self, error: Exception) -> bool:
        is_about_graphs = any(word in str(error).lower() for word in ("cudagraph", "captur"))
        return super().may_have_caused(error) or (self.is_on and is_about_graphs)

    def end_update(self, times: StepTimes | None) -> None:
        super().end_update(times)
        if self.shapes_change and (self.is_on or self.is_open):
            self.step_back("the batches keep changing shape, and a graph has one")
        elif self.is_on and self._misses >= _MOST_MISSES:
            self.step_back("the model has changed since its graph was recorded")


def _copy_gradients(gradients: Sequence[Any], incoming: Any) -> tuple[Any, ...]:
    found = [gradient for gradient in gradients if gradient is not None]
    copies = iter(torch._foreach_mul(found, 1) if found else ())
    return tuple(None if gradient is None else next(copies) for gradient in gradients)


def _is_needed(reference: Callable[[], Any] | None) -> bool:
    """Whether a backward pass may yet read what this node has saved."""
    node = reference and reference()
    try:
        return node is not None and node.saved_tensors is not None
    except RuntimeError:  # they have been freed
        return False


def _saving_is_hooked() -> bool:
    """True in a checkpoint around the model, which has to repeat the pass as it was done."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("a hook is set"):
            return False
    except RuntimeError:
        return True


def _what_would_leak(dry_run: DryRun) -> str | None:
    """Tensors that leave the pass in a way in which they cannot be copied."""

    def look() -> str | None:
        attributes = Attributes(dry_run.model)
        with dry_run.passing(()) as output:
            if strangers := [leaf for leaf in leaves(output) if not is_value(leaf)]:
                kind = type(strangers[0]).__name__
                return f"the model returns a {kind}, whose tensors the next step would overwrite"
            if next(attributes.new_tensors(), None) is not None:
                return "the model or a hook keeps a tensor, which the next step would overwrite"
        return None

    try:
        return dry_run.sandboxed(look)
    except Exception as error:
        return f"a dry run of the model failed ({summarize(error)})"
