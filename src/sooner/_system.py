"""What sooner asks of the operating system, so that a crash leaves nothing half done."""

import contextlib
import ctypes
import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

_PR_SET_PDEATHSIG = 1


def cache_folder() -> Path:
    """Returns the folder for timings and records, which may not exist yet."""
    if chosen := os.environ.get("SOONER_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    import platformdirs  # on use, since every process of a script loads this module

    return platformdirs.user_cache_path("sooner")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields the path to write to. A crash leaves the old file at `path`, or the new one."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write_whole(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text + "\n", "utf-8", errors="backslashreplace")


def imported_files(folder: Path) -> list[Path]:
    """Those in and under `folder` that are not part of an installed package."""
    modules = (module for module in list(sys.modules.values()) if isinstance(module, ModuleType))
    names = (vars(module).get("__file__") for module in modules)
    paths = (Path(name) for name in names if isinstance(name, str) and name.startswith(str(folder)))
    return [path for path in paths if "site-packages" not in path.parts]


def die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
