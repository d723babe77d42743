"""What a run's times and scores depend on: the script's own files, and the machine."""

import contextlib
import hashlib
import platform
import sys
from pathlib import Path

import torch

from sooner._system import imported_files

# Python's own modules lie under the working directory of whoever starts from home.
_LIBRARY = Path(contextlib.__file__).parent


class Sources:
    """Each file counts as it was when first seen, since people edit a script while it runs."""

    def __init__(self) -> None:
        self._digests: dict[str, bytes] = {}

    def look(self) -> None:
        with contextlib.suppress(OSError):  # the script may have deleted its working directory
            folders = {Path(sys.argv[0] if sys.argv else "").absolute().parent, Path.cwd()}
            for file in {file for folder in folders for file in imported_files(folder)}:
                if str(file) not in self._digests and not file.is_relative_to(_LIBRARY):
                    with contextlib.suppress(OSError):
                        self._digests[str(file)] = hashlib.sha256(file.read_bytes()).digest()

    @property
    def files(self) -> list[str]:
        return sorted(self._digests)

    @property
    def digest(self) -> str:
        return hashlib.sha256(b"".join(sorted(self._digests.values()))).hexdigest()[:16]


def machine_digest() -> str:
    device = torch.cuda.get_device_name() if torch.cuda.is_initialized() else ""
    parts = (platform.node(), torch.__version__, torch.get_num_threads(), device)
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]
