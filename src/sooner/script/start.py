"""The first thing that happens in a script's process. It does not import torch."""

import atexit
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from sooner.script.imports import after_import
from sooner.script.settings import NO_TRAINING, Settings
from sooner.script.streams import say
from sooner.script.tracebacks import hide_our_frames, status_at_exit

if TYPE_CHECKING:
    from sooner.script.discovery import Discovery

# At most one, since it changes torch for the whole process.
_discoveries: "list[Discovery]" = []


def start() -> None:
    if (settings := Settings.of_this_process()) is None:
        return
    hide_our_frames()
    # The processor's time so far has gone into the command, which this process has replaced.
    launched, spent = time.time(), time.process_time() * (settings.first_process == os.getpid())

    def tell_times(discovery: "Discovery") -> None:
        discovery.session.meter.launched = launched
        discovery.session.meter.own_before += spent

    watch(settings, tell_times)
    atexit.register(_end, settings)


def watch(settings: Settings, then: "Callable[[Discovery], None]") -> None:
    """From when on torch is imported. If the process is watched already, its settings hold."""
    after_import("torch", lambda torch: then(_discovery(settings)))


def _discovery(settings: Settings) -> "Discovery":
    began = time.perf_counter()
    from sooner.script import trainers
    from sooner.script.discovery import Discovery
    from sooner.script.seeds import shift_seeds
    from sooner.script.session import Session

    if not _discoveries:
        if settings.seed_shift is not None:
            shift_seeds(settings.seed_shift)
        _discoveries.append(discovery := Discovery(session := Session(settings)))
        discovery.watch()
        trainers.watch(session, discovery)
        session.meter.own_before += time.perf_counter() - began
    return _discoveries[0]


def _end(settings: Settings) -> None:
    if settings.first_process != os.getpid() or not settings.folder:
        return
    if not os.path.isdir(settings.folder):
        record = settings.new_record()
        record.status = status_at_exit()
        if record.status != "failed":
            say(f"sooner: {NO_TRAINING}, so nothing was boosted.")
        if settings.json_path is not None and os.path.isfile(settings.json_path):
            from sooner.records.store import write_privately

            write_privately(Path(settings.json_path), record.as_json())
    shutil.rmtree(settings.folder, ignore_errors=True)
