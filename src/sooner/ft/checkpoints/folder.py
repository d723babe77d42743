"""A folder of checkpoints. Each appears whole or not at all, and no rank waits for another."""

import contextlib
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from sooner.errors import ConfigError, warn
from sooner.ft.checkpoints import checkpoint_format as files
from sooner.ft.checkpoints import resharding
from sooner.ft.checkpoints.packing import split

_NAME = re.compile(r"step-(\d+)(?:-part-(\d+)(?:-of-(\d+))?)?")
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
            f"No checkpoint can be used, as these are damaged or incomplete: {problems}. Put "
            "back a good copy, or delete them to train from the start."
        )


class Checkpoints:
    def __init__(self, folder: Path, layout: Layout, keep: int, log: Callable[..., None]) -> None:
        self.folder, self.layout, self._keep, self._log = folder, layout, keep, log
        self._pool, self._pending = ThreadPoolExecutor(1), Future[None]()
        self._pending.set_result(None)
        # What is wrong with each checkpoint that was found damaged.
        self.damaged: dict[Path, str] = {}
        # Likewise for one that needs cutting anew, and of which this rank sees only some parts.
        self.incomplete: dict[Path, str] = {}
        self._loaded_step: int | None = None

    def warn_if_too_large(self, size: int) -> None:
        if size > (free := shutil.disk_usage(self.folder).free):
            warn(f"a checkpoint takes some {size:,} bytes; {str(self.folder)!r} has {free:,} free.")
        if size > _SAFE_LAST_MOMENT_BYTES:
            warn(
                f"a checkpoint takes some {size / 1e9:.0f} GB. Unless that is written in 20 s, "
                "a last-moment save is cut off, and a restart uses the last periodic one."
            )

    def _path(self, step: int) -> Path:
        layout = self.layout
        part = f"-part-{layout.part}-of-{layout.parts}" if layout.parts > 1 else ""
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

    def has(self, step: int) -> bool:
        return step == self._loaded_step or self._path(step).exists()

    def read(self, step: int, counterparts: resharding.Counterparts) -> Any:
        """This rank's part, or None if that is absent or damaged. Raises for a foreign one."""
        by_count: dict[int, dict[int, files.Part]] = {}
        for path in self._listing().get(step, []):
            with self._noting_damage():
                part = self._open(path, step)
                by_count.setdefault(part.manifest["parts"], {})[part.manifest["part"]] = part
        own, count = self.layout.part, self.layout.parts
        if own in (alike := by_count.pop(count, {})):
            with self._noting_damage():
                return alike[own].read()
        for saved, parts in by_count.items():
            if len(parts) < saved:
                self.incomplete[self.folder / f"step-{step:09}"] = (
                    f"{len(parts)} of its {saved} parts are here, and another world size needs all"
                )
                continue
            with self._noting_damage():
                ordered = [parts[index] for index in range(saved)]
                return resharding.read(ordered, ordered[own * saved // count], counterparts)
        return None

    @contextlib.contextmanager
    def _noting_damage(self) -> Iterator[None]:
        try:
            yield
        except files.Damaged as error:
            self.damaged[error.folder] = str(error)

    def _open(self, path: Path, step: int) -> files.Part:
        part, match = files.Part(path), _NAME.fullmatch(path.name)
        if part.manifest["signature"] != self.layout.signature:
            raise ConfigError(
                f"The checkpoint {str(path)!r} is from another model, optimizer or set of state "
                "objects. Build them as in the run that saved it, or choose another dir."
            )
        assert match is not None
        if (part.manifest["step"], part.manifest["part"]) != (step, int(match[2] or 0)):
            raise files.Damaged(path, "it was renamed")
        return part

    def note_loaded(self, step: int) -> None:
        self._loaded_step = step
        self._set_damaged_aside()

    def _set_damaged_aside(self) -> None:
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
            if self.has(step):
                return
            shards: dict[str, Any] = {}
            skeleton, tensors = split(state(), shards)
            tensors = {
                name: tensor.to("cpu", copy=in_background).contiguous()
                for name, tensor in tensors.items()
            }
            facts = {"step": step, **vars(self.layout), "shards": shards}
            task = (facts, skeleton, tensors, kind, in_background, held.pop_all())
        if in_background:
            self._pending = self._pool.submit(self._write, *task)
        else:
            # Not in the pool, which takes no work once Python is exiting.
            self._write(*task)

    def wait(self) -> None:
        pending, self._pending = self._pending, Future()
        self._pending.set_result(None)
        pending.result()

    def _write(
        self,
        facts: dict[str, Any],
        skeleton: Any,
        tensors: Any,
        kind: str,
        may_fail: bool,
        held: contextlib.ExitStack,
    ) -> None:
        step = facts["step"]
        path, start = self._path(step), time.monotonic()
        partial = self.folder / f".partial-{self.layout.part}"
        with held:
            try:
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir()
                files.write(partial, facts, skeleton, tensors)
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
        listing, layout = self._listing(), self.layout
        alike = {
            step: [path for path in paths if _parts_in_name(path) == layout.parts]
            for step, paths in listing.items()
        }
        most = max(map(len, alike.values()))
        whole = sorted(step for step, paths in alike.items() if len(paths) in (0, most))
        for step, paths in listing.items():
            # The first part's writer also removes what another world size has left.
            others = [path for path in paths if path not in alike[step] and layout.part == 0]
            for path in (self._path(step), *others):
                if step < whole[-self._keep :][0] and path.exists():
                    path.rename(trash)
                    shutil.rmtree(trash)


def _parts_in_name(path: Path) -> int | None:
    """Format 1 names a part without their number."""
    count = path.name.partition("-of-")[2]
    return int(count) if count else None if "-part-" in path.name else 1


def _flush(folder: Path) -> None:
    """Not every system can flush a folder."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
