"""Every difference between the supported releases of torch, from 2.8 on.

Private names that appear here are those of old releases, which cannot change any more.
"""

import contextlib
import platform
import types
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F


def torch_is_at_least(release: str) -> bool:
    """Builds before a release, such as the "2.9.0a0" of NVIDIA's images, do not count as it."""
    return bool(torch.__version__ >= release)


def is_exporting() -> bool:
    """Up to 2.11, Dynamo takes `torch.compiler.is_exporting()` for True when it only compiles."""
    if _EXPORTING_IS_RELIABLE:
        return torch.compiler.is_exporting()
    return torch.compiler._is_exporting_flag


_EXPORTING_IS_RELIABLE = torch_is_at_least("2.13")


def _without_dispatch(function: Any) -> Callable[..., Any]:
    # With a `__name__`, Dynamo would read the globals of the real module.
    names = {name: value for name, value in function.__globals__.items() if name != "__name__"}
    names["has_torch_function"] = lambda operands: False
    return types.FunctionType(function.__code__, names, None, function.__defaults__)


# The body of `F.multi_head_attention_forward`, whose products a `TorchFunctionMode` can then see.
# It works on every release, unlike `torch.overrides.redispatch_function`, which 2.11 lacks.
open_multi_head_attention = _without_dispatch(F.multi_head_attention_forward)


def cpu_has_bfloat16() -> bool:
    """On Arm, an old torch cannot tell. Ask oneDNN too, which can."""
    if hasattr(torch.cpu, "get_capabilities"):
        features = torch.cpu.get_capabilities()
        return any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    is_arm = platform.machine() in ("aarch64", "arm64")
    return is_arm or torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def cpu_name() -> str:
    features = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    return str(features.get("cpu_name") or platform.processor() or platform.machine())


def cuda_matmul_precision() -> str:
    """One of "tf32", "ieee" and "none". 2.8 cannot tell a chosen "ieee" from "none"."""
    matmul = torch.backends.cuda.matmul
    if hasattr(matmul, "fp32_precision"):
        return str(matmul.fp32_precision)
    return "tf32" if matmul.allow_tf32 else "none"


@contextlib.contextmanager
def tf32_matmuls() -> Iterator[None]:
    matmul, before = torch.backends.cuda.matmul, cuda_matmul_precision()
    # The older flag sets both; with the newer alone, code that reads the older one raises.
    matmul.allow_tf32 = True
    try:
        yield
    finally:
        matmul.allow_tf32 = before == "tf32"
        if hasattr(matmul, "fp32_precision"):
            matmul.fp32_precision = before


def set_group_timeout(group: Any, timeout: timedelta) -> None:
    if hasattr(group, "set_timeout"):
        group.set_timeout(timeout)
    else:
        dist.distributed_c10d._set_pg_timeout(timeout, group)
