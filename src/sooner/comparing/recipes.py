"""Recipes: keyword arguments of `sooner.boost`, checked early and written as configs."""

import inspect
import json
from collections.abc import Mapping
from typing import Any

from sooner._boost import boost
from sooner.config.files import read_config
from sooner.errors import ConfigError, ConfigTypeError, suggest
from sooner.methods import REGISTRY
from sooner.selection import select

Recipe = dict[str, Any]

PLAIN, EQUAL_TIME = "plain", "equal time"
PLAIN_RECIPE: Recipe = {"level": "O0"}
DEFAULT_RECIPES: dict[str, Recipe] = {level: {"level": level} for level in ("safe", "fast")}
# Earlier releases compared it unasked, so a folder that holds its runs goes on with it.
O1_RECIPE: Recipe = {"level": "O1"}
_SET_BY_COMPARE = ("model", "optimizer", "total_steps", "total_seconds", "seed", "epochs", "loader")


def checked_recipes(recipes: Any) -> dict[str, Recipe]:
    """With config files read, so that a later change to one cannot mix into the runs."""
    if not isinstance(recipes, Mapping) or not recipes:
        raise ConfigTypeError(
            f'recipes maps names to arguments of boost, as {{"mine": {{"level": "fast"}}}}, got '
            f"{recipes!r:.80}."
        )
    known = [name for name in inspect.signature(boost).parameters if name not in _SET_BY_COMPARE]
    checked = {}
    for name, recipe in recipes.items():
        if not isinstance(name, str) or not name.strip() or name in (PLAIN, EQUAL_TIME):
            raise ConfigError(f"A recipe cannot be named {name!r}. Give it another name.")
        if not isinstance(recipe, Mapping):
            raise ConfigTypeError(
                f"Recipe {name!r} must be a dict of boost's arguments, got {recipe!r:.80}."
            )
        if unknown := [key for key in recipe if key not in known]:
            raise ConfigError(
                f"Recipe {name!r} cannot set {unknown[0]!r}. {suggest(unknown[0], known)}"
            )
        checked[name] = dict(recipe)
        try:
            if recipe.get("config") is not None:
                checked[name]["config"] = read_config(recipe["config"])
            select(**{key: value for key, value in checked[name].items() if key != "example"})
        except (ConfigError, OSError) as error:
            raise ConfigError(f"Recipe {name!r}: {error}") from None
    return checked


def _names(skip: Any) -> list[str]:
    return [skip] if isinstance(skip, str) else list(skip)


def without(recipe: Recipe, method: str) -> Recipe:
    return {**recipe, "skip": [*_names(recipe.get("skip", ())), method]}


def as_config(recipe: Recipe, steps: int | None = None) -> dict[str, Any]:
    """What `boost(config=...)` reads back. A user's own method appears by its class alone."""
    config = dict(recipe.get("config") or {})
    section = {"level": "safe", **config.get("recipe", {})}
    section |= {
        key: recipe[key] for key in ("clip_norm", "pretrained") if recipe.get(key) is not None
    }
    if recipe.get("level", "safe") != "safe":
        section["level"] = recipe["level"]
    if skip := _names(recipe.get("skip", ())):
        section["skip"] = [*section.get("skip", ()), *skip]
    if methods := list(recipe.get("methods", ())):
        own = {
            type(m).__name__ if type(m) not in REGISTRY.values() else m.name: m.arguments
            for m in methods
        }
        section["methods"] = section.get("methods", {}) | own
    if steps is not None:
        section["total_steps"] = steps
    plain: dict[str, Any] = json.loads(json.dumps({**config, "recipe": section}, default=str))
    return plain


def fits_a_config(recipe: Recipe) -> bool:
    return all(type(method) in REGISTRY.values() for method in recipe.get("methods", ()))
