"""Ends the connections of a gloo group, which has no way to abort.

A rank that waits in the user's own collective is released only when a connection ends. A closed
one lives on in a loader's forked workers, and a lost host closes none. A shutdown ends it anyway.
"""

import contextlib
import os
import socket
import stat

# A file descriptor, and the inode that tells whether it is still the same socket.
Socket = tuple[int, int]


def open_sockets() -> set[Socket]:
    found = set()
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK((status := os.fstat(descriptor)).st_mode):
                found.add((descriptor, status.st_ino))
    return found


def shut_down(sockets: set[Socket]) -> None:
    for descriptor, inode in sockets:
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            stack.callback(os.close, copy := os.dup(descriptor))
            if os.fstat(copy).st_ino == inode:
                stack.callback((connection := socket.socket(fileno=copy)).detach)
                connection.getpeername()  # raises for a listener, which gloo must close itself
                connection.shutdown(socket.SHUT_RDWR)
