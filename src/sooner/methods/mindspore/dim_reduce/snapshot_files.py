"""Opens snapshots of the weights without reading them into memory, and without unpickling."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sooner.errors import ConfigError, summarize, warn

# The trained parameters' names and shapes, in registration order.
Shapes = Mapping[str, tuple[int, ...]]

_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".npy", ".safetensors")
# What DDP and `torch.compile` put before a name.
_WRAPPERS = ("module", "_orig_mod")


def snapshot_files(folder: Path, but: Path | None) -> list[Path]:
    if not folder.is_dir():
        raise ConfigError(
            f"weight_load_dir {str(folder)!r} is no folder. Collect snapshots first, with "
            'config={"snapshots": {"dir": ...}}.'
        )
    files = sorted(
        path
        for path in folder.iterdir()
        if path.is_file() and not path.name.startswith(".")
        if but is None or path.resolve() != but.resolve()
    )
    if others := [path.name for path in files if path.suffix.lower() not in _SUFFIXES]:
        warn(
            f"weight_load_dir holds {others[:3]}, which are not read: snapshots end in {_SUFFIXES}."
        )
    return [path for path in files if path.suffix.lower() in _SUFFIXES]


def open_snapshot(path: Path, shapes: Shapes) -> list[Tensor]:
    """Flat tensors, mapped from the file, which hold all the weights one after another."""
    try:
        content = _load(path)
    except Exception as error:
        raise ConfigError(
            f"The snapshot {str(path)!r} cannot be read ({summarize(error)}). Delete it, or save "
            "it again with torch.save(model.state_dict(), path)."
        ) from None
    if not isinstance(content, Tensor):
        return _named_parts(path, content, shapes)
    length = sum(map(math.prod, shapes.values()))
    if content.numel() != length:
        raise ConfigError(
            f"The snapshot {str(path)!r} has the shape {tuple(content.shape)}, but the model "
            f"trains {length} numbers. Keep only this model's snapshots in the folder."
        )
    return [content.reshape(-1)]


def _load(path: Path) -> Any:
    if path.suffix.lower() == ".npy":
        return torch.from_numpy(np.load(path, mmap_mode="c", allow_pickle=False))
    if path.suffix.lower() == ".safetensors":
        from safetensors.torch import load_file

        return load_file(path)
    return torch.load(path, "cpu", weights_only=True, mmap=True)


def _bare(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def _named_parts(path: Path, content: Any, shapes: Shapes) -> list[Tensor]:
    """`content` is a state dict, or a checkpoint that holds one."""
    candidates = [content, *content.values()] if isinstance(content, Mapping) else []
    tables = [
        {_bare(str(key)): value for key, value in table.items() if isinstance(value, Tensor)}
        for table in candidates
        if isinstance(table, Mapping)
    ]
    tensors = max(tables, key=lambda t: sum(_bare(name) in t for name in shapes), default={})
    for name, shape in shapes.items():
        found = tensors.get(_bare(name))
        if found is None or tuple(found.shape) != shape:
            what = "nothing" if found is None else f"the shape {tuple(found.shape)}"
            raise ConfigError(
                f"The snapshot {str(path)!r} has {what} for {name!r}, whose shape is {shape}. "
                "Keep only this model's snapshots in the folder."
            )
    return [tensors[_bare(name)].detach() for name in shapes]


def read_columns(parts: list[Tensor], start: int, out: Tensor) -> None:
    """Fills `out` with the snapshot's numbers from index `start` on."""
    offset = -start
    for part in parts:
        first, last = max(0, -offset), min(part.numel(), len(out) - offset)
        if first < last:
            out[offset + first : offset + last] = part.reshape(-1)[first:last]
        offset += part.numel()
