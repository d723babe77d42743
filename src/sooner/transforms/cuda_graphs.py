"""CUDA graphs without compiling, for steps that wait for kernel launches."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sooner._torch_private import in_autocast_block, in_backward
from sooner.errors import summarize
from sooner.profile.profile import Profile
from sooner.profile.pytree import is_value, leaves, map_tensors
from sooner.runtime.technique import Stage
from sooner.runtime.wrappers import Kind, without_wrappers
from sooner.transforms.base import Choice, Transform
from sooner.transforms.graph_capture import CaptureError, GraphedPass

# Their wrappers do the same in every pass, so a graph may hold them.
_STATELESS = {"bfloat16", "float16", "float32_convolutions", "channels_last", "attention"}
# A graph is dropped after so many other passes in a row, and the method after the second number.
_PATIENCE, _MOST_MISSES = 8, 32
# A capture costs about five passes, so captures must on average serve so many, after the first few.
_FREE_CAPTURES, _PASSES_A_CAPTURE = 4, 50


class CudaGraphs(Transform):
    """Replays the forward pass, and the backward pass, with one launch each.

    A pass is captured once it is like the one before it. Any other pass runs as it is.
    """

    name = "cuda_graphs"
    stage = Stage.COMPILATION
    part_of = "compile"
    fails_when_sharded = "its graphs would hold the gathered weights"
    minds_hooks = True

    def choose(self, profile: Profile) -> Choice:
        trace, devices = profile.trace, {p.device for p in profile.model.parameters()}
        refusals = {
            "it needs a CUDA device": profile.device.type != "cuda",
            "it has not run on a real GPU yet, so it is used only on request": self.must_pay,
            "the model is on several devices": len(devices) > 1,
            "it is not used with several ranks": self.context.collectives is not None,
            "you compile the model yourself": self.context.is_compiled_by_user,
            "every freezing depth would need a graph of its own": self.context.has_freezing,
            "the loop takes second derivatives": profile.creates_graph,
            "the model checkpoints its activations": profile.has_checkpoints,
            "the pass writes to a weight": trace.overwritten,
            "a replay would not run your hooks": profile.hooked,
            "the model keeps a tensor, which a replay would overwrite": any(
                op.is_kept for op in trace.ops
            ),
        }
        reason = next((reason for reason, holds in refusals.items() if holds), None)
        return self.off(reason) if reason else Choice(True, "the forward and the backward pass")

    def apply(self, choice: Choice) -> None:
        self._graph: GraphedPass | None = None
        self._graphs_key = self._last_key = None
        self._misses = self._captures = self._replays = 0
        self.undo.callback(setattr, self, "_graph", None)
        self.wrap_passes(self._run)

    def _run(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        wrappers = self.context.wrappers
        is_usual = not (wrappers.left_out or wrappers.is_temporary or _saving_is_hooked())
        if torch.compiler.is_compiling() or in_backward() or not is_usual:
            return forward(*args, **kwargs)
        key, graph = _key_of(forward, args, kwargs), self._graph
        if graph is not None and (self._misses >= _PATIENCE or not graph.state.holds):
            graph = self._graph = None
        if graph is None and key is not None and key == self._last_key:
            graph = self._graph = self._capture(forward, args, kwargs)
            self._graphs_key = key
        self._last_key = key
        if graph is None or key != self._graphs_key:
            self._misses += 1
            if self._misses == _MOST_MISSES:
                reason = "the passes keep changing shape, or take more than plain CUDA tensors"
                self.stand_aside(reason, for_good=True)
        elif not graph.is_awaited:
            self._misses, self._replays = 0, self._replays + 1
            return graph(args, kwargs)
        return forward(*args, **kwargs)

    def _capture(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> GraphedPass | None:
        wrappers = self.context.wrappers
        others = wrappers.owners(Kind.TRAINING) - _STATELESS - {self.name, "frozen_weights"}
        self._captures += 1
        # A graph would go on using a frozen weight's 16-bit copy after the weight has changed.
        wrappers.leave_out(["frozen_weights"])
        try:
            if others:
                raise CaptureError(f"{', '.join(sorted(others))} must see each pass; skip that")
            if self._captures > _FREE_CAPTURES + self._replays // _PASSES_A_CAPTURE:
                raise CaptureError("the model or the batches change too often")
            return GraphedPass(self.context.model, forward, args, kwargs)
        except CaptureError as error:
            reason = str(error)
        except Exception as error:  # if it is the user's own, the eager pass raises it again
            reason = f"the capture failed ({summarize(error)})"
        finally:
            wrappers.leave_out(())
        self.stand_aside(reason, for_good=True)
        return None

    def may_have_caused(self, error: Exception) -> bool:
        return False


def _key_of(forward: Any, args: Any, kwargs: Any) -> Any:
    """Equal for passes that one graph can serve, and None for those that none can."""
    found = leaves((args, kwargs))
    tensors = [leaf for leaf in found if isinstance(leaf, Tensor)]
    is_plain = all(type(t) is Tensor and t.is_cuda and t.layout == torch.strided for t in tensors)
    if not (is_plain and all(map(is_value, found))):
        return None
    if any(tensor.requires_grad or tensor.is_nested for tensor in tensors):
        return None
    # The containers count too: a dict's keys say which tensor is which.
    facts = repr(map_tensors(_layout_of, (args, kwargs)))
    cast = in_autocast_block(), torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
    return without_wrappers(forward), facts, cast


def _layout_of(tensor: Tensor) -> Any:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def _saving_is_hooked() -> bool:
    """True in a checkpoint around the model, which has to repeat the pass as it was done."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("a hook is set"):
            return False
    except RuntimeError:
        return True
