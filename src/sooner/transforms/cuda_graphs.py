"""CUDA graphs through torch's mode "reduce-overhead", for steps that wait for kernel launches."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from sooner._torch_private import has_cuda_graph_trees, in_backward
from sooner.profile.profile import Profile
from sooner.profile.pytree import map_tensors, tensors_in
from sooner.profile.trace import nodes_behind
from sooner.runtime.events import Update
from sooner.runtime.interception import Around
from sooner.transforms.base import Choice
from sooner.transforms.compiling import Compiling, new_compiler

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
    minds_hooks = True

    # The autograd node of the last replay. All graphs of a process share their memory.
    _last_node: ClassVar[Callable[[], Any] | None] = None

    def set_up(self) -> None:
        super().set_up()
        self._compiler: Around | None = None
        self._may_recompile, self._misses = True, 0

    def choose(self, profile: Profile) -> Choice:
        if not can_capture(profile.device):
            return self.off("it needs a CUDA device")
        if self.must_pay:
            return self.off("it has not run on a real GPU yet, so it is used only on request")
        if self.context.collectives is not None:
            return self.off("it is not used with several ranks")
        if self.context.is_compiled_by_user:
            return self.off("you compile the model yourself")
        if self.context.has_freezing:
            return self.off("every freezing depth would need a graph of its own")
        if CudaGraphs._last_node is None and has_cuda_graph_trees(profile.device):
            return self.off("it would overwrite the outputs of your own CUDA graphs")
        if any(call.returns_object for call in profile.trace.calls if call.parent is None):
            return self.off(
                "the model returns an object, whose tensors the next step would overwrite"
            )
        if profile.hooked or any(op.is_kept for op in profile.trace.ops):
            return self.off(
                "the model or a hook keeps a tensor, which the next step would overwrite"
            )
        return Choice(True)

    def apply(self, choice: Choice) -> None:
        super().apply(choice)
        self._may_recompile = True
        self.wrap_passes(self._run)

    def _run(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        is_free = not (in_backward() or _is_needed(CudaGraphs._last_node) or _saving_is_hooked())
        if not (self.may_compile and is_free) or self.shapes_change:
            return forward(*args, **kwargs)
        if self._compiler is None:
            # Between two graphs, the model's own code would be handed memory that is overwritten.
            self._compiler = new_compiler(mode="reduce-overhead", fullgraph=True, dynamic=False)
        if self._may_recompile:
            output = self._compiler(forward, args, kwargs)
        else:  # a model that has changed may keep tensors
            with torch.compiler.set_stance("eager_on_recompile"):
                output = self._compiler(forward, args, kwargs)
        self._may_recompile = False
        nodes = itertools.islice(nodes_behind(tensors_in(output)), _NODES_SEARCHED)
        node = next((node for node in nodes if node.name() == "CompiledFunctionBackward"), None)
        self._misses = 0 if node else self._misses + 1
        if node:
            node.register_hook(_copy_gradients)
            CudaGraphs._last_node = weakref.ref(node)
        return map_tensors(Tensor.clone, output)

    def may_have_caused(self, error: Exception) -> bool:
        is_about_graphs = any(word in str(error).lower() for word in ("cudagraph", "captur"))
        return super().may_have_caused(error) or is_about_graphs

    def _note_update(self, update: Update) -> None:
        super()._note_update(update)
        if self.shapes_change:
            self.stand_aside("the batches keep changing shape, and a graph has one", for_good=True)
        elif self._misses >= _MOST_MISSES:
            self.stand_aside("the model has changed since its graph was recorded", for_good=True)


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
