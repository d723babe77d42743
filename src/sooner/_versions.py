"""Every difference between the supported releases of torch, from 2.8 on.

It uses private names only where releases differ in them.
"""

import contextlib
import functools
import platform
import re
import types
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils import checkpoint


def torch_is_at_least(release: str) -> bool:
    """Builds before a release, such as the "2.9.0a0" of NVIDIA's images, do not count as it."""
    return bool(torch.__version__ >= release)


def is_exporting() -> bool:
    """Up to 2.11, Dynamo takes `torch.compiler.is_exporting()` for True when it only compiles."""
    if _EXPORTING_IS_RELIABLE:
        return torch.compiler.is_exporting()
    return torch.compiler._is_exporting_flag


_EXPORTING_IS_RELIABLE = torch_is_at_least("2.13")


def checkpoint_generator() -> tuple[str, Callable[..., Any]]:
    """The name of what `checkpoint` calls, and a function that finds `context_fn` in that call."""
    name = "_checkpoint_without_reentrant_generator"
    if hasattr(checkpoint, f"{name}_impl"):  # from 2.14 on
        return f"{name}_impl", lambda args, kwargs: kwargs["context_fn"]
    return name, lambda args, kwargs: args[2]


def alike_for_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """Before 2.11, a stored bound method is guarded by identity, so each block compiles anew."""
    if isinstance(function, types.MethodType) and not torch_is_at_least("2.11"):
        return functools.partial(function.__func__, function.__self__)
    return function


def guard_requires_grad() -> None:
    """Up to 2.11, compiled code keeps each parameter's `requires_grad` of its first call.

    The setting stays on for the process, since the loop's own `torch.compile` may come at any time.
    """
    if not torch_is_at_least("2.13"):
        from torch._dynamo import config

        config.skip_tensor_guards_with_matching_dict_tags = False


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
    name = features.get("cpu_name") or _linux_cpu_name()
    return str(name or platform.processor() or platform.machine())


@functools.cache
def _linux_cpu_name() -> str | None:
    """There, `platform.processor()` gives only the architecture."""
    with contextlib.suppress(OSError):
        names = re.findall(r"(?m)^model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
        return next(iter(names), None)
    return None


def cuda_matmul_precision() -> str:
    """One of "tf32", "ieee" and "none". 2.8 cannot tell a chosen "ieee" from "none"."""
    matmul = torch.backends.cuda.matmul
    if hasattr(matmul, "fp32_precision"):
        return str(matmul.fp32_precision)
    return "tf32" if matmul.allow_tf32 else "none"


@contextlib.contextmanager
def tf32_matmuls() -> Iterator[None]:
    matmul, before = torch.backends.cuda.matmul, cuda_matmul_precision()
    if before == "ieee":  # the user has chosen since the plan was made
        yield
        return
    # The older flag sets both; with the newer alone, code that reads the older one raises.
    matmul.allow_tf32 = True
    try:
        yield
    finally:
        if cuda_matmul_precision() == "tf32":  # or else the user has chosen since
            matmul.allow_tf32 = before == "tf32"
            if hasattr(matmul, "fp32_precision"):
                matmul.fp32_precision = before


def _matmul_backends() -> list[Any]:
    """Those with a precision of their own, which came in 2.9."""
    backends = (getattr(torch.backends.mkldnn, "matmul", None), torch.backends.cuda.matmul)
    return [backend for backend in backends if hasattr(backend, "fp32_precision")]


def cpu_matmul_is_default() -> bool:
    if backends := _matmul_backends():
        return all(backend.fp32_precision == "none" for backend in backends)
    return torch.get_float32_matmul_precision() == "highest"


@contextlib.contextmanager
def onednn_matmuls(is_on: bool = True) -> Iterator[None]:
    """Through the older setting: with the newer alone, code that reads the older one raises."""
    before = [(backend, backend.fp32_precision) for backend in _matmul_backends()]
    if is_on and not cpu_matmul_is_default():  # the user has chosen since
        yield
        return
    older, ours = torch.get_float32_matmul_precision(), "medium" if is_on else "highest"
    torch.set_float32_matmul_precision(ours)
    during = [backend.fp32_precision for backend, _ in before]
    try:
        yield
    finally:
        is_same = during == [backend.fp32_precision for backend, _ in before]
        if is_same and torch.get_float32_matmul_precision() == ours:
            torch.set_float32_matmul_precision(older)
            for backend, precision in before:
                backend.fp32_precision = precision


def set_group_timeout(group: Any, timeout: timedelta) -> None:
    if hasattr(group, "set_timeout"):
        group.set_timeout(timeout)
    else:
        dist.distributed_c10d._set_pg_timeout(timeout, group)


def give_state(optimizer: torch.optim.Optimizer, parameters: list[Any]) -> None:
    """For parameters that join late. Up to 2.11, Adagrad creates state in its constructor only."""
    if parameters and isinstance(optimizer, torch.optim.Adagrad):
        start = optimizer.defaults["initial_accumulator_value"]
        optimizer.state.update(
            torch.optim.Adagrad(parameters, initial_accumulator_value=start).state
        )


def fsdp_parameter_groups(state: Any) -> list[Any]:
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [state._fsdp_param_group] if state._fsdp_param_group else []


def abandon_fsdp_pass(root: Any) -> None:
    """Makes the root module ready for a new pass. Up to 2.11 it has no method for that."""
    if hasattr(root, "reset_iter_state"):
        root.reset_iter_state()
        return
    state = root._get_fsdp_state()
    state._device_handle.synchronize()  # no kernel may still use what is dropped here
    state._comm_ctx.all_gather_state = state._comm_ctx.reduce_scatter_state = None
    state._comm_ctx.post_forward_order.clear()
    state._state_ctx.iter_forward_root = None
    state._state_ctx.post_backward_final_callback_queued = False
    idle = type(state._training_state).IDLE
    for member in state._state_ctx.all_states:
        member._modules_to_run_forward.clear()
        member._training_state = idle
        for group in fsdp_parameter_groups(member):
            group._all_gather_result = group._all_reduce_state = group._partial_reduce_output = None
            group._post_reduce_event = group._reshard_after_forward_event = None
            group._post_forward_indices.clear()
            group._training_state = idle
            group._to_sharded()


def root_mesh(mesh: Any) -> Any:
    if hasattr(mesh, "_get_root_mesh"):
        return mesh._get_root_mesh()
    return dist.device_mesh._mesh_resources.get_root_mesh(mesh)


def groups_held_by(mesh: Any) -> dict[str, Any]:
    """A root mesh's own table of its process groups. In 2.8 it only knows their names."""
    held: dict[str, Any] = getattr(mesh, "_pg_registry", {})
    return held
