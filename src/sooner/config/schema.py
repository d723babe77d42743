"""The sections of a config. Those of the methods are made from their declarations."""

import inspect
from collections.abc import Mapping
from typing import Any, Literal, TypeVar, get_args, get_type_hints

import pydantic
from pydantic import Field

from sooner.errors import ConfigError, ConfigTypeError, suggest
from sooner.methods import REGISTRY, Method
from sooner.settings import Count, Index, Indices, Names, Positive, Section

LEVELS = ("safe", "fast", "O0", "O1", "O2")
SWITCHES = tuple(name for name, kind in REGISTRY.items() if kind.has_switch)


def _section(title: str, fields: dict[str, Any], **validators: Any) -> Any:
    return pydantic.create_model(title, __base__=Section, __validators__=validators, **fields)


def section_of(kind: type[Method]) -> Any:
    """The constructor's arguments, and `use` unless a switch does that job."""
    if kind.section is not Section:
        return kind.section
    parameters = dict(inspect.signature(kind.__init__).parameters)
    use, types = parameters.pop("use", None), get_type_hints(kind.__init__, include_extras=True)
    fields = {} if kind.has_switch else {"use": (kind.use_type(), use.default if use else True)}
    for name, parameter in parameters.items():
        if name in types:
            is_required = parameter.default is parameter.empty
            fields[name] = (
                (types[name] | None, None) if is_required else (types[name], parameter.default)
            )

    def together(section: Any) -> Any:
        kind.check_section(section)
        return section

    check = pydantic.model_validator(mode="after")(together)
    return _section(kind.section_title or f"{kind.__name__}Section", fields, together=check)


class CommonSection(Section):
    device_number: Count = 8
    gradient_split_groups: Index | Indices | None = None


class RecipeSection(Section):
    """Arguments of `boost`, so that one file can hold a whole recipe."""

    level: Literal["safe", "fast", "O0", "O1", "O2"] | None = None
    skip: Names = Field(default_factory=list)
    methods: dict[str, dict[str, Any]] = Field(default_factory=dict)
    total_steps: Count | None = None
    clip_norm: Positive | None = None
    pretrained: bool | None = None


_MODE = (Literal["auto", "manual", "enable_all", "disable_all"], "auto")
_SECTIONS = {
    "recipe": RecipeSection,
    "boost": _section("BoostSection", {"mode": _MODE, **dict.fromkeys(SWITCHES, (bool, False))}),
    "common": CommonSection,
    **{name: section_of(kind) for name, kind in REGISTRY.items() if kind.section is not None},
}
# The defaults are not validated, which would build each section's validator at import.
Config = _section(
    "Config", {name: (kind, kind.model_construct()) for name, kind in _SECTIONS.items()}
)

Checked = TypeVar("Checked", bound=Section)


def validate(schema: type[Checked], values: Mapping[str, Any], prefix: str = "") -> Checked:
    """`values` as a `schema`, or an error that names the first bad key, its value and a remedy."""
    try:
        return schema.model_validate(dict(values))
    except pydantic.ValidationError as error:
        raise _explain(schema, error.errors(), prefix) from None


def _explain(schema: type[Section], problems: list[Any], prefix: str) -> ConfigError:
    first = problems[0]
    location = list(first["loc"])
    nested = _section_type(schema, location[0]) if location else None
    if nested is not None and len(location) > 1:
        section = location[0]
        inside = [{**p, "loc": p["loc"][1:]} for p in problems if p["loc"][0] == section]
        return _explain(nested, inside, f"{prefix}{section}.")
    key = location[0] if location else ""
    where = f"{prefix}{key}".rstrip(".")
    if first["type"] in ("extra_forbidden", "invalid_key"):
        return ConfigError(f"Unknown config key {where!r}. {_remedy_for_key(schema, key)}")
    if first["type"] == "value_error":
        return ConfigError(f"Config section {where!r}: {first['ctx']['error']}.")
    value = first["input"]
    if nested is not None:
        keys = ", ".join(nested.model_fields)
        return ConfigTypeError(f"Config section {where!r} must hold keys ({keys}), got {value!r}.")
    # A key with several allowed types has one problem for each.
    same_key = [problem for problem in problems if problem["loc"][0] == key]
    wanted = dict.fromkeys(p["msg"].removeprefix("Input should be ") for p in same_key)
    message = f"Config key {where!r} must be {' or '.join(wanted)}, got {value!r:.80}."
    options = [o for o in get_args(schema.model_fields[key].annotation) if isinstance(o, str)]
    if options and isinstance(value, str):
        return ConfigError(f"{message} {suggest(value, options)}")
    wrong_type = all(
        p["type"].endswith("_type") or (p["type"] == "literal_error" and not isinstance(value, str))
        for p in same_key
    )
    return (ConfigTypeError if wrong_type else ConfigError)(message)


def _section_type(schema: type[Section], key: Any) -> type[Section] | None:
    field = schema.model_fields.get(key)
    return type(field.default) if field and isinstance(field.default, Section) else None


def _remedy_for_key(schema: type[Section], key: Any) -> str:
    homes = [
        repr(name)
        for name, field in Config.model_fields.items()
        if key in type(field.default).model_fields and key != "use"
    ]
    if homes:
        return f"It belongs in section {' or '.join(homes)}."
    return suggest(key, schema.model_fields)
