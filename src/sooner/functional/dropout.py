"""Dropout masks from one random byte an element."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Like `F.dropout`. Its seed comes from torch's generator, which checkpointing controls."""
    if has_torch_function_unary(input):  # so that a trace shows one operator
        result: Tensor = handle_torch_function(dropout, (input,), input, p, training, inplace)
        return result
    if not (training and 0 < p < 1):
        return F.dropout(input, p, training, inplace)
    seed = int(torch.randint(2**63 - 1, (), device="cpu"))
    keep = keep_mask(input.shape, p, seed, input.device)
    return (input.mul_(keep) if inplace else input * keep).mul_(1 / (1 - p))


def keep_mask(shape: Sequence[int], p: float, seed: int, device: torch.device) -> Tensor:
    """Independent bytes that are 0 with probability `p`, and otherwise 1."""
    if device.type != "cpu":
        generator = torch.Generator(device).manual_seed(seed)
        mask = torch.empty(shape, dtype=torch.uint8, device=device)
        return mask.bernoulli_(1 - p, generator=generator)
    count, bits = math.prod(shape), np.random.SFC64(seed)
    draws = bits.random_raw(-(-count // 8)).view(np.uint8)[:count]
    threshold, remainder = divmod(p * 256, 1)
    keep = draws > int(threshold)
    # A byte cannot decide one element in 256. A second draw for those makes `p` exact.
    ties = np.flatnonzero(draws == int(threshold))
    keep[ties] = np.random.Generator(bits).random(len(ties)) >= remainder
    return torch.from_numpy(keep.view(np.uint8)).view(tuple(shape))
