"""An input for a model: the user's example, or one worked out from the model's first layers."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from sooner.errors import ConfigError, ConfigTypeError, summarize
from sooner.profile.pytree import map_tensors
from sooner.profile.sandbox import Inputs, device_of, trace_forward
from sooner.profile.trace import Trace

_IMAGE_SIZES = (32, 64, 28, 224, 8, 16, 96, 128, 256, 299)
_LAYERS_TRIED = 3


def readings_of(example: Any, model: nn.Module) -> list[Inputs]:
    """The ways to pass `example`. A tuple or dict is several arguments, or else a single one."""
    if not isinstance(example, torch.Tensor | tuple | list | Mapping):
        raise ConfigTypeError(
            f"example must be a tensor, tuple or dict, got {type(example).__name__}. "
            "Pass one batch as you would pass it to the model."
        )
    device = device_of(model)
    example = map_tensors(lambda tensor: tensor.to(device), example)
    whole = Inputs((example,))
    if isinstance(example, Mapping):
        return [Inputs(kwargs=dict(example)), whole]
    return [whole] if isinstance(example, torch.Tensor) else [Inputs(tuple(example)), whole]


def trace_example(
    model: nn.Module, forward: Callable[..., Any], example: Any, *, evaluating: bool = False
) -> tuple[Inputs, Trace]:
    """Trace the model on `example`, or on an input that fits it if that is None."""
    candidates = _guesses(model) if example is None else readings_of(example, model)
    errors = []
    for inputs in candidates:
        try:
            return inputs, trace_forward(model, forward, inputs, evaluating=evaluating)
        except Exception as error:
            errors.append(error.with_traceback(None))
    cause = errors[0] if errors else None
    detail = f" ({summarize(cause)})" if cause else ""
    if example is not None:
        raise ConfigError(
            f"The model does not run on `example`{detail}. Pass one batch of its inputs, "
            "without the labels unless it takes them."
        ) from cause
    raise ConfigError(
        f"Surgery must see the model run, and no input could be worked out for it{detail}. "
        "Pass one batch of its inputs as `example=`."
    ) from cause


def _guesses(model: nn.Module) -> Iterator[Inputs]:
    kinds = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear, nn.Embedding)
    layers = (module for module in model.modules() if isinstance(module, kinds))
    shapes: dict[tuple[int, ...], None] = {}
    for layer in itertools.islice(layers, _LAYERS_TRIED):
        if isinstance(layer, nn.Embedding):
            for length in _lengths(model):
                yield Inputs((layer.weight.new_zeros(2, length, dtype=torch.long),))
            continue
        for shape in _input_shapes(layer):
            if shape not in shapes:
                shapes[shape] = None
                yield Inputs((layer.weight.new_zeros(shape),))


def _lengths(model: nn.Module) -> list[int]:
    """A model that adds its whole position table takes sequences of that length alone."""
    holders = (module for module in model.modules() if next(module.children(), None) is not None)
    tables = (t for m in holders for t in (*m.parameters(False), *m.buffers(False)) if t.dim() > 1)
    return [4, *(table.shape[-2] for table in itertools.islice(tables, 2))]


def _input_shapes(layer: nn.Conv1d | nn.Conv2d | nn.Conv3d | nn.Linear) -> list[tuple[int, ...]]:
    if isinstance(layer, nn.Linear):
        return [(2, layer.in_features), (2, 4, layer.in_features)]
    axes = len(layer.kernel_size)
    sizes = _IMAGE_SIZES[:2] if axes == 3 else _IMAGE_SIZES
    return [(2, layer.in_channels, *[size] * axes) for size in sizes]


def confirm_runs_after(surgery: str, model: nn.Module, example: Any) -> None:
    """A model's own code may read attributes of the layers that surgery has replaced."""
    try:
        trace_example(model, model.forward, example, evaluating=True)
    except ConfigError as error:
        raise ConfigError(
            f"The model does not run after {surgery} ({summarize(error.__cause__ or error)}). "
            f"Leave it out, with skip=[{surgery!r}]."
        ) from error.__cause__
