"""Types of command-line values. Each is checked before any work is done."""

import argparse
import os
import re
from pathlib import Path

LEVELS = ("safe", "fast", "O0", "O1", "O2")
_PLOT_SUFFIXES = (".png", ".svg", ".pdf", ".jpg", ".jpeg")
_UNITS = {"h": 3600, "m": 60, "min": 60, "s": 1}
_PART = r"(\d+(?:\.\d+)?)\s*(h|min|m|s)\s*"


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number above zero, got {text!r}")
    return int(text)


def seconds(text: str) -> float:
    parts = re.findall(_PART, text.lower()) if re.fullmatch(f"(?:{_PART})+", text.lower()) else []
    if not (total := sum(float(number) * _UNITS[unit] for number, unit in parts)):
        raise argparse.ArgumentTypeError(f"must be a time such as 90s, 20m or 1h30m, got {text!r}")
    return total


def plot_path(text: str) -> Path:
    path = Path(text).expanduser()
    if path.suffix.lower() not in _PLOT_SUFFIXES or path.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} must be a file: {', '.join(_PLOT_SUFFIXES)}")
    return _in_writable_folder(path)


def json_path(text: str) -> Path:
    path = Path(os.path.realpath(Path(text).expanduser()))
    if path.exists() and not (path.is_file() and path.suffix.lower() == ".json"):
        raise argparse.ArgumentTypeError(f"{text!r} would be overwritten; name a .json file")
    return _in_writable_folder(path)


def _in_writable_folder(path: Path) -> Path:
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise argparse.ArgumentTypeError(f"{str(path.parent)!r} is not a folder one can write to")
    return path
