"""The script's standard output and error: reading along, and adding sooner's own lines."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

from sooner.errors import printable

_LONGEST_LINE = 8192


def say(*lines: str) -> None:
    # The script may have closed either stream, or have none.
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stdout.flush()
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stderr.write("".join(f"{printable(line)}\n" for line in lines))
        sys.stderr.flush()


class Listener:
    """Passes on whole lines. The streams stay the same objects, so a terminal stays a terminal."""

    def __init__(self, hear: Callable[[str], None]) -> None:
        self._hear, self._undo = hear, contextlib.ExitStack()
        self._unfinished = ["", ""]
        for index, stream in enumerate((sys.stdout, sys.stderr)):
            if hasattr(stream, "__dict__") and (index == 0 or stream is not sys.stdout):
                self._undo.callback(self._listen(index, stream))

    def _listen(self, index: int, stream: Any) -> Callable[[], None]:
        write, earlier = stream.write, vars(stream).get("write")

        @functools.wraps(write)
        def relay(text: str) -> Any:
            written = write(text)
            if isinstance(text, str):
                self._take(index, text)
            return written

        def undo() -> None:
            if vars(stream).get("write") is relay:
                del vars(stream)["write"]
                vars(stream).update({"write": earlier} if earlier else {})

        vars(stream)["write"] = relay
        return undo

    def _take(self, index: int, text: str) -> None:
        text = self._unfinished[index] + text
        end = max(text.rfind("\n"), text.rfind("\r")) + 1
        self._unfinished[index] = text[end:][-_LONGEST_LINE:]
        if end:
            self._hear(text[:end])

    def close(self) -> None:
        self._undo.close()
        for index in range(len(self._unfinished)):
            self._take(index, "\n")
        self._hear = lambda text: None
