"""Turns what a user types in place of `python train.py` into a command that can be started."""

import contextlib
import os
import shutil
import sys
import sysconfig
from importlib.machinery import PathFinder
from importlib.util import find_spec

from sooner.errors import ConfigError

_EXECUTABLES = (b"\x7fELF", b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe", b"MZ\x90")


def command_for(words: list[str], *, is_module: bool = False) -> list[str]:
    if not words:
        raise ConfigError("Name the script to run, as in: sooner run train.py --epochs 3")
    name, python = words[0], [sys.executable, *_python_options()]
    if is_module:
        package = name.partition(".")[0]
        if not package or not (PathFinder.find_spec(package, [os.getcwd()]) or find_spec(package)):
            raise ConfigError(f"There is no module {name!r} here or among those installed.")
        return [*python, "-m", *words]
    if name.endswith(".ipynb") and os.path.isfile(name):
        if not (find_spec("IPython") and find_spec("nbformat")):
            raise ConfigError(
                f"{name!r} is a notebook. Put %load_ext sooner in its first cell, or install "
                "ipython and nbformat to run it from here."
            )
        return [*python, "-m", "IPython", "--", *words]
    if os.path.isfile(name) and not _is_program(name):
        return [*python, *words]
    if os.path.isfile(os.path.join(name, "__main__.py")) and not _found(name):
        return [*python, *words]
    if program := _found(os.path.abspath(name) if os.path.isfile(name) else name):
        return [program, *words[1:]]
    if os.path.isfile(name):
        raise ConfigError(
            f"{name!r} is not executable. Put its interpreter, such as sh, before it."
        )
    raise ConfigError(
        f"The script {name!r} does not exist, and no program has that name; give the path of your "
        "training script."
    )


def _found(name: str) -> str | None:
    """Also in sooner's own environment, which need not be activated."""
    return shutil.which(name) or shutil.which(name, path=sysconfig.get_path("scripts"))


def _first_line(path: str) -> bytes:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.readline(300)
    return b""


def _is_program(path: str) -> bool:
    if path.endswith(".py"):
        return False
    line = _first_line(path)
    is_other_script = line.startswith(b"#!") and b"python" not in line
    return is_other_script or path.endswith(".sh") or line.startswith(_EXECUTABLES)


def is_python(program: str) -> bool:
    line = _first_line(program)
    if line.startswith(b"#!"):
        return b"python" in line
    return program == sys.executable or os.path.basename(program).startswith("python")


def _python_options() -> list[str]:
    """Those of `python -u -m sooner`, which is how torchrun starts it."""
    before = sys.orig_argv[1 : -len(sys.argv)]
    if before[-1:] != ["-m"]:
        return []
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise ConfigError("sooner run cannot reach a script under -E, -I or -S. Leave that out.")
    return before[:-1]
