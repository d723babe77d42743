"""Reads a checkpoint that is cut into other parts than this job's, through Distributed Checkpoint.

Each part is a checkpoint of local shards. Together they are described to torch as one checkpoint of
whole tensors in chunks, and torch's planner then reads the chunks that overlap this rank's shards.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorStorageMetadata,
)

from sooner.errors import ConfigError
from sooner.ft.checkpoints import checkpoint_format as files
from sooner.ft.checkpoints.checkpoint_format import Part
from sooner.ft.checkpoints.packing import join
from sooner.shards import is_shard, local

# Given a state's skeleton: this rank's tensors, by the start of the saved names that are cut alike.
Counterparts = Callable[[Any], Mapping[str, Tensor]]


class _Reader(files.Reader):
    """Verifies only the files that this rank reads."""

    def __init__(self, root: Path, metadata: Metadata, parts: Sequence[Part]) -> None:
        super().__init__(root)
        self._metadata, self._parts = metadata, {part.folder.name: part for part in parts}

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self._metadata

    def read_data(self, plan: Any, planner: Any) -> Any:
        for item in plan.items:
            path = Path(self._metadata.storage_data[item.storage_index].relative_path)
            self._parts[path.parent.name].verify(path.name)
        return super().read_data(plan, planner)


def _axis(shapes: Sequence[Sequence[int]], whole: Sequence[int]) -> int | None:
    """Along which the shards make up the whole."""
    for axis in range(len(whole)):
        rest = [*whole[:axis], *whole[axis + 1 :]]
        are_alike = all(
            len(shape) == len(whole) and [*shape[:axis], *shape[axis + 1 :]] == rest
            for shape in shapes
        )
        if are_alike and sum(shape[axis] for shape in shapes) == whole[axis]:
            return axis
    return None


def read(parts: Sequence[Part], nearest: Part, counterparts: Counterparts) -> Any:
    """What is no shard comes from the `nearest` part."""
    skeleton = nearest.skeleton()
    likes, merged, targets = counterparts(skeleton), Metadata({}, storage_data={}), {}
    for name in nearest.manifest["tensors"]:
        like = likes.get(name, likes.get(name.rpartition(".")[0]))
        holders = [part for part in parts if name in part.entries]
        # Format 1 does not say which tensors are shards, but their shapes do.
        declared = nearest.manifest.get("shards", {}).get(name)
        whole = declared or (like.shape if like is not None else ())
        axis = _axis([part.entries[name].size for part in holders], whole)
        if axis is None and declared:
            raise ConfigError(
                f"In {str(nearest.folder)!r}, {name} is cut along several axes, so it cannot be "
                f"cut anew. Launch {nearest.manifest['world_size']} workers, as then."
            )
        if axis is None:
            holders, whole = [nearest], nearest.entries[name].size
        _describe(merged, name, holders, torch.Size(whole), axis)
        dtype = nearest.entries[name].properties.dtype
        is_cut = like is not None and is_shard(like) and like.shape == torch.Size(whole)
        targets[name] = (
            torch.empty_like(like, dtype=dtype)
            if like is not None and is_cut
            else torch.empty(whole, dtype=dtype, device="cpu")
        )
    files.load_into(targets, _Reader(nearest.folder.parent, merged, parts), nearest.folder)
    return join(skeleton, (local(target).cpu() for target in targets.values()))


def _describe(
    merged: Metadata, name: str, holders: Sequence[Part], whole: torch.Size, axis: int | None
) -> None:
    chunks, offsets = [], [0] * len(whole)
    for part in holders:
        entry = part.entries[name]
        if entry.size.numel():
            stored = part.metadata.storage_data[MetadataIndex(name, entry.chunks[0].offsets)]
            path = f"{part.folder.name}/{stored.relative_path}"
            merged.storage_data[MetadataIndex(name, offsets)] = dataclasses.replace(
                stored, relative_path=path
            )
            chunks.append(ChunkStorageMetadata(torch.Size(offsets), entry.size))
        if axis is not None:
            offsets[axis] += entry.size[axis]
    merged.state_dict_metadata[name] = TensorStorageMetadata(entry.properties, whole, chunks)
