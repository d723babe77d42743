"""Where images enter a model, and what stands against making them smaller."""

import math
from dataclasses import dataclass

from torch import nn

from sooner.profile.trace import Op, Trace

_MOST_CHANNELS = 4
_ENLARGEMENTS = {"interpolate", "conv_transpose2d", "pixel_shuffle", "upsample", "grid_sample"}
_POOLINGS = {"mean", "sum", "amax", "max", "avg_pool2d", "max_pool2d", "getitem", "select"}
_DIFFERENCES = {"sub", "rsub", "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"}


@dataclass(frozen=True)
class ImageEntry:
    layer: nn.Conv2d
    channels: int
    size: tuple[int, int]
    # Pixels for each cell of the coarsest feature map.
    total_stride: int
    # Modules that add a table with a row for each patch.
    position_adders: list[nn.Module]

    @property
    def size_step(self) -> int:
        return math.lcm(4, self.layer.stride[0])

    def grid_at(self, size: tuple[int, int]) -> tuple[int, int]:
        return size[0] // self.layer.stride[0], size[1] // self.layer.stride[1]


def find_image_entry(trace: Trace) -> ImageEntry | str:
    """The first convolution, if it reads images that can be resized. Otherwise, why not."""
    convolutions = [op for op in trace.ops if op.name == "conv2d" and op.from_input]
    first = convolutions[0] if convolutions else None
    if first is None or not isinstance(first.module, nn.Conv2d) or len(first.shape) != 4:
        return "the model has no 2-D convolution layer that reads images"
    shape = first.activations[0].shape
    inputs = {s for op in trace.ops for s in op.inputs if s.name == "input" and len(s.shape) == 4}
    if shape[1] > _MOST_CHANNELS or not inputs:
        return f"its input is not a batch of images with up to {_MOST_CHANNELS} channels"
    if any(op.name in _ENLARGEMENTS and op.from_input for op in trace.ops):
        return "the model resamples feature maps, as those that predict for each pixel do"
    if _takes_targets_in_pixels(trace, first):
        return "the model takes targets or other inputs that may be measured in pixels"
    # Convolutions on pooled features, as in squeeze-and-excitation, do not count.
    spatial = [op for op in convolutions if set(op.inputs[1].shape[2:]) != {1}] or [first]
    total_stride = shape[2] // min(op.shape[2] for op in spatial)
    patches = math.prod(first.shape[2:])
    adders = trace.callers(lambda op: _adds_positions(op, patches))
    return ImageEntry(first.module, shape[1], (shape[2], shape[3]), total_stride, adders)


def _takes_targets_in_pixels(trace: Trace, first: Op) -> bool:
    """Whether another input meets a feature map, or is subtracted from what the images give."""
    inputs = {source for op in trace.ops for source in op.inputs if source.name == "input"}
    images = inputs & _ancestors(first)
    images |= {other for other in inputs for image in images if other.shape == image.shape}
    from_images, maps, from_others = set(images), set(images), inputs - images
    for op in trace.ops:
        if from_images.isdisjoint(op.inputs):
            from_others.update([] if from_others.isdisjoint(op.inputs) else [op])
            continue
        from_images.add(op)
        reads_map = not maps.isdisjoint(op.inputs)
        if not from_others.isdisjoint(op.inputs) and (reads_map or op.name in _DIFFERENCES):
            return True
        is_pooled = op.name.startswith("adaptive_") or (
            op.name in _POOLINGS and math.prod(op.shape[2:]) == 1
        )
        maps.update([op] if reads_map and not is_pooled else [])
    return False


def _ancestors(op: Op) -> set[Op]:
    found: set[Op] = set()
    pending = [op]
    while pending:
        new = set(pending.pop().inputs) - found
        found |= new
        pending += new
    return found


def _adds_positions(op: Op, patches: int) -> bool:
    if op.name.removesuffix("_") not in ("add", "iadd", "radd") or len(op.shape) != 3:
        return False
    return op.from_input and len(op.activations) == 1 and patches <= op.shape[1] < 2 * patches
