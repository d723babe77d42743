"""Turns a resolved config into the list of methods."""

from collections.abc import Collection

from sooner.config.resolve import Resolved
from sooner.methods import REGISTRY
from sooner.runtime.technique import Technique


def methods_for(resolved: Resolved) -> list[Technique]:
    switched_on = [name for name, is_on in resolved.switches.items() if is_on]
    found = (
        kind.from_config(
            resolved.config, in_level=resolved.level in kind.levels, switched_on=switched_on
        )
        for kind in REGISTRY.values()
    )
    return [method for method in found if method is not None]


def overridden(methods: Collection[Technique]) -> dict[str, str]:
    """The names of those of `methods` that give way to another one, with the reason."""
    names = {method.name for method in methods}
    return {
        method.name: f"{other} overrides it"
        for method in methods
        for other in names.intersection(method.gives_way_to)
    }
