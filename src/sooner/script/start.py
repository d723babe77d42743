"""The first thing that happens in a script's process. It does not import torch."""

import atexit
import functools
import os
import shutil
import sys
from types import ModuleType

from sooner.script.imports import after_import
from sooner.script.settings import NO_TRAINING, Settings
from sooner.script.tracebacks import has_crashed, hide_our_frames


def start() -> None:
    if (settings := Settings.of_this_process()) is None:
        return
    hide_our_frames()
    after_import("torch", functools.partial(_watch, settings))
    atexit.register(_end, settings)


def _watch(settings: Settings, torch: ModuleType) -> None:
    from sooner.script import trainers
    from sooner.script.discovery import Discovery
    from sooner.script.seeds import shift_seeds
    from sooner.script.session import Session

    if settings.seed_shift is not None:
        shift_seeds(settings.seed_shift)
    session = Session(settings)
    discovery = Discovery(session)
    discovery.watch()
    trainers.watch(session, discovery)


def _end(settings: Settings) -> None:
    if settings.first_process != os.getpid():
        return
    if not os.path.isdir(settings.folder) and not has_crashed():
        print(f"sooner: {NO_TRAINING}, so nothing was boosted.", file=sys.stderr)
    shutil.rmtree(settings.folder, ignore_errors=True)
