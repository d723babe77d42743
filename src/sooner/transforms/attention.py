"""Picks the kernel behind `scaled_dot_product_attention`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from sooner._versions import open_multi_head_attention
from sooner.functional import matmul_attention
from sooner.profile.products import ATTENTION
from sooner.profile.profile import Profile
from sooner.profile.trace import Op
from sooner.runtime.wrappers import TRAINING_MODE
from sooner.transforms.base import Choice, Transform
from sooner.transforms.dropout import LEAST_ELEMENTS

_CUDA_BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}
# The model's own `sdpa_kernel` block may have ruled some out.
_ENABLED: dict[SDPBackend, Callable[[], bool]] = {
    SDPBackend.FLASH_ATTENTION: torch.backends.cuda.flash_sdp_enabled,
    SDPBackend.EFFICIENT_ATTENTION: torch.backends.cuda.mem_efficient_sdp_enabled,
    SDPBackend.CUDNN_ATTENTION: torch.backends.cuda.cudnn_sdp_enabled,
    SDPBackend.MATH: torch.backends.cuda.math_sdp_enabled,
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
        first = _CUDA_BACKENDS.get(kernel, SDPBackend.FLASH_ATTENTION)
        allowed = [backend for backend, is_enabled in _ENABLED.items() if is_enabled()]
        with sdpa_kernel(sorted(allowed, key=lambda other: other != first), set_priority=True):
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


class Attention(Transform):
    """On a CPU, torch's fused kernel can be the slowest part of a bfloat16 step.

    "float32" runs that kernel in float32 and "matmul" uses plain matrix products. "flash",
    "efficient" and "cudnn" put one of torch's CUDA kernels first.
    """

    name = "attention"
    choices = ("default", "matmul", "float32", *_CUDA_BACKENDS)

    def choose(self, profile: Profile) -> Choice:
        callers = profile.trace.callers(lambda op: op.name == ATTENTION)
        kernel, device = self.wanted, profile.device.type
        if not callers:
            return self.off("the model does not call scaled_dot_product_attention")
        if kernel in _CUDA_BACKENDS and device != "cuda":
            return self.off(f"the {kernel} kernel needs a CUDA device")
        if kernel is None and device != "cpu":
            return self.off("on a GPU, torch picks the kernel well")
        if self.must_pay and not any(_is_slow(op, profile) for op in profile.products):
            return self.off("in float32, torch's own kernel is as fast here")
        kernel = kernel or "matmul"
        return Choice(kernel, f"the {kernel} kernel", profile.names_of(callers))

    def apply(self, choice: Choice) -> None:
        for name in choice.places:
            self.intercept(name, self._with_kernel, TRAINING_MODE)

    def _with_kernel(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> Any:
        with _Kernel(self.choice.value):
            return forward(*args, **kwargs)


def _is_slow(op: Op, profile: Profile) -> bool:
    """With dropout, torch leaves its fused kernel and draws a 64-bit number for each score."""
    if op.name != ATTENTION:
        return False
    scores = profile.products[op].multiplications // (2 * op.shape[-1])
    return profile.runs_in_16_bits(op) or (op.is_random and scores >= LEAST_ELEMENTS)
