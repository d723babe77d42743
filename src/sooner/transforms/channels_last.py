"""Channels-last activations for convolutions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sooner.profile.profile import Profile
from sooner.profile.pytree import map_tensors
from sooner.runtime.wrappers import ANY_MODE, TRAINING_MODE
from sooner.transforms.base import Choice, Transform
from sooner.transforms.kernel_faults import unsafe_in_channels_last
from sooner.transforms.layouts import LAYERS, find_edges

_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}
# The edges: a layer's result is converted back, or its input is.
_RESULT, _INPUT = "contiguous result", "contiguous input"


class ChannelsLast(Transform):
    """Converts feature maps where they enter a convolution, and back before any code could tell.

    Weights keep their layout, so `view` on them, `parameters_to_vector`, DDP's buckets and
    checkpoints are as they were.
    """

    name = "channels_last"
    minds_hooks = True

    def choose(self, profile: Profile) -> Choice:
        layers = [module for module in profile.model.modules() if isinstance(module, LAYERS)]
        self._is_on_cpu = profile.device.type == "cpu"
        if not layers:
            return self.off("the model has no 2-D or 3-D convolution layer")
        if any(_is_channels_last(layer.weight) for layer in layers):
            return self.off("the model is channels-last already")
        is_tried = profile.device.type == "cuda" and profile.is_lowered
        if self.must_pay and not (self._is_on_cpu or is_tried):
            return self.off("on a GPU, it pays only with CUDA's 16-bit kernels")
        unsafe = set(unsafe_in_channels_last(profile.model, profile.trace, profile.device))
        entries, exits, share = find_edges(profile, unsafe)
        if not entries:
            return self.off(
                "the model's own code or a hook could tell from each convolution's result"
            )
        edges = dict.fromkeys(profile.names_of(exits), _RESULT)
        edges |= dict.fromkeys(profile.names_of(unsafe.intersection(layers)), _INPUT)
        return Choice(True, f"{share:.0%} of the convolutions", profile.names_of(entries), edges)

    def apply(self, choice: Choice) -> None:
        kinds = ANY_MODE if self._is_on_cpu else TRAINING_MODE  # evaluation runs in float32
        for name in choice.places:
            self.intercept(name, _convert_input, kinds)
        for name, edge in choice.edges.items():
            self.intercept(
                name, _convert_result if edge == _RESULT else _keep_channels_first, kinds
            )
        self.wrap_passes(_convert_outputs, kinds)  # for a branch that was not seen

    def may_have_caused(self, error: Exception) -> bool:
        is_about_layout = any(word in str(error) for word in ("stride", "contiguous"))
        return super().may_have_caused(error) or is_about_layout


def _is_channels_last(tensor: Tensor) -> bool:
    layout = _FORMATS.get(tensor.dim())
    if layout is None or tensor.layout != torch.strided or tensor.is_nested:
        return False
    return not tensor.is_contiguous() and tensor.is_contiguous(memory_format=layout)


def _convert_input(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> Any:
    if args and isinstance(args[0], Tensor) and args[0].dim() in _FORMATS:
        # Unlike `contiguous`, `to` also marks a one-channel image as channels-last.
        args = (args[0].to(memory_format=_FORMATS[args[0].dim()]), *args[1:])
    return forward(*args, **kwargs)


def _keep_channels_first(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> Any:
    if args:
        args = (args[0].clone(memory_format=torch.contiguous_format), *args[1:])
    return forward(*args, **kwargs)


def _convert_result(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> Any:
    return forward(*args, **kwargs).contiguous()


def _convert_outputs(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> Any:
    output = forward(*args, **kwargs)
    return map_tensors(lambda t: t.contiguous() if _is_channels_last(t) else t, output)
