"""A convolution as one matrix product."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def im2col_conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
) -> Tensor:
    """`F.conv2d`, with a channels-last result. It copies the input, and never the weight."""
    padded = F.pad(
        input.permute(0, 2, 3, 1), (0, 0, padding[1], padding[1], padding[0], padding[0])
    )
    (height, width), (rows, columns) = weight.shape[2:], padded.shape[1:3]
    taps = [
        padded[:, i : rows - height + i + 1 : stride[0], j : columns - width + j + 1 : stride[1]]
        for i in range(height)
        for j in range(width)
    ]
    return F.linear(torch.stack(taps, -1).flatten(3), weight.flatten(1), bias).permute(0, 3, 1, 2)
