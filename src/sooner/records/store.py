"""The folder of records. Only its owner can read it, and it keeps the newest thousand."""

import contextlib
import hashlib
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from sooner._system import cache_folder
from sooner.errors import ConfigError
from sooner.records.record import DamagedRecord, Record

MOST_RECORDS = 1000
_SWITCH = "SOONER_RECORD"
_KEY_BYTES = 32


def is_recording() -> bool:
    value = os.environ.get(_SWITCH, "").strip().lower()
    if value in ("0", "false", "no", "off"):
        return False
    if value not in ("", "1", "true", "yes", "on"):
        raise ConfigError(f"{_SWITCH} is {value!r:.40}. Set it to 0 for no records, or to 1.")
    return True


def folder() -> Path:
    return cache_folder() / "records"


def _made_folder() -> Path:
    (path := folder()).mkdir(0o700, parents=True, exist_ok=True)
    return path


def hashing_key() -> bytes:
    """Without it, nobody can try passwords against the hashes in a record that was passed on."""
    key = os.urandom(_KEY_BYTES)
    if is_recording():
        # If the folder cannot be written, the first record says so.
        with contextlib.suppress(OSError):
            if not (path := _made_folder() / "key").exists():
                write_privately(path, key.hex())
            return path.read_bytes()[: 2 * _KEY_BYTES]
    return key


def write_privately(path: Path, text: str) -> None:
    """A reader finds the old file or the new one, whoever else writes it and whenever this dies."""
    descriptor, partial = tempfile.mkstemp(".partial", f".{path.name[:100]}.", path.parent)
    try:
        with open(descriptor, "w", encoding="utf-8") as file:
            file.write(f"{text}\n")
        os.replace(partial, path)
    except BaseException:
        Path(partial).unlink(missing_ok=True)
        raise


def _ending(script: str) -> str:
    return f"-{hashlib.sha256(os.fsencode(script)).hexdigest()[:12]}.json"


def new_path(script: str) -> Path:
    """Makes room for it. Names sort by age, and tell the script, so a search opens few files."""
    place = _made_folder()
    old = [place / name for name in _names()[MOST_RECORDS - 1 :]]
    for path in old:
        for file in (path, *place.glob(f".{path.name}.*.partial")):
            file.unlink(missing_ok=True)
    return place / f"{time.time_ns():020}-{os.urandom(3).hex()}{_ending(script)}"


def _names() -> list[str]:
    try:
        names = os.listdir(folder())
    except (FileNotFoundError, NotADirectoryError):
        return []
    return sorted((n for n in names if n.endswith(".json") and n[:20].isdecimal()), reverse=True)


def newest(script: str | None, note: Callable[[str], None]) -> Iterator[Record]:
    """The records of a script, or of all. `note` hears of each that cannot be read."""
    for name in _names():
        if script is None or name.endswith(_ending(script)):
            path = folder() / name
            try:
                yield Record.from_json(path.read_bytes())
            except FileNotFoundError:  # another run has just made room
                continue
            except (DamagedRecord, OSError) as error:
                reason = error.strerror if isinstance(error, OSError) else error
                note(f"the record {str(path)!r} is passed over: {reason}")
