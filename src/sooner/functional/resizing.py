"""Smaller copies of images and of position tables."""

import torch
import torch.nn.functional as F
from torch import Tensor


def shrink_images(images: Tensor, size: tuple[int, int]) -> Tensor:
    """Keeps exactly the frequencies that fit into `size` (Wang et al., arXiv 2405.08768).

    >>> shrink_images(torch.full((1, 1, 8, 8), 3.0), (2, 2)).flatten().tolist()
    [3.0, 3.0, 3.0, 3.0]
    """
    height, width = size
    precise = images.to(torch.promote_types(images.dtype, torch.float32))
    spectrum = torch.fft.rfft2(precise, norm="forward")[..., : width // 2 + 1]
    first_negative = spectrum.shape[-2] - height // 2
    kept = torch.cat([spectrum[..., : (height + 1) // 2, :], spectrum[..., first_negative:, :]], -2)
    shrunk: Tensor = torch.fft.irfft2(kept, size, norm="forward")
    return shrunk.to(images.dtype)


def kept_variance(images: Tensor, smaller: Tensor) -> float:
    """The share of the variance within the images that is left in their smaller copies."""
    before, after = (x.detach().float().var((2, 3), correction=0).sum() for x in (images, smaller))
    return float(after / before) if before else 1.0


def agreement(first: Tensor, second: Tensor) -> float:
    """The correlation of two (samples, classes) tables, less each sample's and class's mean."""
    tables = torch.stack([first, second]).float()
    for axis in (1, 2):
        if tables.shape[axis] > 1:
            tables = tables - tables.mean(axis, keepdim=True)
    return float(torch.cosine_similarity(tables[0].flatten(), tables[1].flatten(), 0))


def shrink_positions(table: Tensor, grid: tuple[int, int], smaller: tuple[int, int]) -> Tensor:
    """A ViT's (…, tokens, width) table for fewer patches. Leading class tokens stay as they are."""
    extra = table.shape[-2] - grid[0] * grid[1]
    patches = table[..., extra:, :].reshape(-1, *grid, table.shape[-1]).movedim(-1, 1)
    shrunk = F.interpolate(patches.float(), smaller, mode="bilinear").to(table.dtype)
    rows = shrunk.movedim(1, -1).reshape(*table.shape[:-2], -1, table.shape[-1])
    return torch.cat([table[..., :extra, :], rows], -2)
