"""Channels-last activations for convolutions."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from sooner._torch_private import convolve
from sooner.profile.profile import Profile
from sooner.profile.pytree import map_tensors
from sooner.runtime.interception import has_own_forward
from sooner.runtime.wrappers import ANY_MODE, TRAINING_MODE
from sooner.transforms.base import Choice, Transform
from sooner.transforms.kernel_faults import slow_in_channels_last, unsafe_in_channels_last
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
        self._cast_layers = [] if self._is_on_cpu else _lowered_layers(profile)
        edges = dict.fromkeys(profile.names_of(exits), _RESULT)
        edges |= dict.fromkeys(profile.names_of(unsafe.intersection(layers)), _INPUT)
        return Choice(True, f"{share:.0%} of the convolutions", profile.names_of(entries), edges)

    def apply(self, choice: Choice) -> None:
        kinds = ANY_MODE if self._is_on_cpu else TRAINING_MODE  # evaluation runs in float32
        for layer in self._cast_layers:
            self.intercept(layer, functools.partial(_convolve_with_cast, layer))
        for norm in slow_in_channels_last(self.context.model) if self._is_on_cpu else ():
            self.intercept(norm, functools.partial(_normalize_in_float32, norm), kinds)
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


def _lowered_layers(profile: Profile) -> list[nn.Module]:
    """The plain ones that train under autocast, and whose kernels have a layout to change."""
    layers = dict.fromkeys(op.module for op in profile.products if profile.runs_in_16_bits(op))
    return [
        layer
        for layer in layers
        if type(layer) in (nn.Conv2d, nn.Conv3d) and has_own_forward(layer)
        if isinstance(layer.weight, Tensor) and layer.weight.requires_grad
        if layer.weight.shape[1] > 1 and layer.weight.shape[2:].numel() > 1
    ]


class _CastKernel(torch.autograd.Function):
    """Changes dtype and layout in one launch each way, where autocast and cuDNN take one each."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, dtype: torch.dtype) -> Tensor:
        return weight.to(dtype, memory_format=_FORMATS[weight.dim()])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.to(torch.float32, memory_format=torch.contiguous_format), None


def _convolve_with_cast(layer: Any, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    cast: Any = _CastKernel.apply
    weight = layer.weight
    kind = weight.device.type
    is_cast = torch.is_autocast_enabled(kind) and weight.dtype == torch.float32
    if torch.compiler.is_compiling() or not (is_cast and args and _is_channels_last(args[0])):
        return forward(*args, **kwargs)
    return convolve(layer, args[0], cast(weight, torch.get_autocast_dtype(kind)))


def _normalize_in_float32(norm: Any, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    is_rounded = args and isinstance(args[0], Tensor) and args[0].element_size() == 2
    fits = norm.weight is None or norm.weight.dtype == torch.float32
    if torch.compiler.is_compiling() or not (is_rounded and fits and _is_channels_last(args[0])):
        return forward(*args, **kwargs)
    return forward(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)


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
