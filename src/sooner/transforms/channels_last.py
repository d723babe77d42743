"""Channels-last activations for convolutions."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sooner.autotune.hardware import unsafe_in_channels_last
from sooner.autotune.method import Autotuned, Conditions
from sooner.profile.pytree import map_tensors
from sooner.profile.trace import Op, Trace
from sooner.runtime.dry_run import DryRun
from sooner.runtime.events import Call

_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}
_LAYERS = (nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_CONVOLUTIONS = (torch.conv2d, torch.conv3d, torch.conv_transpose2d, torch.conv_transpose3d)


def _is_channels_last(tensor: Tensor) -> bool:
    layout = _FORMATS.get(tensor.dim())
    if layout is None or tensor.layout != torch.strided:
        return False
    return not tensor.is_contiguous() and tensor.is_contiguous(memory_format=layout)


def _convert_input(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> Any:
    if args and isinstance(args[0], Tensor) and args[0].dim() in _FORMATS:
        # Unlike `contiguous`, `to` also marks a one-channel image as channels-last.
        args = (args[0].to(memory_format=_FORMATS[args[0].dim()]), *args[1:])
    return forward(*args, **kwargs)


class _ChannelsFirstConvolutions(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func in _CONVOLUTIONS and args:
            args = (args[0].clone(memory_format=torch.contiguous_format), *args[1:])
        return func(*args, **(kwargs or {}))


def _in_channels_first(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> Any:
    with _ChannelsFirstConvolutions():
        return forward(*args, **kwargs)


class _ViewAsReshape(TorchFunctionMode):
    """`reshape` is `view` wherever that is possible, and copies where channels-last breaks it."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.view and not kwargs and not isinstance(args[1], torch.dtype):
            func = Tensor.reshape
        return func(*args, **(kwargs or {}))


def _with_tolerant_views(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> Any:
    with _ViewAsReshape():
        return forward(*args, **kwargs)


def _views_feature_maps(op: Op) -> bool:
    if op.name != "view" or not op.activations:
        return False
    shape = op.activations[0].shape
    return len(shape) in _FORMATS and set(shape[2:]) != {1}


class ChannelsLast(Autotuned):
    """Converts what enters each convolution, and converts the model's outputs back.

    Weights keep their layout, so `view` on them, `parameters_to_vector`, DDP's buckets and
    checkpoints are as they were.
    """

    name = "channels_last"
    acts_without_gradients = True

    def obstacle(self, dry_run: DryRun, trace: Trace) -> str | None:
        self._layers = [m for m in dry_run.model.modules() if isinstance(m, _LAYERS)]
        self._viewers = trace.callers(_views_feature_maps)
        self._unsafe = unsafe_in_channels_last(dry_run.model, trace, dry_run.device)
        if not self._layers:
            return "the model has no 2-D or 3-D convolution layer"
        if any(_is_channels_last(layer.weight) for layer in self._layers):
            return "the model is channels-last already"
        return None

    def usually_wins(self, conditions: Conditions) -> bool:
        # A GPU needs it for its tensor cores, which float32 gains little from.
        return conditions.device.type == "cpu" or conditions.is_lowered

    def may_have_caused(self, error: Exception) -> bool:
        is_about_layout = any(word in str(error) for word in ("stride", "contiguous"))
        return self.is_on and isinstance(error, RuntimeError | AssertionError) and is_about_layout

    def install(self, undo: ExitStack) -> None:
        for layer in self._layers:
            undo.callback(self.context.intercept(layer, _convert_input))
        for module in self._unsafe:
            undo.callback(self.context.intercept(module, _in_channels_first))
        for module in self._viewers:
            undo.callback(self.context.intercept(module, _with_tolerant_views))

    def after_forward(self, call: Call) -> None:
        if self.is_on:
            call.output = map_tensors(
                lambda t: t.contiguous() if _is_channels_last(t) else t, call.output
            )
