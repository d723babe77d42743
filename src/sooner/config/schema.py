"""The sections of a config, with their keys, types and defaults."""

import numbers
import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeVar, get_args

import pydantic
from pydantic import BeforeValidator, Field

from sooner.errors import ConfigError, ConfigTypeError, suggest


def _as_int(value: Any) -> Any:
    whole = isinstance(value, numbers.Integral) or (isinstance(value, float) and value.is_integer())
    return int(value) if whole and not isinstance(value, bool) else value


def _as_list(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


def _as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


Int = Annotated[int, BeforeValidator(_as_int)]
Count = Annotated[Int, Field(ge=1)]
Index = Annotated[Int, Field(ge=0)]
Indices = Annotated[list[Index], BeforeValidator(_as_list)]
Share = Annotated[float, Field(ge=0, le=1)]
Part = Annotated[float, Field(gt=0, lt=1)]
Path = Annotated[str, BeforeValidator(_as_text)]
Auto = Literal["auto"]


class Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(
        strict=True, extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True
    )


class BoostSection(Section):
    mode: Literal["auto", "manual", "enable_all", "disable_all"] = "auto"
    less_bn: bool = False
    grad_freeze: bool = False
    adasum: bool = False
    grad_accumulation: bool = False
    dim_reduce: bool = False
    loss_scale_group: bool = False


SWITCHES = tuple(name for name in BoostSection.model_fields if name != "mode")


class CommonSection(Section):
    device_number: Count = 8
    gradient_split_groups: Index | Indices | None = None


class LessBNSection(Section):
    fn_flag: bool = True
    gc_flag: bool = True


class FreezeSection(Section):
    param_groups: Count = 10
    freeze_type: Annotated[Int, Field(ge=0, le=1)] = 1
    freeze_p: Share = 0.7
    total_steps: Count = 65536
    optimizer_state: Literal["shared", "per_depth"] = "shared"

    @pydantic.model_validator(mode="after")
    def _cycle_must_end(self) -> Self:
        if self.freeze_type == 0 and self.freeze_p == 1:
            raise ValueError("freeze_p = 1 makes the cycle of freeze_type 0 endless; lower it")
        return self


class AdaSumSection(Section):
    device_number: Count = 8


class AccumulationSection(Section):
    grad_accumulation_step: Int = 1


class DimReduceSection(Section):
    rho: Share = 0.55
    gamma: Share = 0.9
    alpha: Annotated[float, Field(ge=0)] = 0.001
    sigma: Share = 0.4
    n_components: Count = 32
    pca_mat_path: Path | None = None
    weight_load_dir: Path | None = None
    timeout: Count = 1800


class SnapshotsSection(Section):
    dir: Path | None = None
    every: Count | None = None


Scale = Annotated[float, Field(gt=0)]


class LossScaleSection(Section):
    groups: Count | Annotated[list[str], Field(min_length=1), BeforeValidator(_as_list)] | None = (
        None
    )
    initial_scale: (
        Scale | Annotated[list[Scale], Field(min_length=1), BeforeValidator(_as_list)]
    ) = 2.0**14


class CentralizationSection(Section):
    use: bool = True
    groups: Indices | None = None


class SwitchSection(Section):
    use: bool | Auto = "auto"


class AttentionSection(Section):
    use: Literal["auto", "default", "float32", "matmul", "flash", "efficient", "cudnn"] = "auto"


class ConvolutionSection(Section):
    use: Auto | Annotated[list[str], BeforeValidator(_as_list)] = "auto"


class OptimizerSection(Section):
    use: Literal["auto", "default", "foreach", "fused"] = "auto"


class ElectiveSection(Section):
    use: bool | Auto = True


class MuonSection(ElectiveSection):
    rate: Annotated[float, Field(gt=0)] | None = None
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.8


class ResizingSection(ElectiveSection):
    smallest: Part = 0.5
    until: Annotated[float, Field(gt=0, le=1)] = 0.75


class ProgressiveFreezingSection(ElectiveSection):
    start: Part = 0.55
    depth: Part = 0.75


class NormTuningSection(ElectiveSection):
    factor: Annotated[float, Field(ge=1)] = 20.0
    depth: Annotated[float, Field(ge=0, lt=1)] = 0.6


class ScheduleSection(ElectiveSection):
    warm_up: Share = 0.05
    decay: Annotated[float, Field(gt=0, le=1)] = 0.7


class AveragingSection(Section):
    use: bool = True
    decay: Part | None = None


class RecipeSection(Section):
    """Arguments of `boost`, so that one file can hold a whole recipe."""

    level: Literal["safe", "fast", "O0", "O1", "O2"] | None = None
    skip: Annotated[list[str], BeforeValidator(_as_list)] = Field(default_factory=list)
    methods: dict[str, dict[str, Any]] = Field(default_factory=dict)
    total_steps: Count | None = None
    clip_norm: Scale | None = None
    pretrained: bool | None = None


class Config(Section):
    recipe: RecipeSection = RecipeSection()
    boost: BoostSection = BoostSection()
    common: CommonSection = CommonSection()
    less_bn: LessBNSection = LessBNSection()
    grad_freeze: FreezeSection = FreezeSection()
    adasum: AdaSumSection = AdaSumSection()
    grad_accumulation: AccumulationSection = AccumulationSection()
    dim_reduce: DimReduceSection = DimReduceSection()
    loss_scale_group: LossScaleSection = LossScaleSection()
    snapshots: SnapshotsSection = SnapshotsSection()
    centralization: CentralizationSection = CentralizationSection()
    bfloat16: SwitchSection = SwitchSection()
    channels_last: SwitchSection = SwitchSection()
    tf32: SwitchSection = SwitchSection()
    cudnn_autotune: SwitchSection = SwitchSection()
    float32_convolutions: ConvolutionSection = ConvolutionSection()
    attention: AttentionSection = AttentionSection()
    allocator: SwitchSection = SwitchSection()
    compile: SwitchSection = SwitchSection()
    fused_optimizer: OptimizerSection = OptimizerSection()
    initialisation: ElectiveSection = ElectiveSection()
    muon: MuonSection = MuonSection()
    resizing: ResizingSection = ResizingSection()
    progressive_freezing: ProgressiveFreezingSection = ProgressiveFreezingSection()
    norm_tuning: NormTuningSection = NormTuningSection()
    short_momentum: ElectiveSection = ElectiveSection()
    schedule: ScheduleSection = ScheduleSection()
    averaging: AveragingSection = AveragingSection()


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
