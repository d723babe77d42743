"""Turns the arguments of `boost` into a list of methods, without touching a model."""

import inspect
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from sooner.config.files import ConfigSource
from sooner.config.resolve import Resolved, resolve
from sooner.errors import ConfigError, ConfigTypeError, suggest
from sooner.levels import methods_for, overridden
from sooner.methods import REGISTRY, ClipNorm
from sooner.runtime.technique import Technique


@dataclass(frozen=True)
class Selection:
    resolved: Resolved
    methods: list[Technique]
    # The reasons for the methods that take no part.
    left_out: dict[str, str]
    pretrained: bool | None


def select(
    level: str = "safe",
    config: ConfigSource = None,
    methods: Iterable[Technique] = (),
    skip: Iterable[str] = (),
    pretrained: bool | None = None,
    clip_norm: float | None = None,
) -> Selection:
    """Arguments override the config's section `recipe`, or add to it."""
    if not isinstance(pretrained, bool | None):
        raise ConfigTypeError(f"pretrained must be True, False or None, got {pretrained!r}.")
    extra = _checked_methods(methods)
    skipped = _checked_skips(skip, extra)
    resolved = resolve(level, config)
    recipe = resolved.config.recipe
    skipped += _checked_skips(recipe.skip, extra)
    extra = [*(_method_named(*entry) for entry in recipe.methods.items()), *extra]
    if (clip_norm := recipe.clip_norm if clip_norm is None else clip_norm) is not None:
        extra.append(ClipNorm(clip_norm))
    chosen, left_out = _choose(resolved, extra, skipped)
    return Selection(
        resolved, chosen, left_out, recipe.pretrained if pretrained is None else pretrained
    )


def _method_named(name: str, arguments: dict[str, Any]) -> Technique:
    kinds: dict[str, Any] = REGISTRY
    if name not in kinds:
        raise ConfigError(f"Unknown method {name!r} in recipe.methods. {suggest(name, kinds)}")
    try:
        inspect.signature(kinds[name].__init__).bind(None, **arguments)
    except TypeError as error:
        raise ConfigError(
            f"recipe.methods.{name} cannot take {arguments!r:.80}: {error}."
        ) from None
    method: Technique = kinds[name](**arguments)
    return method


def _choose(
    resolved: Resolved, extra: list[Technique], skipped: list[str]
) -> tuple[list[Technique], dict[str, str]]:
    """The run's methods, and the reasons for those that are left out."""
    chosen = {method.name: method for method in [*methods_for(resolved), *extra]}
    reasons = dict.fromkeys(skipped, "named in skip")
    for method in chosen.values():
        if method.part_of in skipped and method not in extra:
            reasons.setdefault(method.name, f"part of {method.part_of}, which is named in skip")
    reasons = overridden([m for name, m in chosen.items() if name not in reasons]) | reasons
    left_out = {name: reason for name, reason in reasons.items() if chosen.pop(name, None)}
    for name, kind in REGISTRY.items():
        if resolved.level in kind.levels and not (kind.has_switch or name in chosen):
            left_out.setdefault(name, "turned off in the config")
    return list(chosen.values()), left_out


def _checked_methods(methods: Iterable[Technique]) -> list[Technique]:
    given = list(methods) if isinstance(methods, Iterable) else [methods]
    for method in given:
        if not isinstance(method, Technique) or not hasattr(method, "name"):
            raise ConfigTypeError(
                f"methods takes objects such as sooner.methods.Centralization(), got {method!r}."
            )
    names = [method.name for method in given]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ConfigError(f"methods holds {twice[0]!r} twice. Keep one.")
    return given


def _checked_skips(skip: Iterable[str], extra: list[Technique]) -> list[str]:
    names = [skip] if isinstance(skip, str) or not isinstance(skip, Iterable) else list(skip)
    known = [*REGISTRY, *(method.name for method in extra)]
    for name in names:
        if not isinstance(name, str):
            raise ConfigTypeError(f"skip takes the names of methods, got {name!r}.")
        if name not in known:
            raise ConfigError(f"Unknown method {name!r} in skip. {suggest(name, known)}")
    return names
