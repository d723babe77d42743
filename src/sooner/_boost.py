"""The one call."""

from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.optim import Optimizer

from sooner.config.files import ConfigSource
from sooner.config.resolve import Resolved, resolve
from sooner.engine.core import Engine
from sooner.engine.workers import announcing_errors
from sooner.errors import ConfigError, ConfigTypeError, real_number, suggest, whole_number
from sooner.levels import ELECTIVES, METHOD_NAMES, methods_for, overridden
from sooner.methods import ClipNorm, Method
from sooner.run import Run


def boost(
    model: nn.Module,
    optimizer: Optimizer,
    level: str = "safe",
    *,
    config: ConfigSource = None,
    methods: Iterable[Method] = (),
    skip: Iterable[str] = (),
    total_steps: int | None = None,
    total_seconds: float | None = None,
    pretrained: bool | None = None,
    example: Any = None,
    clip_norm: float | None = None,
    seed: int = 0,
) -> Run:
    """Speed up a training loop, in place. If the call raises, nothing has changed.

    Call it after loading pretrained weights, and before wrapping the model in DDP, copying it
    or loading a checkpoint.

    Args:
        model: The module that the loop calls.
        optimizer: Any torch optimizer over its parameters.
        level: "safe" for the same algorithm on the fastest path, "fast" to change the algorithm
            too, or MindSpore's "O0", "O1" or "O2".
        config: A dict, or the path of a JSON, YAML or TOML file.
        methods: Objects from `sooner.methods`. Each replaces the level's own of the same name.
        skip: Names of methods to leave out.
        total_steps: The number of updates that the loop will make.
        total_seconds: The time that the loop may take from this call on. See `Run.finished`.
        pretrained: Whether the weights are trained already. By default they are examined.
        example: One input of the model. Without it, the first training batch is used.
        clip_norm: The largest gradient norm of an update, after accumulation.
        seed: For the methods' own random choices. No global generator is touched.

    >>> import torch
    >>> model = nn.Linear(4, 2)
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    >>> run = boost(model, optimizer, total_steps=100)
    >>> model(torch.ones(8, 4)).sum().backward()
    >>> optimizer.step()
    >>> run.updates
    1
    """
    with announcing_errors(model):
        if total_steps is not None:
            total_steps = whole_number("total_steps", total_steps, minimum=1)
        if total_seconds is not None:
            total_seconds = real_number("total_seconds", total_seconds)
        if not isinstance(pretrained, bool | None):
            raise ConfigTypeError(f"pretrained must be True, False or None, got {pretrained!r}.")
        extra = _checked_methods(methods)
        skipped = _checked_skips(skip, extra)
        resolved = resolve(level, config)
        if clip_norm is not None:
            extra.append(ClipNorm(clip_norm))
        chosen, left_out = _choose(resolved, extra, skipped)
        engine = Engine(
            model,
            optimizer,
            chosen,
            total_steps=total_steps,
            total_seconds=total_seconds,
            pretrained=pretrained,
            example=example,
            seed=whole_number("seed", seed),
            bucket_starts=resolved.config.common.gradient_split_groups,
        )
    engine.workers.meet_at_set_up()
    return Run(engine, level, left_out)


def _choose(
    resolved: Resolved, extra: list[Method], skipped: list[str]
) -> tuple[list[Method], dict[str, str]]:
    """The run's methods, and the reasons for those that are left out."""
    chosen = {method.name: method for method in [*methods_for(resolved), *extra]}
    reasons = dict.fromkeys(skipped, "named in skip")
    if "less_bn" in skipped and all(method.name != "fn_head" for method in extra):
        reasons.setdefault("fn_head", "part of less_bn, which is named in skip")
    reasons = overridden([m for name, m in chosen.items() if name not in reasons]) | reasons
    left_out = {name: reason for name, reason in reasons.items() if chosen.pop(name, None)}
    if resolved.level == "fast":
        off = [kind.name for kind in ELECTIVES if not getattr(resolved.config, kind.name).use]
        left_out |= {name: "turned off in the config" for name in off if name not in chosen}
    return list(chosen.values()), left_out


def _checked_methods(methods: Iterable[Method]) -> list[Method]:
    given = list(methods) if isinstance(methods, Iterable) else [methods]
    for method in given:
        if not isinstance(method, Method) or not hasattr(method, "name"):
            raise ConfigTypeError(
                f"methods takes objects such as sooner.methods.Centralization(), got {method!r}."
            )
    names = [method.name for method in given]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ConfigError(f"methods holds {twice[0]!r} twice. Keep one.")
    return given


def _checked_skips(skip: Iterable[str], extra: list[Method]) -> list[str]:
    names = [skip] if isinstance(skip, str) or not isinstance(skip, Iterable) else list(skip)
    known = [*METHOD_NAMES, *(method.name for method in extra)]
    for name in names:
        if not isinstance(name, str):
            raise ConfigTypeError(f"skip takes the names of methods, got {name!r}.")
        if name not in known:
            raise ConfigError(f"Unknown method {name!r} in skip. {suggest(name, known)}")
    return names
