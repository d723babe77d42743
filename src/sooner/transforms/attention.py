"""Picks the kernel behind `scaled_dot_product_attention`."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from sooner._versions import open_multi_head_attention
from sooner.autotune.method import Autotuned, Conditions
from sooner.functional import matmul_attention
from sooner.profile.trace import Trace
from sooner.runtime.dry_run import DryRun

_CUDA_BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}


def _attend(
    kernel: str,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    if kernel in _CUDA_BACKENDS or query.is_nested:
        # The others remain as a fallback, for shapes and masks that the first one rejects.
        order = [_CUDA_BACKENDS.get(kernel, SDPBackend.FLASH_ATTENTION), *_CUDA_BACKENDS.values()]
        with sdpa_kernel([*dict.fromkeys(order), SDPBackend.MATH], set_priority=True):
            return F.scaled_dot_product_attention(query, key, value, attn_mask, *args, **kwargs)
    device_type = query.device.type
    casting = torch.is_autocast_enabled(device_type) and query.dtype != torch.float64
    dtype = torch.get_autocast_dtype(device_type) if casting else query.dtype
    function: Callable[..., Tensor] = matmul_attention
    inner_dtype = dtype
    if kernel == "float32":
        function = F.scaled_dot_product_attention
        inner_dtype = torch.promote_types(dtype, torch.float32)
        if attn_mask is not None and attn_mask.is_floating_point():
            attn_mask = attn_mask.to(inner_dtype)
    query, key, value = (tensor.to(inner_dtype) for tensor in (query, key, value))
    with torch.autocast(device_type, enabled=False):
        return function(query, key, value, attn_mask, *args, **kwargs).to(dtype)


class _Kernel(TorchFunctionMode):
    def __init__(self, kernel: str) -> None:
        super().__init__()
        self.kernel = kernel

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            # Masks such as `causal_lower_right` are tensor subclasses that pick their own kernel.
            if all(kind in (Tensor, torch.nn.Parameter) for kind in types):
                return _attend(self.kernel, *args, **kwargs)
        elif func is F.multi_head_attention_forward:
            with self:  # its own call of the kernel would be out of this mode's sight
                return open_multi_head_attention(*args, **kwargs)
        return func(*args, **kwargs)


class Attention(Autotuned):
    """On a CPU, torch's fused kernel can be the slowest part of a bfloat16 step.

    "float32" runs that kernel in float32 and "matmul" uses plain matrix products. "flash",
    "efficient" and "cudnn" put one of torch's CUDA kernels first.
    """

    name = "attention"
    choices = ("default", "matmul", "float32", *_CUDA_BACKENDS)
    acts_without_gradients = True

    def obstacle(self, dry_run: DryRun, trace: Trace) -> str | None:
        self._callers = trace.callers(lambda op: op.name == "scaled_dot_product_attention")
        self._has_dropout = not trace.stochastic.isdisjoint(self._callers)
        if not self._callers:
            return "the model does not call scaled_dot_product_attention"
        if self.choice in _CUDA_BACKENDS and dry_run.device.type != "cuda":
            return f"the {self.choice} kernel needs a CUDA device"
        return None

    def candidates(self, dry_run: DryRun, conditions: Conditions) -> Sequence[str] | str:
        if conditions.device.type == "cuda":
            return list(_CUDA_BACKENDS)
        if conditions.is_lowered:
            return ["matmul", "float32"]
        if self._has_dropout or not conditions.is_timed:  # with dropout, a CPU has no fused kernel
            return ["matmul"]
        return "in float32, torch's fused kernel is as fast and needs less memory"

    def usually_wins(self, conditions: Conditions) -> bool:
        return conditions.device.type == "cpu" and conditions.is_lowered

    def install(self, undo: ExitStack) -> None:
        # On the calling modules, not around the model, so that checkpointing repeats it.
        for module in self._callers:
            undo.callback(self.context.intercept(module, self._with_kernel))

    def _with_kernel(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> Any:
        with _Kernel(self.choice):
            return forward(*args, **kwargs)
