"""The sections of a config. Those of the methods are made from their declarations."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, TypeVar, get_args, get_type_hints

import pydantic
from pydantic import Field

from sooner.config.files import BOOST_MODE
from sooner.errors import ConfigError, ConfigTypeError, printable, suggest
from sooner.methods import REGISTRY
from sooner.runtime.technique import Technique
from sooner.settings import AsList, Count, Index, Indices, Positive, Section

LEVELS = ("safe", "fast", "O0", "O1", "O2")
SWITCHES = tuple(name for name, kind in REGISTRY.items() if kind.has_switch)
_MOST_EXPLAINED = 10


def _section(title: str, fields: dict[str, Any], **validators: Any) -> Any:
    return pydantic.create_model(title, __base__=Section, __validators__=validators, **fields)


def section_of(kind: type[Technique]) -> Any:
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


_MethodName = Annotated[str, pydantic.StringConstraints(strip_whitespace=True, to_lower=True)]


class RecipeSection(Section):
    """Arguments of `boost`, so that one file can hold a whole recipe."""

    level: Literal["safe", "fast", "O0", "O1", "O2"] | None = None
    skip: Annotated[list[_MethodName], AsList] = Field(default_factory=list)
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
    """`values` as a `schema`, or an error that names each bad key, its value and a remedy."""
    try:
        return schema.model_validate(dict(values))
    except pydantic.ValidationError as error:
        wrong = list(_wrong_keys(schema, error.errors(), prefix))
    errors = [_explain(*entry) for entry in wrong[:_MOST_EXPLAINED]]
    lines = [str(error) for error in errors]
    if rest := [
        f"{at}{found[0]['loc'][0]!s:.40}"
        for _, found, at in wrong[_MOST_EXPLAINED:]
        if found[0]["loc"]
    ]:
        lines.append(f"These keys are wrong too: {', '.join(rest)}.")
    is_type = any(isinstance(error, ConfigTypeError) for error in errors)
    raise (ConfigTypeError if is_type else ConfigError)("\n".join(map(printable, lines)))


def _wrong_keys(
    schema: type[Section], problems: list[Any], prefix: str
) -> Iterator[tuple[type[Section], list[Any], str]]:
    """Each key's section, problems and prefix. A key of several types has a problem for each."""
    by_key: dict[tuple[Any, ...], list[Any]] = {}
    for problem in problems:
        by_key.setdefault(problem["loc"][:1], []).append(problem)
    for key, own in by_key.items():
        nested = _section_type(schema, key[0]) if key else None
        if nested is not None and len(own[0]["loc"]) > 1:
            inside = [{**problem, "loc": problem["loc"][1:]} for problem in own]
            yield from _wrong_keys(nested, inside, f"{prefix}{key[0]}.")
        else:
            yield schema, own, prefix


def _explain(schema: type[Section], same_key: list[Any], prefix: str) -> ConfigError:
    first = same_key[0]
    location = first["loc"]
    nested = _section_type(schema, location[0]) if location else None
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
    if key == "boost_mode":
        return f"MindSpore's {BOOST_MODE}."
    homes = [
        repr(name)
        for name, field in Config.model_fields.items()
        if key in type(field.default).model_fields and key != "use"
    ]
    if homes:
        return f"It belongs in section {' or '.join(homes)}."
    return suggest(key, schema.model_fields)
