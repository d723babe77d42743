"""Counts what a step does, where a timing would be too noisy."""

import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

PRODUCTS = {"aten::mm": 0, "aten::bmm": 0, "aten::addmm": 1, "aten::addmm_": 1, "aten::baddbmm": 1}
_ATTENTION = "aten::_scaled_dot_product_flash_attention_for_cpu"
# The place of the queries, and the products of their size.
_KERNELS = {_ATTENTION: (0, 2), f"{_ATTENTION}_backward": (1, 5)}


def products(step: Callable[[], Any]) -> list[tuple[int, ...]]:
    """The sides of each matrix product that the profiler sees run on a CPU, attention's too."""
    # oneDNN would hide an LSTM's products in one operator.
    with (
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
        profile(activities=[ProfilerActivity.CPU], record_shapes=True) as seen,
    ):
        step()
    events = [e for e in seen.profiler.kineto_results.events() if e.name() in PRODUCTS | _KERNELS]
    found, end = [], 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        if event.start_ns() < end:  # a part of the one before
            continue
        name, shapes, end = event.name(), event.shapes(), event.end_ns()
        if name in PRODUCTS:
            found.append((*shapes[PRODUCTS[name]], shapes[PRODUCTS[name] + 1][-1]))
        else:
            first, count = _KERNELS[name]
            found += [(*shapes[first], shapes[first + 1][-2])] * count
    return found


def multiplications(step: Callable[[], Any]) -> int:
    return sum(map(math.prod, products(step)))


def python_calls(step: Callable[[], Any]) -> int:
    count = 0

    def note(frame: Any, event: str, argument: Any) -> None:
        nonlocal count
        count += event == "call"

    sys.setprofile(note)
    try:
        step()
    finally:
        sys.setprofile(None)
    return count
