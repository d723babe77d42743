"""Types for the settings of methods. A constructor's annotations become its config section."""

import numbers
import os
from typing import Annotated, Any, Literal

import pydantic
from pydantic import BeforeValidator, Field


def _as_int(value: Any) -> Any:
    whole = isinstance(value, numbers.Integral) or (isinstance(value, float) and value.is_integer())
    return int(value) if whole and not isinstance(value, bool) else value


def _as_list(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


def _as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


AsList = BeforeValidator(_as_list)
Int = Annotated[int, BeforeValidator(_as_int)]
Count = Annotated[Int, Field(ge=1)]
Index = Annotated[Int, Field(ge=0)]
Indices = Annotated[list[Index], AsList]
Names = Annotated[list[str], AsList]
Positive = Annotated[float, Field(gt=0)]
NotNegative = Annotated[float, Field(ge=0)]
# Shares: with both ends, with neither, without 0, and without 1.
Share = Annotated[float, Field(ge=0, le=1)]
Part = Annotated[float, Field(gt=0, lt=1)]
PositiveShare = Annotated[float, Field(gt=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Auto = Literal["auto"]


class _AsPath:
    """A config holds a path as text."""

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        return handler.generate_schema(Annotated[str, BeforeValidator(_as_text)])


Path = Annotated[str | os.PathLike[str], _AsPath()]


class Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(
        strict=True, extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True
    )
