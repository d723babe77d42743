"""Forked processes that load ahead, and whose failure costs nothing but time.

torch's workers would not do: the death of one raises an error anywhere in the loop, and each of
their tensors holds a descriptor and a part of /dev/shm, which containers keep small.
"""

import contextlib
import gc
import io
import itertools
import multiprocessing
import os
import pickle
import queue
import signal
import socket
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from sooner._system import die_with_parent

# Yields the share of the items that falls to one worker, given its number and their count.
Source = Callable[[int, int], Iterator[Any]]
# Of each worker: one that is being made or sent, one that has arrived, and one in the queue.
ITEMS_IN_FLIGHT = 3


class Workers:
    def __init__(self, source: Source, count: int) -> None:
        started: list[_Worker] = []
        self.count = count
        self.close = weakref.finalize(self, _stop, started, os.getpid())
        started.extend(_Worker(source, number, count) for number in range(count))
        for worker in started:  # only now, since a process with threads is risky to fork
            worker.reader.start()
        self._turns = itertools.cycle(started)

    def take(self, patience: float) -> Any:
        """The next item, or None if its worker has failed or hangs."""
        with contextlib.suppress(queue.Empty):
            return next(self._turns).items.get(timeout=patience)
        return None


class _Worker:
    def __init__(self, source: Source, number: int, count: int) -> None:
        self.items: queue.Queue[Any] = queue.Queue(1)
        self.reader = threading.Thread(target=self._read, name="sooner loader", daemon=True)
        self._socket, theirs = socket.socketpair()
        for end in (self._socket, theirs):
            end.setblocking(True)  # whatever default timeout the script has set
        # The script's handlers, which may save a checkpoint, must never run in the child.
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self._process = multiprocessing.get_context("fork").Process(
                target=_work, args=(source(number, count), theirs), daemon=True
            )
            self._process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
            theirs.close()

    def _read(self) -> None:
        with contextlib.suppress(Exception), self._socket:
            while True:
                self.items.put(_receive(self._socket))
        self.items.put(None)

    def stop(self) -> None:
        self._process.kill()  # it holds nothing, and is reaped with the next one's start
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        while self.reader.is_alive() and self.reader is not threading.current_thread():
            with contextlib.suppress(queue.Empty):
                self.items.get_nowait()
            self.reader.join(0.001)


def _stop(workers: list[_Worker], owner: int) -> None:
    if os.getpid() == owner:
        for worker in workers:
            worker.stop()


def _work(items: Iterator[Any], connection: socket.socket) -> None:
    try:
        gc.freeze()  # the parent's garbage may have finalizers, or memory on a GPU
        die_with_parent()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        torch.set_num_threads(1)
        for item in items:
            _send(connection, item)
    finally:
        os._exit(0)  # after an error, the main process loads that batch and meets it itself


def _bytes_of(tensor: Tensor) -> Any:
    return tensor.view(-1).view(torch.uint8).numpy()


class _Pickler(pickle.Pickler):
    tensors: list[Tensor]

    def persistent_id(self, value: Any) -> Any:
        if type(value) is not Tensor or not value.is_contiguous() or not value.numel():
            return None
        self.tensors.append(value)
        return tuple(value.shape), value.stride(), value.dtype


def _send(connection: socket.socket, item: Any) -> None:
    """Tensors follow the pickle, straight from their own memory."""
    pickler = _Pickler(head := io.BytesIO())
    pickler.tensors = []
    pickler.dump(item)
    connection.sendall(head.tell().to_bytes(8) + head.getvalue())
    for tensor in pickler.tensors:
        connection.sendall(_bytes_of(tensor))


class _Unpickler(pickle.Unpickler):
    connection: socket.socket

    def persistent_load(self, layout: Any) -> Tensor:
        tensor = torch.empty_strided(*layout[:2], dtype=layout[2], device="cpu")
        _fill(self.connection, _bytes_of(tensor))
        return tensor


def _receive(connection: socket.socket) -> Any:
    size = int.from_bytes(_fill(connection, bytearray(8)))
    unpickler = _Unpickler(io.BytesIO(_fill(connection, bytearray(size))))
    unpickler.connection = connection
    return unpickler.load()


def _fill(connection: socket.socket, buffer: Any) -> Any:
    rest = memoryview(buffer)
    while rest:
        if not (count := connection.recv_into(rest, 0, socket.MSG_WAITALL)):
            raise EOFError
        rest = rest[count:]
    return buffer
