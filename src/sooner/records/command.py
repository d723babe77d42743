"""A command as a record may hold it: its script, its numbers and the names of its options."""

import hmac
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

SCRIPT_SUFFIXES = (".py", ".ipynb", ".sh")
# A file of these kinds on the command line is an input. Any other may be the script's own output.
SOURCE_SUFFIXES = (*SCRIPT_SUFFIXES, ".yaml", ".yml", ".toml")
_NUMBER = re.compile(r"[-+]?(\d{1,9}(\.\d{0,9})?|\.\d{1,9})(e[-+]?\d{1,2})?", re.ASCII | re.I)
_NAME = r"[a-z][a-z_.-]{0,39}\d{0,2}"
_OPTION = re.compile(rf"--{_NAME}(?:[_.-][a-z_.-]{{1,20}})?|-[A-Za-z]", re.ASCII)
# As Hydra and Ultralytics take them.
_SETTING = re.compile(rf"\+{{0,2}}{_NAME}", re.ASCII)
_SECRET = re.compile(r"^-p$|key|token(?!s|iz)|secret|pass|pwd|auth|cred|(?<![a-z])(pin|otp)$")


@dataclass(frozen=True)
class Command:
    # A file's absolute path, or a module or program with the folder in which it ran.
    script: str
    arguments: list[str]


def hashed(key: bytes, text: str) -> str:
    return f"#{hmac.digest(key, text.encode(errors='backslashreplace'), 'sha256').hex()[:12]}"


def script_named(name: str) -> str:
    """What the history files a script, a module or a program under."""
    if name.endswith(SCRIPT_SUFFIXES) or os.sep in name or os.path.isfile(name):
        return os.path.realpath(name)
    return os.path.join(os.getcwd(), name)


def describe(words: Sequence[str], key: bytes) -> Command:
    """`python train.py`, `train.py` and `accelerate launch train.py` are runs of one script."""
    words = list(words)
    if os.path.basename(words[0]).startswith("python") and len(words) > 1:
        rest = words[2:] if words[1] == "-u" else words[1:]
        rest = rest[1:] if rest[:1] == ["-m"] else rest
        words = rest if rest and not rest[0].startswith("-") else words
    is_script = (word.endswith(SCRIPT_SUFFIXES) and os.path.isfile(word) for word in words)
    place = next((index for index, found in enumerate(is_script) if found), 0)
    script = script_named(words.pop(place))
    kept = [_kept(word, before, key) for before, word in zip(["", *words], words, strict=False)]
    return Command(script, kept)


def _kept(word: str, before: str, key: bytes) -> str:
    if before.startswith("-") and "=" not in before and _SECRET.search(before.lower()):
        return hashed(key, word)
    if _OPTION.fullmatch(word):
        return word
    name, _, value = word.partition("=")
    if value.strip("=") and (_OPTION.fullmatch(name) or _SETTING.fullmatch(name)):
        return f"{name}={hashed(key, value) if _SECRET.search(name) else _value(value, key)}"
    return _value(word, key)


def _value(word: str, key: bytes) -> str:
    if _NUMBER.fullmatch(word):
        return word
    # So that a run with an edited config counts as one with other arguments.
    if word.endswith(SOURCE_SUFFIXES) and os.path.isfile(word) and os.access(word, os.R_OK):
        word += Path(word).read_text("utf-8", "backslashreplace")
    return hashed(key, word)


def named_values(arguments: Sequence[str]) -> list[tuple[str, str]]:
    """`--epochs 3` and `epochs=3` as a prefix and a value each. A flag has no value."""
    pairs: list[tuple[str, str]] = []
    for word in arguments:
        name, equals, value = word.partition("=")
        if equals or _OPTION.fullmatch(word):
            pairs.append((name + (equals or " "), value))
        elif pairs and not pairs[-1][1]:
            pairs[-1] = (pairs[-1][0], word)
        else:
            pairs.append(("", word))
    return pairs


def without_seeds(pairs: Sequence[tuple[str, str]]) -> list[tuple[str, str]]:
    return sorted(pair for pair in pairs if "seed" not in pair[0].lower())
