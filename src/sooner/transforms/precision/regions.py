"""Finds the largest modules that can run under autocast, and where their results are cast back."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from torch import nn

from sooner.profile.code import is_torchs_own, sets_attributes
from sooner.profile.operators import SHAPE_READERS
from sooner.profile.profile import Profile
from sooner.profile.trace import ModuleCall, Op
from sooner.transforms.precision.sensitive import is_wide

# The two edges: a module's results are cast up, or down.
UP, DOWN = "float32", "16 bits"
# Outside autocast, on any device, these take 16-bit activations beside float32 parameters.
_TOLERANT = {"relu", "relu6", "leaky_relu", "gelu", "silu", "mish", "elu", "hardswish", "hardtanh"}
_TOLERANT |= {"tanh", "batch_norm", "dropout", "dropout2d", "add", "iadd", "cat", "pad"}
_TOLERANT |= {f"{kind}_pool{axes}d" for kind in ("max", "avg", "adaptive_avg") for axes in (1, 2)}
_TOLERANT |= {"view", "reshape", "flatten", "permute", "transpose", "contiguous", "getitem"}


@dataclass(frozen=True)
class Regions:
    modules: frozenset[nn.Module]
    edges: Mapping[nn.Module, str]

    def holds(self, op: Op) -> bool:
        return any(call.module in self.modules for call in op.call.stack)


def find_regions(profile: Profile, sensitive: Collection[Op], *, smallest: bool) -> Regions:
    """With `smallest`, each is one layer."""
    calls: dict[nn.Module, list[ModuleCall]] = defaultdict(list)
    for call in profile.trace.calls:
        calls[call.module].append(call)
    blocked = _blocked(profile, sensitive, calls)
    wide = [op for op, product in profile.products.items() if is_wide(op, product)]
    chosen: set[nn.Module] = set()
    for op in wide:
        around = [call.module for call in op.call.stack if call.module not in blocked]
        if smallest:
            around = [m for m in around if m in profile.fused or (m is op.module and _is_layer(m))]
        chosen.update(around[-1:])
    regions = Regions(frozenset(chosen), dict.fromkeys(chosen, UP))
    if smallest:
        return regions
    harmless = _harmless_in_16_bits(profile, regions)
    edges = {m: UP for m in chosen if not all(op in harmless for c in calls[m] for op in c.outputs)}
    for layer in {op.module for op in profile.products if op in sensitive} - chosen:
        # A float32 start would lift a residual stream to float32. BatchNorm comes next, so the
        # rounding is that of any later layer.
        outputs = [op for call in calls[layer] for op in call.outputs]
        is_normalised = all({user.name for user in op.users} == {"batch_norm"} for op in outputs)
        if outputs and is_normalised and harmless.issuperset(outputs) and _is_layer(layer):
            edges[layer] = DOWN
    return Regions(regions.modules, edges)


def _is_layer(module: nn.Module) -> bool:
    return isinstance(module, nn.MultiheadAttention) or next(module.children(), None) is None


def _blocked(
    profile: Profile, sensitive: Collection[Op], calls: Mapping[nn.Module, list[ModuleCall]]
) -> set[nn.Module]:
    """Modules with a part that needs float32, that others can see into, or that has not run."""
    trace = profile.trace
    blocked = {call.module for op in sensitive for call in op.call.stack}
    for op in (op for op in trace.ops if op.is_kept):
        blocked.update(call.module for call in op.call.stack if op not in call.outputs)
    used = set(trace.parameters)
    for module, own in calls.items():
        # DataParallel's threads would take any autocast for one in float16.
        keeps = module in trace.holders or sets_attributes(module) or _has_threads(module)
        idle = (child for child in _idle_children(module, calls) if not is_torchs_own(child))
        is_unseen = any(p not in used for child in idle for p in child.parameters())
        for call in own:
            if keeps or is_unseen:
                blocked.update(outer.module for outer in call.stack)
            elif module in profile.hooked:
                blocked.update(outer.module for outer in call.stack if outer is not call)
            if call.returns_object:
                blocked.add(module)
    return blocked


def _has_threads(module: nn.Module) -> bool:
    return isinstance(module, nn.DataParallel) and len(module.device_ids) > 1


def _idle_children(module: nn.Module, called: Collection[nn.Module]) -> list[nn.Module]:
    """Looking through containers, such as `ModuleList`, which are never called."""
    idle = []
    for child in (child for child in module.children() if child not in called):
        is_container = type(child).forward is nn.Module.forward
        idle += _idle_children(child, called) if is_container else [child]
    return idle


def _harmless_in_16_bits(profile: Profile, regions: Regions) -> set[Op]:
    """Results that reach nothing but regions, through tolerant operators, unseen by anyone."""
    exposed, harmless = profile.exposed, set[Op]()
    inside = {op for op in profile.trace.ops if regions.holds(op)}
    for op in reversed(profile.trace.ops):
        readers = op.readers - SHAPE_READERS
        keeps = any(sets_attributes(user.module) for user in op.users)
        if op.users and not (op in exposed or readers or keeps):
            passing = (user for user in op.users if user not in inside)
            if all(user.name.rstrip("_") in _TOLERANT and user in harmless for user in passing):
                harmless.add(op)
    return harmless
