"""Turns a resolved config into the list of methods."""

from collections.abc import Collection

from sooner import methods as m
from sooner.autotune.tunable import AUTO, Tunable
from sooner.config.resolve import Resolved
from sooner.config.schema import Section
from sooner.methods.fewer_steps.base import Elective

# Within a stage the probe decides in this order.
TUNABLES: tuple[type[Tunable], ...] = (
    *(m.Bfloat16, m.Attention, m.ChannelsLast, m.Float32Convolutions, m.TF32, m.CudnnAutotune),
    *(m.Allocator, m.FusedOptimizer, m.Compile),
)
ELECTIVES: tuple[type[Elective], ...] = (
    *(m.Initialisation, m.Muon, m.Resizing, m.ProgressiveFreezing, m.NormTuning),
    *(m.ShortMomentum, m.Schedule),
)
_OTHERS: tuple[type[m.Method], ...] = (
    *(m.LessBN, m.FNHead, m.Centralization, m.GradientFreezing, m.Accumulation, m.AdaSum),
    *(m.DimReduce, m.Snapshots, m.LossScaleGroups, m.ClipNorm, m.Averaging),
)
METHOD_KINDS = _OTHERS + ELECTIVES + TUNABLES
METHOD_NAMES = tuple(kind.name for kind in METHOD_KINDS)
_OVERRIDDEN_BY_DIM_REDUCE: tuple[type[m.Method], ...] = (
    *(m.LessBN, m.FNHead, m.Centralization, m.GradientFreezing, m.AdaSum, m.FusedOptimizer),
    *ELECTIVES,
)


def overridden(methods: Collection[m.Method]) -> dict[str, str]:
    """The names of those of `methods` that another one rules out, with the reason."""
    if not any(isinstance(method, m.DimReduce) for method in methods):
        return {}
    names = (method.name for method in methods if isinstance(method, _OVERRIDDEN_BY_DIM_REDUCE))
    return dict.fromkeys(names, "dim_reduce overrides it")


def methods_for(resolved: Resolved) -> list[m.Method]:
    config, switches = resolved.config, resolved.switches
    methods: list[m.Method] = []
    if switches["less_bn"]:
        methods += [m.LessBN(), m.FNHead()] if config.less_bn.fn_flag else [m.LessBN()]
    with_less_bn = switches["less_bn"] and config.less_bn.gc_flag
    if config.centralization.use and (with_less_bn or _is_given(config, "centralization")):
        methods.append(m.Centralization(config.centralization.groups))
    if switches["grad_freeze"]:
        methods.append(m.GradientFreezing(**config.grad_freeze.model_dump()))
    if switches["grad_accumulation"]:
        methods.append(m.Accumulation(config.grad_accumulation.grad_accumulation_step))
    if switches["adasum"]:
        is_given = _is_given(config.common, "device_number")
        methods.append(m.AdaSum(config.common.device_number if is_given else None))
    if switches["dim_reduce"]:
        methods.append(m.DimReduce(**config.dim_reduce.model_dump()))
    if switches["loss_scale_group"]:
        methods.append(m.LossScaleGroups(**config.loss_scale_group.model_dump()))
    if _is_given(config, "snapshots"):
        methods.append(m.Snapshots(**config.snapshots.model_dump()))
    for elective in ELECTIVES:
        if _is_given(config, elective.name):
            if (section := getattr(config, elective.name)).use:
                methods.append(elective(**section.model_dump()))
        elif resolved.level == "fast":
            methods.append(elective(use=AUTO))
    if _is_given(config, "averaging") and config.averaging.use:
        methods.append(m.Averaging(config.averaging.decay))
    methods += [
        kind(getattr(config, kind.name).use)
        for kind in TUNABLES
        if resolved.level in ("safe", "fast") or _is_given(config, kind.name)
    ]
    return methods


def share_of_usual_steps(applied: Collection[str]) -> float:
    """About how long a run with these methods must be to match a plain one."""
    if "muon" not in applied:
        return 0.9 ** len({"norm_tuning", "short_momentum"}.intersection(applied))
    # Cheaper steps also teach less.
    return 0.65 if "resizing" in applied or "progressive_freezing" in applied else 0.45


def _is_given(section: Section, key: str) -> bool:
    return key in section.model_fields_set
