"""Shows the script's errors as they look without sooner."""

import sys
from types import FrameType, TracebackType

from sooner.records.record import Status

# Frames that only pass a call on. A wrong argument of the script's is raised in them.
_RELAYS = ("_invoke", "watched_call", "noting", "step", "relay")


def _is_in(package: str, frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(f"{package}.")


def _is_our_error(error: BaseException, innermost: FrameType) -> bool:
    is_fault = isinstance(error, Exception) and not isinstance(error, StopIteration)
    return is_fault and _is_in("sooner", innermost) and innermost.f_code.co_name not in _RELAYS


def _trim(error: BaseException | None, seen: set[int]) -> None:
    if error is None or id(error) in seen:
        return
    seen.add(id(error))
    entries, entry = [], error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    # An error that sooner itself raised keeps the frames that explain it.
    if entries and not _is_our_error(error, entries[-1].tb_frame):
        kept, is_dropped = None, False
        for entry in reversed(entries):
            frame = entry.tb_frame
            # `torch.compiler.disable` puts a frame of its own around some of ours.
            is_dropped = _is_in("sooner", frame) or (is_dropped and _is_in("torch._dynamo", frame))
            if not is_dropped:
                entry.tb_next, kept = kept, entry
        error.__traceback__ = kept
    _trim(error.__cause__, seen)
    _trim(error.__context__, seen)


def hide_our_frames() -> None:
    show = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, _: TracebackType | None) -> None:
        _trim(error, set())
        show(kind, error, error.__traceback__)

    sys.excepthook = hook


def status_after(error: BaseException | None) -> Status:
    if isinstance(error, Exception):
        return "failed"
    return "interrupted" if isinstance(error, KeyboardInterrupt) else "finished"


def status_at_exit() -> Status:
    return status_after(getattr(sys, "last_value", None))
