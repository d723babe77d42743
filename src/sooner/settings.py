"""Types for the settings of methods. A constructor's annotations become its config section."""

import contextlib
import numbers
import os
from collections.abc import Callable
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

    @pydantic.field_validator("*", mode="wrap")
    @classmethod
    def _as_meant(cls, value: Any, check: Callable[[Any], Any]) -> Any:
        """Text that is wrong as it stands may be right in another case, or as a number."""
        try:
            return check(value)
        except pydantic.ValidationError:
            for reading in _readings(value):
                with contextlib.suppress(pydantic.ValidationError):
                    return check(reading)
            raise


def _readings(value: Any) -> list[Any]:
    if isinstance(value, str):
        return [value.strip().lower(), value.strip().upper(), _literal(value)]
    return [list(map(_literal, value))] if isinstance(value, list | tuple) else []


def _literal(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    # Longer numbers would get past the limits that are checked as a file is read.
    for kind, limit in ((int, 2**63 - 1), (float, 3.4e38)):
        with contextlib.suppress(ValueError):
            number = kind(value)
            return number if abs(number) <= limit else value
    return {"true": True, "false": False}.get(value.strip().lower(), value)
