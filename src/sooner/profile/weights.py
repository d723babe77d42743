"""How each weight is used: which of its axes runs over the layer's outputs."""

from collections.abc import Iterator

from torch import nn

from sooner.layers import CosineHead
from sooner.profile.trace import Op, Trace

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
TRANSPOSED_CONVOLUTIONS = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)

_ROW_MAJOR_LAYERS = (nn.Linear, nn.Embedding, nn.EmbeddingBag, nn.RNNBase, nn.RNNCellBase)
_CASTS = {"to", "type", "type_as", "float", "half", "bfloat16", "contiguous", "clone"}
_TRANSPOSES = {"t", "T", "mT", "transpose"}
_PRODUCTS = {"matmul", "mm", "addmm"}


def axes_by_type(model: nn.Module) -> dict[nn.Parameter, int | None]:
    """The output axis of each parameter of torch's own layers.

    None for a tensor that does not connect all inputs to all outputs: a bias, a norm's scale,
    a grouped convolution, the FN head.
    """
    axes: dict[nn.Parameter, int | None] = {}
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if isinstance(module, CosineHead | nn.LayerNorm | nn.RMSNorm):
                axes[parameter] = None
            elif isinstance(module, CONVOLUTIONS + TRANSPOSED_CONVOLUTIONS):
                axis = int(isinstance(module, TRANSPOSED_CONVOLUTIONS))
                axes.setdefault(parameter, axis if module.groups == 1 else None)
            elif isinstance(module, nn.MultiheadAttention):
                axes.setdefault(parameter, 0 if name.endswith("weight") else None)
            elif isinstance(module, _ROW_MAJOR_LAYERS):
                axes.setdefault(parameter, 0)
    return axes


def axes_by_use(trace: Trace) -> dict[nn.Parameter, int]:
    """The output axis of each parameter that the trace shows as the weight of a linear map.

    This is how GPT-2's `Conv1D` turns out to be (in, out). Tensors that are only added or
    multiplied, such as position tables and layer scales, are absent.
    """
    axes: dict[nn.Parameter, int] = {}
    for _, weight, axis in linear_maps(trace):
        axes.setdefault(weight, axis)
    return axes


def linear_maps(trace: Trace) -> Iterator[tuple[Op, nn.Parameter, int]]:
    """Each use of a parameter as a linear map or a lookup table, with its output axis."""
    for op in trace.ops:
        for position, source in enumerate(op.inputs):
            weight, transposed = _weight_behind(source)
            if weight is not None and (axis := _output_axis(op, position)) is not None:
                yield op, weight, 1 - axis if transposed else axis


def _weight_behind(op: Op) -> tuple[nn.Parameter | None, bool]:
    """The parameter that `op` merely casts or transposes, and whether it ends up transposed."""
    transposed = False
    while op.inputs and (op.name in _CASTS or (op.name in _TRANSPOSES and len(op.shape) == 2)):
        transposed ^= op.name in _TRANSPOSES
        op = op.inputs[0]
    return op.parameter, transposed


def _output_axis(op: Op, position: int) -> int | None:
    shape = op.inputs[position].shape
    if len(shape) < 2:
        return None
    if op.name in ("linear", "embedding"):
        return 0
    if op.name in _PRODUCTS and len(shape) == 2:
        if position == len(op.inputs) - 1:
            return 1
        return 0 if position == len(op.inputs) - 2 else None
    if op.name.startswith("conv_transpose") and position == 1:
        return 1 if shape[1] == op.shape[1] else None
    if op.name.startswith("conv") and position == 1:
        return 0 if shape[1] == op.inputs[0].shape[1] else None
    return None
