"""Finds the basis of dim_reduce: in a file, or by a PCA that reads the snapshots block by block."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from sooner._system import replacing
from sooner.errors import ConfigError, summarize
from sooner.functional.subspace import centred, component_weights
from sooner.methods.mindspore.dim_reduce.snapshot_files import (
    Shapes,
    open_snapshot,
    read_columns,
    snapshot_files,
)

# How much of all snapshots is in memory at once, and how much of that in double precision.
_BLOCK_ELEMENTS, _PIECE_ELEMENTS = 1 << 27, 1 << 19
_ORTHONORMAL_WITHIN = 0.01


def find_basis(
    shapes: Shapes, n_components: int, path: Path | None, folder: Path | None, timeout: float
) -> Tensor:
    """The basis, mapped from its file. Of several workers one builds it, and the others wait."""
    length = sum(map(math.prod, shapes.values()))
    if path is not None and path.suffix != ".npy":
        if folder is None:
            raise ConfigError(f"pca_mat_path must be a .npy file, got {str(path)!r}.")
        path = None
    if path is None or not path.is_file():
        if folder is None:
            given = "" if path is None else f" ({str(path)!r} does not exist)"
            raise ConfigError(
                f"dim_reduce needs a basis. Set pca_mat_path to a .npy file{given}, or "
                "weight_load_dir to a folder of snapshots."
            )
        path = _build_once(shapes, n_components, path, folder, timeout)
    return _open_basis(path, n_components, length)


def _build_once(
    shapes: Shapes, n_components: int, path: Path | None, folder: Path, timeout: float
) -> Path:
    files = snapshot_files(folder, but=path)
    if len(files) <= n_components:
        raise ConfigError(
            f"weight_load_dir {str(folder)!r} holds {len(files)} snapshots, and n_components = "
            f"{n_components} needs more than that many. Collect more, or lower n_components."
        )
    # Every worker checks every file, so that all raise at once and none waits for the lock.
    for file in files:
        open_snapshot(file, shapes)
    import filelock  # here, since every script pays for what the core imports

    path = path or folder / ".basis" / f"{_digest(files, shapes, n_components)}.npy"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(path.with_name(f".{path.name}.lock"), timeout):
            if not path.is_file():
                build_basis(files, shapes, n_components, path)
    except filelock.Timeout:
        raise TimeoutError(
            f"Another worker did not finish {str(path)!r} in {timeout:g} s. Raise the timeout."
        ) from None
    except OSError as error:
        raise ConfigError(
            f"The basis cannot be written to {str(path)!r} ({summarize(error)}). Set pca_mat_path "
            "to a place with room for it."
        ) from None
    return path


def _digest(files: Sequence[Path], shapes: Shapes, n_components: int) -> str:
    stamps = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return hashlib.sha256(repr((stamps, dict(shapes), n_components)).encode()).hexdigest()[:16]


def build_basis(files: Sequence[Path], shapes: Shapes, n_components: int, path: Path) -> None:
    """Two passes over the snapshots: one for their Gram matrix, and one for the directions."""
    length = sum(map(math.prod, shapes.values()))
    gram = torch.zeros(len(files), len(files), dtype=torch.float64, device="cpu")
    for _, rows in _centred_pieces(files, shapes, length):
        gram.addmm_(rows, rows.T)
    weights = component_weights(gram, n_components)
    # Written and not mapped: a full disk is then an error, and not a crash.
    with replacing(path) as partial, partial.open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (n_components, length)}
        np.lib.format.write_array_header_1_0(file, header)
        origin = file.tell()
        for start, rows in _centred_pieces(files, shapes, length):
            for index, row in enumerate((weights @ rows).float().numpy()):
                file.seek(origin + row.itemsize * (index * length + start))
                file.write(row)


def _centred_pieces(
    files: Sequence[Path], shapes: Shapes, length: int
) -> Iterator[tuple[int, Tensor]]:
    block = torch.empty(len(files), min(length, _BLOCK_ELEMENTS // len(files)), device="cpu")
    width = max(1, _PIECE_ELEMENTS // len(files))
    for start in range(0, length, block.shape[1]):
        columns = block[:, : length - start]
        # Each file is mapped anew, so that the pages that were read do not pile up.
        for file, row in zip(files, columns, strict=True):
            read_columns(open_snapshot(file, shapes), start, row)
        for index, piece in enumerate(columns.split(width, dim=1)):
            yield start + index * width, centred(piece)


def _open_basis(path: Path, n_components: int, length: int) -> Tensor:
    try:
        basis = torch.from_numpy(np.load(path, mmap_mode="c", allow_pickle=False))
    except Exception as error:
        raise ConfigError(
            f"The basis {str(path)!r} cannot be read ({summarize(error)}). Delete it, and give "
            "weight_load_dir to build it again."
        ) from None
    if basis.dim() != 2 or basis.shape[1] != length or len(basis) < n_components:
        raise ConfigError(
            f"The basis {str(path)!r} has the shape {tuple(basis.shape)}, but n_components is "
            f"{n_components} and the model trains {length} numbers. Use this model's basis, with "
            "n_components no larger than its rows."
        )
    # Two rows tell a basis from some other matrix, without the whole file being read.
    rows = basis[: min(2, n_components)].float()
    if not (rows @ rows.T - torch.eye(len(rows), device="cpu")).abs().max() < _ORTHONORMAL_WITHIN:
        raise ConfigError(
            f"The rows of {str(path)!r} are not orthonormal. Delete it, and give weight_load_dir "
            "to build a basis."
        )
    return basis[:n_components]
