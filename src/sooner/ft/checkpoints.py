"""A folder of checkpoints. Each appears whole or not at all, and no rank waits for another."""

import contextlib
import os
import re
import shutil
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from sooner.errors import ConfigError, warn
from sooner.ft import checkpoint_format as files
from sooner.ft.packing import split

_NAME = re.compile(r"step-(\d+)(?:-part-(\d+))?")
# torchrun allows 30 s after SIGTERM. A slow network disk writes this much in 20 of them.
_SAFE_LAST_MOMENT_BYTES = 2 * 10**9


@dataclass(frozen=True)
class Layout:
    """Which state a rank holds. Ranks of one `part` are replicas of each other."""

    world_size: int
    signature: str
    part: int = 0
    parts: int = 1


def refuse_to_start_over(damaged: Mapping[Any, str]) -> None:
    """Called when no checkpoint could be loaded. If there were any, starting anew loses work."""
    if problems := {str(path): problem for path, problem in damaged.items()}:
        raise ConfigError(
            f"No checkpoint can be used, as these are damaged: {problems}. Put back a good "
            "copy, or delete them to train from the start."
        )


class Checkpoints:
    def __init__(self, folder: Path, layout: Layout, keep: int, log: Callable[..., None]) -> None:
        self.folder, self.layout, self._keep, self._log = folder, layout, keep, log
        self._pool, self._pending = ThreadPoolExecutor(1), Future[None]()
        self._pending.set_result(None)
        # What is wrong with each checkpoint that was found damaged.
        self.damaged: dict[Path, str] = {}

    def warn_if_too_large(self, size: int) -> None:
        if size > (free := shutil.disk_usage(self.folder).free):
            warn(f"a checkpoint takes some {size:,} bytes; {str(self.folder)!r} has {free:,} free.")
        if size > _SAFE_LAST_MOMENT_BYTES:
            warn(
                f"a checkpoint takes some {size / 1e9:.0f} GB. Unless that is written in 20 s, "
                "a last-moment save is cut off, and a restart uses the last periodic one."
            )

    def _path(self, step: int) -> Path:
        part = f"-part-{self.layout.part}" if self.layout.parts > 1 else ""
        return self.folder / f"step-{step:09}{part}"

    def _listing(self) -> dict[int, list[Path]]:
        found: dict[int, list[Path]] = {}
        for path in sorted(self.folder.iterdir()):
            if (match := _NAME.fullmatch(path.name)) and path not in self.damaged:
                found.setdefault(int(match[1]), []).append(path)
        return found

    def steps(self) -> list[int]:
        """Those of which any part is here."""
        return sorted(self._listing())

    def read(self, step: int) -> Any:
        """This rank's part, or None if that is absent or damaged. Raises for a foreign one."""
        paths, own = self._listing().get(step, []), self._path(step)
        # One with other parts than this job's shows its cause through any of its manifests.
        is_cut_otherwise = paths and ("-part-" in paths[0].name) != (self.layout.parts > 1)
        if own not in paths and not is_cut_otherwise:
            return None
        path = paths[0] if is_cut_otherwise else own
        try:
            manifest = files.verified_manifest(path)
            self._require_fit(path, manifest, step)
            return files.read(path, manifest)
        except files.Damaged as error:
            self.damaged[path] = str(error)
            return None

    def _require_fit(self, path: Path, manifest: dict[str, Any], step: int) -> None:
        layout, start = self.layout, f"The checkpoint {str(path)!r}"
        if (manifest["world_size"], manifest["parts"]) != (layout.world_size, layout.parts):
            raise ConfigError(
                f"{start} is from a world size of {manifest['world_size']} with "
                f"{manifest['parts']} distinct states, but this job has {layout.world_size} and "
                f"{layout.parts}. Launch as many workers as then, or choose another dir."
            )
        if manifest["signature"] != layout.signature:
            raise ConfigError(
                f"{start} is from another model, optimizer or set of state objects. Build them as "
                "in the run that saved it, or choose another dir."
            )
        if (manifest["step"], manifest["part"]) != (step, layout.part):
            raise files.Damaged("it was renamed")

    def set_damaged_aside(self) -> None:
        """So that they neither count as kept nor block a new save of their step."""
        for path, problem in self.damaged.items():
            with contextlib.suppress(OSError):  # another rank was first
                path.rename(path.with_name(f"damaged-{path.name}-{time.time_ns()}"))
                self._log("damaged checkpoint", path=path.name, problem=problem)
                warn(
                    f"the checkpoint {str(path)!r} is damaged ({problem}), so an older one is used."
                )
        self.damaged.clear()

    def save(
        self, step: int, state: Callable[[], Any], kind: str, *, in_background: bool = False
    ) -> None:
        """Of the replicas that share a disk, the first to come writes."""
        self.wait()
        path = self._path(step)
        lock = filelock.FileLock(self.folder / f".lock-{self.layout.part}", thread_local=False)
        try:
            # A save that must happen waits, in case the rank that holds the lock dies over it.
            lock.acquire(timeout=0 if in_background else -1)
        except filelock.Timeout:
            return
        except OSError as error:
            return self._fail(path, error, in_background)
        with contextlib.ExitStack() as held:
            held.callback(lock.release)
            if path.exists():
                return
            skeleton, tensors = split(state())
            tensors = {
                name: tensor.to("cpu", copy=in_background).contiguous()
                for name, tensor in tensors.items()
            }
            self._pending = self._pool.submit(
                self._write, step, skeleton, tensors, kind, in_background, held.pop_all()
            )
        if not in_background:
            self.wait()

    def wait(self) -> None:
        pending, self._pending = self._pending, Future()
        self._pending.set_result(None)
        pending.result()

    def _write(
        self,
        step: int,
        skeleton: Any,
        tensors: Any,
        kind: str,
        may_fail: bool,
        held: contextlib.ExitStack,
    ) -> None:
        path, start = self._path(step), time.monotonic()
        partial = self.folder / f".partial-{self.layout.part}"
        with held:
            try:
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir()
                files.write(partial, {"step": step, **vars(self.layout)}, skeleton, tensors)
                _flush(partial)
                partial.rename(path)
                _flush(self.folder)
                self._log("checkpoint", step=step, kind=kind, seconds=time.monotonic() - start)
                self._delete_old(partial)
            except OSError as error:
                shutil.rmtree(partial, ignore_errors=True)
                self._fail(path, error, may_fail)

    def _fail(self, path: Path, error: OSError, may_fail: bool) -> None:
        message = (
            f"the checkpoint {str(path)!r} could not be written ({error}). The earlier ones are "
            "intact. Free some space there."
        )
        self._log("failed checkpoint", path=path.name, problem=str(error))
        if not may_fail:
            raise OSError(error.errno, message.replace("the", "The", 1)) from None
        warn(message)

    def _delete_old(self, trash: Path) -> None:
        """A step counts as kept only once all the parts that this disk ever shows are there."""
        listing = self._listing()
        most = max(map(len, listing.values()))
        whole = sorted(step for step, paths in listing.items() if len(paths) == most)
        for step in listing:
            if step < whole[-self._keep :][0] and self._path(step).exists():
                self._path(step).rename(trash)
                shutil.rmtree(trash)


def _flush(folder: Path) -> None:
    """Not every system can flush a folder."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
