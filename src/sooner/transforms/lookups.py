"""Looks many rows up in a small embedding table with `index_select`, for its backward pass."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from sooner.profile.profile import Profile
from sooner.runtime.wrappers import TRAINING_MODE
from sooner.transforms.base import Choice, Transform

# With fewer, the saving is no more than the cost of our own call.
_LEAST_LOOKUPS = 4096
# Torch's threads share out the sums of narrower rows badly, and those of columns well.
_LEAST_SHARED_WIDTH = 16


class Lookups(Transform):
    """On a CPU, an embedding's own backward pass calls one operator for each index."""

    name = "lookups"

    def choose(self, profile: Profile) -> Choice:
        if profile.device.type != "cpu":
            return self.off("it is for a CPU")
        lookups = [op for op in profile.trace.ops if op.name == "embedding" and op.needs_gradient]
        layers = [
            op.module
            for op in lookups
            if _is_simple(op.module) and not self.context.is_sharded
            if not self.must_pay or _pays(op.size // op.shape[-1], op.module)
        ]
        if not layers:
            return self.off("no small embedding table is looked up many times")
        names = profile.names_of(layers)
        return Choice(True, f"{len(names)} table{'s' * (len(names) > 1)}", names)

    def apply(self, choice: Choice) -> None:
        for layer in map(self.context.model.get_submodule, choice.places):
            self.intercept(layer, functools.partial(_run, layer), TRAINING_MODE)


def _pays(lookups: int, layer: Any) -> bool:
    return lookups >= max(_LEAST_LOOKUPS, layer.num_embeddings)


def _is_simple(layer: Any) -> bool:
    if type(layer).forward is not nn.Embedding.forward or hasattr(layer, "_hf_hook"):
        return False
    has_options = layer.scale_grad_by_freq or layer.sparse
    return layer.padding_idx is None and layer.max_norm is None and not has_options


def _run(layer: Any, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    is_plain = not kwargs and type(args[0]) is Tensor and not args[0].is_nested
    if torch.compiler.is_compiling() or not (is_plain and _is_simple(layer)):
        return forward(*args, **kwargs)
    weight, indices = layer.weight, args[0].flatten()
    if weight.shape[1] < _LEAST_SHARED_WIDTH and torch.get_num_threads() > 1:
        try:
            rows = weight.T.index_select(1, indices).T.contiguous()
        except RuntimeError:  # for a wrong index, the layer has an error of its own
            return forward(*args)
    else:
        rows = weight.index_select(0, indices)
    return rows.view(*args[0].shape, weight.shape[1])
