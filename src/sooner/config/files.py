"""Reads a config from a dict or from a JSON, YAML or TOML file."""

import io
import json
import os
import re
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import yaml

from sooner.errors import ConfigError, ConfigTypeError, printable, warn

ConfigSource = Mapping[str, Any] | str | os.PathLike[str] | None

MAX_BYTES = 1_000_000
MAX_DEPTH = 20
MAX_VALUES = 10_000
# What torch can hold in an int64 and in a float32.
MAX_INTEGER, MAX_FLOAT = 2**63 - 1, 3.4e38
BOOST_MODE = "`boost_mode` is sooner's level: pass it as boost(model, optimizer, 'O1'), or --level"
_COMMENT = "//"
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep; a config needs only two"
_TOO_MANY = f"it expands to more than {MAX_VALUES:,} keys and values; shorten it"
_TOO_LARGE = f"is too large; whole numbers end at {MAX_INTEGER:.1e} and others at {MAX_FLOAT:.1e}"


def read_config(source: ConfigSource) -> dict[str, Any]:
    """The config as plain dicts, without its comments. A section left empty becomes {}."""
    if source is None:
        return {}
    if not isinstance(source, Mapping | str | os.PathLike):
        raise ConfigTypeError(
            f"config must be a dict or the path of a file, got {type(source).__name__}."
        )
    try:
        values = source if isinstance(source, Mapping) else _parse_file(Path(source).expanduser())
        if not isinstance(values, Mapping):
            raise ValueError(f"it must hold sections by name, not a {type(values).__name__}")
        sections = _Cleaner().clean(values, ())
    except (ValueError, RecursionError) as error:
        what = "the config" if isinstance(source, Mapping) else f"config {os.fspath(source)!r}"
        reason = _TOO_DEEP if isinstance(error, RecursionError) else str(error)
        if "set_int_max_str_digits" in reason:  # Python's own limit, met inside a parser
            reason = f"a number {_TOO_LARGE}"
        raise ConfigError(printable(f"Cannot use {what}: {reason:.300}.")) from None
    if not sections and not isinstance(source, Mapping):
        warn(f"config {os.fspath(source)!r} holds no setting, so the defaults apply.")
    return {name: {} if section is None else section for name, section in sections.items()}


class _Cleaner:
    """Drops comments while counting, since YAML aliases can blow a small file up."""

    def __init__(self) -> None:
        self._size = self._count = 0

    def clean(self, value: Any, keys: tuple[Any, ...]) -> Any:
        self._count += 1
        self._size += len(value) if isinstance(value, str | bytes) else 0
        if self._count > MAX_VALUES:
            raise ValueError(_TOO_MANY)
        if self._size > MAX_BYTES:
            raise ValueError("it expands to more than 1 MB; shorten it")
        limit = MAX_INTEGER if isinstance(value, int) else MAX_FLOAT
        if isinstance(value, int | float) and abs(value) > limit and _COMMENT not in keys:
            raise ValueError(f"the number at {'.'.join(map(str, keys))!r:.80} {_TOO_LARGE}")
        if isinstance(value, str) and "\N{REPLACEMENT CHARACTER}" in value and _COMMENT not in keys:
            raise ValueError(f"the text {value!r:.80} is not UTF-8; save the file as UTF-8")
        if not isinstance(value, Mapping | list | tuple | set):
            return value
        if len(keys) >= MAX_DEPTH:
            raise ValueError(_TOO_DEEP)
        if not isinstance(value, Mapping):
            return [self.clean(item, (*keys, index)) for index, item in enumerate(value)]
        cleaned = {}
        for key, item in value.items():
            self.clean(key, keys)
            cleaned[key] = self.clean(item, (*keys, key))
        cleaned.pop(_COMMENT, None)
        return cleaned


def _parse_file(path: Path) -> Any:
    parse = _PARSERS.get(path.suffix.lower())
    if parse is None:
        raise ValueError(f"its name must end in one of {', '.join(_PARSERS)}")
    with path.open("rb") as file:
        raw = file.read(MAX_BYTES + 1)
    if len(raw) > MAX_BYTES:
        raise ValueError("it is larger than 1 MB; check that this is the right file")
    # An odd byte in a comment does no harm. One in a value is refused later, with its key.
    text = io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw), "replace").read()
    return parse(text) if text.strip() else {}


def _duplicate(key: object, line: int) -> ValueError:
    return ValueError(f"duplicate key {key!r:.80} on line {line}; keep one of the two")


def _syntax_error(text: str, line: int, reason: object, column: int = 1) -> ValueError:
    """Quotes the place, which shows a no-break space or a pasted fence for what it is."""
    start = max(0, column - 40)
    quoted = text.split("\n")[line - 1][start : start + 60]
    return ValueError(f"syntax error on line {line}, at {quoted!r}: {reason}")


def _parse_json(text: str) -> Any:
    try:
        values = json.loads(text)
    except json.JSONDecodeError as error:
        reason = f"{error.msg} (JSON allows no trailing comma, and comments only as a key '//')"
        raise _syntax_error(text, error.lineno, reason, error.colno) from None
    # `json` keeps the last of two equal keys and reports no positions, so look for them here.
    open_objects: list[set[str]] = []
    for token in re.finditer(r'("(?:[^"\\]|\\.)*")(\s*:)?|[{}]', text):
        if token[0] == "{":
            open_objects.append(set())
        elif token[0] == "}":
            open_objects.pop()
        elif token[2] and (key := json.loads(token[1])) != _COMMENT:
            if key in open_objects[-1]:
                raise _duplicate(key, text.count("\n", 0, token.start()) + 1)
            open_objects[-1].add(key)
    return values


class _YamlLoader(yaml.SafeLoader):
    """Checks the limits as it reads, since PyYAML needs many seconds for a megabyte."""

    _depth = _nodes = _entries = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth, self._nodes = self._depth + 1, self._nodes + 1
        if self._depth > MAX_DEPTH + 1 or self._nodes > MAX_VALUES:
            raise ValueError(_TOO_MANY if self._nodes > MAX_VALUES else _TOO_DEEP)
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if not isinstance(node, yaml.ScalarNode):
            return super().construct_object(node, deep)
        kind, line = node.tag.rpartition(":")[2], node.start_mark.line + 1
        # YAML reads 1:30 in base 60, which takes quadratic time.
        if kind in ("int", "float") and len(node.value) > 100:
            raise ValueError(f"the number on line {line} {_TOO_LARGE}")
        try:
            return super().construct_object(node, deep)
        except (AttributeError, LookupError, ValueError):
            raise ValueError(f"{node.value!r:.80} on line {line} is not a valid {kind}") from None

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != _COMMENT:
                if key.value in seen:
                    raise _duplicate(key.value, key.start_mark.line + 1)
                seen.add(key.value)
        return node

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        super().flatten_mapping(node)
        # Merge keys repeat entries, which chained merges would multiply without bound.
        node.value = list(dict.fromkeys(node.value[::-1]))[::-1]
        self._entries += len(node.value)
        if self._entries > MAX_VALUES:
            raise ValueError(_TOO_MANY)


# YAML 1.1, which PyYAML follows, reads 1e-3 and 1.5e3 as text.
_YamlLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"^[-+]?(\d+(\.\d*)?|\.\d+)[eE][-+]?\d+$"),
    list("-+.0123456789"),
)


def _parse_yaml(text: str) -> Any:
    try:
        documents = [d for d in yaml.load_all(text, _YamlLoader) if d is not None]
    except yaml.MarkedYAMLError as error:
        line = text.count("\n", 0, error.problem_mark.index if error.problem_mark else 0) + 1
        start = error.context_mark
        context = f" ({error.context} on line {start.line + 1})" if start else ""
        raise _syntax_error(text, line, f"{error.problem}{context}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise _syntax_error(text, line, error.reason) from None
    if len(documents) > 1:
        raise ValueError(
            f"it holds {len(documents)} YAML documents, and a config is one. If it is from "
            f"MindSpore's model zoo, {BOOST_MODE}"
        )
    return documents[0] if documents else {}


# Texts and comments. One that is left open matches too, so that no part is scanned twice.
_TOML_TEXT = re.compile(
    r'"""(?:[^"\\]|\\.|"(?!""))*+"{0,5}|"(?:[^"\\\n]|\\.)*+"?'
    r"|'''(?:[^']|'(?!''))*+'{0,5}|'[^'\n]*'?|#[^\n]*",
    re.DOTALL,
)


def _parse_toml(text: str) -> Any:
    # `tomllib` takes quadratic memory for a dotted key, so the limits are checked first.
    bare = _TOML_TEXT.sub("", text)
    if any(part.count(".") >= MAX_DEPTH for part in re.split(r"[=,\n]", bare)):
        raise ValueError(_TOO_DEEP)
    if sum(map(bare.count, ".=,[")) > MAX_VALUES:
        raise ValueError(_TOO_MANY)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        lines = text.rstrip("\n").split("\n")
        found = re.search(r"at line (\d+)", str(error))
        line = min(int(found[1]), len(lines)) if found else len(lines)
        reason = str(error).partition(" (at ")[0]
        if re.search("overwrite|twice|Duplicate", reason):
            raise _duplicate(lines[line - 1].partition("=")[0].strip(" \t[]"), line) from None
        raise _syntax_error(text, line, reason) from None


_PARSERS: dict[str, Callable[[str], Any]] = {
    ".json": _parse_json,
    ".yaml": _parse_yaml,
    ".yml": _parse_yaml,
    ".toml": _parse_toml,
}
