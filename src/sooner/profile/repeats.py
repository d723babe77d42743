"""Finds the blocks that a model repeats, such as the layers of a transformer."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from torch import nn

from sooner.profile.trace import Trace

_CONTAINERS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)
_LEAST_OPERATORS = 3


@dataclass(frozen=True)
class Repeats:
    # Blocks that are built alike, and the operators that one of them runs.
    blocks: tuple[nn.Module, ...]
    operators: int


def repeated_blocks(model: nn.Module, trace: Trace) -> list[Repeats]:
    """The outermost members of containers that ran in `trace`, and that have a twin."""
    own_operators = Counter(op.module for op in trace.ops)
    called = set(trace.timeline)
    members = {
        member: sum(own_operators[part] for part in member.modules())
        for container in model.modules()
        if isinstance(container, _CONTAINERS)
        for member in container.children()
        if member in called and next(member.children(), None) is not None
    }
    builds = {m: _build_of(m) for m, count in members.items() if count >= _LEAST_OPERATORS}
    counts = Counter(builds.values())
    repeated = {member for member, build in builds.items() if counts[build] > 1}
    groups = defaultdict(list)
    for block in dict.fromkeys(_outermost(model, repeated)):
        groups[builds[block]].append(block)
    return [
        Repeats(tuple(group), members[group[-1]]) for group in groups.values() if len(group) > 1
    ]


def _build_of(module: nn.Module) -> Hashable:
    return tuple(map(type, module.modules())), tuple(p.shape for p in module.parameters())


def _outermost(module: nn.Module, among: set[nn.Module]) -> Iterator[nn.Module]:
    for child in module.children():
        yield from [child] if child in among else _outermost(child, among)
