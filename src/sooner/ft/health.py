"""What a trainer shows its keeper, in memory that both have."""

import ctypes
import mmap


class Health(ctypes.Structure):
    _fields_ = (
        # Counted up by a thread of the trainer, and by its main thread.
        ("heartbeats", ctypes.c_uint64),
        ("progress", ctypes.c_uint64),
        ("commits", ctypes.c_uint64),
        # Whether the trainer is inside `Job.steps`, and so must make progress.
        ("is_stepping", ctypes.c_bool),
        # Whether the other ranks would wait for a new trainer.
        ("is_replaceable", ctypes.c_bool),
        ("ends_on_purpose", ctypes.c_bool),
        # Left by the keeper for the next trainer: how the last one ended, and how long that hid.
        ("cause", ctypes.c_char * 120),
        ("seconds_unnoticed", ctypes.c_double),
    )


def shared_health() -> Health:
    """Forked processes see the same one."""
    return Health.from_buffer(mmap.mmap(-1, ctypes.sizeof(Health)))
