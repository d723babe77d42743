"""One checkpoint: a Distributed Checkpoint of tensors alone, and a manifest.

Format 2 is a folder with torch's `.metadata` and `*.distcp`, and `manifest.json`:

    {"version": 2, "step": int, "world_size": int, "signature": str, "part": int, "parts": int,
     "tensors": [name, ...], "shards": {name: whole shape}, "files": {name: sha256}}

Format 1 has no "shards", and its state says nothing of the loader or the parameter groups.
The tensor "skeleton" holds the bytes of everything that is no tensor, for `weights_only=True`.
"""

import contextlib
import enum
import functools
import hashlib
import json
import os
import pickle
import warnings
from collections.abc import Iterator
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
from sooner.ft.checkpoints.packing import join

VERSION = 2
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
    """The files of a folder are not what was written."""

    def __init__(self, folder: Path, problem: str) -> None:
        super().__init__(problem)
        self.folder = folder


def _enum_member(kind: Any, name: str) -> Any:
    if not (isinstance(kind, enum.EnumType) and name in kind.__members__):
        raise ValueError(f"its metadata reads the attribute {name!r}")
    return kind[name]


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # Early releases of Python 3.11, such as Debian 12's, pickle an enum's member this way.
        if (module, name) == ("builtins", "getattr"):
            return _enum_member
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and name not in _HARMLESS.get(module, ()):
            raise ValueError(f"its metadata names {module}.{name}")
        return super().find_class(module, name)


class Reader(FileSystemReader):
    """Torch's own reader would run whatever the metadata file holds."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        with Path(self.path, ".metadata").open("rb") as file:
            metadata: Metadata = _MetadataUnpickler(file).load()
        if not all(type(e) is TensorStorageMetadata for e in metadata.state_dict_metadata.values()):
            raise ValueError("it holds something other than tensors")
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


@contextlib.contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except (ConfigError, Damaged):
        raise
    except CheckpointException as failure:
        cause = next(iter(failure.failures.values()))[0]
        raise (cause if isinstance(cause, Damaged) else Damaged(folder, summarize(cause))) from None
    except Exception as error:
        raise Damaged(folder, summarize(error)) from None


def load_into(tensors: dict[str, Tensor], reader: Reader, folder: Path) -> None:
    _expect_no_workers()
    with _reading(folder):
        load(tensors, storage_reader=reader, no_dist=True)


class Part:
    """One folder. Each file is verified before it is first read."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._verified = folder, set[str]()
        with _reading(folder):
            self.manifest: dict[str, Any] = json.loads((folder / _MANIFEST).read_bytes())
            if (version := self.manifest["version"]) > VERSION:
                raise ConfigError(
                    f"The checkpoint {str(folder)!r} has format version {version}, newer than "
                    f"the version {VERSION} that this release reads. Upgrade sooner to load it."
                )
            is_whole = all(isinstance(self.manifest[key], kind) for key, kind in _FIELDS.items())
            if not is_whole or self.manifest["sha256"] != _seal(self.manifest):
                raise Damaged(folder, "its manifest was altered")

    def verify(self, name: str) -> None:
        if name not in self._verified:
            with _reading(self.folder):
                digest = self.manifest["files"][name]
                if Path(name).name != name or _digest(self.folder / name) != digest:
                    raise Damaged(self.folder, f"{name!r} was cut off or altered")
            self._verified.add(name)

    @functools.cached_property
    def metadata(self) -> Metadata:
        self.verify(".metadata")
        with _reading(self.folder):
            return Reader(self.folder).read_metadata()

    @property
    def entries(self) -> dict[str, Any]:
        return self.metadata.state_dict_metadata

    def _tensors(self, names: list[str]) -> list[Tensor]:
        for name in self.manifest["files"]:
            self.verify(name)
        with _reading(self.folder):
            entries = {name: self.entries[name] for name in names}
        tensors = {
            n: torch.empty(e.size, dtype=e.properties.dtype, device="cpu")
            for n, e in entries.items()
        }
        load_into(tensors, Reader(self.folder), self.folder)
        return list(tensors.values())

    def skeleton(self) -> Any:
        with _reading(self.folder):
            return decode(*self._tensors([_SKELETON]))

    def read(self) -> Any:
        with _reading(self.folder):
            return join(self.skeleton(), self._tensors(self.manifest["tensors"]))
