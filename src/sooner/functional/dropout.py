"""Dropout masks from one random byte an element."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def draw_seed() -> int:
    """From torch's generator, which seeding and activation checkpointing control."""
    return int(torch.randint(2**63 - 1, (), device="cpu"))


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


def keep_rows(rows: NDArray[np.intp], width: int, p: float, seed: int) -> Tensor:
    """These rows, in rising order, of one mask on the CPU. The others cost nothing."""
    words, bits, reached, parts = -(-width // 8), np.random.PCG64(seed), 0, []
    starts = np.flatnonzero(np.diff(rows, prepend=-2) > 1)
    counts = np.diff(starts, append=len(rows))
    for first, count in zip(rows[starts].tolist(), counts.tolist(), strict=True):
        parts.append(bits.advance((first - reached) * words).random_raw(count * words))
        reached = first + count
    draws = np.concatenate(parts).view(np.uint8)
    threshold, remainder = divmod(p * 256, 1)
    keep, ties = draws > int(threshold), np.flatnonzero(draws == int(threshold))
    row, column = np.divmod(ties, 8 * words)
    keep[ties] = _uniform_at(rows[row] * width + column, seed) >= remainder
    return torch.from_numpy(keep.view(np.uint8)).view(len(rows), -1)[:, :width].contiguous()


def _uniform_at(places: NDArray[np.intp], seed: int) -> NDArray[np.float64]:
    """From SplitMix64 (Steele, Lea and Flood, 2014), whose draws need no predecessors."""
    mixed = places.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        mixed = (mixed ^ mixed >> np.uint64(shift)) * np.uint64(factor)
    return mixed / 2.0**64
