"""A frozen float32 weight that keeps its 16-bit cast, until anything but a product touches it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sooner._torch_private import never_compiled, shares_memory, without_subclass_torch_function
from sooner.profile.pytree import tensors_in

_PRODUCTS = {F.linear, F.conv1d, F.conv2d, F.conv3d, Tensor.__matmul__}
_PRODUCTS |= {getattr(home, name) for home in (torch, Tensor) for name in ("matmul", "mm", "addmm")}
# What is the same for the weight and its cast.
_PROPERTIES = {"shape", "ndim", "device", "layout", "is_cpu", "is_cuda", "is_meta", "is_nested"}
_PROPERTIES |= {"is_sparse", "requires_grad", "grad", "grad_fn", "is_leaf"}
_METADATA = {getattr(Tensor, name).__get__ for name in _PROPERTIES}
_METADATA |= {Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.is_complex}
_DTYPE = Tensor.dtype.__get__  # type: ignore[attr-defined]


class CastWeight(nn.Parameter):
    """The class that such a parameter has for the time being. It stays the same object.

    If the cast is exact, it is the only copy. Any other use first makes the parameter plain again,
    with its float32 values. So nothing sees the cast, and no write can leave it stale.
    """

    # A parameter, so that `dead_rows` takes it for one that stays.
    sooner_cast: nn.Parameter | None

    @classmethod
    @never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func == _DTYPE:
            return torch.float32
        with without_subclass_torch_function():
            if func in _METADATA:
                return func(*args, **kwargs)
            if func is F.embedding and type(args[0]) is Tensor and kwargs.get("max_norm") is None:
                return func(*args, **kwargs).float()
            device = args[0].device.type if func in _PRODUCTS and args else None
        if device and torch.is_autocast_enabled(device):
            args = [cast_of(arg, torch.get_autocast_dtype(device)) for arg in args]
        for tensor in tensors_in((args, kwargs)):
            release(tensor)
        return func(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        release(self)
        return self.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        release(self)
        return self.__deepcopy__(memo)


def hold(weight: nn.Parameter) -> None:
    """Not one with an alias, such as a kept `state_dict`, through which it could change unseen."""
    is_frozen = type(weight) is nn.Parameter and not weight.requires_grad
    if is_frozen and weight.dtype == torch.float32 and not shares_memory(weight):
        vars(weight)["sooner_cast"], weight.__class__ = None, CastWeight


def cast_of(weight: Any, dtype: torch.dtype) -> Any:
    """Anything but a `CastWeight` is returned as it is."""
    if type(weight) is not CastWeight:
        return weight
    if weight.sooner_cast is None or weight.sooner_cast.dtype != dtype:
        with without_subclass_torch_function(), torch.inference_mode(False):
            values = weight.data.float()
            cast = weight.sooner_cast = nn.Parameter(values.to(dtype), requires_grad=False)
            weight.data = cast.data if torch.equal(cast.float(), values) else values
    return weight.sooner_cast


def release(weight: Any) -> None:
    if type(weight) is CastWeight:
        with without_subclass_torch_function(), torch.inference_mode(False):
            weight.data = weight.data.float()
        weight.__class__ = nn.Parameter  # type: ignore[assignment]
        del vars(weight)["sooner_cast"]


def copies_of(weight: Any) -> int:
    """2 if it holds a cast beside its float32 values, 1 if the cast alone, and otherwise 0."""
    if type(weight) is not CastWeight or weight.sooner_cast is None:
        return 0
    with without_subclass_torch_function():
        return 1 + (weight.dtype == torch.float32)
