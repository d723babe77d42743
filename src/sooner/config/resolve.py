"""Turns a level and a config into switches and settings."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from sooner.config.files import ConfigSource, read_config
from sooner.config.schema import LEVELS, SWITCHES, Config, validate
from sooner.errors import ConfigError, ConfigTypeError, suggest, warn
from sooner.methods import REGISTRY


@dataclass(frozen=True)
class Resolved:
    level: str
    switches: dict[str, bool]
    # Sections whose switch is off hold their defaults here.
    config: Any


def resolve(level: Any, source: ConfigSource, levels: Iterable[str] = LEVELS) -> Resolved:
    levels = list(levels)
    if not isinstance(level, str):
        raise ConfigTypeError(f"level must be a string, got {level!r}. {suggest(level, levels)}")
    if level not in levels:
        raise ConfigError(f"Unknown level {level!r}. {suggest(level, levels)}")
    values = read_config(source)
    config = validate(Config, values)
    # "safe" is the default, so it cannot be told from no level at all.
    if level != "safe" and config.recipe.level not in (None, "safe", level):
        raise ConfigError(
            f"The config's recipe is for level {config.recipe.level!r}, but {level!r} was passed. "
            "Leave one of them out."
        )
    level = config.recipe.level or level if level == "safe" else level
    switches = _switches(level, config)
    for name in SWITCHES:
        if not switches[name] and values.pop(name, None):
            warn(
                f"config section {name!r} is ignored, because its switch is off. Turn it on "
                f'with "boost": {{"mode": "manual", "{name}": true}}.'
            )
    if "device_number" in values.get("adasum", {}):
        values["common"] = {**values.get("common", {}), **values["adasum"]}
    return Resolved(level, switches, validate(Config, values))


def _switches(level: str, config: Any) -> dict[str, bool]:
    mode = config.boost.mode
    listed: dict[str, bool] = config.boost.model_dump(exclude_unset=True, exclude={"mode"})
    if mode in ("enable_all", "disable_all"):
        switches = dict.fromkeys(SWITCHES, mode == "enable_all")
    else:
        switches = {name: level in REGISTRY[name].levels for name in SWITCHES}
    if mode == "manual":
        return switches | listed
    if listed:
        warn(
            f"mode {mode!r} ignores the listed switches ({', '.join(listed)}). "
            'Set "mode": "manual" to apply them.'
        )
    return switches
