"""Holds a block that leaves rows out against the plain one, once, on a private copy."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from sooner.errors import summarize
from sooner.transforms.folding.anatomy import observing
from sooner.transforms.folding.packing import Packing
from sooner.transforms.folding.route import Route


def run_packed(
    forward: Callable[..., Any], packing: Packing, is_time_first: bool, *args: Tensor
) -> Tensor:
    return packing.unpack(
        forward(*[packing.pack(arg, is_time_first) for arg in args]), is_time_first
    )


def difference(
    block: nn.Module, route: Route, outline: Hashable, tensors: list[Tensor]
) -> str | None:
    """Why the route cannot be taken, if it does not give the plain block's rows."""
    anatomy = route.anatomy
    tensors = [tensor.detach() for tensor in tensors]
    device = tensors[anatomy.stream].device
    is_known = torch.from_numpy(~route.layout.missing).to(device)

    def rows(own: Route) -> Tensor:
        with observing(None):
            output = own.run(block.forward, outline, tensors, {})[1][anatomy.result].detach()
        return (output.transpose(0, 1) if anatomy.is_time_first else output)[is_known]

    try:
        plain = rows(Route(anatomy, route.layout))
        for name, packing in route.parts.items():
            part = block.get_submodule(name)
            packed = functools.partial(run_packed, part.forward, packing, anatomy.is_time_first)
            vars(part)["forward"] = packed
        ours = rows(route)
    except Exception as error:
        return f"it fails on fewer rows ({summarize(error)})"
    is_narrow = plain.itemsize < 4 or device.type != "cpu" or torch.is_autocast_enabled("cpu")
    distance = (ours - plain).double().norm() / plain.double().norm().clamp(min=1e-30)
    # The two differ by rounding, which a GPU may do at TF32's 10 bits.
    if distance <= (2e-2 if is_narrow else 1e-4):
        return None
    return f"its rows differ by {distance:.0e} when others are left out"
