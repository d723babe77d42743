"""Another process that takes a core and the memory bus in bursts, as on a shared machine."""

import contextlib
import subprocess
import sys
from collections.abc import Iterator

_BURSTS = """
import random, time
block = bytearray(32 << 20)
while True:
    end = time.perf_counter() + random.uniform(0.02, 0.4)
    while time.perf_counter() < end:
        bytes(block)
    time.sleep(random.uniform(0.02, 0.4))
"""


@contextlib.contextmanager
def noisy_neighbour() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", _BURSTS]) as process:
        try:
            yield
        finally:
            process.kill()
