"""One checkpoint: a Distributed Checkpoint of tensors alone, and a manifest.

Format 1 is a folder with torch's `.metadata` and `*.distcp`, and `manifest.json`:

    {"version": 1, "step": int, "world_size": int, "signature": str, "part": int, "parts": int,
     "tensors": [name, ...], "files": {name: sha256}}

The tensor "skeleton" holds the bytes of everything that is no tensor, for `weights_only=True`.
"""

import hashlib
import json
import os
import pickle
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save

from sooner.distributed.collectives import decode, encode
from sooner.errors import ConfigError, summarize
from sooner.ft.packing import join

VERSION = 1
_MANIFEST, _SKELETON = "manifest.json", "skeleton"
_FIELDS = {"step": int, "world_size": int, "signature": str, "tensors": list, "files": dict}
# All that torch's metadata file may name, besides dtypes.
_HARMLESS = {
    "torch.distributed.checkpoint.metadata": (
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorStorageMetadata"),
        *("TensorProperties", "ChunkStorageMetadata", "_MEM_FORMAT_ENCODING"),
    ),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.serialization": ("_get_layout",),
    "torch": ("Size",),
}


class Damaged(Exception):
    """The files are not what was written."""


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and name not in _HARMLESS.get(module, ()):
            raise Damaged(f"its metadata names {module}.{name}")
        return super().find_class(module, name)


class _Reader(FileSystemReader):
    """Torch's own reader would run whatever the metadata file holds."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        with Path(self.path, ".metadata").open("rb") as file:
            metadata: Metadata = _MetadataUnpickler(file).load()
        if not all(type(e) is TensorStorageMetadata for e in metadata.state_dict_metadata.values()):
            raise Damaged("it holds something other than tensors")
        return metadata


class _Writer(FileSystemWriter):
    def storage_meta(self) -> None:
        """Torch's would hold the folder's path."""


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _expect_no_workers() -> None:
    warnings.filterwarnings("ignore", "torch.distributed is disabled", UserWarning, "torch")


def write(folder: Path, facts: dict[str, Any], skeleton: Any, tensors: dict[str, Tensor]) -> None:
    """Without any collective. Raises `OSError` if the disk does not take it."""
    _expect_no_workers()
    try:
        content = {**tensors, _SKELETON: encode(skeleton)}
        save(content, storage_writer=_Writer(folder), no_dist=True)
    except CheckpointException as failure:
        cause: BaseException | None = next(iter(failure.failures.values()))[0]
        first = cause
        while cause is not None and not isinstance(cause, OSError):
            cause = cause.__context__
        raise cause or OSError(str(first)) from None
    files = {path.name: _digest(path) for path in sorted(folder.iterdir())}
    manifest = {"version": VERSION, **facts, "tensors": list(tensors), "files": files}
    manifest["sha256"] = _seal(manifest)
    with (folder / _MANIFEST).open("w", encoding="utf-8") as file:
        json.dump(manifest, file, indent=1)
        file.flush()
        os.fsync(file.fileno())


def _seal(manifest: dict[str, Any]) -> str:
    fields = {key: value for key, value in manifest.items() if key != "sha256"}
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def verified_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest: dict[str, Any] = json.loads((folder / _MANIFEST).read_bytes())
        if manifest["version"] > VERSION:
            raise ConfigError(
                f"The checkpoint {str(folder)!r} has format version {manifest['version']}, newer "
                f"than the version {VERSION} that this release reads. Upgrade sooner to load it."
            )
        is_whole = all(isinstance(manifest[key], kind) for key, kind in _FIELDS.items())
        if not is_whole or manifest["sha256"] != _seal(manifest):
            raise Damaged("its manifest was altered")
        for name, digest in manifest["files"].items():
            if Path(name).name != name or _digest(folder / name) != digest:
                raise Damaged(f"{name!r} was cut off or altered")
    except ConfigError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise Damaged(summarize(error)) from None
    return manifest


def read(folder: Path, manifest: dict[str, Any]) -> Any:
    _expect_no_workers()
    try:
        entries: Any = _Reader(folder).read_metadata().state_dict_metadata
        tensors = {
            name: torch.empty(entries[name].size, dtype=entries[name].properties.dtype)
            for name in (*manifest["tensors"], _SKELETON)
        }
        load(tensors, storage_reader=_Reader(folder), no_dist=True)
        return join(decode(tensors.pop(_SKELETON)), tensors.values())
    except (Exception, CheckpointException) as error:
        raise Damaged(summarize(error)) from None
